"""The steps of an encoding, undone on the host by libdeflate and numcodecs, without the GIL."""

from __future__ import annotations

import functools
import gzip
import importlib
import io
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from gds_store import core
from gds_store.errors import FormatError
from gds_store.formats.chunks.encoding import (
    CHECKSUM_BYTES,
    BitshuffleLz4,
    Blosc,
    Checksum,
    Crc32c,
    Deflate,
    Lz4,
    Shuffle,
    Step,
    Zstd,
)
from gds_store.memory.host import Bytes

_BLOSC_HEADER = struct.Struct("<4xI4xI")  # the decoded and the stored size
_HDF5_LZ4_HEADER = struct.Struct(">QI")  # the decoded size, and that of a block
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


@functools.cache
def _library(name: str) -> Any:
    with suppress(ImportError):
        return importlib.import_module(name)
    return None


def obstacle(steps: tuple[Step, ...]) -> str | None:
    """Why the host leaves such chunks to their owner."""
    if any(isinstance(step, BitshuffleLz4) for step in steps):
        return "it is bitshuffled"
    if all(isinstance(step, Deflate | Shuffle | Crc32c) for step in steps):
        return None
    return None if _library("numcodecs") else "numcodecs is not installed"


def decode(
    steps: tuple[Step, ...],
    data: Bytes,
    nbytes: int,
    empty: Callable[[int], Bytes],
    out: Bytes | None = None,
) -> Bytes | None:
    """The `nbytes` of a chunk's items, in `out` if that is given. None if it is not as expected.

    Raises:
        FormatError: It claims more bytes than that, or than are stored.
    """
    found: Bytes | None
    for number in reversed(range(len(steps))):
        step, final = steps[number], None if number else out
        if isinstance(step, Checksum):
            found = verified(step, data)
        elif isinstance(step, Shuffle):
            fits = final is not None and len(data) == nbytes
            room = final if final is not None and fits else empty(len(data))
            core.unshuffle(data.data, room.data, step.item_bytes)
            found = room
        else:
            size = nbytes + CHECKSUM_BYTES * sum(isinstance(s, Checksum) for s in steps[:number])
            claimed_bytes = check_claim(step, data, size)
            if isinstance(step, Deflate):
                found = _inflated(step, data, size)
            else:
                found = empty(size) if final is None else final
                found = found if _expand(step, data, found, claimed_bytes) else None
        if found is None:
            return None
        data = found
    if len(data) != nbytes:
        return None
    if out is None or data is out:
        return data
    out[:] = data
    return out


def verified(step: Checksum, data: Bytes) -> Bytes | None:
    """The bytes before the checksum, if that holds."""
    if not len(body := data[:-CHECKSUM_BYTES]):
        return None
    if isinstance(step, Crc32c):
        stated = int.from_bytes(data[-CHECKSUM_BYTES:].data, "little")
        return body if core.crc32c([[body.data]], None, 0, 1) == [stated] else None
    with suppress(RuntimeError):
        _library("numcodecs").Fletcher32().decode(data)
        return body
    return None


def check_claim(step: Step, data: Bytes, most_bytes: int) -> int | None:
    """The decoded size that a compressed chunk's header gives, if it does.

    Raises:
        FormatError: That is more than `most_bytes`, or the chunk is cut short.
    """
    head, claimed_bytes = data[:18].tobytes(), None
    if isinstance(step, Blosc):
        claimed_bytes, stored_bytes = _BLOSC_HEADER.unpack_from(head.ljust(16, b"\xff"))
        if stored_bytes > len(data):  # Blosc would read past the end.
            raise FormatError(f"a chunk is truncated: it has only {len(data)} bytes")
    elif isinstance(step, Lz4) and step.framing == "numcodecs":
        claimed_bytes = int.from_bytes(head[:4], "little")
    elif isinstance(step, Lz4 | BitshuffleLz4):
        claimed_bytes = int.from_bytes(head[:8], "big")
    elif isinstance(step, Zstd) and head.startswith(_ZSTD_MAGIC) and len(head) > 5:
        is_one_segment = head[4] >> 5 & 1
        start = 6 - is_one_segment + (0, 1, 2, 4)[head[4] & 3]
        if width := (is_one_segment, 2, 4, 8)[head[4] >> 6]:
            claimed_bytes = int.from_bytes(head[start : start + width], "little")
            claimed_bytes += 256 if width == 2 else 0
    if claimed_bytes is not None and claimed_bytes > most_bytes:
        raise too_long(most_bytes)
    return claimed_bytes


def too_long(most_bytes: int) -> FormatError:
    return FormatError(
        f"a chunk is damaged: it claims more than the {most_bytes} bytes it may have"
    )


def _inflated(step: Deflate, data: Bytes, nbytes: int) -> Bytes | None:
    if deflate := _library("deflate"):
        inflate = deflate.zlib_decompress if step.framing == "zlib" else deflate.gzip_decompress
        with suppress(deflate.DeflateError, ValueError):
            if len(found := inflate(data, nbytes)) == nbytes:
                return np.frombuffer(found, np.uint8)
    # libdeflate does not tell a stream that is too long from a damaged one.
    try:
        if step.framing == "gzip":
            found, is_whole = gzip.GzipFile(fileobj=io.BytesIO(data.data)).read(nbytes + 1), True
        else:
            found = (stream := zlib.decompressobj()).decompress(data.data, nbytes + 1)
            is_whole = stream.eof
    except (zlib.error, OSError, EOFError):
        return None
    if len(found) > nbytes:
        raise too_long(nbytes)
    return np.frombuffer(found, np.uint8) if is_whole and len(found) == nbytes else None


def _expand(step: Step, data: Bytes, out: Bytes, claimed_bytes: int | None) -> bool:
    """numcodecs is silent about a chunk whose header claims too little to fill `out`."""
    numcodecs, is_full = _library("numcodecs"), claimed_bytes == len(out)
    try:
        if isinstance(step, Zstd):
            if data[:4].tobytes() != _ZSTD_MAGIC:
                return False
            numcodecs.zstd.decompress(data, out)
            return is_full or claimed_bytes is None
        if not is_full:
            return False
        if step == Lz4("hdf5"):
            return _expand_blocks(data, out)
        (numcodecs.blosc if isinstance(step, Blosc) else numcodecs.lz4).decompress(data, out)
    except (RuntimeError, ValueError, struct.error) as error:
        if "too small" in str(error):
            raise too_long(len(out)) from error
        return False
    return True


def _expand_blocks(data: Bytes, out: Bytes) -> bool:
    """Each block follows its stored size, and is not compressed if that is its own."""
    _, block_bytes = _HDF5_LZ4_HEADER.unpack_from(data.data)
    position = _HDF5_LZ4_HEADER.size
    for start in range(0, len(out), block_bytes):
        room = out[start : start + block_bytes]
        (stored_bytes,) = struct.unpack_from(">I", data.data, position)
        block = data[position + 4 : (position := position + 4 + stored_bytes)]
        if len(block) != stored_bytes:
            return False
        if stored_bytes == len(room):
            room[:] = block
        else:
            _library("numcodecs").lz4.decompress(struct.pack("<I", len(room)) + block.data, room)
    return True
