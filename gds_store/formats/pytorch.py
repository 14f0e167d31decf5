"""The tensors of a file from `torch.save`. Only PyTorch's `weights_only` loader sees its pickle."""

from __future__ import annotations

import importlib
import io
import math
import re
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gds_store.errors import FormatError
from gds_store.formats.headers import NAMELESS, Header, Stored, checked_shape, quoted
from gds_store.formats.safetensors import MAX_HEADER_BYTES, TORCH_F4
from gds_store.formats.zips import Archive, Member
from gds_store.memory.borrow import is_instance
from gds_store.memory.dtypes import numpy_dtype

EXTRA_STATE = "_extra_state"
_PICKLE = re.compile(r"(?!__MACOSX/)[^/]*/data\.pkl").fullmatch
_REASON = re.compile(r"WeightsUnpickler error:\s*(.*?)(\. |\n|$)").search


def holds_pickle(archive: Archive) -> bool:
    return any(_PICKLE(info.filename) for info in archive.infos)


def read_header(archive: Archive) -> Header:
    """Nested names are joined by dots. What is no tensor becomes the metadata."""
    infos = {info.filename: info for info in archive.infos}
    root = next(filter(_PICKLE, infos)).removesuffix("data.pkl")
    if f"{root}constants.pkl" in infos:
        raise FormatError("it is a TorchScript program", fix="Save the module's state_dict().")
    if (pickled := infos[f"{root}data.pkl"]).file_size > MAX_HEADER_BYTES:
        cause = f"its pickle has {pickled.file_size} bytes, past the limit of {MAX_HEADER_BYTES}"
        raise FormatError(cause)
    storages = [
        i for name, i in infos.items() if name.startswith(f"{root}data/") and not i.is_dir()
    ]
    keys = [info.filename.removeprefix(root) for info in storages]
    tree, numbers = _unpickle(archive.read(pickled, pickled.file_size), keys)
    order = infos.get(f"{root}byteorder")
    is_big = bool(order and archive.read(order, 8) == b"big")
    members = list(archive.members(storages))
    header = Header({}, {}, {})

    def note(name: str, value: Any) -> None:
        if name in header.tensors or name in header.metadata:
            raise FormatError(f"two of its entries have the name {quoted(name)}")
        if not is_instance(value, "torch", "Tensor"):
            header.metadata[name] = value
            return
        try:
            number = _storage_of(value, numbers)
            member, info = members[number], storages[number]
            header.tensors[name] = _stored(value, member, min(info.file_size, _room(info)), is_big)
        except (FormatError, TypeError) as error:
            raise FormatError(f"tensor {quoted(name)}: {error}") from None
        if member.compressed:
            header.compressed[name] = member.compressed

    try:
        _walk(tree, NAMELESS, note)
    except RecursionError:
        raise FormatError("it is nested too deeply, or holds itself") from None
    return header


def _room(info: zipfile.ZipInfo) -> int:
    return info.compress_size if info.compress_type == zipfile.ZIP_STORED else info.file_size


def _unpickle(pickled: bytes, keys: list[str]) -> tuple[Any, dict[int, int]]:
    """The saved object with meta tensors, and which of the keys each storage's offset stands for.

    PyTorch gets an archive with no data. Of the real one it would calculate the offsets, which is
    wrong once another tool has packed it again.
    """
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise FormatError("it is a PyTorch file", fix="Install PyTorch to read it.") from error
    with zipfile.ZipFile(outline := io.BytesIO(), "w") as archive:
        archive.writestr("a/data.pkl", pickled)
        archive.writestr("a/version", "3")
        numbers = {}
        for number, key in enumerate(keys):
            archive.writestr(f"a/{key}", b"")
            numbers[outline.tell()] = number
    outline.seek(0)
    try:
        return torch.load(outline, map_location="meta", weights_only=True), numbers
    except Exception as error:  # A damaged pickle fails in any way.
        reason = found[1] if (found := _REASON(str(error))) else str(error)[:200]
        raise FormatError(
            f"PyTorch's weights_only loader refuses its pickle ({reason or type(error).__name__})",
            fix="If you trust the file, load it with torch.load and save its tensors alone.",
        ) from error


def _walk(value: Any, name: str, note: Callable[[str, Any], None]) -> None:
    is_nest = isinstance(value, Mapping | list | tuple)
    opened = is_nest and (not name or _has_tensors(value))
    if not opened or name.endswith(EXTRA_STATE):
        note(name, value)
    if opened:
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            _walk(member, f"{name}.{key}" if name else str(key), note)


def _has_tensors(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_tensors, value.values() if isinstance(value, Mapping) else value))
    return is_instance(value, "torch", "Tensor")


def rebuilt(value: Any, name: str, tensor_of: Callable[[str], Any]) -> Any:
    """A value of the metadata, with real tensors in the place of its meta tensors."""
    if not _has_tensors(value):
        return value
    if isinstance(value, Mapping):
        return {key: rebuilt(member, f"{name}.{key}", tensor_of) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(rebuilt(v, f"{name}.{i}", tensor_of) for i, v in enumerate(value))
    return tensor_of(name)


def _storage_of(tensor: Any, numbers: dict[int, int]) -> int:
    is_plain = str(tensor.layout) == "torch.strided" and not (
        tensor.is_quantized or tensor.is_nested
    )
    if is_plain and not (tensor.is_conj() or tensor.is_neg()):
        offset = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
        if offset in numbers:
            return numbers[offset]
    raise FormatError("it is sparse, quantized, sharded, a lazy view, or was saved without data")


def _stored(tensor: Any, member: Member, storage_bytes: int, is_big: bool) -> Stored:
    packed = "F4" if str(tensor.dtype).endswith(TORCH_F4) else None
    dtype = np.dtype(np.uint8) if packed else numpy_dtype(tensor.dtype)
    if is_big and dtype.itemsize > 1:
        if dtype.type.__module__ != "numpy":
            raise FormatError(f"it is big-endian {dtype}, which NumPy cannot convert")
        dtype = dtype.newbyteorder(">")
    shape = checked_shape(tuple(tensor.shape), dtype.itemsize)
    start = tensor.storage_offset() * dtype.itemsize
    strides = tuple(step * dtype.itemsize for step in tensor.stride())
    end = start + dtype.itemsize + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
    if math.prod(shape) and end > storage_bytes:
        raise FormatError(f"it needs {end} bytes of a storage that has {storage_bytes}")
    stored = Stored(member.offset + start, dtype, shape, packed=packed)
    return stored if tensor.is_contiguous() else stored._replace(strides=strides)
