"""The documents that describe a Zarr array, and what Zarr makes of them."""

from __future__ import annotations

import base64
import json
import posixpath
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gds_store.errors import FormatError, Unsupported
from gds_store.extras import need
from gds_store.formats.arrays.pieces import Labels
from gds_store.formats.chunks.batch import ABSENT
from gds_store.runtime.workers import for_each
from gds_store.store.base import StoreBase

NODE, ARRAY, ATTRIBUTES = "zarr.json", ".zarray", ".zattrs"
GROUP, CONSOLIDATED = ".zgroup", ".zmetadata"

_DIMENSIONS = "_ARRAY_DIMENSIONS"  # where xarray keeps them in Zarr 2

Document = dict[str, Any]


def import_zarr() -> Any:
    return need("zarr", "reading Zarr", "zarr")


def read_texts(store: StoreBase, folder: str, names: Sequence[str]) -> dict[str, bytes]:
    """Those of them that exist, in one round trip."""
    found = {}

    def read(name: str) -> None:
        with suppress(*ABSENT):
            found[name] = store.read_bytes(posixpath.join(folder, name))

    for_each(read, names, len(names) if store.remote else 1)
    return found


def parse(text: bytes, name: str) -> Document:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"Zarr's {name} is not valid JSON ({error})") from error
    if not isinstance(document, dict):
        raise FormatError(f"Zarr's {name} is not a JSON object")
    return document


def array_in(texts: dict[str, bytes]) -> Document | None:
    """The metadata with the attributes, if these are an array's. As in Zarr, version 3 wins."""
    if NODE in texts:
        document = parse(texts[NODE], NODE)
        return document if document.get("node_type") == "array" else None
    if ARRAY not in texts:
        return None
    attributes = parse(texts.get(ATTRIBUTES, b"{}"), ATTRIBUTES)
    return parse(texts[ARRAY], ARRAY) | {"attributes": attributes}


def array_of(document: Document, chunks: dict[str, Any] | None = None) -> Any:
    """Zarr's array with this metadata, on a store in memory that has these chunks."""
    zarr = import_zarr()
    if _names_pickle([document.get(key) for key in ("compressor", "filters", "codecs")]):
        raise Unsupported(
            "its chunks are pickles, which can run any code", fix="Read it with Zarr."
        )
    store = zarr.storage.MemoryStore({} if chunks is None else chunks, read_only=True)
    theirs, numcodecs = zarr.errors.UnknownCodecError, sys.modules["numcodecs"]
    try:
        array = zarr.Array.from_dict(zarr.storage.StorePath(store), dict(document))
        if 0 in array.chunks and array.size:
            raise ValueError("its chunks are empty")
    except (ImportError, NotImplementedError, theirs, numcodecs.errors.UnknownCodecError) as error:
        raise Unsupported(f"Zarr cannot give its chunks ({error})") from error
    except Exception as error:  # Zarr checks little, so anything may be raised.
        cause = f"Zarr cannot read its metadata ({type(error).__name__}: {str(error)[:200]})"
        raise FormatError(cause) from error
    return array


def _names_pickle(value: Any) -> bool:
    if isinstance(value, dict):
        names = value.get("id"), value.get("name")
        return "pickle" in names or "numcodecs.pickle" in names or _names_pickle([*value.values()])
    return isinstance(value, list | tuple) and any(map(_names_pickle, value))


def labels_of(array: Any) -> Labels:
    """As xarray reads them, with `_FillValue` as a number."""
    attrs, fill = dict(array.attrs), array.metadata.fill_value
    if array.metadata.zarr_format == 3:
        with suppress(KeyError, TypeError, ValueError, struct.error):
            attrs["_FillValue"] = _fill_value(attrs["_FillValue"], array.dtype)
        return Labels(attrs, array.metadata.dimension_names or (None if array.ndim else ()))
    if not isinstance(dims := attrs.pop(_DIMENSIONS, None), list | tuple):
        return Labels(attrs, None if array.ndim else ())
    # Only in xarray's arrays does the fill value mean "missing". Zarr's own is 0 by default.
    if fill is not None:
        attrs["_FillValue"] = fill
    return Labels(attrs, tuple(dims))


def _fill_value(value: Any, dtype: np.dtype[Any]) -> Any:
    """JSON has no NaN, so xarray writes a float as the Base64 of its eight bytes."""
    if dtype.kind == "c":
        return complex(*(_fill_value(part, np.dtype("f8")) for part in value))
    if dtype.kind == "f":
        return struct.unpack("<d", base64.standard_b64decode(value))[0]
    return int(value) if dtype.kind in "iu" else value
