"""Captures forbid what cuda.h says that they do, and copies are checked and counted."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

simgpu = pytest.importorskip("simgpu", reason="needs tests/simgpu/run")
cupy = pytest.importorskip("cupy")

GLOBAL, THREAD_LOCAL, RELAXED = range(3)
UNSUPPORTED, INVALIDATED, IMPLICIT = 900, 901, 906


def status_of(call):
    try:
        call()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return error.status
    return 0


def during_capture(driver, call, *, captures=GLOBAL, thread=GLOBAL, here=False, blocking=False):
    """The status of the call, and that of the capture's end."""

    def attempt():
        mode = ctypes.c_int(thread)
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        status = status_of(lambda: call(stream))
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        return status

    (stream := cupy.cuda.Stream(non_blocking=not blocking)).begin_capture(captures)
    with ThreadPoolExecutor(1) as pool:
        status = attempt() if here else pool.submit(attempt).result()
    return status, status_of(stream.end_capture)


@pytest.mark.parametrize("here", [False, True])
@pytest.mark.parametrize("thread", range(3))
@pytest.mark.parametrize("captures", range(3))
def test_the_modes_decide_about_an_unsafe_call(driver, captures, thread, here):
    event = cupy.cuda.Event()
    forbidden = RELAXED not in (captures, thread) if here else captures == thread == GLOBAL
    found = during_capture(
        driver, lambda _: event.synchronize(), captures=captures, thread=thread, here=here
    )
    assert found == ((UNSUPPORTED, INVALIDATED) if forbidden else (0, 0))


@pytest.mark.parametrize(
    ("call", "blocking", "status"),
    [
        (lambda _: cupy.cuda.runtime.deviceSynchronize(), False, UNSUPPORTED),
        (lambda stream: stream.synchronize(), False, UNSUPPORTED),
        (lambda _: cupy.cuda.Stream.null.synchronize(), True, IMPLICIT),
        (lambda _: cupy.cuda.Stream.null.synchronize(), False, 0),
    ],
)
def test_no_mode_allows_a_wait_for_what_is_captured(driver, call, blocking, status):
    found = during_capture(driver, call, thread=RELAXED, blocking=blocking)
    assert found == (status, INVALIDATED if status else 0)


def test_captured_work_runs_only_when_its_graph_does(zeros, contents):
    out, stream = zeros(2), cupy.cuda.Stream()
    stream.begin_capture()
    out.data.memset_async(7, 2, stream)
    graph = stream.end_capture()
    stream.synchronize()
    assert contents(out) == bytes(2)
    graph.launch(stream)
    stream.synchronize()
    assert contents(out) == b"\7\7"


def test_only_copies_of_pageable_memory_count_as_such(zeros):
    out, pinned = zeros(512), np.frombuffer(cupy.cuda.alloc_pinned_memory(512), "u1")
    pageable, link = simgpu.pageable_bytes(), simgpu.link_bytes()
    out.set(pinned), out.copy(), out[:5].get(), out[:7].set(np.ones(7, "u1"))
    assert (simgpu.pageable_bytes() - pageable, simgpu.link_bytes() - link) == (12, 524)


def batch(driver, to, source, count=1, nbytes=1, order=1, first=0):
    words, stream = ctypes.c_size_t * count, cupy.cuda.Stream()
    lists = (words(*[value] * count) for value in (to, source, nbytes))
    attributes, firsts = (ctypes.c_int * 6)(order), (ctypes.c_size_t * 1)(first)
    sizes = ctypes.c_size_t(count), attributes, firsts, ctypes.c_size_t(1)
    status = driver.cuMemcpyBatchAsync_v2(*lists, *sizes, ctypes.c_void_p(stream.ptr))
    stream.synchronize()
    return status


def test_a_batch_is_checked(driver, zeros):
    out, pinned = zeros(1), cupy.cuda.alloc_pinned_memory(1)
    ends = driver, out.data.ptr, pinned.ptr
    simgpu.largest_batch()
    assert (batch(*ends, count=3), simgpu.largest_batch(), simgpu.largest_batch()) == (0, 3, 0)
    assert [batch(*ends, **bad) for bad in ({"order": 0}, {"first": 1}, {"nbytes": 0})] == [1] * 3
    assert batch(*ends, count=60_000) == 700
    simgpu.host_pointers(False)
    assert batch(*ends) == 700


def test_between_gpus_only_the_peer_call_copies(driver, zeros, contents):
    runtime, out = cupy.cuda.runtime, zeros(1)
    with cupy.cuda.Device(1):
        source = cupy.asarray(np.ones(1, "u1"))
        runtime.deviceSynchronize()
    to, of = out.data.ptr, source.data.ptr
    assert driver.cuMemcpyAsync(*map(ctypes.c_size_t, (to, of, 1, 0))) == 1
    runtime.memcpyPeerAsync(to, 0, of, 1, 1, 0)
    runtime.deviceSynchronize()
    assert contents(out) == b"\1"
