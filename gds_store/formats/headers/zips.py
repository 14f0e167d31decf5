"""The members of a zip archive, such as NumPy's .npz and PyTorch's files."""

from __future__ import annotations

import os
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import IO, NamedTuple, cast

import numpy as np

from gds_store.errors import FormatError, StoreError
from gds_store.memory.host import Bytes
from gds_store.ranges import Int64s
from gds_store.store.handle import Handle
from gds_store.store.raw_file import RawFile

MAX_DIRECTORY_BYTES = 100_000_000
MAX_EXPANSION = 1100  # Deflate cannot pass 1,032.

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_GLANCE_BYTES = 512  # The local header of most members fits, and that of a .npy file too.
_GLANCES_AT_ONCE = 8192
_PIECE_BYTES = 4 << 20
_ENCRYPTED = 1


class Member(NamedTuple):
    """One member. It is either `compressed`, or lies at `offset` and begins with `head`."""

    offset: int
    head: bytes
    compressed: Compressed | None


class _File(RawFile):
    """A file that refuses a read so long that only a damaged directory could ask for it."""

    def read(self, nbytes: int | None = -1, /) -> bytes:
        if nbytes is not None and nbytes > MAX_DIRECTORY_BYTES:
            cause = f"the directory claims {nbytes} bytes, past the limit of {MAX_DIRECTORY_BYTES}"
            raise FormatError(cause)
        return super().read(nbytes)


class Archive:
    """A zip archive: the whole file, or `size` bytes of it from `start`.

    Args:
        held: Bytes that have been fetched already, each with its offset in the file.
    """

    def __init__(
        self,
        file: Handle,
        start: int = 0,
        size: int | None = None,
        held: Sequence[tuple[int, Bytes]] = (),
    ) -> None:
        self.file = file
        # Beside an archive within a file lie other readers' bytes.
        ahead_bytes = 64 << 10 if size is None else 2 << 10
        self._cursor = cursor = _File(file, start, size, ahead=ahead_bytes, held=held)
        self.start, self.size = start, cursor.size
        with translating("the zip archive is truncated or damaged"):
            self._zip = zipfile.ZipFile(cast(IO[bytes], cursor))
        self.infos = self._zip.infolist()
        # Members that shared their bytes would multiply the limit on expansion.
        extents = sorted((m.header_offset, m.header_offset + m.compress_size) for m in self.infos)
        if any(a[1] > b[0] for a, b in pairwise([(0, 0), *extents, (cursor.size, 0)])):
            raise FormatError("the archive's members overlap, or lie outside the file")

    def read(self, info: zipfile.ZipInfo, nbytes: int) -> bytes:
        """Up to so many bytes from the start of a member."""
        _check(info)
        with translating(f"its member {info.filename!r} is damaged"), self._zip.open(info) as file:
            return file.read(nbytes)

    def read_whole(self, info: zipfile.ZipInfo) -> bytes:
        """A member of PyTorch's, which has 0 for its checksum if those were switched off."""
        if info.CRC or info.compress_type != zipfile.ZIP_STORED:
            return self.read(info, info.file_size)
        return self.file.read(next(self.members([info])).offset, info.compress_size)

    def verify(self, info: zipfile.ZipInfo) -> None:
        """Read a member to its end, where its checksum is compared."""
        with translating(f"its member {info.filename!r} is damaged"), self._zip.open(info) as file:
            while file.read(_PIECE_BYTES):
                pass

    def members(self, infos: Sequence[zipfile.ZipInfo]) -> Iterator[Member]:
        for first in range(0, len(infos), _GLANCES_AT_ONCE):
            some = infos[first : first + _GLANCES_AT_ONCE]
            offsets = np.array([info.header_offset for info in some], np.int64)
            sizes = np.minimum(self._cursor.size - offsets, _GLANCE_BYTES)
            pairs = zip(offsets.tolist(), sizes.tolist(), strict=True)
            glances = [self._cursor.known(at)[:size] for at, size in pairs if self._cursor.held]
            if sum(map(len, glances)) < sizes.sum() or not glances:
                glances = self.file.read_list(self.start + offsets, sizes)
            yield from map(self._member, some, map(bytes, glances))

    def _member(self, info: zipfile.ZipInfo, glance: bytes) -> Member:
        _check(info)
        if info.compress_type == zipfile.ZIP_DEFLATED:
            return Member(0, b"", Compressed(self._cursor, partial(self._zip.open, info)))
        if len(glance) < _LOCAL_HEADER.size or not glance.startswith(b"PK\x03\x04"):
            raise FormatError("its local header is damaged")
        # These lengths need not be those in the central directory.
        _, name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(glance)
        skip = _LOCAL_HEADER.size + name_bytes + extra_bytes
        return Member(self._cursor.start + info.header_offset + skip, glance[skip:], None)


def _check(member: zipfile.ZipInfo) -> None:
    if member.flag_bits & _ENCRYPTED:
        raise FormatError("it is encrypted")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise FormatError("it is compressed, but not by deflate")
    if member.file_size > MAX_EXPANSION * member.compress_size:
        raise FormatError(
            f"it claims to expand from {member.compress_size} to {member.file_size} bytes, "
            f"past the limit of {MAX_EXPANSION} times"
        )


class Compressed:
    """A deflated member, which can only be read from its start."""

    def __init__(self, cursor: RawFile, open_stream: Callable[[], IO[bytes]]) -> None:
        self._cursor = cursor
        self._open_stream = open_stream

    @contextmanager
    def opened(self, handle: Handle) -> Iterator[Expansion]:
        """Its bytes, which are read through this variant of the archive's handle."""
        self._cursor.read_through(handle)
        with translating("its compressed data is damaged"):
            stream = self._open_stream()
        with stream, ExitStack() as stack:
            yield Expansion(stream, stack)


class Expansion:
    """The expanded bytes of a member. At the first step back they go to a temporary file."""

    def __init__(self, stream: IO[bytes], stack: ExitStack) -> None:
        self._stream, self._stack = stream, stack
        self._spool: IO[bytes] | None = None

    def read(self, offset: int, nbytes: int) -> bytes:
        if self._spool is None and offset < self._stream.tell() > _PIECE_BYTES:
            spool = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            while piece := self._expand(spool.tell(), _PIECE_BYTES):
                spool.write(piece)
            spool.flush()
            self._spool = spool
        if self._spool:
            return os.pread(self._spool.fileno(), nbytes, offset)
        return self._expand(offset, nbytes)

    def _expand(self, offset: int, nbytes: int) -> bytes:
        with translating("its compressed data is damaged"):
            self._stream.seek(offset)
            return self._stream.read(nbytes)

    def fetch(self, offsets: Int64s, nbytes: int, out: memoryview) -> None:
        """Pack ranges of one size in `out`."""
        for index in offsets.argsort().tolist():
            for done in range(0, nbytes, _PIECE_BYTES):
                part = out[index * nbytes :][done : min(done + _PIECE_BYTES, nbytes)]
                piece = self.read(int(offsets[index]) + done, len(part))
                if len(piece) < len(part):
                    raise FormatError("a compressed member is truncated")
                part[:] = piece

    def verify(self) -> None:
        """Read on to the end, where the checksum is compared."""
        while self._expand(self._stream.tell(), _PIECE_BYTES):
            pass


@contextmanager
def translating(cause: str) -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        struct.error,
        EOFError,
        OSError,
        ValueError,
        NotImplementedError,
    ) as error:
        if isinstance(error.__context__, StoreError):  # `zipfile` blames the archive for these.
            raise error.__context__ from None
        raise FormatError(f"{cause} ({str(error)[:200] or 'it ends early'})") from error
