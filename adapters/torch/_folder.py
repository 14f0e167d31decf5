"""The folder of a distributed checkpoint, in PyTorch's own format."""

from __future__ import annotations

import posixpath
import re
from contextlib import suppress
from typing import Any

from gds_store import FormatError, InvalidPath, NotFound, Unsupported
from gds_store.raw import Location, locate, redact, to_key
from gds_store.raw.pytorch import FileSet, read_metadata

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

    def has_safetensors(self) -> bool:
        """Whether it holds that form, and no rank's own metadata."""
        with suppress(NotFound, Unsupported):
            names = list(self.store.names(self.key, ""))
            is_ranks = any(map(_RANKS_METADATA, names))
            return not is_ranks and any(name.endswith(".safetensors") for name in names)
        return False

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
        path = self.metadata_path(rank)
        return read_metadata(self.store.read_bytes(path), path)
