"""Work in flight keeps what it needs, ends with its call, and leaves nothing behind."""

import gc
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import opendal
import pytest

import gds_store as gs
from gds_store.runtime import workers
from tests.support import MIB, Gate, core_threads, open_descriptors, watched

gated = pytest.mark.on("fs-host", "direct-host", "direct-bounce", "memory-host", "s3-bounce")


# Python's workers, as OpenDAL has them. For the core's see services/fs/test_reading.py.
@pytest.mark.on("memory-host", "memory-bounce")
@pytest.mark.parametrize("failure", [KeyboardInterrupt, gs.StoreError])
def test_a_call_raises_only_once_its_workers_have_stopped(setup, memory, set_piece_bytes, failure):
    set_piece_bytes(4096)
    (operator := opendal.Operator("memory")).write("blob", bytes(2 * MIB))
    main, working = threading.main_thread(), set()

    def slow_or_failing(offset):
        if threading.current_thread() is main:
            return time.sleep(0.05)
        working.add(offset)
        try:
            if len(working) < 3:
                return time.sleep(0.4)
            if failure is gs.StoreError:
                raise OSError(5, "Input/output error")
            for _ in range(2):  # an impatient user
                signal.pthread_kill(main.ident, signal.SIGINT)
                time.sleep(0.05)
        finally:
            working.remove(offset)

    out = memory.empty(2 * MIB)
    with pytest.raises(failure):
        gs.Store(operator, layers=watched(slow_or_failing), threads=4).read_into("blob", out)
    assert not working
    assert memory.to_bytes(out)[MIB:] == b"\xee" * MIB


@gated
def test_a_dropped_buffer_lives_until_the_read_ends(setup, seed, memory):
    seed("blob", MIB)
    gate, holder = Gate(), [memory.empty(MIB)]
    block = weakref.ref(holder[0].base)
    store = setup.open_store(layers=watched(gate))
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(store.read_into, "blob", holder)
        gate.reached.wait()
        holder.clear()
        gc.collect()
        alive = block() is not None
        gate.opened.set()
        assert reading.result().nbytes == MIB
    assert alive
    assert block() is None


@gated
def test_closing_a_file_does_not_disturb_a_read_under_way(setup, seed, memory):
    payload, gate = seed("blob", 5000), Gate()
    seed("other", 5000, seed=1)
    file = setup.open_store(layers=watched(gate)).open("blob")
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(file.read_ranges, [0], 5000)
        gate.reached.wait()
        file.close()
        with setup.open_store().open("other"):  # It would get the descriptor's number.
            gate.opened.set()
            assert memory.to_bytes(reading.result()) == payload


def test_many_threads_share_a_store_in_bounded_resources(
    store, setup, seed, memory, set_piece_bytes
):
    set_piece_bytes(16384)
    payloads = [seed(f"{n}", 200_000, n) for n in range(12)]

    def round_trip(n):
        store.write(f"copy{n}", store.read(f"{n}"), durable=False)
        with pytest.raises(gs.OutOfRange):
            store.read(f"{n}", size=MIB)
        return memory.to_bytes(store.read(f"copy{n}"))

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(round_trip, range(12))) == payloads
        gc.collect()
        before = open_descriptors()
        for _ in range(3):
            assert list(pool.map(round_trip, range(12))) == payloads
        # Connections are kept, one for each request that was ever in flight.
        slack = workers.MAX_THREADS if setup.service == "s3" else 0
        assert (
            open_descriptors() <= before + slack + 4
        )  # CUDA opens some for threads that are new to it
    ours = [thread for thread in threading.enumerate() if thread.name == "gds-store"]
    assert max(len(ours), core_threads()) <= max(workers.MAX_THREADS, gs.system.cores())
