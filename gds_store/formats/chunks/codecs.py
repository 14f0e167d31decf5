"""The steps of an encoding, undone on the host by libdeflate and numcodecs, without the GIL.

A chunk that they cannot undo is damaged. It never goes to its owner for a second opinion: HDF5
trusts what a chunk says of itself, and then crashes, or gives memory that nobody has set.
"""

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
from gds_store.extras import check_release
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
    """None if it is missing or too old."""
    with suppress(ImportError):
        check_release(library := importlib.import_module(name), "decoding")
        return library
    return None


def obstacle(steps: tuple[Step, ...]) -> str | None:
    """Why the host leaves such chunks to their owner."""
    if all(isinstance(step, Deflate | Shuffle | Crc32c) for step in steps):
        return None
    return None if _library("numcodecs") else "numcodecs is missing or too old"


class Codec:
    """The way back through these steps, to the `nbytes` of a chunk's items.

    Args:
        empty: Gives memory for what lies between two steps.
    """

    def __init__(self, steps: tuple[Step, ...], nbytes: int, empty: Callable[[int], Bytes]) -> None:
        self._nbytes, self._empty = nbytes, empty
        self._stages: list[Callable[[Bytes, Bytes | None], Bytes]] = []
        for step in steps:
            if isinstance(step, Checksum):
                self._stages.append(partial(self._verify, step))
                nbytes += CHECKSUM_BYTES
            elif isinstance(step, Shuffle):
                self._stages.append(partial(self._unshuffle, step))
            else:
                undo = self._inflate if isinstance(step, Deflate) else self._expand
                self._stages.append(partial(undo, step, nbytes))

    def decode(self, data: Bytes, out: Bytes | None = None) -> Bytes:
        """The items, in `out` if that is given.

        Raises:
            FormatError: The chunk is damaged.
        """
        for number in reversed(range(len(self._stages))):
            data = self._stages[number](data, None if number else out)
        check_size(len(data), self._nbytes)
        if out is None or data is out:
            return data
        out[:] = data
        return out

    def _verify(self, step: Checksum, data: Bytes, out: Bytes | None) -> Bytes:
        if (body := verified(step, data)) is None:
            raise _damaged("it does not match its checksum")
        return body

    def _unshuffle(self, step: Shuffle, data: Bytes, out: Bytes | None) -> Bytes:
        room = self._empty(len(data)) if out is None or len(out) != len(data) else out
        core.unshuffle(data.data, room.data, step.item_bytes)
        return room

    def _inflate(self, step: Any, nbytes: int, data: Bytes, out: Bytes | None) -> Bytes:
        return _inflated(step, data, nbytes)

    def _expand(self, step: Step, nbytes: int, data: Bytes, out: Bytes | None) -> Bytes:
        claimed_bytes = check_claim(step, data, nbytes)
        room = self._empty(nbytes) if out is None else out
        try:
            _expand(step, data, room, claimed_bytes)
        except FormatError:
            raise
        except (RuntimeError, ValueError, struct.error) as error:
            if "too small" in str(error):
                raise too_long(nbytes) from error
            raise _damaged(f"it cannot be decompressed ({error})") from error
        return room


def verified(step: Checksum, data: Bytes) -> Bytes | None:
    """The bytes before the checksum, if that holds."""
    if not len(body := data[:-CHECKSUM_BYTES]):
        return None
    if isinstance(step, Crc32c):
        stated = int.from_bytes(data[-CHECKSUM_BYTES:].data, "little")
        return body if core.crc32c([[body.data]], None, 0, 1) == [stated] else None
    fletcher32 = _library("numcodecs").Fletcher32()
    with suppress(RuntimeError):
        fletcher32.decode(data)
        return body
    with suppress(RuntimeError):  # HDF5 before 1.6.3 swapped the bytes of each half.
        fletcher32.decode(np.append(body, data[[-3, -4, -1, -2]]))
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
    return _damaged(f"it claims more than the {most_bytes} bytes it may have")


def check_size(found_bytes: int, nbytes: int) -> None:
    """Raises `FormatError` unless a chunk has the `nbytes` that are due."""
    if found_bytes > nbytes:
        raise too_long(nbytes)
    if found_bytes < nbytes:
        raise _damaged(f"it has only {found_bytes} of its {nbytes} bytes")


def _damaged(how: str) -> FormatError:
    return FormatError(f"a chunk is damaged: {how}")


def _inflated(step: Deflate, data: Bytes, nbytes: int) -> Bytes:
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
    except (zlib.error, OSError, EOFError) as error:
        raise _damaged(f"it cannot be decompressed ({error})") from error
    check_size(len(found), nbytes)
    if not is_whole:
        raise _damaged("it ends before its checksum")
    return np.frombuffer(found, np.uint8)


def _expand(step: Step, data: Bytes, out: Bytes, claimed_bytes: int | None) -> None:
    """numcodecs is silent about a chunk whose header claims too little to fill `out`."""
    numcodecs = _library("numcodecs")
    if isinstance(step, Zstd):
        numcodecs.zstd.decompress(data, out)
        if claimed_bytes not in (None, len(out)):  # More frames may follow. They have fitted.
            check_size(len(numcodecs.zstd.decompress(data)), len(out))
        return
    check_size(claimed_bytes or 0, len(out))
    if isinstance(step, BitshuffleLz4):
        _expand_bitshuffled(data, out, step.item_bytes)
    elif step == Lz4("hdf5"):
        _expand_blocks(data, out)
    else:
        (numcodecs.blosc if isinstance(step, Blosc) else numcodecs.lz4).decompress(data, out)


def _expand_block(block: Bytes, out: Bytes) -> None:
    _library("numcodecs").lz4.decompress(struct.pack("<I", len(out)) + block.data, out)


def _expand_blocks(data: Bytes, out: Bytes) -> None:
    """Each block follows its stored size, and is not compressed if that is its own."""
    _, block_bytes = _HDF5_LZ4_HEADER.unpack_from(data.data)
    position = _HDF5_LZ4_HEADER.size
    for start in range(0, len(out), block_bytes):
        room = out[start : start + block_bytes]
        (stored_bytes,) = struct.unpack_from(">I", data.data, position)
        block = data[position + 4 : (position := position + 4 + stored_bytes)]
        if len(block) != stored_bytes:
            raise _damaged("it ends within a block")
        if stored_bytes == len(room):
            room[:] = block
        else:
            _expand_block(block, room)


def _expand_bitshuffled(data: Bytes, out: Bytes, item_bytes: int) -> None:
    """Blosc has the same blocks under another header, and their sizes in the other byte order.

    The items past the last eight follow as they are.
    """
    _, block_bytes = _HDF5_LZ4_HEADER.unpack_from(view := data.data)
    block_bytes = block_bytes or max(8192 // item_bytes // 8 * 8, 128) * item_bytes  # its default
    nbytes = len(out) - len(out) % (8 * item_bytes)
    if block_bytes % (8 * item_bytes) or len(out) % item_bytes:
        raise _damaged("its blocks do not fit its items")
    position, starts, unshrunk = _HDF5_LZ4_HEADER.size, [], []
    for start in range(0, nbytes, block_bytes):
        (stored_bytes,) = struct.unpack_from(">I", view, position)
        starts.append(position)
        position += 4 + stored_bytes
        if stored_bytes == min(block_bytes, nbytes - start):
            unshrunk.append(slice(position - stored_bytes, position))
    if (end := position + len(out) - nbytes) > len(data):
        raise _damaged("it ends within a block")
    out[nbytes:] = data[position:end]
    if not starts:
        return
    lead = 16 + 4 * len(starts)
    sizes = item_bytes, nbytes, min(block_bytes, nbytes), lead + position
    places = np.array(starts) + lead
    head = _BLOSC_BITSHUFFLED_LZ4 + struct.pack("<B3I", *sizes) + places.astype("<u4").tobytes()
    frame = np.concatenate([np.frombuffer(head, np.uint8), data[:position]])
    fields = places[:, None] + np.arange(4)
    frame[fields] = frame[fields[:, ::-1]]
    for block in unshrunk:  # Blosc takes such a block for one that is not compressed.
        _expand_block(data[block], frame[lead:][block])
    _library("numcodecs").blosc.decompress(frame, out[:nbytes])
