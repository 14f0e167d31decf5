"""An array that stays in its file, and reads what is indexed."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gds_store.extras import need
from gds_store.formats.arrays.catalog import ArrayEntry
from gds_store.formats.arrays.chunked import Chunked
from gds_store.formats.arrays.destinations import ArrayFactory, Destination, destination_of
from gds_store.formats.arrays.index import Picks
from gds_store.formats.arrays.into import fill, read_into
from gds_store.formats.arrays.pieces import Pieces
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

    def read(self, index: Any) -> Array:
        entry, stored = self.entry, self.entry.stored
        factory, selection = ArrayFactory(self.device, self.framework), select(stored, index)
        kind = factory.kind(stored._replace(dtype=self.dtype))
        if isinstance(entry, Chunked) and kind.dtype.hasobject:
            array = np.empty(selection.shape, kind.dtype)
            if array.size:
                picks = Picks.of(stored.shape, index)
                entry.assemble(picks, array.reshape(picks.lengths))
        else:
            is_all = index is ...
            dest = (
                factory.empty_for(stored, kind) if is_all else factory.empty(kind, selection.shape)
            )
            carry_out(self._reads(index, selection, dest))
            array = factory.finish(dest, kind, selection.shape)
        terms = index if isinstance(index, tuple) else (index,)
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


class LazyArray:
    """One version of an array in a file. Indexing it as in NumPy reads a new array.

    It is thread-safe and picklable, and needs no closing. Once the file has been replaced,
    indexing raises `Changed`.
    """

    def __init__(self, entry: ArrayEntry | Pieces, device: str, framework: str | None) -> None:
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
        the framework. `chunks` is as for `dask.array.from_array`.
        """
        need("dask.array", "to_dask", "dask")
        from gds_store.formats.arrays.dask_arrays import as_dask

        device = self.source.device
        if device == "auto":
            device = "cuda" if devices.resolve(device) else "cpu"
        return as_dask(self.source.on(device, None), chunks)
