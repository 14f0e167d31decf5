"""A local HDF5 dataset whose data lies in other files: a virtual one, or one with external storage.

Only by their names does h5py find those files. It gives fill values for one that it cannot open,
so each is found and opened here first.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from gds_store.errors import Changed, FormatError, NotFound, Unsupported
from gds_store.formats.arrays.hdf5 import links
from gds_store.formats.arrays.hdf5.reader import H5pyReader, Source, import_h5py, root_of
from gds_store.formats.save.permissions import local_path
from gds_store.services.metadata import Version
from gds_store.store.handle import Handle

_FIX = "Open those, as a list if they follow one another."


class ByName(H5pyReader):
    """A reader of boxes of such a dataset, from files of the same store that are unchanged."""

    def __init__(self, file: Handle, path: bytes) -> None:
        super().__init__(0, path, [], None)
        if (main := local_path(file.store, file.path)) is None:
            raise Unsupported("its data lies in other files, and they are not local", fix=_FIX)
        self._main = os.path.abspath(main)
        self._folder = os.path.abspath(local_path(file.store, "") or "")
        self._versions = {self._main: _version(self._main)}
        self._datasets: set[tuple[str, str]] = set()
        self._gather(self._main, os.fsdecode(path), 0)

    @contextmanager
    def opened(
        self, file: Handle, chunks: Mapping[int, Any]
    ) -> Iterator[Callable[[tuple[slice, ...]], Any]]:
        # h5py's own reads are no transfers, so this one tells the route and its reason.
        file.read_into(bytearray(1))
        with self._with_filters(file), self.dataset(file) as dataset:
            yield lambda box: self._read(dataset, box)

    @contextmanager
    def dataset(self, file: Handle) -> Iterator[Any]:
        h5py = import_h5py()
        try:
            cause = "h5py cannot read the data"
            with root_of(Source(file, 0), cause, self._main) as root, ExitStack() as held:
                for name in {holder for holder, _ in self._datasets}:
                    held.enter_context(h5py.File(name))
                access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
                access.set_efile_prefix(b"${ORIGIN}")  # and not the working directory
                yield h5py.Dataset(h5py.h5d.open(root.id, self.path, access))
        finally:
            for name, version in self._versions.items():
                if _version(name) != version:
                    raise Changed("it was replaced or deleted after its header was read", path=name)

    def _gather(self, holder: str, name: str, depth: int) -> None:
        """Notes the files and the filters that this dataset needs."""
        if depth > links.MAX_LINKS:
            raise FormatError(f"its data lies behind more than {links.MAX_LINKS} links")
        if (holder, name) in self._datasets:
            return
        with import_h5py().File(holder) as root:
            if (found := links.find(root, name)) is None:
                raise FormatError(f"a part of the data is missing: {name!r}", path=holder)
            if isinstance(found, links.Elsewhere):
                sources = {(found.file, found.name)}
            else:
                sources = links.sources_of(found.dataset)
                plist = found.dataset.id.get_create_plist()
                codes = (plist.get_filter(i)[0] for i in range(plist.get_nfilters()))
                self._filters = sorted({*self._filters, *codes})
                for raw, *_ in found.dataset.external or ():
                    if depth and not os.path.isabs(raw):  # HDF5 looks in the working directory.
                        cause = f"its data lies in other files, of which {raw!r} has no sure place"
                        raise Unsupported(cause, fix=_FIX)
                    self._note(os.path.join(os.path.dirname(holder), raw))
        for other, source in sorted(sources):
            if "%" in other + source:
                raise Unsupported("its data lies in other files, named by a pattern", fix=_FIX)
            # As HDF5 does, for a folder that has been moved.
            other = os.path.basename(other) if _is_gone(other) else other
            path = holder if other == "." else os.path.join(os.path.dirname(holder), other)
            self._gather(self._note(path), source, depth + 1)
        self._datasets.add((holder, name))

    def _note(self, path: str) -> str:
        """A file's contents never lead out of its store."""
        if os.path.commonpath([self._folder, os.path.normpath(path)]) != self._folder:
            cause = f"its data lies in other files, and {path!r} is outside the store"
            raise Unsupported(cause, fix="Give (store, path), with a store that holds them all.")
        if self._versions.setdefault(path, _version(path)) is None:
            raise NotFound("a part of the data lies in this file, which is missing", path=path)
        return path


def _is_gone(name: str) -> bool:
    return os.path.isabs(name) and not os.path.exists(name)


def _version(path: str) -> Version | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return Version(status.st_size, f"{status.st_ino}-{status.st_mtime_ns}")
