"""The samples of a WebDataset shard, which is a tar archive."""

from __future__ import annotations

import io
import lzma
import os
import tarfile
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from gds_store.errors import FormatError, StoreError
from gds_store.formats.headers import truncated
from gds_store.memory import host

KEY = "__key__"
_STEP_BYTES = 1 << 20
_WATCHED_KEYS = 4096  # If members are in no order, the first keys will show it.


def samples(source: Any, *, is_streamed: bool) -> Iterator[tuple[dict[str, Any], int]]:
    """Each with its size. Members that follow one another and share a key make one.

    A member is a view of its bytes if the source is streamed or compressed, and else an offset
    and a size.
    """
    try:
        yield from _samples(source, is_streamed)
    except StoreError:
        raise
    except (tarfile.TarError, EOFError, OSError, ValueError, zlib.error, lzma.LZMAError) as error:
        words = str(error).rpartition("method tar: ")[2][:200]
        raise FormatError(f"it is no tar archive, or a damaged one ({words})") from error


def _samples(source: Any, is_streamed: bool) -> Iterator[tuple[dict[str, Any], int]]:
    sample, nbytes = dict[str, Any](), 0
    seen: set[str] | None = set()
    with tarfile.open(fileobj=source) as archive:
        file: Any = archive.fileobj
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            folder, slash, name = member.name.rpartition("/")
            stem, dot, suffix = name.partition(".")
            if member.isdir() or name.startswith("._"):  # macOS adds such a twin of each.
                continue
            if not (stem and dot):
                warnings.warn(f"{member.name!r} is no KEY.SUFFIX, and is passed over", stacklevel=2)
                continue
            if not member.isreg() or member.issparse():
                fix = "Pack it with tar --dereference --hard-dereference."
                raise FormatError(f"its member {member.name!r} is a link or no plain file", fix=fix)
            if (key := folder + slash + stem) != sample.get(KEY):
                if sample:
                    yield sample, nbytes
                sample, nbytes = {KEY: key}, 0
                if seen is not None and key in seen:
                    words = f"the members of {key!r} lie apart, and so make several samples"
                    warnings.warn(f"{words}; pack them with tar --sort=name", stacklevel=2)
                    seen = None
                elif seen is not None and len(seen) < _WATCHED_KEYS:
                    seen.add(key)
            if (suffix := suffix.lower()) in sample:
                raise FormatError(f"the sample {key!r} has two members for {suffix!r}")
            start, size = member.offset_data, member.size
            if file is source and not 0 <= size <= source.size - start:
                raise truncated(f"its member {member.name!r}", start + size, source.size)
            is_later = file is source and not is_streamed
            sample[suffix] = (start, size) if is_later else _read(file, start, size, file is source)
            nbytes += size
        # `tarfile` takes a damaged header, or none at all, for the end.
        rest = file.tell() - archive.offset
        while piece := file.read(_STEP_BYTES):
            if piece.strip(b"\0"):
                raise FormatError(
                    f"the header at offset {archive.offset} is damaged, or more follows the end"
                )
            rest += len(piece)
        if rest < 2 * tarfile.BLOCKSIZE:
            raise FormatError("the file is truncated: it has no end mark", fix="Copy it again.")
    if sample:
        yield sample, nbytes


def _read(file: Any, offset: int, nbytes: int, is_checked: bool) -> host.Bytes:
    """Memory for a size that could not be checked is taken only as the bytes come."""
    file.seek(offset)
    if is_checked:
        return file.view(nbytes)  # type: ignore[no-any-return]
    grown = bytearray()
    while len(grown) < nbytes:
        if not (piece := file.read(min(nbytes - len(grown), _STEP_BYTES))):
            raise EOFError("it ends within a member")
        grown += piece
    return np.frombuffer(grown, np.uint8)


class Streamed(io.RawIOBase):
    """A file of `size` bytes that come in windows. It can seek back only within the latest."""

    def __init__(self, windows: Iterator[host.Bytes], size: int) -> None:
        self.size, self._windows = size, windows
        self._position = self._start = 0
        self._window = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (0, self._position, self.size)[whence] + offset
        return self._position

    def read(self, nbytes: int = -1, /) -> bytes:
        at = self._position - self._start
        if 0 <= at <= at + nbytes <= len(self._window):
            self._position += nbytes
            return bytes(self._window[at : at + nbytes])
        left = max(self.size - self._position, 0)
        self.readinto(memoryview(data := bytearray(left if nbytes < 0 else min(nbytes, left))))
        return bytes(data)

    def view(self, nbytes: int) -> host.Bytes:
        """The next bytes, with no copy if they lie in one window."""
        at = self._position - self._start
        if 0 <= at <= len(self._window) - nbytes:
            self._position += nbytes
            return np.frombuffer(self._window, np.uint8, nbytes, at)
        self.readinto((data := host.empty(nbytes)).data)
        return data

    def readinto(self, out: Any, /) -> int:
        rest = memoryview(out)[: max(self.size - self._position, 0)]
        nbytes = len(rest)
        while rest:
            if (at := self._position - self._start) < 0:
                raise ValueError("a header leads backward")
            if at >= len(self._window):
                self._start, self._window = (
                    self._start + len(self._window),
                    next(self._windows).data,
                )
                continue
            part = self._window[at : at + len(rest)]
            rest[: len(part)] = part
            rest, self._position = rest[len(part) :], self._position + len(part)
        return nbytes
