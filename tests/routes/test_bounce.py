import os
import threading

import numpy as np
import pytest

import gds_store as gs
from gds_store.memory import rings
from tests.campaign import holdings
from tests.shim import READS, WRITES, intercepted
from tests.support import MIB, noise, packed, python

PAYLOAD = noise(13 * MIB + 1)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "blob").write_bytes(PAYLOAD)
    return tmp_path


@pytest.mark.parametrize("threads", [1, 3])
def test_slots_are_not_reused_under_a_lagging_copy(simgpu, folder, threads):
    simgpu.delay(20_000)
    store = gs.Store(folder, gds="never", threads=threads)
    array = store.read("blob")
    assert simgpu.peek(array.data.ptr, array.nbytes) == PAYLOAD
    store.write("copy", array)
    assert (folder / "copy").read_bytes() == PAYLOAD


def watch_the_copies(folder):
    import cupy
    import simgpu

    out, store = cupy.zeros(2 * MIB, "u1"), gs.Store(folder, gds="never", threads=1)
    store.read_into("blob", cupy.empty_like(out))
    cupy.cuda.runtime.deviceSynchronize()
    simgpu.delay(300_000)
    seen, before = [], simgpu.count("cuMemcpyBatchAsync")

    def look(fd):
        seen.append(
            (simgpu.count("cuMemcpyBatchAsync") - before, any(simgpu.peek(out.data.ptr, 100)))
        )

    with intercepted(READS, look):
        store.read_into("blob", out)
    assert seen == [(0, False), (1, False)]
    seen, before = [], simgpu.count("cuMemcpyBatchAsync")
    with intercepted(WRITES, look):
        store.write("copy", out)
    assert [queued for queued, _ in seen] == [2, 2]


def test_storage_io_overlaps_the_copies_even_on_one_thread(simgpu, folder, shimmed):
    shimmed(watch_the_copies, folder)


def test_many_small_ranges_cost_a_few_copies(simgpu, folder):
    offsets = np.random.default_rng(0).integers(0, 13 * MIB, 20_000)
    before, _ = simgpu.count("cuMemcpyBatchAsync"), simgpu.largest_batch()
    array = gs.Store(folder, threads=4).read_ranges("blob", offsets, 1)
    assert simgpu.count("cuMemcpyBatchAsync") - before <= 10
    assert simgpu.largest_batch() == 1
    assert array.tobytes() == packed(PAYLOAD, offsets, 1)


def test_the_ring_is_bounded_and_shared_by_stores(simgpu, folder):
    code = """
        import sys, simgpu, gds_store
        for folder in sys.argv[1:] * 3:
            store = gds_store.Store(folder, gds="never", page_cache="bypass", staging_bytes=8 << 20)
            store.read_many(["blob"] * 4)
        print(simgpu.live_bytes(pinned=True))
    """
    assert int(python(code, folder)) == 8 * MIB


@pytest.mark.parametrize("function", ["cuMemcpyBatchAsync", "cuEventRecord", "cuEventSynchronize"])
@pytest.mark.parametrize("verb", ["read", "write"])
def test_a_cuda_failure_is_clear_and_leaves_nothing_in_flight(simgpu, folder, cupy, function, verb):
    store = gs.Store(folder, gds="never", threads=2)
    array = cupy.zeros(len(PAYLOAD), "u1")
    cupy.cuda.runtime.deviceSynchronize()
    simgpu.delay(10_000)
    simgpu.fail(function, 700, skip=1)
    with pytest.raises(gs.DeviceError, match=f"{verb}.* 'blob': CUDA failed .*ILLEGAL_ADDRESS"):
        store.read_into("blob", array) if verb == "read" else store.write("blob", array)
    at_return = simgpu.peek(array.data.ptr, array.nbytes)
    cupy.cuda.runtime.deviceSynchronize()
    assert simgpu.peek(array.data.ptr, array.nbytes) == at_return
    assert store.read("blob").tobytes() == PAYLOAD


def test_a_failure_to_pin_is_clear_and_passes(simgpu, folder):
    code = """
        import sys, simgpu, gds_store
        store = gds_store.Store(sys.argv[1], gds="never", staging_bytes=1)
        simgpu.fail("cuMemHostRegister", 2)
        try:
            store.read("blob")
        except gds_store.DeviceError as error:
            print(error)
        print(store.read("blob").size)
    """
    message, size = python(code, folder).splitlines()
    assert ("cannot pin host memory" in message, int(size)) == (True, len(PAYLOAD))


def test_a_full_gpu_is_a_memory_error_of_ours(cupy, tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(gs.DeviceError, match="out of memory") as caught:
        gs.Store(tmp_path).read("huge")
    assert isinstance(caught.value, MemoryError)


def test_memory_that_cannot_be_pinned_does_not_pile_up(simgpu, folder):
    code = """
        import contextlib, pathlib, sys, simgpu, gds_store as gs
        store = gs.Store(sys.argv[1], gds="never")
        simgpu.fail("cuMemHostRegister", 2, times=10)
        for _ in range(11):
            with contextlib.suppress(gs.DeviceError):
                store.read("blob", size=1)
                smaps = pathlib.Path("/proc/self/smaps").read_text()
                print(sum(" dc " in line for line in smaps.splitlines() if "VmFlags" in line))
    """
    # The kernel splits the mapping of one slot, which no child inherits, into at most three.
    assert 1 <= int(python(code, folder)) <= 3


def read_on_node_zero(folder):
    from gds_store import system

    system.numa_node = lambda bus_id: 0
    gs.Store(folder, gds="never").read("blob", size=1)
    with open("/proc/self/numa_maps") as maps:
        assert sum("prefer:0" in line for line in maps) == 1


def test_slots_lie_on_the_node_of_their_gpu(cupy, folder, shimmed):
    if not os.path.exists("/proc/self/numa_maps"):
        pytest.skip("needs a kernel with NUMA")
    shimmed(read_on_node_zero, folder)


@pytest.mark.parametrize(("local_ranks", "helpers"), [(1, 15), (4, 7), (16, 3)])
def test_the_ranks_of_a_machine_divide_the_workers(cupy, folder, local_ranks, helpers):
    code = """
        import sys, time, gds_store as gs
        from tests.support import core_threads
        gs.Store(sys.argv[1], gds="never", page_cache="bypass", threads=64).read_many(["blob"] * 3)
        time.sleep(0.2)  # A thread names itself once it runs.
        print(core_threads("gds-gpu"), core_threads())
    """
    assert python(code, folder, LOCAL_WORLD_SIZE=str(local_ranks)) == f"{helpers} 0"


@pytest.mark.parametrize(("near", "bound"), [(16, True), (3, False)])
def test_workers_stay_on_the_gpus_node_unless_it_has_too_few_cores(monkeypatch, near, bound):
    monkeypatch.setattr(rings, "made", {})
    monkeypatch.setattr(rings.core, "Ring", lambda context, settings, node, cpus: (node, cpus))
    monkeypatch.setattr(rings.system, "cores", lambda: 32)
    monkeypatch.setattr(rings.system, "cpus_of_node", lambda node: list(range(near)))
    assert rings.make(0, 0, 1, 1) == (1, list(range(near * bound)))


def test_a_models_next_file_is_allocated_while_one_is_read(cupy, tmp_path):
    def allocate(nbytes):
        # The first file's read is over before the last allocation is.
        threads.append(threading.current_thread())
        assert len(threads) < 3 or has_read.wait(30)
        return cupy.get_default_memory_pool().malloc(nbytes)

    threads, has_read = [], threading.Event()
    tensors = {name: np.frombuffer(noise(MIB, n), "u1") for n, name in enumerate("abc")}
    gs.save(tmp_path / "m.safetensors", tensors, shard_bytes=MIB)
    store = gs.Store(tmp_path, on_transfer=lambda done: done.route == "host" or has_read.set())
    with cupy.cuda.using_allocator(allocate):
        found = gs.load((store, "m.safetensors"))
    assert threads == [threading.current_thread()] * 3
    assert all(found[name].tobytes() == tensors[name].tobytes() for name in tensors)


def test_a_gpu_that_fills_up_in_the_midst_of_a_model_leaves_nothing_in_flight(
    simgpu, cupy, tmp_path
):
    gs.save(tmp_path / "m.safetensors", dict.fromkeys("abc", np.ones(MIB)), shard_bytes=MIB)
    cupy.get_default_memory_pool().free_all_blocks()
    simgpu.delay(50_000)
    simgpu.fail("cuMemAlloc", 2, skip=2, times=-1)
    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc), pytest.raises(MemoryError):
        gs.load(tmp_path / "m.safetensors")
    assert not holdings.taken()
