"""The look-up of an array in a Zarr folder, which is an array itself or a group."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from gds_store.errors import PermissionDenied, StoreError, Unsupported
from gds_store.formats.arrays import cf
from gds_store.formats.arrays.pieces import Labels, Variable
from gds_store.formats.arrays.zarr import metadata
from gds_store.formats.arrays.zarr.layout import Folder, ZarrLayout
from gds_store.formats.arrays.zarr.metadata import (
    ARRAY,
    ATTRIBUTES,
    CONSOLIDATED,
    GROUP,
    NODE,
    Document,
)
from gds_store.formats.chunks.array import Chunked
from gds_store.formats.headers import checked_shape, listed
from gds_store.paths import to_key
from gds_store.runtime.workers import for_each, io_depth
from gds_store.store import Store

_MAX_DEPTH = 32  # of groups, as a link may lead to one above it


def is_zarr(store: Store, path: str) -> bool:
    """For a path that may well be something else, whose own errors say more than any here."""
    heads: list[bytes] = []

    def look(name: str) -> None:
        with suppress(StoreError):
            heads.append(
                store.files_only().read_bytes(posixpath.join(path, name), 0, 64, clamp=True)
            )

    for_each(look, (NODE, ARRAY, GROUP), 3 if store.remote else 1)
    return any(head.lstrip().startswith(b"{") for head in heads)


def open_zarr(
    store: Store, path: str, name: str | None, mask_and_scale: bool, decode: str
) -> Variable | None:
    """None if the path is no Zarr folder.

    An array's own metadata decides, as a consolidated copy may be out of date.
    """
    store, root = store.snapshot(), to_key(path)
    steps = [step for step in (name or "").split("/") if step not in ("", ".")]
    folder = posixpath.join(root, *steps)
    texts = {} if ".." in steps else _texts(store, folder, NODE, ARRAY, ATTRIBUTES)
    if document := metadata.array_in(texts):
        return described(store, folder, document, mask_and_scale, decode, texts)
    if (names := names_in(store, root)) is None:
        return None
    if not names and metadata.array_in(_texts(store, root, NODE, ARRAY)):
        raise KeyError(f"{path!r} is an array itself, so leave out name={name!r}")
    if name is not None:
        raise KeyError(f"{path!r} lacks an array {name!r}; it has {listed(names)}")
    if len(names) != 1:
        raise ValueError(f"name must say which array to open; the group has {listed(names)}")
    return open_zarr(store, path, names[0], mask_and_scale, decode)


def described(
    store: Store,
    folder: str,
    document: Document,
    mask_and_scale: bool,
    decode: str,
    texts: dict[str, bytes] | None = None,
    watched: Sequence[str] = (),
) -> Variable:
    """The array that has this metadata, with Zarr 2's under "attributes". Nothing is read.

    `watched` are the attributes that the caller applies. If one changes, a read raises `Changed`.
    """
    layout = ZarrLayout(document, cf.ATTRIBUTES if mask_and_scale else watched, texts or {})
    shape = checked_shape(layout.array.shape, layout.encoding.dtype.itemsize)
    file = Folder(store.files_only().scoped(layout.meaning), to_key(folder))
    source = Chunked(file, shape, layout, decode)
    attrs, dims = metadata.labels_of(layout.array)
    used = {key: attrs[key] for key in cf.ATTRIBUTES if key in attrs and mask_and_scale}
    for key in cf.applied(source.stored.dtype, used):
        del attrs[key]
    given = {key: value for key, value in used.items() if value is not None}
    decoding = cf.decoding_of(source.stored.dtype, given)
    labels = partial(Labels, attrs, dims)
    return Variable(cf.Decoded(source, decoding) if decoding else source, labels)


def names_in(store: Store, folder: str) -> list[str] | None:
    """Those of the arrays in and below a group; none for an array. None if it is neither."""
    texts = _texts(store, folder, NODE, ARRAY, GROUP, CONSOLIDATED)
    if not texts:
        return None
    if metadata.array_in(texts):
        return []
    with suppress(Unsupported, PermissionDenied):
        return sorted(_listed(store, folder, 0))
    # A web server has no listing, and a bucket may refuse one.
    with suppress(AttributeError, KeyError, TypeError):
        if NODE in texts:
            members = metadata.parse(texts[NODE], NODE)["consolidated_metadata"]["metadata"]
            return sorted(name for name, each in members.items() if each["node_type"] == "array")
        keys = metadata.parse(texts[CONSOLIDATED], CONSOLIDATED)["metadata"]
        return sorted(posixpath.dirname(key) for key in keys if key.endswith(f"/{ARRAY}"))
    return []


def _listed(store: Store, group: str, depth: int) -> list[str]:
    folders = [entry.path for entry in store.list(group) if entry.metadata.is_dir]
    names: list[str] = []

    def visit(folder: str) -> None:
        name, texts = posixpath.basename(folder), _texts(store, folder, NODE, ARRAY, GROUP)
        if metadata.array_in(texts):
            names.append(name)
        elif texts and depth < _MAX_DEPTH:
            names.extend([f"{name}/{below}" for below in _listed(store, folder, depth + 1)])

    for_each(visit, folders, min(len(folders), io_depth()) if store.remote else 1)
    return names


def _texts(store: Store, folder: str, *names: str) -> dict[str, bytes]:
    """Without the right to list, a bucket answers "denied" for what is missing."""
    texts: dict[str, bytes] = {}
    denied = [PermissionDenied] if store.remote else []

    def read(name: str) -> None:
        store.revalidate(posixpath.join(folder, name))
        with suppress(*denied):
            texts.update(metadata.read_texts(store.files_only(), folder, [name]))

    for_each(read, names, len(names) if store.remote else 1)
    return texts
