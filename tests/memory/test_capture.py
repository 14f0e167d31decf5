"""A graph that one thread captures survives all that the library does on others."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest

import gds_store as gs
from gds_store.memory import rings
from tests.memory.jobs import JOBS, VALUES, check
from tests.memory.test_streams import Interface


@contextmanager
def capturing(cupy, *, non_blocking=True):
    """In the global mode, as `torch.cuda.graph` does. The graph must work afterwards."""
    stream, out = cupy.cuda.Stream(non_blocking=non_blocking), cupy.empty(4, "u1")
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    try:
        out.data.memset_async(7, 4, stream)
        yield stream
    finally:
        graph = stream.end_capture()
    graph.launch(stream)
    stream.synchronize()
    assert out.tolist() == [7] * 4


def beside_a_capture(cupy, work):
    cupy.cuda.runtime.deviceSynchronize()
    cupy.get_default_memory_pool().free_all_blocks()  # So that memory is allocated and pinned too.
    with rings.using(rings.DEFAULTS), ThreadPoolExecutor(1) as pool, capturing(cupy):
        return pool.submit(work).result()


@pytest.mark.parametrize("name", JOBS)
def test_no_job_spoils_a_capture(cupy, tmp_path, name):
    work = JOBS[name](gs.Store(tmp_path, gds="never"), cupy.asarray(VALUES))
    check(beside_a_capture(cupy, work))


def test_nor_does_cufile(working_cufile, cupy, tmp_path):
    check(beside_a_capture(cupy, JOBS["read"](gs.Store(tmp_path, gds="require"), None)))


@pytest.mark.parametrize("wait", [True, False])
def test_nor_does_an_array_that_names_no_stream(cupy, tmp_path, wait):
    (store := gs.Store(tmp_path)).write("raw", VALUES)
    out = Interface(cupy.empty_like(VALUES), stream=None)
    read = partial(store.read_into, "raw", out, wait=wait)
    beside_a_capture(cupy, read if wait else lambda: read().result())
    check([out.array])


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("non_blocking", [True, False])
def test_a_stream_that_cannot_be_waited_for_is_refused(cupy, tmp_path, non_blocking, wait):
    store, out = gs.Store(tmp_path), cupy.empty(1)
    with capturing(cupy, non_blocking=non_blocking) as stream:  # noqa: SIM117
        with pytest.raises(gs.DeviceError, match="being captured"):
            store.write("raw", out, stream=stream if non_blocking else None, wait=wait)


def test_the_callers_own_mode_is_left_as_it_was(simgpu, cupy, tmp_path):
    def read_and_allocate():
        store.read("raw")
        return cupy.cuda.Memory(1)

    (store := gs.Store(tmp_path)).write("raw", b"x")
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="CaptureInvalidated"):
        beside_a_capture(cupy, read_and_allocate)
