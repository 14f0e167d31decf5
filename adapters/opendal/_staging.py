"""Copies of any memory to and from `bytes`, which are all that the real package takes soundly."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from gds_store.raw.memory import BYTES, Memory, borrow, copy
from gds_store.raw.runtime import check_cancelled

PIECE_BYTES = 8 << 20


def payload(data: object) -> bytes | Memory:
    """What to write. Call it on the thread whose CUDA stream is meant."""
    return data if isinstance(data, bytes) else borrow(data, writable=False)


def pieces(data: bytes | Memory) -> Iterator[bytes]:
    if isinstance(data, bytes):
        yield data
        return
    for position in range(0, data.nbytes, PIECE_BYTES):
        check_cancelled()
        window = data.window(position, min(PIECE_BYTES, data.nbytes - position))
        piece, memory = BYTES.empty(window.nbytes)
        copy(window, memory)
        yield piece


def fill(out: Memory, read: Callable[[int], bytes]) -> int:
    """Fill `out` until `read` runs dry, and return the count of bytes."""
    total = 0
    while total < out.nbytes and (piece := read(min(PIECE_BYTES, out.nbytes - total))):
        copy(borrow(piece, writable=False), out.window(total, len(piece)))
        total += len(piece)
        check_cancelled()
    return total
