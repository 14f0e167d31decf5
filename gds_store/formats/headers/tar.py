"""The samples of a WebDataset shard, which is a tar archive."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import re
import tarfile
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from gds_store.errors import FormatError, StoreError, Unsupported
from gds_store.formats.headers import truncated
from gds_store.memory import host

KEY = "__key__"
HEADER_BYTES = tarfile.BLOCKSIZE
_STEP_BYTES = 1 << 20
_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ|\x5d\x00\x00": lzma.open,
}
_ZSTD = b"\x28\xb5\x2f\xfd"
_is_note = re.compile(r"__[^/]*__($|/)").match


def samples(source: Any, *, is_streamed: bool) -> Iterator[tuple[dict[str, Any], int]]:
    """Each with its size. Members that follow one another and share a key make one.

    A member is a view of its bytes if the source is streamed or compressed, and else an offset
    and a size.
    """
    try:
        for sample, nbytes in _grouped(_members(source, is_streamed)):
            if not _is_marked_bad(sample):
                yield sample, nbytes
    except (tarfile.TarError, EOFError, OSError, ValueError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, StoreError) or (is_streamed and error is source.failure):
            raise
        raise FormatError(f"it is no tar archive, or a damaged one ({str(error)[:200]})") from error


def _is_marked_bad(sample: dict[str, Any]) -> bool:
    """webdataset leaves out a sample that has anything under this suffix."""
    mark = sample.get("__bad__", ())
    return bool(mark[1] if mark.__class__ is tuple and mark else len(mark))


def _grouped(members: Iterator[tuple[str, str, Any, int]]) -> Iterator[tuple[dict[str, Any], int]]:
    sample, nbytes = dict[str, Any](), 0
    earlier: dict[int, frozenset[str]] = {}
    shared: Any = lru_cache(maxsize=256)(frozenset)

    def checked() -> tuple[dict[str, Any], int]:
        """A key may come again with the same members, as another sample, but not with the rest."""
        suffixes = shared(tuple(sample)[1:])
        if earlier.setdefault(hash(sample[KEY]), suffixes).isdisjoint(suffixes):
            cause = f"the members of {sample[KEY]!r} lie apart, so that its samples are incomplete"
            raise FormatError(cause, fix="Pack it with tar --sort=name.")
        return sample, nbytes

    for key, suffix, value, size in members:
        if key != sample.get(KEY):
            if sample:
                yield checked()
            sample, nbytes = {KEY: key}, 0
        if suffix in sample:
            raise FormatError(f"the sample {key!r} has two members for {suffix!r}")
        sample[suffix] = value
        nbytes += size
    if sample:
        yield checked()


def _members(source: Any, is_streamed: bool) -> Iterator[tuple[str, str, Any, int]]:
    """The key, the suffix, the value and the size of each that belongs to a sample."""
    file, passed_over, has_samples = _decompressed(source), None, False
    with tarfile.open(fileobj=file, mode="r:") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            folder, slash, name = member.name.rpartition("/")
            stem, dot, suffix = name.partition(".")
            # macOS adds a hidden twin of each file.
            if member.isdir() or _is_note(member.name) or not stem:
                continue
            if not dot:
                passed_over = member.name
                continue
            if not member.isreg() or member.issparse():
                fix = "Pack it with tar --dereference --hard-dereference, and without --sparse."
                raise FormatError(f"its member {member.name!r} is a link or no plain file", fix=fix)
            start, size, has_samples = member.offset_data, member.size, True
            if file is source and not 0 <= size <= source.size - start:
                raise truncated(f"its member {member.name!r}", start + size, source.size)
            is_later = file is source and not is_streamed
            value = (start, size) if is_later else _read(file, start, size, file is source)
            yield folder + slash + stem, suffix.lower(), value, size
        _check_end(file, archive.offset)
    if passed_over and not has_samples:
        raise FormatError(f"it has no sample: members such as {passed_over!r} are no KEY.SUFFIX")
    # The next shard's windows follow this one's, and a decompressor ignores what trails its data.
    while source.read(_STEP_BYTES):
        pass


def _decompressed(source: Any) -> Any:
    """`tarfile` would try each compression in turn, and take the storage's errors for misses."""
    head = source.read(10)
    source.seek(0)
    if head.startswith(_ZSTD):
        raise Unsupported("zstd is not read", fix="Compress shards by gzip, bzip2 or xz, or not.")
    return next((f(source) for mark, f in _DECOMPRESSORS.items() if re.match(mark, head)), source)


def _check_end(file: Any, offset: int) -> None:
    """`tarfile` takes a damaged header, or none at all, for the end."""
    rest = file.tell() - offset
    while piece := file.read(_STEP_BYTES):
        if piece.strip(b"\0"):
            raise FormatError(f"the header at offset {offset} is damaged, or more follows the end")
        rest += len(piece)
    if rest < 2 * tarfile.BLOCKSIZE:
        raise FormatError("the file is truncated: it has no end mark", fix="Copy it again.")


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
    """A file of `size` bytes that come in windows. It can seek back only within the latest.

    Attributes:
        failure: What the windows raised, which is no fault of the archive.
    """

    failure: Exception | None = None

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
                try:
                    window = next(self._windows).data
                except Exception as error:
                    self.failure = error
                    raise
                self._start, self._window = self._start + len(self._window), window
                continue
            part = self._window[at : at + len(rest)]
            rest[: len(part)] = part
            rest, self._position = rest[len(part) :], self._position + len(part)
        return nbytes
