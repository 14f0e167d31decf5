"""Arrays that are not contiguous, as the memory that holds their items."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gds_store.memory import cuda, host
from gds_store.memory.arrays import is_contiguous
from gds_store.memory.borrow import borrow, is_instance
from gds_store.memory.regions import Memory, joined

# Each run is a copy of its own.
MAX_RUNS = 1 << 16


def bounding_buffer(array: Any, item_bytes: int) -> tuple[Any, tuple[int, ...], int]:
    """A contiguous array around its items, their strides in bytes, and where the first lies.

    Raises:
        ValueError: Its items share their memory.
    """
    is_torch = is_instance(array, "torch", "Tensor")
    strides = tuple(n * item_bytes for n in array.stride()) if is_torch else array.strides
    nbytes = item_bytes
    for step, length in sorted(zip(map(abs, strides), array.shape, strict=True)):
        if length > 1 and not step:
            raise ValueError("it is broadcast, so its items share their memory")
        nbytes += (length - 1) * step
    start = sum((1 - n) * step for n, step in zip(array.shape, strides, strict=True) if step < 0)
    if is_torch:
        flat = array.detach().as_strided([nbytes // item_bytes], [1])
    elif is_instance(array, "cupy", "ndarray"):
        flat = cuda.load().cupy.ndarray(nbytes, np.uint8, array.data - start)
    else:
        array = np.asarray(array)
        flat = host.view_at(array.ctypes.data - start, nbytes, array)
        flat = flat if array.flags.writeable else flat.toreadonly()
    return flat, strides, start


class Items(NamedTuple):
    """An array's items in memory that is one view. The start and the strides count bytes."""

    memory: Memory
    start: int
    strides: Sequence[int]


def copy_items(source: Items, target: Items, shape: Sequence[int], item_bytes: int) -> None:
    """Copy within the host or within one GPU. On return any stream may use the target."""
    source.memory.wait()
    target.memory.wait()
    if not (gpu := target.memory.gpu):
        to, of = (
            np.ndarray(shape, f"V{item_bytes}", _view(memory), start, strides)
            for memory, start, strides in (target, source)
        )
        to[...] = of
        return
    cupy = gpu.cuda.cupy
    with gpu.current():
        # As bytes, because CuPy has no kernels for some dtypes.
        to, of = (
            cupy.ndarray(
                (*shape, item_bytes), "u1", cupy.asarray(_view(memory)).data + start, (*strides, 1)
            )
            for memory, start, strides in (target, source)
        )
        to[...] = of
        gpu.fence(cupy.cuda.get_current_stream()).wait()


def _view(memory: Memory) -> Any:
    return memory.regions[0].views[0]


def borrow_items(arrays: Sequence[Any]) -> Memory:
    """As `borrow`, to be written: the items of each array in C order, wherever they lie.

    Raises:
        ValueError: One has too many runs, or cannot be written.
    """
    if all(map(is_contiguous, arrays)):
        return borrow(arrays, writable=True)
    return joined([_items(array) for array in arrays])


def _items(array: Any) -> Memory:
    if is_contiguous(array):
        return borrow(array, writable=True)
    run_bytes = array.itemsize
    flat, strides, start = bounding_buffer(array, run_bytes)
    axes = [(n, step) for n, step in zip(array.shape, strides, strict=True) if n > 1]
    while axes and axes[-1][1] == run_bytes:
        run_bytes *= axes.pop()[0]
    if (runs := math.prod(n for n, _ in axes)) > MAX_RUNS:
        raise ValueError(
            f"out lies in {runs} separate runs of {run_bytes} bytes, and at most {MAX_RUNS} can "
            "be filled; get a new array, and assign that"
        )
    starts = np.array([start])
    for length, step in axes:
        starts = np.add.outer(starts, step * np.arange(length)).reshape(-1)
    return borrow(flat, writable=True).stretches(starts.tolist(), run_bytes)
