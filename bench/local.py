"""Local files into fresh host memory, beside opendal, obstore, fsspec and NumPy."""

from __future__ import annotations

import asyncio
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import obstore
import opendal
from obstore.store import LocalStore

import gds_store as gs
from bench import harness
from bench.harness import GIB, MIB, OURS, Contenders, bandwidth, chill, equal, noise, race, warm

FILESYSTEM = fsspec.filesystem("file")


def whole_file_readers(path: Path) -> Contenders:
    store, name, size = gs.Store(path.parent, device="cpu"), path.name, path.stat().st_size
    operator, objects = opendal.Operator("fs", root=str(path.parent)), LocalStore(path.parent)
    readers: dict[str, Callable[[], Any]] = {
        OURS: lambda: store.read(name),
        "numpy.fromfile": lambda: np.fromfile(path, np.uint8),
        "fsspec cat_file": lambda: FILESYSTEM.cat_file(str(path)),
        "obstore get": lambda: obstore.get(objects, name).bytes(),
        "opendal read": lambda: operator.read(name),
    }
    if size > MIB:
        readers["obstore get_range"] = lambda: obstore.get_range(objects, name, start=0, end=size)
        readers["opendal read, 8 x 8 MiB"] = lambda: operator.read(
            name, concurrent=8, chunk=8 * MIB
        )
    return readers


def large_file(folder: Path) -> None:
    (data := noise(GIB)).tofile(path := folder / "large")
    readers, check = whole_file_readers(path), partial(equal, expected=data)
    race("1 GiB, cold", readers, check, bandwidth(GIB), prepare=lambda: chill(path))
    warm(path)
    race("1 GiB, cached", readers, check, bandwidth(GIB), rehearse_each_turn=True)


def small_file(folder: Path) -> None:
    (data := noise(4096)).tofile(path := folder / "small")
    readers, check = whole_file_readers(path), partial(equal, expected=data)
    race("One 4 KiB file by path, p50", readers, check, harness.latency, runs=5000)


def many_files(folder: Path) -> None:
    store, names = gs.Store(folder, device="cpu"), [f"{number}" for number in range(5000)]
    paths = [folder / name for name in names]
    texts = list(map(str, paths))

    def loop() -> list[bytes]:
        found = []
        for path in texts:
            with open(path, "rb", buffering=0) as file:
                found.append(file.read())
        return found

    def each(prepare: Callable[[Path], None]) -> None:
        for path in paths:
            prepare(path)

    readers: harness.Contenders = {
        OURS: partial(store.read_many, names),
        "a loop of open and read": loop,
    }
    for size in (4096, 110_000):
        data = noise(len(names) * size)
        for path, row in zip(paths, data.reshape(len(names), size), strict=True):
            row.tofile(path)
        check, rate = partial(equal, expected=data), harness.thousands(len(names))
        title = f"{len(names):,} files of {size:,} bytes"
        race(f"{title}, cold", readers, check, rate, prepare=partial(each, chill), runs=3)
        race(f"{title}, cached", readers, check, rate)


def ranges(folder: Path) -> None:
    (data := noise(GIB)).tofile(path := folder / "large")
    pages = np.random.default_rng(0).choice(GIB // 4096, 20_000, replace=False)
    starts, ends = (pages * 4096).tolist(), (pages * 4096 + 4096).tolist()
    store, objects = gs.Store(folder, device="cpu"), LocalStore(folder)
    operator = opendal.AsyncOperator("fs", root=str(folder))

    async def by_opendal() -> list[bytes]:
        return await asyncio.gather(
            *(operator.read("large", offset=at, size=4096) for at in starts)
        )

    def by_obstore(first: int, count: int) -> list[Any]:
        part = slice(first, first + count)
        return list(
            obstore.get_ranges(objects, "large", starts=starts[part], ends=ends[part], coalesce=0)
        )

    def by_one_file(first: int, count: int) -> list[bytes]:
        with open(path, "rb", buffering=0) as file:
            return [(file.seek(at), file.read(4096))[1] for at in starts[first : first + count]]

    def on_threads(read: Callable[[int, int], list[Any]]) -> list[Any]:
        with ThreadPoolExecutor(16) as pool:
            parts = pool.map(read, range(0, len(starts), 1250), [1250] * 16)
            return [buffer for part in parts for buffer in part]

    ours = {OURS: lambda: store.read_ranges("large", starts, 4096)}
    libraries = {
        "fsspec cat_ranges": lambda: FILESYSTEM.cat_ranges([str(path)] * len(starts), starts, ends),
        "obstore get_ranges": lambda: by_obstore(0, len(starts)),
        "obstore get_ranges, 16 threads": lambda: on_threads(by_obstore),
        "opendal read, gathered": lambda: asyncio.run(by_opendal()),
    }
    loops = {
        "seek and read": lambda: by_one_file(0, len(starts)),
        "seek and read, 16 threads": lambda: on_threads(by_one_file),
    }
    check = partial(equal, expected=data.reshape(-1, 4096)[pages])
    for state, prepare in {"cold": chill, "cached": warm}.items():
        for kind, peers in {
            "the libraries' range reads": libraries,
            "a loop of one's own": loops,
        }.items():
            title = f"20,000 random 4 KiB ranges, {state}, beside {kind}"
            rate = harness.thousands(len(starts))
            race(title, {**ours, **peers}, check, rate, prepare=partial(prepare, path))


def write(folder: Path) -> None:
    array, path = noise(512 * MIB), folder / "written"
    data, store = array.tobytes(), gs.Store(folder, device="cpu")
    operator, objects = opendal.Operator("fs", root=str(folder)), LocalStore(folder)

    def synced(put: Callable[[], object]) -> Callable[[], object]:
        def put_and_sync() -> None:
            put()
            harness.sync(path)

        return put_and_sync

    def remove() -> None:
        path.unlink(missing_ok=True)
        harness.sync(folder)

    writers = {
        OURS: lambda: store.write("written", data),
        "numpy tofile, fsync": synced(lambda: array.tofile(path)),
        "fsspec pipe_file, fsync": synced(lambda: FILESYSTEM.pipe_file(str(path), data)),
        "obstore put, fsync": synced(
            lambda: obstore.put(objects, "written", data, use_multipart=False)
        ),
        "obstore multipart, fsync": synced(lambda: obstore.put(objects, "written", data)),
        "opendal write": lambda: operator.write("written", data),
        "opendal write, 8 x 8 MiB": lambda: operator.write(
            "written", data, concurrent=8, chunk=8 * MIB
        ),
    }

    def check(_: object) -> bool:
        return equal(np.fromfile(path, np.uint8), array)

    race("512 MiB written and synced", writers, check, bandwidth(len(data)), prepare=remove)


def repeats(folder: Path) -> None:
    (data := noise(GIB)).tofile(path := folder / "large")
    print("\n1 GiB read five times, from cold")
    readers = {"numpy.fromfile": partial(np.fromfile, path, np.uint8)}
    for policy in ("auto", "use", "bypass"):
        store = gs.Store(folder, device="cpu", page_cache=policy)
        readers[f'{OURS}, page_cache="{policy}"'] = partial(store.read, "large")
    for name, read in readers.items():
        for _ in range(2):  # The first round is not measured.
            chill(path)
            rates = []
            for _ in range(5):
                start = time.perf_counter()
                produced = read()
                rates.append(bandwidth(GIB)(time.perf_counter() - start))
                assert equal(produced, data)
                del produced
        print(f"  {name:34}", *(f"{rate:>11}" for rate in rates))


READER = """
import resource, sys, time, numpy, gds_store
folder, policy = sys.argv[1:]
numpy.ones(512 << 20, "u1"), print(flush=True), input()
if policy == "numpy.fromfile":
    array = numpy.fromfile(folder + "/large", "u1")
else:
    array = gds_store.Store(folder, device="cpu", page_cache=policy).read("large")
print(time.monotonic(), resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512, flush=True)
input(), print(numpy.bitwise_xor.reduce(array.view("u8")[::2] * array.view("u8")[1::2]))
"""


def processes(folder: Path) -> None:
    (data := noise(512 * MIB)).tofile(path := folder / "large")
    digest = np.bitwise_xor.reduce(data.view("u8")[::2] * data.view("u8")[1::2])

    def together(policy: str) -> tuple[float, float]:
        command, pipe = [sys.executable, "-c", READER, str(folder), policy], subprocess.PIPE
        ranks: list[Any] = [
            subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) for _ in range(8)
        ]
        chill(path)
        for rank in ranks:
            rank.stdout.readline()
        start = time.monotonic()
        for rank in ranks:
            rank.stdin.write(b"\n")
        ends, fetched = zip(
            *(map(float, rank.stdout.readline().split()) for rank in ranks), strict=True
        )
        assert all(int(rank.communicate(b"\n")[0]) == digest for rank in ranks)
        return max(ends) - start, sum(fetched) / data.nbytes

    print("\nEight processes read one cold file of 512 MiB")
    for policy in ("numpy.fromfile", "auto", "use", "bypass"):
        seconds, fetched = sorted([together(policy) for _ in range(4)][1:])[1]
        print(f"  {policy:34}{seconds:8.2f} s, and the disk gave the file {fetched:.1f} times")


MEMORY = """
import sys, gds_store
def peak():
    return next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if "VmHWM" in line)
before = peak()
array = gds_store.Store(sys.argv[1], device="cpu").read("huge", offset=int(sys.argv[2]))
print(peak() - before - array.nbytes)
"""


def memory(folder: Path) -> None:
    gs.Store(folder).write("huge", [noise(GIB)] * 10)
    print("\nPeak memory beyond the result, for a cold file of 10 GiB")
    for offset in (0, 1):
        chill(folder / "huge")
        extra = int(subprocess.check_output([sys.executable, "-c", MEMORY, folder, str(offset)]))
        print(f"  from offset {offset}: {extra / MIB:.0f} MiB")


def importing(folder: Path) -> None:
    code = "import numpy, timeit; print(timeit.timeit('import gds_store', number=1))"
    # With its bytecode cached, as pip leaves an installed package. The first run writes it.
    command = [sys.executable, "-E", "-X", f"pycache_prefix={folder}", "-c", code]
    samples = [float(subprocess.check_output(command)) for _ in range(12)][1:]
    print(f"\nimport gds_store, after NumPy: {statistics.median(samples) * 1e3:.0f} ms")


if __name__ == "__main__":
    harness.main(
        large_file, ranges, small_file, many_files, write, repeats, processes, memory, importing
    )
