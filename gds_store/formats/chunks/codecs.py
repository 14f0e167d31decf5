"""The steps of an encoding, undone on the host by libdeflate and numcodecs, without the GIL."""

from __future__ import annotations

import gzip
import importlib
import io
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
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
_BLOSC_BITSHUFFLED_LZ4 = bytes([2, 1, 0x34])  # Two versions, and flags. No block is split.
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


@cache
def _library(name: str) -> Any:
    with suppress(ImportError):
        return importlib.import_module(name)
    return None


def obstacle(steps: tuple[Step, ...]) -> str | None:
    """Why the host leaves such chunks to their owner."""
    if all(isinstance(step, Deflate | Shuffle | Crc32c) for step in steps):
        return None
    return None if _library("numcodecs") else "numcodecs is not installed"


class Codec:
    """The way back through these steps, to the `nbytes` of a chunk's items.

    Args:
        empty: Gives memory for what lies between two steps.
    """

    def __init__(self, steps: tuple[Step, ...], nbytes: int, empty: Callable[[int], Bytes]) -> None:
        self._nbytes, self._empty = nbytes, empty
        self._stages: list[Callable[[Bytes, Bytes | None], Bytes | None]] = []
        for step in steps:
            if isinstance(step, Checksum):
                self._stages.append(partial(self._verify, step))
                nbytes += CHECKSUM_BYTES
            elif isinstance(step, Shuffle):
                self._stages.append(partial(self._unshuffle, step))
            else:
                undo = self._inflate if isinstance(step, Deflate) else self._expand
                self._stages.append(partial(undo, step, nbytes))

    def decode(self, data: Bytes, out: Bytes | None = None) -> Bytes | None:
        """The items, in `out` if that is given. None if the chunk is not as expected.

        Raises:
            FormatError: It claims more bytes than it may have, or than are stored.
        """
        for number in reversed(range(len(self._stages))):
            if (found := self._stages[number](data, None if number else out)) is None:
                return None
            data = found
        if len(data) > self._nbytes:
            raise too_long(self._nbytes)
        if len(data) < self._nbytes:
            return None
        if out is None or data is out:
            return data
        out[:] = data
        return out

    def _verify(self, step: Checksum, data: Bytes, out: Bytes | None) -> Bytes | None:
        return verified(step, data)

    def _unshuffle(self, step: Shuffle, data: Bytes, out: Bytes | None) -> Bytes:
        room = self._empty(len(data)) if out is None or len(out) != len(data) else out
        core.unshuffle(data.data, room.data, step.item_bytes)
        return room

    def _inflate(self, step: Any, nbytes: int, data: Bytes, out: Bytes | None) -> Bytes | None:
        return _inflated(step, data, nbytes)

    def _expand(self, step: Step, nbytes: int, data: Bytes, out: Bytes | None) -> Bytes | None:
        claimed_bytes = check_claim(step, data, nbytes)
        room = self._empty(nbytes) if out is None else out
        return room if _expand(step, data, room, claimed_bytes) else None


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
    if isinstance(step, Zstd):
        claimed_bytes = _size_of_frame(head)
    elif isinstance(step, Blosc):
        claimed_bytes, stored_bytes = _BLOSC_HEADER.unpack_from(head.ljust(16, b"\xff"))
        if stored_bytes > len(data):  # Blosc would read past the end.
            raise FormatError(f"a chunk is truncated: it has only {len(data)} bytes")
    elif step == Lz4("numcodecs"):
        claimed_bytes = int.from_bytes(head[:4], "little")
    elif isinstance(step, Lz4 | BitshuffleLz4):
        claimed_bytes = int.from_bytes(head[:8], "big")
    if claimed_bytes is not None and claimed_bytes > most_bytes:
        raise too_long(most_bytes)
    return claimed_bytes


def _size_of_frame(head: bytes) -> int | None:
    """None if Zstandard's header leaves it out, and 0 if this is no such header."""
    if not head.startswith(_ZSTD_MAGIC) or len(head) < 6:
        return 0
    is_one_segment = head[4] >> 5 & 1
    start = 6 - is_one_segment + (0, 1, 2, 4)[head[4] & 3]
    if not (width := (is_one_segment, 2, 4, 8)[head[4] >> 6]):
        return None
    return int.from_bytes(head[start : start + width], "little") + (256 if width == 2 else 0)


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
            numcodecs.zstd.decompress(data, out)
            return is_full or claimed_bytes is None
        if not is_full:
            return False
        if isinstance(step, BitshuffleLz4):
            return _expand_bitshuffled(data, out, step.item_bytes)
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


def _expand_bitshuffled(data: Bytes, out: Bytes, item_bytes: int) -> bool:
    """Blosc has the same blocks under another header, and their sizes in the other byte order.

    The items past the last eight follow as they are.
    """
    _, block_bytes = _HDF5_LZ4_HEADER.unpack_from(view := data.data)
    nbytes = len(out) - len(out) % (8 * item_bytes)
    if block_bytes % (8 * item_bytes) or len(out) % item_bytes:
        return False
    position, starts = _HDF5_LZ4_HEADER.size, []
    for start in range(0, nbytes, block_bytes):
        (stored_bytes,) = struct.unpack_from(">I", view, position)
        if stored_bytes == min(block_bytes, nbytes - start):  # Blosc would take it as it is.
            return False
        starts.append(position)
        position += 4 + stored_bytes
    if len(data) - position != len(out) - nbytes:
        return False
    out[nbytes:] = data[position:]
    if not starts:
        return True
    lead = 16 + 4 * len(starts)
    sizes = item_bytes, nbytes, min(block_bytes, nbytes), lead + position
    places = np.array(starts) + lead
    head = _BLOSC_BITSHUFFLED_LZ4 + struct.pack("<B3I", *sizes) + places.astype("<u4").tobytes()
    frame = np.concatenate([np.frombuffer(head, np.uint8), data[:position]])
    fields = places[:, None] + np.arange(4)
    frame[fields] = frame[fields[:, ::-1]]
    _library("numcodecs").blosc.decompress(frame, out[:nbytes])
    return True
