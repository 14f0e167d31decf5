"""An array that stays in its file, and reads what is indexed."""

from __future__ import annotations

import copy
from typing import Any, Literal

import numpy as np

from gds_store.errors import Unsupported
from gds_store.formats.catalog import Catalog, Entry, with_catalog
from gds_store.formats.filling import fill, read_into
from gds_store.formats.gathering import Read, carry_out
from gds_store.formats.headers import listed
from gds_store.formats.places import Maker
from gds_store.formats.selection import select
from gds_store.memory import devices
from gds_store.memory.allocators import Array, spelt
from gds_store.memory.dtypes import DType
from gds_store.store import Store
from gds_store.store.locations import Location, locate, naming


def open_array(
    url: Location,
    *,
    name: str | None = None,
    device: str | None = None,
    framework: Literal["torch", "jax"] | None = None,
) -> LazyArray:
    """Open a .npy file, a stored member of a .npz file, or a tensor of a safetensors model.

    `name` may be left out where there is only one. The rest is as for `load`.

    Raises:
        KeyError: There is no array of that name.
        Unsupported: The member is compressed.
    """
    store, path = locate(url)
    store = copy.copy(store)  # Like an open file, the array outlives the store's `close`.
    settings = store.settings
    with naming(url):
        entry = with_catalog(
            "open_array", store, path, lambda found: _entry(found, name), lasting=True
        )
    device = settings.device if device is None else device
    return LazyArray(entry, device, framework or settings.framework)


def _entry(catalog: Catalog, name: str | None) -> Entry:
    if catalog.is_array and name is not None:
        raise KeyError(f"a .npy file holds one array, which has no name such as {name!r}")
    names = list(catalog.names) if name is None else [name]
    if len(names) != 1:
        raise ValueError(f"name must say which array to open; the file has {listed(names)}")
    catalog.require(names)
    (entry,) = catalog.entries(names)
    if entry.compressed:
        raise Unsupported(
            f"member {names[0]!r} is compressed, so it cannot be read in parts",
            fix="Use load, or save it with numpy.savez.",
        )
    return entry


class LazyArray:
    """One version of an array in a file. Indexing it as in NumPy reads a new array.

    It is thread-safe and picklable, and needs no closing. Once the file has been replaced,
    indexing raises `Changed`.
    """

    def __init__(self, entry: Entry, device: str, framework: str | None) -> None:
        self._entry = entry
        self._device, self._framework = spelt(device, framework)
        devices.check(device)
        # For "auto" the host stands in: CUDA must not start here, as the caller may yet fork.
        Maker("cpu", framework).kind(entry.stored)

    @property
    def _store(self) -> Store:
        return self._entry.file.store

    @property
    def _path(self) -> str:
        return self._entry.file.path

    @property
    def shape(self) -> tuple[int, ...]:
        return self._entry.stored.shape

    @property
    def dtype(self) -> DType:
        """In NumPy's terms whatever the framework, and in this machine's byte order."""
        dtype = self._entry.stored.dtype
        return dtype if dtype.isnative else dtype.newbyteorder("=")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array without axes has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<lazy array {self._path!r} of {self.dtype}{list(self.shape)}>"

    def __getitem__(self, index: Any) -> Array:
        maker, selection = Maker(self._device, self._framework), select(self._entry.stored, index)
        kind = maker.kind(self._entry.stored._replace(dtype=self.dtype))
        whole = self._entry.stored if index is ... else None
        place = maker.empty_for(whole, kind) if whole else maker.empty(kind, selection.shape)
        carry_out([Read(self._entry, selection, place)])
        array = maker.finish(place, kind, selection.shape)
        terms = index if isinstance(index, tuple) else (index,)
        is_item = maker.is_numpy and not array.shape and not any(term is ... for term in terms)
        return array[()] if is_item else array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        """Without this NumPy would read it row by row."""
        if copy is False:
            raise ValueError("a lazy array cannot become a NumPy array without being read")
        return np.asarray(self._on("cpu", None)[...], dtype)

    def to_dask(self, chunks: Any = "auto") -> Any:
        """A `dask.array` for any scheduler, whose tasks read its chunks. Nothing is read here.

        The chunks are CuPy's if indexing reads into a GPU here, and otherwise NumPy's, whatever
        the framework. `chunks` is as for `dask.array.from_array`.
        """
        from gds_store.formats.dask_arrays import as_dask

        device = self._device
        if device == "auto":
            device = "cuda" if devices.resolve(device) else "cpu"
        return as_dask(self._on(device, None), chunks)

    def _read_into(self, index: Any, out: Array) -> None:
        """Fill an array that has `dtype`, and the shape of what the index selects."""
        fill([read_into(self._entry, index, out)])

    def _on(self, device: str, framework: str | None) -> LazyArray:
        """The same version, giving other arrays. Here no framework means NumPy's or CuPy's."""
        return LazyArray(self._entry, device, framework)
