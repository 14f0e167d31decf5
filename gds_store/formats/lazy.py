"""An array that stays in its file, and reads what is indexed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gds_store.extras import need
from gds_store.formats.arrays.catalog import ArrayEntry
from gds_store.formats.arrays.destinations import ArrayFactory, Destination, destination_of
from gds_store.formats.arrays.index import Picks
from gds_store.formats.arrays.into import fill, read_into
from gds_store.formats.arrays.pieces import (
    Labels,
    Pieces,
    chunks_of,
    no_labels,
    reads_of,
    undecoded,
)
from gds_store.formats.arrays.read import Read, carry_out
from gds_store.formats.arrays.selection import Selection, select
from gds_store.memory import devices
from gds_store.memory.allocators import Array, normalize
from gds_store.memory.dtypes import DType


class ArraySource(NamedTuple):
    """What a lazy array reads, and into whose arrays. `LazyArray(*source)` makes one of it.

    Attributes:
        framework: None means NumPy's or CuPy's arrays, whatever the store's default is.
    """

    entry: ArrayEntry | Pieces
    device: str
    framework: str | None

    @property
    def dtype(self) -> DType:
        dtype = self.entry.stored.dtype
        # `isnative` overlooks a record's fields that are arrays.
        return dtype if dtype.isnative and not dtype.names else dtype.newbyteorder("=")

    def on(self, device: str, framework: str | None) -> LazyArray:
        """The same version, giving other arrays."""
        return LazyArray(self.entry, device, framework)

    def undecoded(self) -> tuple[float, str]:
        """The share of its stored bytes that would reach a GPU as they are, and why."""
        return undecoded(self.entry)

    def read(self, index: Any, *, outer: bool = False) -> Array:
        """With `outer`, each index array picks along its own axis."""
        entry, stored = self.entry, self.entry.stored
        factory = ArrayFactory(self.device, self.framework)
        kind = factory.kind(stored._replace(dtype=self.dtype))
        terms = index if isinstance(index, tuple) else (index,)
        # Both kinds of index mean the same by integers and slices, and this is the quicker.
        outer = outer or (isinstance(entry, Pieces) and {*map(type, terms)} <= {int, slice})
        picks = Picks.outer(stored.shape, index) if outer else None
        selection = picks.selection(stored) if picks else select(stored, index)
        if kind.dtype.hasobject:
            array = np.empty(selection.shape, kind.dtype)
            dest = Destination(array.reshape(-1), kind.dtype)
        else:
            is_all = index is ...
            dest = (
                factory.empty_for(stored, kind) if is_all else factory.empty(kind, selection.shape)
            )
        if picks and selection.nbytes:
            reads = reads_of(entry, picks, dest)
        else:
            reads = self._reads(index, selection, dest)
        carry_out(reads)
        if not kind.dtype.hasobject:
            array = factory.finish(dest, kind, selection.shape)
        is_item = factory.is_numpy and not array.shape and not any(term is ... for term in terms)
        return array[()] if is_item else array

    def read_into(self, index: Any, out: Array) -> None:
        """Fill an array that has `dtype`, and the shape of what the index selects."""
        if self.dtype.hasobject:
            raise TypeError("items of varying length can only be read by indexing, into NumPy")
        if isinstance(self.entry, ArrayEntry):
            fill([read_into(self.entry, index, out)])
        else:
            dest = destination_of(out, self.dtype)
            fill(self._reads(index, select(self.entry.stored, index), dest))

    def _reads(self, index: Any, selection: Selection, dest: Destination) -> list[Read]:
        if isinstance(entry := self.entry, ArrayEntry):
            return [Read(entry, selection, dest)]
        return entry.reads(Picks.of(entry.stored.shape, index), dest) if selection.nbytes else []


class _Outer:
    def __init__(self, source: ArraySource) -> None:
        self._source = source

    def __getitem__(self, index: Any) -> Array:
        return self._source.read(index, outer=True)


class LazyArray:
    """One version of an array in a file. Indexing it as in NumPy reads a new array.

    It is thread-safe and picklable, and needs no closing. Once the file has been replaced,
    indexing raises `Changed`. Zarr's chunks are each read as they are at the time.
    """

    def __init__(
        self,
        entry: ArrayEntry | Pieces,
        device: str,
        framework: str | None,
        labels: Callable[[], Labels] = no_labels,
    ) -> None:
        self._read_labels = labels
        self.source = ArraySource(entry, *normalize(device, framework))
        devices.check(device)
        # For "auto" the host stands in: CUDA must not start here, as the caller may yet fork.
        ArrayFactory("cpu", framework).kind(entry.stored)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.entry.stored.shape

    @property
    def dtype(self) -> DType:
        """In NumPy's terms whatever the framework, and in this machine's byte order."""
        return self.source.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """How many items it has. Without this `numpy.size` would read them all."""
        return math.prod(self.shape)

    @property
    def chunks(self) -> tuple[int, ...] | None:
        """The shape of the chunks in which it is stored, if it is. In a shard, the inner ones."""
        return chunks_of(self.source.entry)

    @property
    def attrs(self) -> dict[str, Any]:
        """Its attributes in Zarr, HDF5 or NetCDF, but for those that `mask_and_scale` has used."""
        return self._labels.attrs

    @property
    def dims(self) -> tuple[str | None, ...] | None:
        """The names of its axes, if the file has any."""
        return self._labels.dims

    @functools.cached_property
    def _labels(self) -> Labels:
        return self._read_labels()

    @property
    def oindex(self) -> _Outer:
        """Indexing in which each array picks along its own axis, as `numpy.ix_` has it."""
        return _Outer(self.source)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array without axes has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<lazy array {self.source.entry.file.path!r} of {self.dtype}{list(self.shape)}>"

    def __getitem__(self, index: Any) -> Array:
        return self.source.read(index)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        """Without this NumPy would read it row by row."""
        if copy is False:
            raise ValueError("a lazy array cannot become a NumPy array without being read")
        return np.asarray(self.source.on("cpu", None)[...], dtype)

    def to_dask(self, chunks: Any = "auto") -> Any:
        """A `dask.array` for any scheduler, whose tasks read its chunks. Nothing is read here.

        The chunks are CuPy's if indexing reads into a GPU here, and otherwise NumPy's, whatever
        the framework. `chunks` is as for `dask.array.from_array`; "auto" follows those stored.
        """
        device = self.source.device
        if device == "auto":
            device = "cuda" if devices.resolve(device) else "cpu"
        return dask_array(self.source.on(device, None), chunks, device)


def dask_array(array: Any, chunks: Any, device: str) -> Any:
    """A `dask.array` of whatever is sliced as a lazy array is, into arrays on that device."""
    need("dask.array", "to_dask", "dask")
    from gds_store.formats.arrays.dask_arrays import as_dask

    return as_dask(array, chunks, on_gpu=device != "cpu")
