"""`TensorCache` beside a plain file for each block, itself with no disk, and Valkey."""

from __future__ import annotations

import importlib
import importlib.util
import itertools
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gds_store as gs
from bench import harness, valkey
from bench.harness import MIB, OURS, bandwidth, equal, latency, noise, race, shrunk
from gds_store.memory import host

BLOCK_BYTES = 64 << 10
# As many as vLLM's `fs` tier reads with.
THREADS = 16


class Blocks:
    """Random blocks with a key each, a plain file for each, and room to read them all into."""

    def __init__(self, folder: Path, block_bytes: int, total_bytes: int = 128 * MIB) -> None:
        count = max(shrunk(total_bytes) // block_bytes, 1)
        self.values = noise(count * block_bytes).reshape(count, block_bytes)
        self.keys = [os.urandom(32) for _ in range(count)]
        self.paths = [f"{folder}/plain/{key.hex()}" for key in self.keys]
        self.out = host.empty(self.values.nbytes).reshape(self.values.shape)
        self.folder, self.title = folder, f"{count} blocks of {block_bytes >> 10} KiB"

    def cache(self, name: str, **options: Any) -> gs.TensorCache:
        room_bytes = 2 * self.values.nbytes + MIB
        return gs.TensorCache(disk=self.folder / name, disk_bytes=room_bytes, **options)

    def put(self, cache: gs.TensorCache) -> gs.TensorCache:
        cache.put_many(dict(zip(self.keys, self.values, strict=True)))
        return cache

    def get(self, cache: gs.TensorCache) -> NDArray[np.uint8]:
        cache.get_many(self.keys, out=self.out)
        return self.out

    def write_files(self) -> None:
        (self.folder / "plain").mkdir(exist_ok=True)
        for path, value in zip(self.paths, self.values, strict=True):
            with open(path, "wb", buffering=0) as file:
                file.write(value.data)

    def read_files(self) -> NDArray[np.uint8]:
        for path, row in zip(self.paths, self.out, strict=True):
            with open(path, "rb", buffering=0) as file:
                file.readinto(row.data)
        return self.out

    def race(self, how: str, readers: harness.Contenders, *, cold: bool = False) -> None:
        def prepare() -> None:
            self.out.fill(0)
            for pattern in ("plain/*", "*/files/*") if cold else ():
                for path in self.folder.glob(pattern):
                    harness.chill(path)

        check, rate = partial(equal, expected=self.values), bandwidth(self.values.nbytes)
        race(f"{self.title}, {how}", readers, check, rate, prepare=prepare, runs=5 if cold else 15)


def disk_hits(folder: Path) -> None:
    (blocks := Blocks(folder, BLOCK_BYTES)).write_files()
    checked, unchecked = blocks.put(blocks.cache("ours")), blocks.cache("ours", verify=False)
    readers: harness.Contenders = {
        f"{OURS} get_many": partial(blocks.get, checked),
        f"{OURS} get_many, verify=False": partial(blocks.get, unchecked),
        "a plain file for each": blocks.read_files,
    }
    blocks.race("from the page cache", readers)


def puts(folder: Path) -> None:
    blocks = Blocks(folder, BLOCK_BYTES)
    cache = blocks.cache("ours")

    def empty() -> None:
        cache.clear()
        shutil.rmtree(folder / "plain", ignore_errors=True)
        blocks.out.fill(0)

    def check(written: gs.TensorCache | None) -> bool:
        return equal(blocks.get(written) if written else blocks.read_files(), blocks.values)

    writers: harness.Contenders = {
        f"{OURS} put_many": partial(blocks.put, cache),
        "a plain file for each": blocks.write_files,
    }
    race(f"{blocks.title}, put", writers, check, bandwidth(blocks.values.nbytes), prepare=empty)


def memory_hits(folder: Path) -> None:
    blocks = Blocks(folder, BLOCK_BYTES)
    room_bytes = 2 * blocks.values.nbytes + MIB
    caches = {
        f"{OURS} with a disk behind it": blocks.put(blocks.cache("ours", host_bytes=room_bytes)),
        "the same with none": blocks.put(gs.TensorCache(host_bytes=room_bytes)),
    }
    blocks.race("from host memory", {name: partial(blocks.get, c) for name, c in caches.items()})
    if any(cache.stats().disk.hits for cache in caches.values()):
        raise SystemExit("some hits were not in memory")


def cold(folder: Path) -> None:
    """bench/vllm_prefix.py has the race with vLLM's own tier."""
    for block_bytes in (360 << 10, 2 * MIB):
        (own := folder / str(block_bytes)).mkdir()
        (blocks := Blocks(own, block_bytes, 256 * MIB)).write_files()
        readers: harness.Contenders = {
            f"{OURS} get_many": partial(blocks.get, blocks.put(blocks.cache("ours"))),
            "a plain file for each": blocks.read_files,
            f"the same by O_DIRECT, on {THREADS} threads": partial(read_directly, blocks),
        }
        blocks.race("cold", readers, cold=True)


def read_directly(blocks: Blocks) -> NDArray[np.uint8]:
    def read(path: str, row: NDArray[np.uint8]) -> None:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
        os.readv(fd, [row.data])
        os.close(fd)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(read, blocks.paths, blocks.out))
    return blocks.out


def percentiles(
    put: Callable[[str, Any], object], get: Callable[[str], Any], nbytes: int, calls: int
) -> dict[str, float]:
    """Each of 64 keys is put and got in turn. The first round is not measured."""
    values = noise(65 * nbytes).reshape(65, nbytes)
    keys = [f"layer/{i}" for i in range(64)]
    samples: dict[str, list[float]] = {"put": [], "get": []}
    for turn in range(calls // len(keys) + 1):
        pairs = [(key, values[(i + turn) % len(values)]) for i, key in enumerate(keys)]
        for key, value in pairs:
            start = time.perf_counter()
            put(key, value)
            samples["put"].append(time.perf_counter() - start)
        for key, value in pairs:
            start = time.perf_counter()
            found = get(key)
            samples["get"].append(time.perf_counter() - start)
            if not equal(found, value):
                raise SystemExit("wrong bytes")
    return {
        f"{verb} p{share}": float(np.percentile(samples[verb][len(keys) :], share))
        for verb, share in itertools.product(samples, (50, 99))
    }


def beside_valkey(folder: Path) -> None:
    if not (valkey.find() and importlib.util.find_spec("redis")):
        print(f"\nabsent: Valkey or its client. {valkey.INSTALL}; pip install redis")
        return
    with valkey.serve() as port:
        client = importlib.import_module("redis").Redis(valkey.HOST, port)
        for name, nbytes, calls in (("4 KiB", 4096, 20_000), ("1 MiB", MIB, 2000)):
            cache = gs.TensorCache(host_bytes=128 * MIB)
            ours = percentiles(cache.put, cache.get, nbytes, calls)
            theirs = percentiles(lambda k, v: client.set(k, v.data), client.get, nbytes, calls)
            print(f"\n{name + ' in host memory':24}{OURS:>12}{'Valkey':>12}")
            for what, seconds in ours.items():
                ratio = theirs[what] / seconds
                print(f"  {what:22}{latency(seconds):>12}{latency(theirs[what]):>12}{ratio:8.2f}x")


if __name__ == "__main__":
    harness.main(disk_hits, puts, memory_hits, cold, beside_valkey)
