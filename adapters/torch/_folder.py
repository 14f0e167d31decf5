"""The folder of a distributed checkpoint, in PyTorch's own format."""

from __future__ import annotations

import enum
import io
import pathlib
import pickle
import posixpath
import re
from typing import Any

import torch
from torch.distributed.checkpoint import metadata, planner

from gds_store import FormatError, InvalidPath, NotFound
from gds_store.raw import Location, locate, redact, to_key
from gds_store.raw.pytorch import FileSet

_ADMITTED = {
    metadata.__name__: {*metadata.__all__, "_MEM_FORMAT_ENCODING"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo", "_StoragePrefix"},
    planner.__name__: {
        "SavePlan",
        "WriteItem",
        "WriteItemType",
        "TensorWriteData",
        "BytesIOWriteData",
    },
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if type(value) is torch.dtype)},
    "collections": {"OrderedDict"},
}
_DATA_FILE = re.compile(r"__\d+_\d+(\.[0-9a-f]{12})?\.distcp").fullmatch
_RANKS_METADATA = re.compile(r"__\d+\.metadata").fullmatch


class Folder(FileSet):
    """The files of the distributed checkpoint at one location."""

    prefix = "__"

    def __init__(self, url: Location) -> None:
        self.store, path = locate(url)
        self.key = to_key(path)
        self.folder, self.manifests = posixpath.join(self.key, ""), [self.metadata_path(None)]
        self.label = self.key if isinstance(url, tuple) else redact(str(url))

    def is_data(self, name: str) -> bool:
        return bool(_DATA_FILE(name) or _RANKS_METADATA(name))

    def named(self) -> set[str]:
        """Without `.metadata`, the ranks' own may be a checkpoint, and so all files count."""
        self.store.revalidate(self.manifests[0])
        try:
            chunks = self.read_metadata(None).storage_data or {}
            names = {chunk.relative_path for chunk in chunks.values()}
        except NotFound:
            names = set(self.names())
            names = names if any(map(_RANKS_METADATA, names)) else set()
        except AttributeError as error:
            raise FormatError("it is another writer's", path=self.manifests[0]) from error
        return {self.folder + name for name in map(posixpath.normpath, names) if self.is_data(name)}

    def path(self, name: str) -> str:
        """Raises `FormatError` for a name that leads out of it."""
        try:
            return posixpath.join(self.key, to_key(name))
        except InvalidPath as error:
            raise FormatError(f"the checkpoint names {name!r}, which is no file of it") from error

    def metadata_path(self, rank: int | None) -> str:
        """Ranks that save without collectives have one each."""
        return self.path(".metadata" if rank is None else f"__{rank}.metadata")

    def read_metadata(self, rank: int | None) -> Any:
        pickled = self.store.read_bytes(path := self.metadata_path(rank))
        try:
            if not isinstance(found := _Unpickler(io.BytesIO(pickled)).load(), metadata.Metadata):
                raise TypeError(f"it holds a {type(found).__name__}")
        except Exception as error:  # A damaged pickle fails in any way.
            raise FormatError(f"it is no checkpoint's metadata ({error})", path=path) from error
        return found


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _ADMITTED.get(module, ()):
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
