"""The types that operators return.

Python cannot construct the real `Metadata` and `Entry`, so local files have these. The real ones
count as instances, so that `isinstance` holds on every scheme.
"""

from __future__ import annotations

from abc import ABC
from dataclasses import dataclass
from datetime import datetime

import opendal.types as _real
from opendal.types import EntryMode, PresignedRequest

__all__ = ["Entry", "EntryMode", "Metadata", "PresignedRequest"]


@dataclass(frozen=True, eq=False)
class Metadata(ABC):
    """The metadata of a file or a directory."""

    mode: EntryMode
    content_length: int = 0
    last_modified: datetime | None = None
    content_type: str | None = None
    user_metadata: dict[str, str] | None = None
    content_disposition: str | None = None
    content_encoding: str | None = None
    content_md5: str | None = None
    etag: str | None = None
    version: str | None = None

    @property
    def is_dir(self) -> bool:
        return self.mode.is_dir()

    @property
    def is_file(self) -> bool:
        return self.mode.is_file()


@dataclass(frozen=True, eq=False)
class Entry(ABC):
    """One item of a listing. Its `path` is from the root, and a directory's ends in "/"."""

    path: str
    metadata: Metadata

    @property
    def name(self) -> str:
        return self.path[self.path.rfind("/", 0, -1) + 1 :]

    def __str__(self) -> str:
        return self.path


Metadata.register(_real.Metadata)
Entry.register(_real.Entry)
