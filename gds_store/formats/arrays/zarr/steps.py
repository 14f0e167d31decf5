"""Zarr's codecs as the steps of an encoding, where we have proved them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gds_store.formats.arrays.zarr.metadata import Document
from gds_store.formats.chunks.encoding import (
    Blosc,
    Crc32c,
    Deflate,
    Encoding,
    Fletcher32,
    Lz4,
    Shuffle,
    Step,
    Zstd,
    proved,
)

_PLAIN_KINDS = "biufcmMSU"


class Codec(NamedTuple):
    name: str
    options: dict[str, Any]


def codecs_of(array: Any) -> list[Codec]:
    """In the order in which the writer took them. Zarr has filled in their defaults."""
    if array.metadata.zarr_format == 3:
        return listed([codec.to_dict() for codec in array.metadata.codecs])
    configs = [codec.get_config() for codec in (*array.filters, *array.compressors)]
    return [Codec(f"numcodecs.{config['id']}", config) for config in configs]


def listed(documents: list[Document]) -> list[Codec]:
    return [Codec(each["name"], each.get("configuration") or {}) for each in documents]


def step_of(codec: Codec) -> Step | None:
    name, options = codec
    if name == "crc32c":  # numcodecs' has an option for where it lies.
        return Crc32c()
    match name.removeprefix("numcodecs."):
        case "zstd":
            return Zstd(bool(options.get("checksum")))
        case "blosc":
            return Blosc(str(options.get("cname", "lz4")))
        case "gzip":
            return Deflate("gzip")
        case "zlib":
            return Deflate("zlib")
        case "lz4":
            return Lz4("numcodecs")
        case "shuffle" if type(width := options.get("elementsize", 4)) is int and width > 0:
            return Shuffle(width)
        case "fletcher32":
            return Fletcher32()
    return None


def encoding_of(array: Any, shape: tuple[int, ...], codecs: list[Codec]) -> Encoding | str:
    """Of chunks of this shape with these codecs, or else why Zarr has to decode them."""
    dtype, order, rest = array.dtype, list(range(len(shape))), [*codecs]
    if dtype.kind not in _PLAIN_KINDS or not dtype.itemsize:
        return f"its items are {dtype}"
    why = f"it has the codecs {[codec.name for codec in codecs]}"
    if array.metadata.zarr_format == 2:
        order = order[:: -1 if array.metadata.order == "F" else 1]
    else:
        while rest[0].name == "transpose":
            order = [order[axis] for axis in rest.pop(0).options["order"]]
        if (serializer := rest.pop(0)).name != "bytes":
            return why
        dtype = dtype.newbyteorder(">" if serializer.options.get("endian") == "big" else "<")
    if (steps := proved([*map(step_of, rest)])) is None:
        return why
    fill = array.metadata.fill_value
    item = np.zeros((), dtype) if fill is None else np.array(fill, dtype)
    if fill is None and dtype.kind in "mM":
        item[...] = dtype.type("NaT")
    return Encoding(steps, dtype, shape, tuple(order), item.tobytes())
