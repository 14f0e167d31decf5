"""This machine's processors: the CPU's cores as one, and each GPU."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import numpy as np

from gds_store import system
from gds_store.errors import DeviceError, DeviceFull
from gds_store.flow.contract import QUEUE_BYTES
from gds_store.flow.kernel import Function, Kernel, function_for, name_of
from gds_store.flow.offload.batch import Batch, Column, each, shaped
from gds_store.flow.offload.mappings import Keys, call
from gds_store.flow.offload.processor import Outcome, Processor, Timings
from gds_store.memory import devices, pytorch
from gds_store.memory.allocators import NUMPY, Array, brought
from gds_store.memory.arrays import contiguous, device_of, layout_of, plain
from gds_store.memory.blocks import BlockPool
from gds_store.memory.borrow import is_instance
from gds_store.memory.cuda import Gpu
from gds_store.memory.pools import DevicePool
from gds_store.runtime import workers
from gds_store.runtime.pool import Task, ThreadPool


def local_processor(kernel: Kernel, device: str = "auto") -> Processor:
    """The kernel on a device. "auto" is the current GPU if both it and the kernel have the means.

    Raises:
        DeviceError: The GPU is missing, and nothing else will do.
        ValueError: The kernel has no function for the device.
    """
    if device == "auto" and kernel.gpu is None:
        device = "cpu"
    elif device == "auto" and kernel.cpu is None:
        try:
            device = "cuda"
            devices.check(device)
        except DeviceError as error:
            cause = f"the kernel {name_of(kernel)} has no CPU function, and {error.cause}"
            raise DeviceError(cause, fix="Give the Kernel a cpu= function.") from error
    gpu = devices.resolve(device)
    function = function_for(kernel, device, is_gpu=gpu is not None)
    return GpuProcessor(function, gpu) if gpu else CpuProcessor(function)


class CpuProcessor(Processor):
    """The CPU's cores. Each computes a batch, while further batches are stacked or read."""

    name = memory = "cpu"

    def __init__(self, function: Function) -> None:
        self._function = function
        # Many more threads wait for storage. Were they to take turns at computing, malloc would
        # keep the function's freed arrays in an arena for each.
        self._cores = ThreadPool("gds-flow", cores := system.cores())
        self.depth = cores + 1
        # A result that lies in its batch's block keeps the block from being used again.
        self._blocks = BlockPool(QUEUE_BYTES, spare_blocks=2 * self.depth)

    def run(self, batch: Batch) -> Outcome:
        began = perf_counter()
        arguments = [self._load(column) for column in batch.columns]
        loading = perf_counter() - began
        compute = partial(workers.Scope().run, partial(self._compute, batch.keys, arguments))
        results, computing = self._cores.run(Task(compute)).result()
        return Outcome(results, _timings(batch, loading, computing, 0.0))

    def _load(self, column: Column) -> Array:
        layout = column.stacked
        column.stack_into(argument := shaped(self._blocks.take(layout.nbytes), layout))
        return argument

    def _compute(self, keys: Keys | None, arguments: list[Array]) -> tuple[Any, float]:
        began, count = perf_counter(), len(arguments[0])
        results = _checked(call(self._function, keys, arguments), count, _on_host)
        return each(results, lambda result: _detached(result, arguments)), perf_counter() - began

    def close(self) -> None:
        self._cores.close()
        self._blocks.clear()


class _Lane:
    """A stream, and a pool for the arguments of its batches. Use it with its GPU current."""

    def __init__(self, gpu: Gpu) -> None:
        self._cupy = cupy = gpu.cuda.cupy
        self._gpu, self._pool = gpu, DevicePool(gpu.cuda)
        handle = gpu.take_stream()
        protocol = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
        self.stream = cupy.cuda.Stream.from_external(protocol)

    def wait(self) -> None:
        self._gpu.fence(self.stream).wait()

    def load(self, column: Column) -> Array:
        # The pool hands out the last batch's buffer.
        dtype, shape = column.stacked
        out = self._cupy.ndarray(shape, dtype, self._pool.malloc(self._gpu, column.stacked.nbytes))
        column.stack_into(out)
        return out

    def close(self) -> None:
        self._pool.blocks.trim()
        self._cupy.get_default_memory_pool().free_all_blocks(self.stream)
        self._gpu.give_back_stream(self.stream.ptr)


class GpuProcessor(Processor):
    """One GPU. Each batch in flight has a stream, so uploads, kernels and downloads overlap."""

    depth = 3

    def __init__(self, function: Function, gpu: Gpu) -> None:
        self.name = self.memory = f"cuda:{gpu.index}"
        self._function = function
        self._gpu = gpu
        self._spare: list[_Lane] = []
        # Whatever the function closes over may still be in the making there.
        self._fences = gpu.current_fences()

    def run(self, batch: Batch) -> Outcome:
        with self._gpu.current():
            try:
                lane = self._spare.pop()
            except IndexError:
                for fence in self._fences:
                    fence.wait()
                lane = _Lane(self._gpu)
            try:
                with lane.stream:
                    return self._run_with_pytorch(batch, lane)
            except Exception as error:
                if isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
                    raise DeviceFull(f"PyTorch is out of memory ({error})") from error
                raise
            finally:
                try:
                    lane.wait()
                finally:
                    self._spare.append(lane)

    def _run_with_pytorch(self, batch: Batch, lane: _Lane) -> Outcome:
        """The lane's stream is PyTorch's too, or its operations would race with CuPy's and ours."""
        shared = partial(pytorch.on_handle, lane.stream.ptr, self._gpu.index)
        if (block := shared()) is None:
            outcome = self._run(batch, lane)
            if pytorch.current_index() is None or (block := shared()) is None:
                return outcome
            # PyTorch was imported meanwhile, and has used the GPU. If the function did that, its
            # operations were in no order with CuPy's, so it runs again.
            self._gpu.fence(0).wait()
        with block:
            return self._run(batch, lane)

    def _run(self, batch: Batch, lane: _Lane) -> Outcome:
        began = perf_counter()
        arguments = [lane.load(column) for column in batch.columns]
        loaded = perf_counter()
        workers.check_cancelled()
        results = _checked(call(self._function, batch.keys, arguments), len(batch), self._adopt)
        lane.wait()
        computed = perf_counter()
        if batch.home == "cpu":
            results = each(results, partial(brought, NUMPY))
        timings = _timings(batch, loaded - began, computed - loaded, perf_counter() - computed)
        return Outcome(results, timings)

    def _adopt(self, result: Any) -> Array:
        return contiguous(result) if is_instance(result, "cupy", "ndarray") else plain(result)

    def close(self) -> None:
        while self._spare:
            with self._gpu.current():
                self._spare.pop().close()


def _on_host(result: Any) -> Array:
    if isinstance(result, np.ndarray):
        return np.asarray(result, order="C")
    if device_of(result) != "cpu":
        raise TypeError("the kernel's CPU function returned an array on a GPU")
    return plain(result)


def _checked(returned: Any, count: int, adopt: Callable[[Any], Array]) -> Any:
    """What a function returned, as contiguous arrays with a row for each item."""

    def check(result: Any) -> Array:
        if isinstance(result, list) and all(map(np.isscalar, result)):
            result = np.asarray(result)
        if not hasattr(result, "shape"):
            raise TypeError(f"the kernel must return arrays, not {type(result).__name__}")
        if not len(result.shape) or result.shape[0] != count:
            got = f"{result.shape[0]} results" if len(result.shape) else "a single number"
            raise ValueError(
                f"the kernel returned {got} for a batch of {count}. Axis 0 holds the items, "
                "so keep it: write sum(axis=1), not sum()"
            )
        if layout_of(result).dtype.hasobject:
            raise TypeError("the kernel returned Python objects, not numbers")
        return adopt(result)

    if isinstance(returned, tuple) and not returned:
        raise ValueError("the kernel returned an empty tuple or mapping")
    return each(returned, check)


def _detached(result: Array, arguments: list[Array]) -> Array:
    """A copy of a result that would keep a much larger argument alive."""
    larger = (argument for argument in arguments if argument.nbytes > 2 * result.nbytes)
    return result.copy() if any(np.may_share_memory(result, a) for a in larger) else result


def _timings(batch: Batch, loading: float, computing: float, unloading: float) -> Timings:
    if batch.in_storage:
        return Timings(loading, unloading, computing)
    return Timings(0.0, loading + unloading, computing)
