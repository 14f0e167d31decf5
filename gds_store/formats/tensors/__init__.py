"""A model that stays in its files, as a mapping of lazy arrays."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, Literal, Self

from gds_store import checks
from gds_store.formats.arrays.catalog import ArrayEntry, Catalog, with_catalog
from gds_store.formats.arrays.destinations import ArrayFactory
from gds_store.formats.arrays.selection import select as selection_of
from gds_store.formats.headers.nested import value_of
from gds_store.formats.lazy import ArraySource, LazyArray
from gds_store.formats.tensors.allocate import is_tiny, read_tensors
from gds_store.formats.tensors.load import Select, choice_of, indices_of
from gds_store.formats.tensors.runs import plain_sizes
from gds_store.formats.tensors.shared_storage import read_tied_tensors
from gds_store.memory import devices
from gds_store.memory.allocators import Array, normalize
from gds_store.memory.caller import Caller
from gds_store.runtime.ahead import Ahead
from gds_store.runtime.workers import io_depth
from gds_store.store.handle import Handle
from gds_store.store.locations import Location, locate, naming
from gds_store.store.raw_file import RawFile
from gds_store.store.read_ahead import ReadAhead

_BATCHES = 4  # under way at once, in `iterate`


def open_tensors(
    url: Location, *, device: str | None = None, framework: Literal["torch", "jax"] | None = None
) -> Tensors:
    """Open one version of a model, or of any file of named arrays. Only its headers are read.

    The arguments and the errors are those of `load`.
    """
    store, path = locate(url)
    settings = store.settings
    options = normalize(
        settings.device if device is None else device, framework or settings.framework
    )
    devices.check(options[0])
    with naming(url):
        work = partial(Tensors, *options)
        return with_catalog("open_tensors", store, path, work, lasting=True, keep=True)


class Tensors(Mapping[str, LazyArray]):
    """Lazy arrays by name, in the order of the file. It is thread-safe.

    Until `close` it holds the files open, up to 32 local ones, and so reads them even if they are
    replaced. Afterwards its arrays are like those of `open_array`.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, device: str, framework: str | None, catalog: Catalog) -> None:
        if catalog.is_array:
            raise TypeError("the file holds one array, which has no name; use open_array")
        self._catalog, self._device, self._framework = catalog, device, framework
        catalog.complete()
        self.entries = dict(zip(catalog.names, catalog.entries(list(catalog.names)), strict=True))
        self.file = catalog.file
        self._on_host: ArrayFactory | None = None
        self._tiny: RawFile | None = None
        self._is_open = True

    @property
    def metadata(self) -> dict[str, Any]:
        """The text in the headers of safetensors, or PyTorch's entries that are no tensors."""
        return {name: value_of(entry) for name, entry in self._catalog.metadata.items()}

    @property
    def files(self) -> set[Handle]:
        """Those that hold its tensors."""
        return {file for entry in self.entries.values() for file in entry.files}

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __getitem__(self, name: str) -> LazyArray:
        if name not in self.entries:
            self._catalog.require([name])
        return _Tensor(ArraySource(self.entries[name], self._device, self._framework), self._whole)

    def __repr__(self) -> str:
        return f"<{len(self)} lazy tensors of {self.file.path!r}>"

    def iterate(
        self, select: Select | None = None, *, ahead_bytes: int = 128 << 20
    ) -> Generator[tuple[str, Array], None, None]:
        """Each name and its array, read ahead of the loop. `select` is as for `load`.

        It holds at most `ahead_bytes` of arrays that it has yet to give, or else a single one.
        """
        indices = indices_of(self._catalog, choice_of(select), self.entries)
        self._catalog.require(indices)
        return self._ahead_of(indices, checks.positive("ahead_bytes", ahead_bytes))

    def close(self) -> None:
        self._is_open, self._tiny = False, None
        self._catalog.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ahead_of(
        self, indices: dict[str, Any], ahead_bytes: int
    ) -> Generator[tuple[str, Array], None, None]:
        coming = deque(batches(self.entries, indices, ahead_bytes // _BATCHES))
        factory = self._factory()
        read_all = read_tied_tensors if self._catalog.may_share else read_tensors

        def read(batch: tuple[list[str], int]) -> dict[str, Array]:
            wanted = {name: indices[name] for name in batch[0]}
            return read_all(factory, wanted, [self.entries[name] for name in wanted])

        ahead = Ahead(read, lambda batch: batch[1], Caller(), threads=io_depth())

        def top_up(room_bytes: int, least: int) -> None:
            while coming and (len(ahead) < least or ahead.held_bytes + coming[0][1] <= room_bytes):
                ahead.put(coming.popleft())

        sizes = [nbytes for _, nbytes in coming]
        with closing(ahead):
            top_up(ahead_bytes, 1)
            for nbytes in sizes:
                *names, last = arrays = ahead.take()
                top_up(ahead_bytes - nbytes, 0)
                yield from ((name, arrays.pop(name)) for name in names)
                top_up(ahead_bytes, 1)
                yield last, arrays.pop(last)

    def _factory(self) -> ArrayFactory:
        """A GPU's is bound to the current stream, so only the host's can be kept."""
        if not (factory := self._on_host):
            factory = ArrayFactory(self._device, self._framework)
            self._on_host = factory if factory.can_copy else None
        return factory

    def _whole(self, entry: ArrayEntry) -> Array | None:
        """A tiny tensor, from a window that grows while they are asked for in the file's order."""
        if not (self._is_open and is_tiny(entry.stored, *plain_sizes([entry]))):
            return None
        if not (factory := self._factory()).can_copy:
            return None
        (handle, stored, _), file = entry, self._tiny
        if file is None or file.handle is not handle:
            file = self._tiny = RawFile(handle, ahead=ReadAhead(1, 4 << 20))
        return factory.copied(file.read_at(stored.offset, stored.nbytes, None), 0, stored)


def batches(
    entries: Mapping[str, ArrayEntry], indices: Mapping[str, Any], most_bytes: int
) -> Iterator[tuple[list[str], int]]:
    """The names of neighbours whose parts fit in so many bytes, or one alone, with their size."""
    names, total = list[str](), 0
    for name, index in indices.items():
        stored = entries[name].stored
        nbytes = (stored if index is ... else selection_of(stored, index)).nbytes
        if names and total + nbytes > most_bytes:
            yield names, total
            names, total = [], 0
        names.append(name)
        total += nbytes
    if names:
        yield names, total


def natural_key(name: str) -> list[int | str]:
    """A sort key by which layer 2 comes before layer 10."""
    words = re.split(r"([0-9]{1,20})", name)
    return [int(word) if position % 2 else word for position, word in enumerate(words)]


class _Tensor(LazyArray):
    """A lazy array of `Tensors`, which serves a whole tiny tensor from its read-ahead."""

    def __init__(self, source: ArraySource, whole: Callable[[Any], Array | None]) -> None:
        self.source, self._whole = source, whole

    def __getitem__(self, index: Any) -> Array:
        is_whole = index is ... or (type(index) is slice and index == slice(None))
        array = self._whole(self.source.entry) if is_whole else None
        return self.source.read(index) if array is None else array

    def __reduce__(self) -> Any:
        return LazyArray, tuple(self.source)
