"""The layout of safetensors and .npy files: a header, and then the data."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gds_store.formats.headers import safetensors
from gds_store.formats.save.parts import SavedPart, part_of
from gds_store.memory.borrow import is_instance

# From this much data on, it begins on a page, as O_DIRECT and cuFile like it to.
_PAGED_FROM_BYTES = 1 << 20
_PAGE_BYTES = 4096
_NPY_ALIGNMENT_BYTES = 64

_code_of = functools.lru_cache(safetensors.code_of)  # NumPy is slow to name a dtype.


class Tensor(NamedTuple):
    """A part, and what a safetensors header says of it."""

    name: str
    code: str
    shape: tuple[int, ...]
    part: SavedPart


def tensor_of(name: object, array: Any) -> Tensor:
    """Raises `TypeError` or `ValueError`, with the name, for what the format cannot hold."""
    name = _text(name, "the name of a tensor")
    if name == safetensors.METADATA_KEY:
        raise ValueError(f"safetensors keeps the name {name!r} for the metadata")
    try:
        is_torch = is_instance(array, "torch", "Tensor")
        if is_torch and str(array.dtype).endswith(safetensors.TORCH_F4):
            return _packed(name, array)
        part = part_of(array, little_endian=True)
        return Tensor(name, _code_of(part.layout.dtype), part.layout.shape, part)
    except TypeError as error:
        raise TypeError(f"tensor {name!r}: {error}") from error
    except (ValueError, BufferError) as error:
        raise ValueError(f"tensor {name!r}: {error}") from error


def _packed(name: str, pairs: Any) -> Tensor:
    """PyTorch counts pairs of 4-bit floats, and the format single ones."""
    import torch

    if not pairs.shape:
        raise ValueError("a pair of 4-bit floats needs an axis to lie along")
    *rows, length = pairs.shape
    return Tensor(name, "F4", (*rows, 2 * length), part_of(pairs.view(torch.uint8)))


def checked_metadata(metadata: object) -> dict[str, str]:
    """Raises `TypeError` or `ValueError` unless it maps text to text."""
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping, not {type(metadata).__name__}")
    return {
        _text(key, "a key of the metadata"): _text(value, f"metadata[{key!r}]")
        for key, value in metadata.items()
    }


def _text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a str, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{what} is not valid Unicode: {value!r}") from None
    return value


def split(tensors: Sequence[Tensor], shard_bytes: int) -> list[list[Tensor]]:
    """Shards in the tensors' order. A tensor that is too large for one is alone in it."""
    shards: list[list[Tensor]] = [[]]
    filled_bytes = 0
    for tensor in tensors:
        nbytes = tensor.part.layout.nbytes
        if filled_bytes and nbytes and filled_bytes + nbytes > shard_bytes:
            shards.append([])
            filled_bytes = 0
        shards[-1].append(tensor)
        filled_bytes += nbytes
    return shards


def safetensors_file(tensors: Sequence[Tensor], metadata: dict[str, str]) -> list[SavedPart]:
    """The header, and then the tensors in the order of the file."""
    header: dict[str, object] = {safetensors.METADATA_KEY: metadata} if metadata else {}
    header |= dict.fromkeys(tensor.name for tensor in tensors)
    # The format allows no gaps, so only this order aligns every tensor.
    widest_first = sorted(tensors, key=lambda tensor: -tensor.part.layout.dtype.itemsize)
    end = 0
    for name, code, shape, part in widest_first:
        start, end = end, end + part.layout.nbytes
        header[name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += _padding(safetensors.LENGTH_BYTES + len(text), safetensors.LENGTH_BYTES, end)
    if len(text) > safetensors.MAX_HEADER_BYTES:
        raise ValueError(
            f"the header would have {len(text)} bytes, and readers take "
            f"{safetensors.MAX_HEADER_BYTES}; give less metadata, or a smaller shard_bytes"
        )
    length = len(text).to_bytes(safetensors.LENGTH_BYTES, "little")
    return [part_of(length + text), *(tensor.part for tensor in widest_first)]


def npy_file(array: Any) -> list[SavedPart]:
    part = part_of(array)
    dtype, shape = part.layout
    if dtype.hasobject:
        raise TypeError("the array holds Python objects, which are not plain bytes")
    # NumPy would call the types of ml_dtypes mere bytes, and so lose what they mean.
    if not _is_numpys(dtype):
        raise TypeError(f".npy has no dtype {dtype}; safetensors has bfloat16 and 8-bit floats")
    descr = np.lib.format.dtype_to_descr(dtype)
    # Escapes keep any field name within the first two versions of the format.
    text = ascii({"descr": descr, "fortran_order": False, "shape": shape}).encode()
    version, length_bytes = (1, 2) if len(text) + _PAGE_BYTES < 1 << 16 else (2, 4)
    magic = np.lib.format.magic(version, 0)
    used_bytes = len(magic) + length_bytes + len(text) + 1
    text += _padding(used_bytes, _NPY_ALIGNMENT_BYTES, part.layout.nbytes) + b"\n"
    return [part_of(magic + len(text).to_bytes(length_bytes, "little") + text), part]


def _is_numpys(dtype: np.dtype[Any]) -> bool:
    if dtype.names is not None:
        return all(_is_numpys(dtype[name].base) for name in dtype.names)
    return dtype.type.__module__ == "numpy"


def _padding(used_bytes: int, alignment_bytes: int, data_bytes: int) -> bytes:
    if data_bytes >= _PAGED_FROM_BYTES:
        alignment_bytes = _PAGE_BYTES
    return b" " * (-used_bytes % alignment_bytes)
