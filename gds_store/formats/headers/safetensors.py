"""The safetensors format: its dtypes, its header, and the index of a sharded checkpoint."""

from __future__ import annotations

import codecs
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gds_store.errors import FormatError, InvalidPath, IsADirectory
from gds_store.formats.headers import Header, Stored, checked_shape, parse_json, quoted, truncated
from gds_store.paths import to_file_key

LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # as in the reference library; an index has the same limit
METADATA_KEY = "__metadata__"
INDEX_SUFFIX = ".index.json"

_NUMPY_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
_ML_DTYPES_NAMES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
_CODES = {name: code for code, name in (_NUMPY_NAMES | _ML_DTYPES_NAMES).items()}
# These stay packed, as kernels want them. The header's shape counts items, and ours bytes.
PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
TORCH_F4 = "float4_e2m1fn_x2"


def code_of(dtype: np.dtype[Any]) -> str:
    """The format's name for a dtype of either byte order. Its files are little-endian.

    Raises:
        TypeError: It has none.
    """
    if code := _CODES.get(dtype.name):
        return code
    raise TypeError(f"safetensors has no dtype {dtype}")


@functools.cache
def _dtype_of(code: str) -> np.dtype[Any]:
    if code in _NUMPY_NAMES:
        return np.dtype(_NUMPY_NAMES[code])
    if code in PACKED_BITS:
        return np.dtype(np.uint8)
    if code not in _ML_DTYPES_NAMES:
        raise FormatError(f"its dtype {quoted(code)} is unknown")
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, _ML_DTYPES_NAMES[code]))
    return dtype


def read_header(read: Callable[[int, int], bytes], file_bytes: int) -> Header:
    """Of a file that `format_of` knows as ours, given a way to `read(offset, nbytes)` it."""
    header_bytes = int.from_bytes(read(0, LENGTH_BYTES), "little")
    if (start := LENGTH_BYTES + header_bytes) > file_bytes:
        raise truncated("its header", start, file_bytes)
    text = read(LENGTH_BYTES, header_bytes)
    header = parse_json(text, "the header", functools.partial(_as_tensor, start, {}))
    metadata = header.pop(METADATA_KEY, None)
    if metadata is not None and not isinstance(metadata, dict):
        raise FormatError(f"the header's {METADATA_KEY} is not a JSON object")
    if metadata and not all(type(value) is str for value in metadata.values()):
        metadata = parse_json(text, "the header")[METADATA_KEY]  # Part may look like a tensor.
    for name, entry in header.items():
        if type(entry) is not Stored:
            try:
                header[name] = _tensor(entry, start)
            except FormatError as error:
                raise FormatError(f"tensor {quoted(name)}: {error.cause}") from None
    _check_tiling(header, start, file_bytes)
    return Header(header, metadata or {}, {})


def _as_tensor(start: int, checked: dict[str, tuple[Any, ...]], entry: dict[str, Any]) -> object:
    """The tensor that an object of the JSON describes, or else the object.

    A mixture of experts has tens of thousands of tensors, of few forms, and each form is checked
    once. Were their objects kept, the garbage collector's passes would take longer than the load.
    """
    try:
        first, last = entry["data_offsets"]
        if type(first) is not int or type(last) is not int or first < 0 or last >> 63:
            return entry
        # As text, because 1.0 and true are equal to 1.
        form = f"{entry['dtype']!r}{entry['shape']!r} {last - first}"
        if form not in checked:
            checked[form] = _tensor(entry, start)[1:]
    except (KeyError, TypeError, ValueError, FormatError):
        return entry
    # A named tuple's own constructor is written in Python.
    return tuple.__new__(Stored, (start + first, *checked[form]))


def _tensor(entry: Any, start: int) -> Stored:
    try:
        code, shape, (first, last) = entry["dtype"], entry["shape"], entry["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise FormatError("it needs a dtype, a shape and two data_offsets") from None
    if type(code) is not str:
        raise FormatError(f"its dtype {quoted(code)} is unknown")
    if type(first) is not int or type(last) is not int or not 0 <= first <= last < 1 << 63:
        raise FormatError(f"its data_offsets {quoted([first, last])} are no range of bytes")
    dtype = _dtype_of(code)
    shape = checked_shape(shape, dtype.itemsize)
    item_bits = PACKED_BITS.get(code) or 8 * dtype.itemsize
    if math.prod(shape) * item_bits != 8 * (last - first):
        raise FormatError(
            f"its data_offsets span {last - first} bytes, which disagrees with {code}{list(shape)}"
        )
    if code not in PACKED_BITS:
        return Stored(start + first, dtype, shape)
    row_bytes, odd_bits = divmod(shape[-1] * item_bits, 8)
    shape = (last - first,) if odd_bits else (*shape[:-1], row_bytes)
    return Stored(start + first, dtype, shape, packed=code)


def _check_tiling(tensors: dict[str, Stored], position: int, file_bytes: int) -> None:
    """The format has every byte after the header belong to exactly one tensor."""
    previous = ""
    extents = [(s.offset, s.offset + s.nbytes, name) for name, s in tensors.items()]
    for first, end, name in sorted(extents):
        if first < position:
            raise FormatError(f"tensors {quoted(previous)} and {quoted(name)} overlap")
        if first > position:
            raise FormatError(f"{first - position} bytes before {quoted(name)} are in no tensor")
        position, previous = end, name
    if position > file_bytes:
        raise truncated("its data", position, file_bytes)
    if position < file_bytes:
        raise FormatError(f"the last {file_bytes - position} bytes of the file are in no tensor")


def read_index(read: Callable[[int, int], bytes], file_bytes: int) -> dict[str, str]:
    """For each tensor of a checkpoint, its shard's path from the folder of the index."""
    if file_bytes > MAX_HEADER_BYTES:
        raise FormatError(f"the index has {file_bytes} bytes, past the limit of {MAX_HEADER_BYTES}")
    index = parse_json(read(0, file_bytes).removeprefix(codecs.BOM_UTF8), "the index")
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(type(shard) is str for shard in shards.values()):
        raise FormatError('it is JSON, but no index: that has a "weight_map" from tensor to file')
    keys = {shard: _shard_key(shard) for shard in set(shards.values())}
    return {name: keys[shard] for name, shard in shards.items()}


def _shard_key(shard: str) -> str:
    try:
        return to_file_key(shard)
    except (InvalidPath, IsADirectory) as error:
        cause = f"the shard {quoted(shard)} is no file inside the model's folder: {error.cause}"
        raise FormatError(cause) from None
