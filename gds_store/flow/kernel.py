"""Kernels: the functions from batch to batch that `map_gpu` runs on each kind of processor."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from gds_store.flow.contract import function_name
from gds_store.flow.offload.cuda_c import CudaFunction
from gds_store.memory.dtypes import DType, numpy_dtype

Function: TypeAlias = Callable[..., Any]


class Kernel:
    """A function from batch to batch, for GPUs, for CPU workers, or for both.

    A batch is items of one shape stacked on a new first axis; items that are tuples give one
    argument for each member. A function returns an array, or a tuple of them, with one row for
    each item. It may work in place and return its argument, but must not write to a result once it
    has returned it. It is called on several threads at once, and may be called again for an item.

    Args:
        gpu: Gets CuPy arrays, with their GPU and a stream of its own current.
        cpu: Gets NumPy arrays.
    """

    __slots__ = ("_cpu", "_gpu")

    def __init__(self, gpu: Function | None = None, cpu: Function | None = None) -> None:
        if gpu is None and cpu is None:
            raise TypeError("a Kernel needs a function: gpu=, cpu= or both")
        for kind, function in (("gpu", gpu), ("cpu", cpu)):
            if function is not None and not callable(function):
                raise TypeError(f"{kind} must be a function, not {type(function).__name__}")
        self._gpu, self._cpu = gpu, cpu

    @classmethod
    def from_cuda(
        cls, source: str, name: str, out_dtype: Any = None, cpu: Function | None = None
    ) -> Kernel:
        """A kernel in CUDA C: `__global__ void name(const A* a, ..., Out* out, long long n)`.

        It is launched with at least one thread for each of the `n` elements of the batch's first
        argument, whose shape `out` has. It is compiled when a process first runs it.

        Args:
            out_dtype: By default that of the first argument.
            cpu: The same in NumPy. Its results are given the same dtype.
        """
        dtype = None if out_dtype is None else numpy_dtype(out_dtype)
        kernel = cls(CudaFunction(source, name, dtype), cpu)
        if cpu is not None:
            kernel._cpu = functools.partial(_as_dtype, cpu, dtype)
        return kernel

    @property
    def gpu(self) -> Function | None:
        return self._gpu

    @property
    def cpu(self) -> Function | None:
        return self._cpu

    def __repr__(self) -> str:
        kinds = [kind for kind in ("gpu", "cpu") if getattr(self, kind) is not None]
        return f"<Kernel {name_of(self)} for {' and '.join(kinds)}>"

    def __reduce__(self) -> tuple[Function, tuple[bytes]]:
        import cloudpickle

        return _unpickle, (cloudpickle.dumps((self._gpu, self._cpu)),)


def as_kernel(kernel: Kernel | Function) -> Kernel:
    """A bare function serves both kinds of processor."""
    if isinstance(kernel, Kernel):
        return kernel
    if not callable(kernel):
        raise TypeError(f"kernel must be a Kernel or a function, not {type(kernel).__name__}")
    return Kernel(kernel, kernel)


def name_of(kernel: Kernel) -> str:
    return function_name(kernel.cpu if kernel.gpu is None else kernel.gpu)


def function_for(kernel: Kernel, device: str, *, is_gpu: bool) -> Function:
    if (function := kernel.gpu if is_gpu else kernel.cpu) is None:
        kind = "GPU" if is_gpu else "CPU"
        raise ValueError(f"the kernel {name_of(kernel)} has no {kind} function for {device!r}")
    return function


def _unpickle(functions: bytes) -> Kernel:
    return Kernel(*pickle.loads(functions))


def _as_dtype(function: Function, dtype: DType | None, *arguments: Any) -> Any:
    result = np.asarray(function(*arguments))
    if dtype is not None:
        return result.astype(dtype, copy=False)
    # Nobody asked for this dtype, so fractions must not vanish into it.
    return result.astype(arguments[0].dtype, casting="same_kind", copy=False)
