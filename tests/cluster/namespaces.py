"""A client and three workers in network namespaces, of which one is cut off halfway through a flow.

Run `python tests/cluster/namespaces.py` as root, with iproute2. The scheduler and the bridge are in
a further namespace, which has no route outside. Processes, links and names all end with the script.
"""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import gds_store as gs

SCHEDULER = "tcp://10.77.0.1:8786"
WORKERS = ["w1", "w2", "w3"]
ITEMS, ITEM_BYTES = 300, 1 << 18


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def dask(kind, space, host, *options):
    quiet = ["--host", host, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    command = [sys.executable, "-m", f"distributed.cli.dask_{kind}", *quiet, *options]
    with open(f"{space}.log", "w") as log:
        subprocess.Popen(["ip", "netns", "exec", space, *command], stdout=log, stderr=log)


def hub():
    subprocess.run(["mount", "-t", "tmpfs", "names", "/run"], check=True)
    ip("netns add hub", "-n hub link set lo up", "-n hub link add name switch type bridge")
    ip("-n hub address add 10.77.0.1/24 dev switch", "-n hub link set switch up")
    dask("scheduler", "hub", "10.77.0.1")
    for number, name in enumerate(["client", *WORKERS], 2):
        ip(
            f"netns add {name}",
            f"-n hub link add name {name} type veth peer name eth0 netns {name}",
            f"-n hub link set {name} master switch up",
            f"-n {name} address add 10.77.0.{number}/24 dev eth0",
            f"-n {name} link set eth0 up",
            f"-n {name} link set lo up",
        )
        if name in WORKERS:
            options = ["--name", name, "--no-nanny", "--nthreads", "2", "--memory-limit", "0"]
            dask("worker", name, f"10.77.0.{number}", SCHEDULER, *options)
    return subprocess.call(["ip", "netns", "exec", "client", sys.executable, __file__, "client"])


def client():
    import distributed

    def negated(batch):
        time.sleep(0.05)
        return -batch

    rows = np.arange(ITEMS * ITEM_BYTES // 4, dtype="i4").reshape(ITEMS, -1)
    np.save("rows.npy", rows)
    with distributed.Client(SCHEDULER, timeout=60) as connected:
        connected.wait_for_workers(len(WORKERS), timeout=120)
        with gs.AcceleratorPool(connected, timeout_seconds=5) as pool:
            print("nodes:", pool.nodes)
            flow = gs.Flow.from_rows(gs.open_array("rows.npy", device="cpu"), rows=1)
            flow = flow.map_gpu(negated, batching=gs.batching.Single(), pool=pool)
            seen, reports = [], []

            def watch(item):
                seen.append(item)
                if len(seen) == ITEMS // 2:
                    ip("-n hub link set w2 nomaster")  # Its packets vanish, and no socket is reset.

            flow.map(watch).collect(on_report=reports.append)
            print(reports[0], "nodes:", pool.nodes)
            np.testing.assert_array_equal(np.concatenate(seen), -rows)
            assert "@w2 was lost" in reports[0].stages[1].note
    print(f"{len(seen)} items, each once and in order")


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit({"hub": hub, "client": client}[sys.argv[1]]())
    apart = ["unshare", "--net", "--mount-proc", "--pid", "--kill-child"]
    with tempfile.TemporaryDirectory() as folder:
        command = [*apart, sys.executable, os.path.abspath(__file__), "hub"]
        variables = os.environ | {"DASK_TEMPORARY_DIRECTORY": folder}
        sys.exit(subprocess.call(command, cwd=folder, env=variables))
