"""Moves any memory to and from `bytes`, which are all that the real package takes soundly."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from gds_store.memory.borrow import borrow
from gds_store.memory.regions import DeviceRegion, HostRegion, Memory
from gds_store.runtime.workers import check_cancelled
from gds_store.store import Store

PIECE_BYTES = 8 << 20


def payload(data: object) -> bytes | Memory:
    """What to write. Call it on the thread whose CUDA stream is meant."""
    return data if isinstance(data, bytes) else borrow(data, writable=False)


def pieces(data: bytes | Memory) -> Iterator[bytes]:
    if isinstance(data, bytes):
        yield data
        return
    for window in _windows(data):
        if isinstance(region := window.regions[0], HostRegion):
            yield b"".join(region.views)
        else:
            stage = Store("memory://", device="cpu")
            stage.write("piece", window)
            yield stage.read_bytes("piece")


def fill(out: Memory, read: Callable[[int], bytes]) -> int:
    """Fill `out` until `read` runs dry, and return the count of bytes."""
    stage, total = Store("memory://", device="cpu"), 0
    for window in _windows(out):
        parts, missing = [], window.nbytes
        while missing and (part := read(missing)):
            parts.append(part)
            missing -= len(part)
        nbytes = stage.write("piece", parts).nbytes
        total += stage.read_into("piece", window.prefix(nbytes)).nbytes
        if missing:
            break
    return total


def _windows(memory: Memory) -> Iterator[Memory]:
    memory.wait()
    for region in memory.regions:
        for position in range(0, region.nbytes, PIECE_BYTES):
            check_cancelled()
            nbytes = min(PIECE_BYTES, region.nbytes - position)
            if isinstance(region, HostRegion):
                yield Memory([HostRegion(region.window(position, nbytes))], [])
            else:
                yield Memory([DeviceRegion(region.window(position, nbytes), region.gpu)], [])
