"""How the ring queues its copies, waits for them, and shares itself out."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gds_store import core
from gds_store.memory import host, rings
from tests.core.places import Host, packed_parts, parts_of
from tests.support import MIB, core_threads, noise, threads_named

PAYLOAD = noise(20 * MIB + 77)
WHOLE = [([PAYLOAD], [(0, 0, len(PAYLOAD))])]
ROOMY = {"workers": 16, "piece_bytes": 1 << 30, "staging": 128 * MIB}


@contextmanager
def mover(gpu, cpus=(), **shape):
    memory = Host()
    memory.ring = core.Ring(gpu.context, rings.DEFAULTS._replace(**shape), -1, list(cpus))
    with closing(memory.ring):
        yield memory
        assert not memory.ring.taken


def until(condition):
    for _ in range(30_000):
        if condition():
            return
        time.sleep(0.001)
    pytest.fail("it never came to pass")


@settings(max_examples=25)
@given(
    nbytes=st.sampled_from([1, MIB, MIB + 1, 9 * MIB]),
    staging=st.sampled_from([1, 12 * MIB, 128 * MIB]),
    workers=st.integers(1, 5),
    piece_bytes=st.sampled_from([65536, MIB, 3 * MIB, 16 * MIB]),
    lanes=st.integers(1, 8),
    streams=st.integers(1, 3),
    wait=st.sampled_from(["sleep", "spin"]),
    batch_from=st.integers(1, 3),
    batch_copies=st.sampled_from([0, 2, 1024]),
)
def test_any_settings_give_the_same_bytes_within_the_bound(gpu, nbytes, staging, **shape):
    views, back = [gpu.empty(n) for n in (1, 0, nbytes // 2, (nbytes - 1) // 2)], bytearray(nbytes)
    options, parts = ROOMY | {"staging": staging}, [(0, 0, nbytes)]
    with mover(gpu, **shape) as memory:
        memory.move([([PAYLOAD], parts)], views, **options)
        memory.move([([back], parts)], views, write=True, **options)
        two_slots = 2 * max(shape["piece_bytes"], core.SLOT_BYTES)
        assert memory.ring.pinned_bytes <= max(staging, two_slots)
    assert gpu.to_bytes(views) == back == PAYLOAD[:nbytes]


@pytest.mark.parametrize(
    "setting", [{"lanes": 0}, {"lanes": 9}, {"piece_bytes": 5}, {"streams": 0}]
)
def test_impossible_settings_are_refused(gpu, setting):
    with pytest.raises(ValueError, match="a ring needs"):
        gpu.new_ring(**setting)


def scatter(gpu, memory, count):
    """Copies single bytes to every second place of a buffer, each by a copy of its own."""
    source, target = gpu.of(PAYLOAD[:count]), gpu.of(bytes(2 * count))
    parts = [(2 * n, n, 1) for n in range(count)]
    memory.move([([PAYLOAD], parts)], [target], **ROOMY)
    assert gpu.to_bytes([target])[::2] == PAYLOAD[:count]
    return source, target, parts


def test_a_batch_has_a_bound(gpu, simgpu):
    simgpu.largest_batch()
    source, target, parts = scatter(gpu, gpu, 60_000)
    gpu.ring.copy(
        [target], [source], parts_of([(at + 1, *rest) for at, *rest in parts]), gpu.context
    )
    assert gpu.to_bytes([target])[1::2] == PAYLOAD[:60_000]
    assert simgpu.largest_batch() == 1024


def test_there_are_no_batches_where_they_would_end_the_context(gpu, simgpu):
    simgpu.host_pointers(False)
    before = simgpu.count("cuMemcpyBatchAsync")
    with mover(gpu) as memory:
        scatter(gpu, memory, 100)
    assert simgpu.count("cuMemcpyBatchAsync") == before


@pytest.mark.parametrize("code", [36, 801])
def test_a_driver_without_batches_gets_single_copies(gpu, simgpu, code):
    simgpu.fail("cuMemcpyBatchAsync", code, times=-1)
    scatter(gpu, gpu, 100)


@pytest.mark.parametrize("write", [False, True])
@pytest.mark.parametrize("nbytes", [4096, MIB])
def test_a_small_transfer_passes_large_ones_that_have_every_slot(gpu, simgpu, nbytes, write):
    options = ROOMY | {"staging": 32 * MIB, "write": write}
    larges = [([([bytearray(PAYLOAD)], WHOLE[0][1])], [gpu.of(PAYLOAD)]) for _ in range(8)]
    small, on_host = gpu.of(PAYLOAD[:nbytes]), bytearray(PAYLOAD[-nbytes:])
    with mover(gpu) as memory, ThreadPoolExecutor(9) as pool:
        simgpu.hold_copies(MIB)
        try:
            pending = [pool.submit(memory.move, *large, **options) for large in larges]
            until(lambda: simgpu.held_copies() == 2 and memory.ring.taken > 7)
            extents = [([on_host], [(0, 0, nbytes)])]
            pool.submit(memory.move, extents, [small], **options).result(30)
            assert not any(future.done() for future in pending)
        finally:
            simgpu.hold_copies(0)
        assert [future.result() for future in pending] == [0] * 8
        assert memory.ring.pinned_bytes <= 32 * MIB
    assert gpu.to_bytes([small]) == on_host


def test_a_lone_copy_needs_no_event(gpu, simgpu):
    views, before = [gpu.empty(4096)], simgpu.count("cuEventRecord")
    gpu.move([([PAYLOAD], [(0, 0, 4096)])], views)
    assert (simgpu.count("cuEventRecord"), gpu.to_bytes(views)) == (before, PAYLOAD[:4096])


@pytest.mark.parametrize("wait", ["sleep", "spin"])
def test_long_waits_sleep(gpu, simgpu, wait):
    views = [gpu.empty(len(PAYLOAD))]
    with mover(gpu, wait=wait) as memory:
        before, _ = simgpu.spinning_waits(), simgpu.delay(50_000)
        memory.move(WHOLE, views, **ROOMY)
        assert (simgpu.spinning_waits() > before) == (wait == "spin")


def test_all_transfers_share_a_few_workers_on_the_gpus_own_cpus(gpu):
    def workers():
        return threads_named("gds-gpu")

    def transfer(_):
        memory.move(WHOLE, [gpu.empty(len(PAYLOAD))], **ROOMY)

    cpu = max(os.sched_getaffinity(0))
    with mover(gpu, cpus=[cpu], workers=3) as memory, ThreadPoolExecutor(6) as pool:
        threads, before = core_threads(), workers()
        list(pool.map(transfer, range(12)))
        until(lambda: len(workers() - before) >= 2)
        assert [os.sched_getaffinity(task) for task in workers() - before] == [{cpu}] * 2
        assert core_threads() == threads


@pytest.mark.parametrize("write", [False, True])
def test_pinned_memory_takes_no_slot_unless_its_runs_are_short(gpu, simgpu, write):
    pinned = core.Pinned(gpu.context, 4 * len(PAYLOAD), -1)
    on_host, pageable = host.view_at(pinned.address, 4 * len(PAYLOAD), pinned), bytearray(MIB)
    on_host[:], views = PAYLOAD * 4, [gpu.of(noise(4 * len(PAYLOAD) - 9))]
    with mover(gpu) as memory:
        before = simgpu.pageable_bytes()
        memory.move([([on_host], [(0, 9, views[0].nbytes)])], views, write=write, **ROOMY)
        assert (memory.ring.pinned_bytes, simgpu.pageable_bytes()) == (0, before)
        assert gpu.to_bytes(views) == on_host[9:]

        before = simgpu.pageable_bytes()
        memory.move([([on_host[:MIB], pageable], [(0, 0, 2 * MIB)])], views, write=write, **ROOMY)
        simgpu.largest_batch()
        short = packed_parts([(8192 * n, 4096) for n in range(100)])
        memory.move([([on_host], short)], views, write=write, **ROOMY)
        assert (simgpu.largest_batch(), simgpu.pageable_bytes()) == (1, before)
