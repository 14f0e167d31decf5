"""The tensors of a file from `torch.save`. Only PyTorch's `weights_only` loader sees its pickle.

Plain little-endian tensors in a zip archive are read from where they lie. A file that holds any
other form is loaded by `torch.load`, as a whole.
"""

from __future__ import annotations

import importlib
import io
import math
import pickle
import re
import zipfile
from typing import Any

import numpy as np

from gds_store.errors import FormatError
from gds_store.formats.headers import Header, Stored, checked_shape, nested, quoted, torch_load
from gds_store.formats.headers.safetensors import MAX_HEADER_BYTES, TORCH_F4
from gds_store.formats.headers.torch_load import Loaded
from gds_store.formats.headers.zips import Archive
from gds_store.memory.dtypes import numpy_dtype
from gds_store.store.handle import Handle

_LEGACY = re.compile(rb"\x80[\x02\x03]\x8a\x0a\x6c\xfc\x9c\x46").match
_PICKLE = re.compile(r"(?!__MACOSX/)[^/]*/data\.pkl").fullmatch
_REBUILDERS = re.compile(rb"\n_rebuild_(\w+)\n").findall
_PLAIN = {b"tensor_v2", b"tensor_v3", b"parameter", b"parameter_with_state", b"from_type_v2"}


def holds_pickle(archive: Archive) -> bool:
    return any(_PICKLE(info.filename) for info in archive.infos)


def is_legacy(file: Handle) -> bool:
    """Whether it is in the format of PyTorch before 1.6."""
    return bool(_LEGACY(file.head))


def read_header(archive: Archive) -> Header:
    """Nested names are joined by dots. What is no tensor becomes the metadata."""
    torch_load.check_release()
    infos = {info.filename: info for info in archive.infos}
    root = next(filter(_PICKLE, infos)).removesuffix("data.pkl")
    if f"{root}constants.pkl" in infos:
        raise FormatError("it is a TorchScript program", fix="Save the module's state_dict().")
    if (info := infos[f"{root}data.pkl"]).file_size > MAX_HEADER_BYTES:
        cause = f"its pickle has {info.file_size} bytes, past the limit of {MAX_HEADER_BYTES}"
        raise FormatError(cause)
    pickled, order = archive.read_whole(info), infos.get(f"{root}byteorder")
    is_little = not order or (order.file_size <= 8 and archive.read_whole(order) == b"little")
    is_plain = is_little and set(_REBUILDERS(pickled)) <= _PLAIN
    if is_plain and (header := _in_place(archive, pickled, infos, f"{root}data/")):
        return header
    return _loaded(archive.file, archive.start, archive.size, len(pickled))


def read_legacy_header(file: Handle) -> Header:
    """That format says nowhere where tensors lie."""
    torch_load.check_release()
    return _loaded(file, 0, file.size, min(file.size, MAX_HEADER_BYTES))


def _in_place(
    archive: Archive, pickled: bytes, infos: dict[str, zipfile.ZipInfo], prefix: str
) -> Header | None:
    """None unless all of its tensors are plain, and lie in dicts, lists and tuples."""
    try:
        tree, keys = _without_data(pickled)
    except pickle.UnpicklingError as error:
        raise torch_load.refusal(error) from error
    except FormatError:
        raise
    except Exception:  # It may need the data. If it is damaged, `torch.load` will say so.
        return None
    tensors, metadata, nests = nested.flatten(tree, len(pickled))
    names = {n: keys.get(t.untyped_storage()) for n, t in tensors.items() if _is_plain(t)}
    if len(names) < len(tensors) or None in names.values() or nested.hides_tensors(tree):
        return None
    if absent := {prefix + key for key in keys.values()} - infos.keys():
        raise FormatError(f"the archive lacks its member {quoted(min(absent))}")
    storages = {key: infos[f"{prefix}{key}"] for key in names.values()}
    members = dict(zip(storages, archive.members([*storages.values()]), strict=True))
    header = Header({}, metadata, {}, nests)
    for name, key in names.items():
        member, info = members[key], storages[key]
        room = info.file_size if member.compressed else min(info.file_size, info.compress_size)
        header.tensors[name] = _stored(name, tensors[name], member.offset, room)
        if member.compressed:
            header.compressed[name] = member.compressed
    return header


def _without_data(pickled: bytes) -> tuple[Any, dict[Any, str]]:
    """The saved object with meta tensors, and the key in the archive of each of their storages."""
    torch, storages = torch_load.pytorch(), dict[str, Any]()

    def storage_of(saved: tuple[Any, ...]) -> Any:
        _, kind, key, _, count = saved
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        if (key := str(key)) not in storages:
            storages[key] = torch.UntypedStorage(count * dtype.itemsize, device="meta")
        return torch.storage.TypedStorage(wrap_storage=storages[key], dtype=dtype, _internal=True)

    # This is the unpickler of `torch.load`. Before 2.11 that call leaves the data unread only under
    # FakeTensorMode, which takes seconds to import, and five times as long for each tensor.
    module = importlib.import_module("torch._weights_only_unpickler")
    unpickler = module.Unpickler(io.BytesIO(pickled), encoding="utf-8")
    unpickler.persistent_load = storage_of
    return unpickler.load(), {storage: key for key, storage in storages.items()}


def _loaded(file: Handle, start: int, size: int, pickle_bytes: int) -> Header:
    tensors, metadata, nests = nested.flatten(torch_load.load(file, start, size), pickle_bytes)
    header, storages = Header({}, metadata, {}, nests), dict[Any, Loaded]()
    for name, tensor in tensors.items():
        if _is_dense(tensor) and not tensor.is_meta:
            tensor = tensor.resolve_conj().resolve_neg()
            storage = tensor.untyped_storage()
            header.tensors[name] = _stored(name, tensor, 0, storage.nbytes())
            header.compressed[name] = storages.setdefault(storage, Loaded(storage))
        else:
            shape = () if tensor.is_nested else checked_shape(tuple(tensor.shape), 1)
            header.tensors[name] = Stored(0, np.dtype(_dtype_of(tensor) or np.uint8), shape)
            header.compressed[name] = torch_load.Special(name, tensor)
    return header


def _is_plain(tensor: Any) -> bool:
    return _is_dense(tensor) and not (tensor.is_conj() or tensor.is_neg())


def _is_dense(tensor: Any) -> bool:
    """Whether it is a strided view of its own storage, with a dtype that NumPy can have."""
    torch = torch_load.pytorch()
    return (
        tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and _dtype_of(tensor) is not None
    )


def _dtype_of(tensor: Any) -> np.dtype[Any] | None:
    try:
        dtype = numpy_dtype("uint8" if str(tensor.dtype).endswith(TORCH_F4) else tensor.dtype)
    except TypeError:
        return None
    return dtype if dtype.itemsize == tensor.dtype.itemsize else None


def _stored(name: str, tensor: Any, offset: int, storage_bytes: int) -> Stored:
    packed = "F4" if str(tensor.dtype).endswith(TORCH_F4) else None
    dtype = np.dtype(np.uint8) if packed else numpy_dtype(tensor.dtype)
    shape = checked_shape(tuple(tensor.shape), dtype.itemsize)
    start = tensor.storage_offset() * dtype.itemsize
    strides = tuple(step * dtype.itemsize for step in tensor.stride())
    end = start + dtype.itemsize + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
    if math.prod(shape) and end > storage_bytes:
        cause = f"it needs {end} bytes of a storage that has {storage_bytes}"
        raise FormatError(f"tensor {quoted(name)}: {cause}")
    stored = Stored(offset + start, dtype, shape, packed=packed)
    return stored if tensor.is_contiguous() else stored._replace(strides=strides)
