"""The samples of a WebDataset shard, which is a tar archive."""

from __future__ import annotations

import bz2
import gzip
import lzma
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
from gds_store.store.read_ahead import ReadAhead

KEY = "__key__"
ON_HOST = "tar is taken apart on the host"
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
        if isinstance(error, StoreError) or error is source.failure:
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
        return file.read_buffer(nbytes)  # type: ignore[no-any-return]
    grown = bytearray()
    while len(grown) < nbytes:
        if not (piece := file.read(min(nbytes - len(grown), _STEP_BYTES))):
            raise EOFError("it ends within a member")
        grown += piece
    return np.frombuffer(grown, np.uint8)


class Windows(ReadAhead):
    """The read-ahead of a shard that is streamed: all its windows in order, fetched by others."""

    def __init__(self, first: host.Bytes, rest: Iterator[host.Bytes]) -> None:
        super().__init__()
        self.latest, self._rest = (0, first), rest

    def read(self, offset: int, nbytes: int, file_bytes: int, fetch: object) -> host.Bytes:
        data, done = host.empty(nbytes), 0
        while done < nbytes:
            start, window = self.latest
            if offset < start and not done:
                raise FormatError("it is a damaged tar archive (a header leads backward)")
            part = window[offset + done - start :][: nbytes - done]
            data[done : (done := done + len(part))] = part
            if done < nbytes:
                self.latest = start + len(window), next(self._rest)
        return data
