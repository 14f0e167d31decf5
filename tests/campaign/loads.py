"""The work of test_scale.py. Each prints the most memory that it took beyond its buffers."""

import asyncio
import os
import re
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import gds_store as gs
from tests.support import MIB, DeviceMemory, HostMemory

GIB = 1 << 30
# The least that a store takes, so that the short run too moves several times as much.
STAGING_BYTES = 8 * MIB
_excesses = [0]


def _status_bytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@contextmanager
def _measured(buffer_bytes=0):
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before = _status_bytes("VmRSS")
    yield
    _excesses.append(_status_bytes("VmHWM") - before - buffer_bytes)


def _words(offset, nbytes):
    """Each 8 bytes of a file hold their own offset."""
    return np.arange(offset, offset + nbytes, 8, dtype="u8")


def _on_host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def _compare(array, offset):
    for at in range(0, array.nbytes, 8 * MIB):
        piece = _on_host(array[at : at + 8 * MIB]).view("u8")
        assert np.array_equal(piece, _words(offset + at, piece.nbytes)), f"near {offset + at}"


def _open(folder, route):
    """A store that has its libraries loaded, and fails if it takes another route."""
    if route == "host":
        memory = HostMemory()
    else:
        import cupy

        memory = DeviceMemory(cupy)

    def check(transfer):
        assert transfer.route == route, transfer

    gds = "require" if route == "cufile" else "never"
    store = gs.Store(
        folder, device=memory.device, gds=gds, on_transfer=check, staging_bytes=STAGING_BYTES
    )
    store.write("warm", memory.empty(4096))
    store.read("warm")
    return store, memory


def _check_ranges(store, offsets, sizes):
    with _measured(int(sizes.sum())):
        found = store.read_ranges("file", offsets, sizes)
    at = np.repeat(offsets - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
    assert np.array_equal(_on_host(found), ((at & -8) >> (at % 8 * 8)).astype("u1"))


def huge_file(folder, seed, route, hole_bytes, nbytes):
    """The host takes it in one call each way. A GPU takes it in pieces, as a small one must."""
    store, memory = _open(folder, route)
    piece_bytes = nbytes if route == "host" else min(nbytes // 2, GIB // 4)
    starts = range(hole_bytes, hole_bytes + nbytes, piece_bytes)
    if route == "host":
        data = _words(hole_bytes, nbytes)
        with _measured():
            assert store.write("file", data).nbytes == nbytes
        del data
    else:
        piece = memory.empty(piece_bytes).view("u8")
        with store.open("file", "wb") as file:
            for start in starts:
                piece.set(_words(start, piece_bytes))
                with _measured():
                    file.write(piece)
    if hole_bytes:
        data = (path := Path(folder, "file")).read_bytes()
        with path.open("wb") as file:
            os.pwrite(file.fileno(), data, hole_bytes)

    end = hole_bytes + nbytes
    assert store.stat("file").size == end
    with open(f"{folder}/file", "rb") as file:  # Not by the store, whose faults might cancel out.
        for offset in (hole_bytes, 4 * GIB - 4096, end - 8192):
            _compare(np.frombuffer(os.pread(file.fileno(), 8192, offset), "u1"), offset)
    for start in starts:
        with _measured(piece_bytes):
            array = store.read("file", offset=start, size=piece_bytes)
        assert array.nbytes == piece_bytes
        _compare(array, start)
        del array

    random = np.random.default_rng(seed)
    offsets = np.append(random.integers(4 * GIB, end - 5000, 500), [4 * GIB - 3, end - 5000])
    _check_ranges(store, offsets, np.append(random.integers(0, 5000, 500), [MIB, 5000]))
    with store.open("file") as file:
        assert file.seek(-8192, os.SEEK_END) == end - 8192
        _compare(file.read_array(), end - 8192)
    print(max(_excesses))


def many_ranges(folder, seed, route, count):
    """In one call: short ones anywhere, and then rows in order with gaps between them."""
    store, _ = _open(folder, route)
    Path(folder, "file").write_bytes(_words(0, count * 256))
    random = np.random.default_rng(seed)
    _check_ranges(store, random.integers(0, count * 256 - 32, count), random.integers(0, 33, count))
    _check_ranges(store, np.arange(count) * 256, np.full(count, 16))
    print(max(_excesses))


def huge_listing(folder, seed, count):
    os.mkdir(f"{folder}/many")
    for number in range(count):
        os.mknod(f"{folder}/many/{number}")
    store, seen = gs.Store(folder, device="cpu"), np.ones(count, "u1")

    def note(entry):
        if entry.path != "many":
            seen[int(entry.path.removeprefix("many/"))] += 1

    async def list_in_asyncio():
        async for entry in store.aio.list(recursive=True):
            note(entry)

    with _measured():
        for entry in store.list("many"):
            note(entry)
        asyncio.run(list_in_asyncio())
    assert (seen == 3).all()
    store.delete("many", recursive=True)
    assert os.listdir(folder) == []
    print(max(_excesses))
