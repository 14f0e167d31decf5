"""What goes over the wire, who may connect, and where a cluster listens."""

import asyncio
import os
import ssl
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import gds_store as gs
from tests.cluster.clusters import GUARD, Cluster, eventually
from tests.support import MIB, optional, python


def test_a_client_without_cupy_uses_the_nodes_gpus(gpu_nodes, cluster, client, tmp_path):
    code = """
        import sys
        sys.modules["cupy"] = None
        import distributed, numpy as np, gds_store as gs
        from gds_store.memory import cuda

        np.save(path := sys.argv[2], values := np.arange(2.0**14).reshape(4, -1))
        with distributed.Client(sys.argv[1]) as client, gs.AcceleratorPool(client) as pool:
            kernel = gs.Kernel(gpu=lambda x: x)
            assert (pool.submit(kernel, values).result() == values).all()
            cache = pool.cache(device_bytes=1 << 20)
            cache.put("k", values)
            assert (cache.get("k") == values).all() and cache.stats().device.hits
            assert cuda._state is None, "it looked for CUDA"
            array = pool.array(gs.open_array(path), chunks=(2, -1))
            assert (array[:2].compute() == values[:2]).all()
            flow = gs.Flow.from_rows(gs.open_array(path), rows=1).map_gpu(kernel, pool=pool)
            print((np.concatenate(flow.collect()) == values).all())
    """
    assert python(code, cluster.address, tmp_path / "x.npy", CUDA_VISIBLE_DEVICES="") == "True"


def test_without_dask_the_error_names_the_extra():
    code = """
        import sys
        sys.modules["distributed"] = sys.modules["dask"] = None
        from gds_store import *
        try:
            AcceleratorPool.local(1)
        except ImportError as error:
            print(error)
    """
    assert "gds-store[dask]" in python(code)


def test_mutual_tls_admits_only_those_with_a_certificate(tmp_path):
    distributed = optional("distributed")
    optional("cryptography")
    security = distributed.Security.temporary()
    (certificate := tmp_path / "cert.pem").write_text(security.tls_ca_file)
    (key := tmp_path / "key.pem").write_text(security.tls_client_key)
    options = ["--tls-ca-file", certificate, "--tls-cert", certificate, "--tls-key", key]

    async def greet(address, context):
        comm = await distributed.comm.connect(address, timeout=30, ssl_context=context)
        try:
            await comm.write({"op": "identity"})
            return (await comm.read())["type"]
        finally:
            comm.abort()

    with Cluster(tmp_path, *options, protocol="tls") as cluster:
        cluster.add("secure", gpu=False)
        with (
            distributed.Client(cluster.address, security=security, set_as_default=False) as client,
            gs.AcceleratorPool(client) as pool,
        ):
            assert pool.submit(abs, np.full((1, MIB), -1)).result(60).sum() == MIB
            (cache := pool.cache(host_bytes=MIB)).put("k", np.ones(1))
            assert cache.get("k") == 1
            (node,) = client.nthreads()

            anonymous = ssl.create_default_context(cafile=certificate)
            stranger = distributed.Security.temporary().get_connection_args("client")["ssl_context"]
            stranger.load_verify_locations(certificate)
            anonymous.check_hostname = False
            member = client.connection_args["ssl_context"]
            for address, kind in ((cluster.address, "Scheduler"), (node, "Worker")):
                assert address.startswith("tls://127.0.0.1:")
                assert asyncio.run(greet(address, member)) == kind
                for context in (anonymous, stranger):
                    with pytest.raises(OSError):  # noqa: PT011  Its words depend on timing.
                        asyncio.run(greet(address, context))
            eventually(lambda: cluster.logs().count("PEER_DID_NOT_RETURN_A_CERTIFICATE") >= 2)


LOCAL = """
import os, signal
import numpy as np, psutil
import gds_store as gs

if __name__ == "__main__":
    with gs.AcceleratorPool.local(2) as pool:
        print(pool.nodes)
        print(sorted(pool.client.run(lambda: os.environ.get("CUDA_VISIBLE_DEVICES", "")).values()))
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        ports = [c.laddr for p in family for c in p.net_connections() if c.status == "LISTEN"]
        print({port.ip for port in ports}, len(ports))

        pids = []
        for _ in range(2):
            pids += (living := pool.client.run(os.getpid).values())
            for pid in living:
                os.kill(pid, signal.SIGKILL)
            print(pool.submit(gs.Kernel(cpu=abs), np.array([-3])).result())
            pool.client.wait_for_workers(2, timeout=60)
        pids += (living := pool.client.run(os.getpid)).values()
        pool.client.run(signal.raise_signal, signal.SIGINT)  # as Ctrl-C at the client's terminal
        assert pool.client.run(os.getpid) == living
    print([pid for pid in pids if psutil.pid_exists(pid)], pool.client.status)
    print([c for c in psutil.Process().net_connections() if c.status == "LISTEN"])
"""


def test_local_stays_on_loopback_restarts_its_nodes_and_stops_them(cluster, tmp_path):
    # Each spawned worker imports the script, and so has the guard too.
    (script := tmp_path / "script.py").write_text(GUARD + textwrap.dedent(LOCAL))
    variables = os.environ | {
        "DASK_TEMPORARY_DIRECTORY": str(tmp_path),
        "DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT": "10ms",  # No restart is that quick.
    }
    result = subprocess.run(
        [sys.executable, script], env=variables, capture_output=True, text=True, timeout=150
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [
        str({"node-0": cluster.device, "node-1": cluster.device}),
        str(sorted((2 * cluster.gpus or ["", ""])[:2])),
        "{'127.0.0.1'} 8",  # two for the scheduler and for each worker, and one for each nanny
        "[3]",
        "[3]",
        "[] closed",
        "[]",
    ]


ADAPTIVE = """
import numpy as np, time
import distributed, gds_store as gs

if __name__ == "__main__":
    quiet = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 3}
    quiet["worker_dashboard_address"] = "127.0.0.1:0"
    with distributed.LocalCluster(0, processes=True, **quiet) as cluster:
        cluster.adapt(minimum=0, maximum=2, interval="100ms", wait_count=5)
        with distributed.Client(cluster) as client, gs.AcceleratorPool(client) as pool:
            for _ in range(2):
                while pool.nodes:
                    time.sleep(0.05)
                flow = gs.Flow.from_iter(range(-50, 0))
                print(sum(flow.map_gpu(gs.Kernel(cpu=abs), devices=[], pool=pool)))
"""


def test_an_adaptive_cluster_grows_from_nothing_and_shrinks_to_it(tmp_path):
    optional("distributed")
    (script := tmp_path / "script.py").write_text(GUARD + ADAPTIVE)
    code = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    assert python(code, script, DASK_TEMPORARY_DIRECTORY=str(tmp_path)).split() == ["1275"] * 2
