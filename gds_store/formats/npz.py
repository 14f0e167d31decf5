"""The members of a .npz file, which is a zip archive of .npy files."""

from __future__ import annotations

import os
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import IO, cast

import numpy as np

from gds_store.errors import FormatError, StoreError
from gds_store.formats import npy
from gds_store.formats.headers import Stored, quoted
from gds_store.memory import host
from gds_store.memory.regions import host_memory
from gds_store.ranges import Int64s
from gds_store.store.versions import OpenVersion

MAX_DIRECTORY_BYTES = 100_000_000
MAX_EXPANSION = 1100  # Deflate cannot pass 1,032.

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_GLANCE_BYTES = 512  # Both headers of most members fit.
_GLANCES_AT_ONCE = 8192
_PIECE_BYTES = 4 << 20
_AHEAD_BYTES = 64 << 10  # `zipfile` makes several tiny reads of each member.
_ENCRYPTED = 1


class Archive:
    def __init__(self, file: OpenVersion) -> None:
        self._file = file
        self._cursor = _Cursor(file)
        with _translating("the zip archive is truncated or damaged"):
            self._zip = zipfile.ZipFile(cast(IO[bytes], self._cursor))
        members = self._zip.infolist()
        if any(member.filename.endswith("/data.pkl") for member in members):
            raise FormatError(
                "it is a PyTorch pickle, which is never loaded", fix="Convert it to safetensors."
            )
        # Members that shared their bytes would multiply the limit on expansion.
        extents = sorted((m.header_offset, m.header_offset + m.compress_size) for m in members)
        if any(
            end > start for (_, end), (start, _) in pairwise([(0, 0), *extents, (file.size, 0)])
        ):
            raise FormatError("the archive's members overlap, or lie outside the file")
        self._members = {m.filename.removesuffix(".npy"): m for m in members if self._is_array(m)}
        self.names = self._members.keys()
        if members and not self.names and not all(member.is_dir() for member in members):
            raise FormatError("it is a zip archive, but holds no .npy file")

    def _is_array(self, member: zipfile.ZipInfo) -> bool:
        """Tools leave notes beside the arrays, and macOS a "._" twin of each."""
        if member.filename.endswith(".npy"):
            return not member.filename.startswith("__MACOSX/")
        damaged = _translating(f"its member {member.filename!r} is damaged")
        with damaged, suppress(RuntimeError), self._zip.open(member) as file:  # Encrypted, say.
            return file.read(6) == b"\x93NUMPY"
        return False

    def arrays(self, names: Sequence[str]) -> Iterator[tuple[Stored, Compressed | None]]:
        """Each member's array, and the way to its bytes unless they lie in the file as they are."""
        for first in range(0, len(names), _GLANCES_AT_ONCE):
            some = names[first : first + _GLANCES_AT_ONCE]
            for name, glance in zip(some, self._glances(some), strict=True):
                try:
                    yield self._array(self._members[name], glance)
                except FormatError as error:
                    cause = f"member {quoted(name)}: {error.cause}"
                    raise FormatError(cause, fix=error.fix) from error

    def _glances(self, names: Sequence[str]) -> list[bytes]:
        offsets = np.array([self._members[name].header_offset for name in names], np.int64)
        sizes = np.minimum(self._file.size - offsets, _GLANCE_BYTES)
        packed = host.empty(int(sizes.sum())).data
        self._file.read_ranges(offsets, sizes, host_memory(packed))
        return [bytes(packed[a:b]) for a, b in pairwise([0, *sizes.cumsum().tolist()])]

    def _array(self, member: zipfile.ZipInfo, glance: bytes) -> tuple[Stored, Compressed | None]:
        _check(member)
        if member.compress_type == zipfile.ZIP_DEFLATED:
            compressed = Compressed(self._cursor, partial(self._zip.open, member))
            with compressed.opened() as expansion:
                return npy.read_header(expansion.read, member.file_size), compressed
        if len(glance) < _LOCAL_HEADER.size or not glance.startswith(b"PK\x03\x04"):
            raise FormatError("its local header is damaged")
        # These lengths need not be those in the central directory.
        _, name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(glance)
        skip = _LOCAL_HEADER.size + name_bytes + extra_bytes
        start = member.header_offset + skip

        def read(offset: int, nbytes: int) -> bytes:
            if skip + offset + nbytes <= len(glance):
                return glance[skip + offset : skip + offset + nbytes]
            return self._file.read(start + offset, nbytes)

        stored = npy.read_header(read, min(member.compress_size, self._file.size - start))
        whole = stored.offset + stored.nbytes == member.compress_size
        checksum = (zlib.crc32(read(0, stored.offset)), member.CRC) if whole else None
        return stored._replace(offset=start + stored.offset, checksum=checksum), None


def _check(member: zipfile.ZipInfo) -> None:
    if member.flag_bits & _ENCRYPTED:
        raise FormatError("it is encrypted")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise FormatError("it is compressed, but not by deflate as NumPy does it")
    if member.file_size > MAX_EXPANSION * member.compress_size:
        raise FormatError(
            f"it claims to expand from {member.compress_size} to {member.file_size} bytes, "
            f"past the limit of {MAX_EXPANSION} times"
        )


class Compressed:
    """A deflated member, which can only be read from its start."""

    def __init__(self, cursor: _Cursor, open_stream: Callable[[], IO[bytes]]) -> None:
        self._cursor = cursor
        self._open_stream = open_stream

    @contextmanager
    def opened(self, detour: str | None = None) -> Iterator[Expansion]:
        """One member of an archive at a time. `detour` is as for `RawFile.transfer`."""
        self._cursor.report_as(detour)
        with _translating("its compressed data is damaged"):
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
        with _translating("its compressed data is damaged"):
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


class _Cursor:
    """As much of a file as `zipfile` needs."""

    def __init__(self, file: OpenVersion) -> None:
        self._file = file
        self._position = 0
        self._detour: str | None = None
        self._ahead = 0, b""  # an offset, and the bytes from there on

    def report_as(self, detour: str | None) -> None:
        if detour != self._detour:
            self._detour, self._ahead = detour, (0, b"")

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = (0, self._position, self._file.size)[whence] + offset
        if position < 0:
            raise OSError("an offset lies before the start")
        self._position = position
        return position

    def read(self, nbytes: int = -1) -> bytes:
        if nbytes > MAX_DIRECTORY_BYTES:  # Nothing else is read in so large a piece.
            raise FormatError(
                f"the directory claims {nbytes} bytes, past the limit of {MAX_DIRECTORY_BYTES}"
            )
        left = max(self._file.size - self._position, 0)
        nbytes = left if nbytes < 0 else min(nbytes, left)
        start, ahead = self._ahead
        if not start <= self._position <= start + len(ahead) - nbytes:
            start = self._position
            ahead = self._file.read(start, max(nbytes, _AHEAD_BYTES), self._detour)
            self._ahead = start, ahead if nbytes < _AHEAD_BYTES else b""
        data = ahead[self._position - start : self._position - start + nbytes]
        self._position += len(data)
        return data


@contextmanager
def _translating(cause: str) -> Iterator[None]:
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
