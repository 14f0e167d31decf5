"""What of a file would reach a GPU undecoded, by the decisions that a read of all of it takes.

It reads only metadata, and needs no GPU: it answers as for a machine that has one, with nvCOMP.
"""

from __future__ import annotations

import math
import posixpath
import re
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from gds_store.errors import (
    GdsUnavailable,
    NotFound,
    PermissionDenied,
    Unsupported,
)
from gds_store.formats.arrays import classic
from gds_store.formats.arrays.catalog import ArrayEntry, Catalog, with_catalog
from gds_store.formats.arrays.destinations import has_dtype
from gds_store.formats.arrays.hdf5 import dataset, links
from gds_store.formats.arrays.hdf5.reader import Source, root_of
from gds_store.formats.arrays.pieces import PLAIN, Pieces, undecoded
from gds_store.formats.arrays.read import why_staged
from gds_store.formats.arrays.selection import select
from gds_store.formats.arrays.zarr import metadata
from gds_store.formats.arrays.zarr.open import is_zarr, names_in, open_zarr
from gds_store.formats.chunks.cut import counts_of
from gds_store.formats.headers import netcdf, pytorch, tar
from gds_store.formats.headers.detection import format_of, is_json
from gds_store.formats.tables.query import Query
from gds_store.memory.dtypes import DType
from gds_store.paths import to_key
from gds_store.runtime.workers import for_each, io_depth
from gds_store.store import Store
from gds_store.store.handle import Handle
from gds_store.store.patterns import Patterns

MOST_LISTED = 500  # objects of one Zarr array

_is_table = re.compile(rb"PAR1|ARROW1|\xff{4}").match
_is_document = re.compile(r"(^|/)(zarr\.json|\.z[a-z]+)$").search
_is_tar_name = re.compile(r"\.(tar(\.\w+)?|tgz|tbz2?|txz)$").search


class Portion(NamedTuple):
    """An array or a column, with the bytes that it takes in storage, and the reason for its way."""

    name: str
    nbytes: int
    is_undecoded: bool
    why: str


class Contents(NamedTuple):
    """A file's format and its data. Headers do not count, as no read sends them to a GPU."""

    format: str
    portions: list[Portion]


def contents_of(store: Store, path: str, decode: str = "auto") -> Contents | None:
    """Of a file, a Zarr folder or a model's folder. None if it is nothing that we parse.

    Raises:
        FormatError: It is damaged.
        ImportError: The library that owns its format is absent.
    """
    if is_zarr(store, path):
        return Contents("Zarr", _of_zarr(store, path, decode))
    try:
        found = with_catalog(
            "examine",
            store,
            path,
            _of_catalog,
            lasting=True,
            otherwise=lambda file: _of_other(file, decode),
        )
    except NotFound as error:
        if error.path == path:
            return None
        raise
    return found if found.format else None


def _of_other(file: Handle, decode: str) -> Contents | None:
    """None leaves it to the catalog."""
    if netcdf.is_classic(file.head):
        variables = netcdf.read_header(file.read, file.size).variables.values()
        portions = [
            _portion(each.name, each.stored.nbytes, classic.variable_of(file, each, True).source)
            for each in variables
        ]
        return Contents("classic NetCDF", portions)
    if _is_table(file.head):
        return _of_table(file)
    if file.head[257:262] == b"ustar" or _is_tar_name(file.path):
        return Contents("tar", [Portion("", file.size, False, tar.ON_HOST)])
    if (start := dataset.start_of(file)) is not None:
        return _of_hdf5(file, start, decode)
    is_index = is_json(file.head) and re.search(r"\.index(\.\w+)?\.json$", file.path)
    return None if is_index or pytorch.is_legacy(file) else Contents("", [])


def _portion(name: str, nbytes: int, source: ArrayEntry | Pieces) -> Portion:
    if why := _not_for_gpu(source.stored.dtype):
        return Portion(name, nbytes, False, why)
    share, why = undecoded(source)
    return Portion(name, nbytes, share == 1, why)


def _not_for_gpu(dtype: DType) -> str | None:
    return (
        None
        if has_dtype(None, dtype)
        else "a GPU has no array of such items, so they stay on the host"
    )


def _of_catalog(catalog: Catalog) -> Contents:
    """As `load` reads it."""
    catalog.complete()
    names, portions = list(catalog.names), []
    for name, entry in zip(names, catalog.entries(names), strict=True):
        stored = entry.stored
        why = _not_for_gpu(stored.dtype) or why_staged(
            entry, select(stored, ...) if stored.strides else None
        )
        portions.append(Portion(name, stored.nbytes, not why, why or PLAIN))
    kinds = {"npy": ".npy", "zip": ".npz"}
    kind = "PyTorch" if catalog.may_share else kinds.get(format_of(catalog.file.head) or "")
    kind = "a distributed checkpoint" if catalog.is_distributed else kind
    return Contents(kind or "safetensors", portions)


def _of_hdf5(file: Handle, start: int, decode: str) -> Contents:
    portions = []
    with root_of(Source(file, start), "the HDF5 file is truncated or damaged") as root:
        for name in links.names(root):
            if isinstance(found := links.find(root, name), links.Found):
                nbytes = found.dataset.id.get_storage_size()
                try:
                    source = dataset.variable_of(file, start, root, found, True, decode).source
                except Unsupported as error:
                    portions.append(Portion(name, nbytes, False, f"it is not read: {error.cause}"))
                else:
                    portions.append(_portion(name, nbytes, source))
        return Contents("NetCDF-4" if "_NCProperties" in root.attrs else "HDF5", portions)


def _of_zarr(store: Store, path: str, decode: str) -> list[Portion]:
    portions: dict[str, Portion] = {}

    def examine(name: str) -> None:
        try:
            variable = open_zarr(store, path, name or None, True, decode)
        except Unsupported as error:
            nbytes = _chunk_bytes(store, posixpath.join(path, name), 0)
            portions[name] = Portion(name, nbytes, False, f"it is not read: {error.cause}")
            return
        if variable:
            nbytes = _chunk_bytes(store, posixpath.join(path, name), variable.source.stored.nbytes)
            portions[name] = _portion(name, nbytes, variable.source)

    names = names_in(store, to_key(path)) or [""]
    if names == [""] and not _document(store, path):
        cause = "no array was found in this group of Zarr"
        raise Unsupported(cause, fix="If its store has no listing, give the folder of an array.")
    for_each(examine, names, min(len(names), io_depth()))
    return [portions[name] for name in sorted(portions)]


def _document(store: Store, folder: str) -> metadata.Document | None:
    return metadata.array_in(metadata.read_texts(store, folder, [metadata.NODE, metadata.ARRAY]))


def _chunk_bytes(store: Store, folder: str, otherwise: int) -> int:
    """An array may have millions of objects, so the first few stand for the others."""
    # A web server has no listing, and a bucket may refuse one.
    with suppress(Unsupported, PermissionDenied):
        entries = store.list(folder, recursive=True)
        files = (e for e in entries if not (e.metadata.is_dir or _is_document(e.path)))
        sizes = [entry.metadata.size for entry in islice(files, MOST_LISTED)]
        if len(sizes) < MOST_LISTED or not (document := _document(store, folder)):
            return sum(sizes)
        array = metadata.array_of(document)
        count = math.prod(counts_of(array.shape, array.shards or array.chunks))
        return sum(sizes) * count // len(sizes)
    return otherwise


def _of_table(file: Handle) -> Contents:
    """Each column's first batch is read under gds="require", which refuses before it decodes."""
    query = Query.checked(None, None, None, None)
    from gds_store.formats.tables.pieces import InFile
    from gds_store.formats.tables.scan import Scan

    store: Any = file.store.variant(gds="require")
    scan = Scan(Patterns.of((store, file.path)), query, on_gpu=True)
    portions, staged = [], {}
    for name in scan.types if scan.units else ():
        unit = scan.units[0]
        try:
            (piece,) = scan.read(unit._replace(groups=unit.groups[:1]), [name])
        except GdsUnavailable as error:
            staged[name] = error.cause.removesuffix(", so cuFile cannot read it")
            continue
        if isinstance(column := piece.columns.get(name), InFile):
            portions.append(Portion(name, scan.rows * column.row_bytes, True, PLAIN))
    # pyarrow does not tell what each of the others takes.
    rest = file.size - sum(portion.nbytes for portion in portions)
    for number, (name, why) in enumerate(staged.items()):
        portions.append(Portion(name, (rest + number) // len(staged), False, why))
    return Contents("Parquet" if file.head.startswith(b"PAR1") else "Arrow", portions)
