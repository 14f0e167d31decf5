"""The files of `torch.distributed.checkpoint` that are pickles: its metadata and its values."""

from __future__ import annotations

import enum
import importlib
import io
import pathlib
import pickle
import re
from typing import Any

import numpy as np

from gds_store.errors import FormatError
from gds_store.formats.headers import quoted, torch_load

METADATA = ".metadata"
# Ranks that save without collectives have one each.
RANKS_METADATA = re.compile(r"__(\d+)\.metadata").fullmatch
# What `HuggingFaceStorageWriter` names a rank's file, which has no metadata beside it.
RANKS_SAFETENSORS = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors").fullmatch

_PACKAGE = "torch.distributed.checkpoint"
_ADMITTED = {
    f"{_PACKAGE}.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    f"{_PACKAGE}.filesystem": {"_StorageInfo", "_StoragePrefix"},
    f"{_PACKAGE}.planner": {
        *("SavePlan", "WriteItem", "WriteItemType", "TensorWriteData", "BytesIOWriteData"),
    },
    "torch.serialization": {"_get_layout"},
    "torch": {"Size"},
    "collections": {"OrderedDict"},
}
# A learning rate or a metric that has been through NumPy is one of its scalars.
_NUMPY_NUMBERS = [
    np.float64().__reduce__()[0],
    np.dtype,
    *{type(np.dtype(code)) for code in "?bhilqBHILQefdFD"},
]


def read_metadata(pickled: bytes, path: str) -> Any:
    """PyTorch's `Metadata`. Only a checkpoint's own classes and the safe globals are unpickled."""
    torch_load.check_release()
    kind = importlib.import_module(f"{_PACKAGE}.metadata").Metadata
    try:
        if not isinstance(found := _Unpickler(io.BytesIO(pickled)).load(), kind):
            raise TypeError(f"it holds a {type(found).__name__}")
    except Exception as error:  # A damaged pickle fails in any way.
        raise FormatError(f"it is no checkpoint's metadata ({error})", path=path) from error
    return found


def read_value(name: str, saved: bytes) -> Any:
    """A checkpoint's entry that is no tensor, by PyTorch's `weights_only` loader."""
    torch = torch_load.pytorch()
    try:
        # Leaving the block forgets its classes, so it must have none of the user's.
        known = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([c for c in _NUMPY_NUMBERS if c not in known]):
            where = None if torch.cuda.is_available() else "cpu"
            return torch.load(io.BytesIO(saved), where, weights_only=True, mmap=False)
    except Exception as error:  # A damaged pickle fails in any way.
        raise torch_load.refusal(error, f"the value of {quoted(name)}") from error


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        torch = torch_load.pytorch()
        is_dtype = module == "torch" and type(vars(torch).get(name)) is torch.dtype
        if is_dtype or name in _ADMITTED.get(module, ()):
            return super().find_class(module, name)
        if module.split(".")[0] == "pathlib" and name in ("PosixPath", "WindowsPath"):
            return pathlib.PurePosixPath  # where it was saved, which nothing uses
        if (module, name) == ("builtins", "getattr"):
            return _member
        for allowed in torch.serialization.get_safe_globals():
            found, path = allowed if isinstance(allowed, tuple) else (allowed, None)
            if (path or f"{found.__module__}.{found.__qualname__}") == f"{module}.{name}":
                return found
        raise pickle.UnpicklingError(
            f"{module}.{name} is not one of a checkpoint's classes; "
            "if you trust it, allow it by torch.serialization.safe_globals"
        )


def _member(kind: object, name: str) -> object:
    """Some releases of Python pickle an enum's members as its attributes."""
    if not isinstance(kind, enum.EnumType):
        raise pickle.UnpicklingError("getattr is not one of a checkpoint's classes")
    return kind[name]
