"""Tied weights, and other arrays that share memory: transposes, and views of a fused one."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Container, Hashable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gds_store.memory.allocators import Array
from gds_store.memory.borrow import is_instance
from gds_store.ranges import Int64s, cluster_starts, group_overlapping


class _Stretch(NamedTuple):
    """The addresses around an array's items. If it is `dense` they leave no gap."""

    start: int
    end: int
    dense: bool
    name: str


def identity(array: Array) -> Hashable:
    """A key that is the same for arrays that are views of the same items."""
    address, strides = _address_and_strides(array)
    return (address, strides, array.shape, array.dtype) if address else id(array)


def stand_ins(arrays: Mapping[str, Array], stored: Container[str]) -> dict[str, str]:
    """For each name that is not stored, a stored one whose array holds all of its items."""
    if not (absent := {name: array for name, array in arrays.items() if name not in stored}):
        return {}
    present = {name: array for name, array in arrays.items() if name in stored}
    twins = {identity(array): name for name, array in present.items()}
    dense = [stretch for stretch in _stretches(present) if stretch.dense]
    furthest: list[tuple[int, str]] = list(accumulate(((s.end, s.name) for s in dense), max))
    found = {}
    for stretch in _stretches(absent):
        before = bisect_right(dense, stretch.start, key=lambda s: s.start)
        if before and furthest[before - 1][0] >= stretch.end:
            found[stretch.name] = furthest[before - 1][1]
    tied = {name: twins.get(identity(array)) for name, array in absent.items()}
    return found | {name: twin for name, twin in tied.items() if twin is not None}


def overlapping(arrays: Mapping[str, Array]) -> list[list[str]]:
    """Groups of names whose arrays may share items."""
    groups = group_overlapping((s.start, s.end, s.name) for s in _stretches(arrays))
    return [names for names in groups if len(names) > 1]


def apart(starts: Int64s, ends: Int64s, others: Mapping[str, Array]) -> NDArray[np.bool_]:
    """Whether each range of addresses overlaps neither another of them nor one of the `others`."""
    more = np.array([stretch[:2] for stretch in _stretches(others)], np.int64).reshape(-1, 2)
    lows, highs = np.append(starts, more[:, 0]), np.append(ends, more[:, 1])
    order = lows.argsort()
    firsts = cluster_starts(lows[order], highs[order])
    alone = np.empty(len(order), bool)
    alone[order] = firsts & np.append(firsts[1:], True)
    return alone[: len(starts)]


def _stretches(arrays: Mapping[str, Array]) -> list[_Stretch]:
    """By address. The host and all GPUs share one space of them."""
    found = []
    for name, array in arrays.items():
        address, strides = _address_and_strides(array)
        if address and (count := math.prod(array.shape)):
            steps = [(n - 1) * step for n, step in zip(array.shape, strides, strict=True)]
            start = address + sum(step for step in steps if step < 0)
            nbytes = sum(map(abs, steps)) + array.itemsize
            found.append(_Stretch(start, start + nbytes, nbytes == count * array.itemsize, name))
    return sorted(found)


def _address_and_strides(array: Any) -> tuple[int, tuple[int, ...]]:
    """The address of its first item, or 0 if that is not known; and its strides in bytes."""
    if isinstance(array, np.ndarray):
        return array.ctypes.data, array.strides
    if is_instance(array, "cupy", "ndarray"):
        return array.data.ptr, array.strides
    if is_instance(array, "torch", "Tensor") and str(array.layout) == "torch.strided":
        return array.data_ptr(), tuple(step * array.itemsize for step in array.stride())
    return 0, ()
