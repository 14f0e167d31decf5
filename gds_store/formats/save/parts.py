"""The arrays that make up a file, and their bytes in order, in bounded extra memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gds_store.errors import Operation
from gds_store.formats.save.permissions import Permissions, strictest
from gds_store.memory import sharded
from gds_store.memory.allocators import Array
from gds_store.memory.arrays import Layout, contiguous, device_of, is_contiguous, layout_of
from gds_store.memory.borrow import borrow, gathered, is_instance
from gds_store.memory.caller import Caller
from gds_store.memory.copies import copy
from gds_store.runtime.workers import for_each
from gds_store.store import Store
from gds_store.store.write_file import WriteFile

# How much is rearranged at a time, of arrays whose memory is not what the file holds.
SLAB_BYTES = 32 << 20
# How many files are uploaded at a time. One that is rearranged holds a slab meanwhile.
_UPLOADS, _REARRANGED_UPLOADS = 16, 4


class SavedPart(NamedTuple):
    """An array, and the layout in which its values are stored, in C order.

    Attributes:
        ready: Its memory holds those very bytes.
    """

    array: Array
    layout: Layout
    ready: bool


class Deferred(NamedTuple):
    """An array that is made only when its turn comes, on the thread that saves.

    Attributes:
        make: Gives arrays whose values follow one another in it.
    """

    dtype: Any
    shape: tuple[int, ...]
    make: Callable[[], Sequence[Array]]


def part_of(array: Any, *, little_endian: bool = False) -> SavedPart:
    """Raises `TypeError` or `ValueError` now for what could not be written later."""
    # The usual case at its shortest, for checkpoints of very many tensors.
    if type(array) is np.ndarray and array.dtype.kind in "biufc" and array.dtype.str[0] != ">":
        return SavedPart(array, Layout(array.dtype, array.shape), array.flags.c_contiguous)
    if sharded.is_sharded(array):
        sharded.shards_of(array)
        array = Deferred(array.dtype, array.shape, partial(_in_order, array))
    if isinstance(array, Deferred):
        return SavedPart(array, layout_of(array), ready=False)
    array = _unwrapped(array)
    dtype, shape = layout_of(array)
    stored = dtype.newbyteorder("<") if little_endian and dtype.str[0] == ">" else dtype
    if in_order := is_contiguous(array):
        borrow(array, writable=False)
    else:
        device_of(array)
    return SavedPart(array, Layout(stored, shape), in_order and stored is dtype)


def _in_order(array: Any) -> Sequence[Array]:
    return sharded.rows_of(array) or [gathered(array)]


def _unwrapped(array: Any) -> Array:
    if is_instance(array, "numpy.ma", "MaskedArray"):
        raise TypeError("a masked array would lose its mask; save its data and its mask")
    if isinstance(array, np.ndarray | np.generic | memoryview):
        return np.asarray(array)
    return array.detach() if is_instance(array, "torch", "Tensor") else array


def size_of(parts: Sequence[SavedPart]) -> int:
    """Their bytes in all."""
    return sum(part.layout.nbytes for part in parts)


def write(
    store: Store,
    path: str,
    parts: Sequence[SavedPart],
    permissions: Permissions | None = None,
    commit: Callable[[Callable[[], None]], None] | None = None,
) -> None:
    """Replace an object, whole and durably. `commit` is given the last step, which publishes it."""
    if all(part.ready for part in parts) and not (permissions or commit):
        store.write(path, [part.array for part in parts])
        return
    with Operation("open", path):
        # An upload that knows its size sends its last part with the others, not in the commit.
        file = WriteFile(store, path, "wb", nbytes=size_of(parts) if store.remote else None)
    with file:
        if permissions and (fd := file.descriptor()) is not None:
            permissions.give(fd)
        for run in runs(parts):
            file.write(run)
        if commit:
            file.flush()
            commit(file.close)


def write_files(
    store: Store, files: Mapping[str, Sequence[SavedPart]], permissions: Permissions | None
) -> None:
    """Write each path's parts. A remote store gets several files at a time."""
    are_deferred = (isinstance(part.array, Deferred) for parts in files.values() for part in parts)
    if not store.remote or len(files) < 2 or any(are_deferred):
        for path, parts in files.items():
            write(store, path, parts, permissions)
        return
    caller = Caller()

    def upload(path: str) -> None:
        with caller.adopted():
            write(store, path, files[path], permissions)

    are_ready = all(part.ready for parts in files.values() for part in parts)
    for_each(upload, files, min(len(files), _UPLOADS if are_ready else _REARRANGED_UPLOADS))


def write_arrays(store: Store, files: Mapping[str, Sequence[Array]], like: Sequence[str]) -> None:
    """Write each path's arrays in C order. The files are no more open than the files `like`."""
    parts = {path: [*map(part_of, arrays)] for path, arrays in files.items()}
    write_files(store, parts, strictest(store, like))


def runs(parts: Sequence[SavedPart]) -> Iterator[list[Array]]:
    """The bytes in order, as lists of contiguous arrays. Each list is emptied for the next."""
    run: list[Array] = []
    copied_bytes = 0
    for array, layout, ready in parts:
        if ready:
            run.append(array)
            continue
        is_deferred = isinstance(array, Deferred)
        for slab, nbytes in [(array, layout.nbytes)] if is_deferred else _slabs(array, layout):
            if copied_bytes and copied_bytes + nbytes > SLAB_BYTES:
                yield run
                run.clear()
                copied_bytes = 0
            run += (
                map(contiguous, slab.make()) if is_deferred else [_rearranged(slab, layout.dtype)]
            )
            copied_bytes += nbytes
    yield run


def _slabs(array: Array, layout: Layout) -> Iterator[tuple[Array, int]]:
    """Views that follow one another in C order, and their sizes."""
    if layout.nbytes <= SLAB_BYTES or not layout.shape:
        yield array, layout.nbytes
        return
    length, row = layout.shape[0], Layout(layout.dtype, layout.shape[1:])
    if step := SLAB_BYTES // row.nbytes:
        for start in range(0, length, step):
            yield array[start : start + step], min(step, length - start) * row.nbytes
    else:
        for index in range(length):
            yield from _slabs(array[index, ...], row)


def _rearranged(slab: Array, dtype: np.dtype[Any]) -> Array:
    if isinstance(slab, np.ndarray):
        return slab.astype(dtype, order="C")
    slab, layout = contiguous(slab), layout_of(slab)
    if layout.dtype == dtype:
        return slab
    swapped = np.empty(layout.shape, layout.dtype)
    copy(borrow(slab, writable=False), borrow(swapped, writable=True))
    return swapped.byteswap(inplace=True)
