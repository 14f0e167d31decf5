"""Threads of a flow work on the caller's GPU, in order with the caller's stream."""

import threading

import numpy as np
import pytest

import gds_store as gs
from gds_store.flow.contract import Operator
from tests.support import MIB, noise, optional, python


class DrawsOnAThread(Operator):
    name = "draws_on_a_thread"

    def run(self, items, run):
        drawn = []
        thread = threading.Thread(target=drawn.extend, args=[items])
        thread.start(), thread.join()
        yield from drawn


@pytest.mark.parametrize("workers", [1, 2])
def test_functions_see_the_callers_gpu_and_stream(cupy, two_gpus, tmp_path, workers):
    (tmp_path / "f").write_bytes(bytes(4))

    def look(chunk):
        return chunk.device.id, cupy.cuda.Device().id, cupy.cuda.get_current_stream().ptr

    flow = gs.Flow.from_chunks(tmp_path / "f", chunk_bytes=1).map(look, workers=workers)
    with cupy.cuda.Device(1), cupy.cuda.Stream(non_blocking=True) as stream:
        assert flow._then(DrawsOnAThread()).collect() == [(1, 1, stream.ptr)] * 4
    assert flow.collect() == [(0, 0, cupy.cuda.get_current_stream().ptr)] * 4


@pytest.mark.parametrize("per_thread", [False, True])
def test_workers_are_ordered_with_a_lagging_stream(cupy, simgpu, per_thread):
    def produce():
        for n in range(6):
            array = cupy.empty(64, "u1")
            array.data.memset_async(n, 64, cupy.cuda.get_current_stream())
            yield array

    simgpu.delay(5000)
    with cupy.cuda.Stream.ptds if per_thread else cupy.cuda.Stream(non_blocking=True):
        flow = gs.Flow.from_iter(produce()).map(lambda array: array.copy(), workers=3)
        assert [set(array.get().tolist()) for array in flow] == [{n} for n in range(6)]


def test_a_freed_chunk_is_not_refilled_while_the_stream_still_reads_it(cupy, simgpu, tmp_path):
    (tmp_path / "f").write_bytes(payload := noise(12 * MIB))
    flow = gs.Flow.from_chunks((gs.Store(tmp_path, threads=1), "f"), chunk_bytes=MIB)
    simgpu.delay(3000)
    with cupy.cuda.Stream(non_blocking=True):
        copies = flow.map(lambda chunk: chunk.copy()).collect()
        assert np.concatenate([copy.get() for copy in copies]).tobytes() == payload


def test_no_context_is_made_on_another_gpu(simgpu, tmp_path):
    code = """
        import sys, cupy, simgpu, gds_store as gs
        gs.Flow.from_iter(range(4)).map(abs, workers=2).collect()
        print(simgpu.active_devices())
        cupy.cuda.Device(1).use()
        flow = gs.Flow.from_chunks(sys.argv[1], chunk_bytes=1)
        flow.map(lambda chunk: chunk.copy(), workers=2).write(sys.argv[1])
        print(simgpu.active_devices())
    """
    (tmp_path / "f").write_bytes(b"1234")
    assert python(code, tmp_path / "f").splitlines() == ["set()", "{1}"]


def test_a_thread_whose_first_use_of_cuda_was_a_read_can_launch_kernels(cupy, tmp_path):
    def compute():
        array = gs.Store(tmp_path).read("f")
        results.append(cupy.ElementwiseKernel("T x", "T y", "y = x + 7")(array).tolist())

    (tmp_path / "f").write_bytes(bytes(2))
    results = []
    (thread := threading.Thread(target=compute)).start()
    thread.join()
    assert results == [[7, 7]]


def test_a_kernel_sees_what_the_callers_stream_is_still_making(cupy, simgpu):
    offset = cupy.zeros(1, "u1")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        previous = simgpu.delay(300_000)
        offset.data.memset_async(7, 1, stream)
        simgpu.delay(previous)
        flow = gs.Flow.from_iter([np.uint8(0)]).map_gpu(lambda _: offset.copy(), devices=["cuda"])
        assert flow.collect() == [7]


def test_a_kernel_may_import_pytorch_while_other_batches_run(cupy):
    optional("torch")
    code = """
        import gds_store as gs

        def kernel(batch):
            import torch
            return batch

        flow = gs.Flow.from_iter(range(12))
        print(sum(flow.map_gpu(kernel, devices=["cuda"], batching=gs.batching.Single())))
    """
    assert python(code) == "66"
