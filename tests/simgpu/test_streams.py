"""Streams run behind their caller, so that a missing wait gives wrong bytes."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest

simgpu = pytest.importorskip("simgpu", reason="needs the simulated GPU: tests/simgpu/run")
cp = pytest.importorskip("cupy")
cupyx = pytest.importorskip("cupyx")

CudaError = cp.cuda.runtime.CUDARuntimeError


@pytest.fixture
def stream():
    return cp.cuda.Stream(non_blocking=True)


def fill(array, value, stream):
    array.data.memset_async(value, array.nbytes, stream)


def test_a_pinned_source_is_read_when_the_stream_gets_there(zeros, stream, hold):
    source, target = cupyx.empty_pinned(4096, "u1"), zeros(4096)
    source[:] = 1
    with hold(stream):
        target.set(source, stream=stream)
        assert not target.get().any()
        source[:] = 2
    stream.synchronize()
    assert (target.get() == 2).all()


def test_delay_makes_a_stream_lag(zeros, contents, stream):
    array = zeros(16)
    simgpu.delay(500_000)
    fill(array, 7, stream)
    assert not any(contents(array))
    stream.synchronize()
    assert all(contents(array))


def test_events_order_streams(zeros, stream, hold):
    array, consumer = zeros(16), cp.cuda.Stream(non_blocking=True)
    with hold(stream):
        fill(array, 7, stream)
        consumer.wait_event(stream.record())
        assert not consumer.done
    assert (array.get(stream=consumer) == 7).all()


def test_each_thread_has_a_default_stream_of_its_own(zeros, contents, hold):
    mine, theirs = zeros(16), zeros(16)

    def work():
        fill(theirs, 7, cp.cuda.Stream.ptds)
        cp.cuda.Stream.ptds.synchronize()

    with ThreadPoolExecutor(1) as pool, hold(cp.cuda.Stream.ptds):
        fill(mine, 7, cp.cuda.Stream.ptds)
        pool.submit(work).result(timeout=30)
        assert all(contents(theirs))
        assert not any(contents(mine))
        assert not cp.cuda.Stream.null.done
    cp.cuda.Stream.null.synchronize()
    assert all(contents(mine))


def test_an_event_cannot_be_recorded_in_another_context(stream):
    with cp.cuda.Device(1):
        event = cp.cuda.Event()
        event.record()
    stream.wait_event(event)
    with pytest.raises(CudaError, match="InvalidResourceHandle"):
        cp.cuda.runtime.eventRecord(event.ptr, stream.ptr)


def test_a_destroyed_event_is_invalid(driver):
    event = ctypes.c_void_p()
    assert driver.cuEventCreate(ctypes.byref(event), 0) == 0
    assert driver.cuEventDestroy(event) == 0
    assert driver.cuEventSynchronize(event) == 400


def test_events_time_the_stream(zeros, stream, hold):
    array, start, end = zeros(16), cp.cuda.Event(), cp.cuda.Event()
    with hold(stream):
        start.record(stream)
        simgpu.delay(50_000)
        fill(array, 7, stream)
        end.record(stream)
        with pytest.raises(CudaError, match="NotReady"):
            cp.cuda.get_elapsed_time(start, end)
    end.synchronize()
    assert cp.cuda.get_elapsed_time(start, end) >= 50
    with pytest.raises(CudaError, match="InvalidResourceHandle"):
        cp.cuda.get_elapsed_time(start, stream.record(cp.cuda.Event(disable_timing=True)))
