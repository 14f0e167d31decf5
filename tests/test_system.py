import os

import pytest

from gds_store import system
from tests.support import MIB, python

GIB = 1 << 30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(system, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(100)))
    make({"proc/meminfo": f"MemTotal: 1 kB\nMemAvailable: {64 * MIB} kB\n"})
    return make


def test_a_bare_machine_gives_all_it_has(machine):
    assert (system.cores(), system.spare_memory_bytes()) == (100, 64 * GIB)


def test_the_tightest_ancestor_in_cgroup_v2_counts(machine):
    machine(
        {
            "proc/self/cgroup": "0::/pod/app\n",
            "sys/fs/cgroup/pod/cpu.max": "350000 100000\n",
            "sys/fs/cgroup/pod/memory.max": f"{GIB}\n",
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
            "sys/fs/cgroup/pod/app/memory.max": "max\n",
        }
    )
    assert (system.cores(), system.spare_memory_bytes()) == (4, GIB)


def test_cgroup_v1_as_a_container_sees_it(machine):
    machine(
        {
            "proc/self/cgroup": "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{2 * GIB}\n",
        }
    )
    assert (system.cores(), system.spare_memory_bytes()) == (1, 2 * GIB)


@pytest.mark.parametrize(("text", "node"), [("1\n", 1), ("-1\n", None)])
def test_the_numa_node_of_a_gpu(machine, text, node):
    machine({"sys/bus/pci/devices/0000:3b:00.0/numa_node": text})
    assert system.numa_node("0000:3B:00.0") == node


@pytest.mark.parametrize("cores", [1, 2])
def test_threads_follow_the_affinity(cores):
    if len(os.sched_getaffinity(0)) < cores:
        pytest.skip(f"needs {cores} cores")
    code = """
        import os, sys, gds_store
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
        store, before = gds_store.Store("memory://", device="cpu"), os.listdir("/proc/self/task")
        store.write("f", bytes(32 << 20))
        print(store.read("f").size >> 20, len(os.listdir("/proc/self/task")) - len(before))
    """
    assert python(code, cores) == f"32 {cores - 1}"


def test_the_cpus_of_a_node_are_those_that_the_process_may_use(machine):
    machine({f"sys/devices/system/node/node1/cpu{cpu}/online": "1" for cpu in (2, 99, 100)})
    assert (system.cpus_of_node(1), system.cpus_of_node(0)) == ([2, 99], [])
