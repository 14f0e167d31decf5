"""The mover of `GdsOffloadingSpec`, between a GPU's pages and a disk, beside a file for each block.

On the simulated GPU the figures show the software's overhead, and nothing about any hardware.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import kvikio
import numpy as np
from gds_store.adapters.vllm._mover import Blocks, Mover

import gds_store as gs
from bench import harness
from bench.harness import GIB, OURS, SHRINK, bandwidth, chill, noise

# A model of 8 billion weights: 16 tokens of 8 heads in each of 32 layers.
LAYERS, PAGE_BYTES = 32, 64 << 10
BLOCKS = max(GIB // (LAYERS * PAGE_BYTES) // SHRINK, 2)
THREADS = min(16, BLOCKS)
PLAIN = "a file for each block"


class Pages:
    """Each layer's pages, of which a prefix has every one, in a seeded order."""

    def __init__(self) -> None:
        self.data = noise(LAYERS * BLOCKS * PAGE_BYTES)
        self.array = cupy.empty((LAYERS, BLOCKS, PAGE_BYTES), np.uint8)
        self.order = np.random.default_rng(0).permutation(BLOCKS)
        layers = self.array.data.ptr + BLOCKS * PAGE_BYTES * np.arange(LAYERS)
        self.addresses = np.add.outer(self.order * PAGE_BYTES, layers)

    def fill(self) -> None:
        self.array.set(self.data.reshape(self.array.shape))
        cupy.cuda.runtime.deviceSynchronize()

    def clear(self) -> None:
        self.array.data.memset(0, self.array.nbytes)
        cupy.cuda.runtime.deviceSynchronize()

    def are_right(self) -> bool:
        return harness.equal(self.array.get(), self.data)


class Ours:
    def __init__(self, pages: Pages, folder: Path, verify: bool) -> None:
        cache = gs.TensorCache(disk=folder, disk_bytes=4 * GIB, verify=verify)
        self.mover = Mover(cache, list(pages.array))
        self._keys = [b"block %d" % n for n in range(BLOCKS)]
        self._groups = [Blocks(pages.addresses, np.full(LAYERS, PAGE_BYTES))]
        self.store, self.load = (partial(self._run, v) for v in (self.mover.store, self.mover.load))
        self.clear = cache.clear

    def _run(self, begin: Callable[..., None]) -> Ours:
        begin(0, self._keys, self._groups)
        self.mover.wait([0])
        if not self.mover.finished()[0].succeeded:
            raise RuntimeError("the job failed")
        return self


class Plain:
    """No checksum and no budget. Each thread has a pinned block, and one strided copy moves it."""

    def __init__(self, pages: Pages, folder: Path, pool: ThreadPoolExecutor) -> None:
        self._pages, self._folder, self._pool = pages, folder, pool
        pinned = cupy.cuda.alloc_pinned_memory(nbytes := THREADS * LAYERS * PAGE_BYTES)
        self._pinned = np.frombuffer(pinned, np.uint8, nbytes).reshape(THREADS, -1)
        self._streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(THREADS)]
        self.store, self.load = (partial(self._run, work) for work in (self._store, self._load))
        self.load_by_kvikio = partial(self._run, self._load_by_kvikio)
        folder.mkdir()

    def clear(self) -> None:
        shutil.rmtree(self._folder)
        self._folder.mkdir()

    def _run(self, work: Callable[[int, int], None]) -> Plain:
        def share(thread: int) -> None:
            for block in range(thread, BLOCKS, THREADS):
                work(thread, block)

        list(self._pool.map(share, range(THREADS)))
        return self

    def _copy(self, thread: int, block: int, upload: bool) -> None:
        runtime, stream = cupy.cuda.runtime, self._streams[thread]
        host = self._pinned[thread].ctypes.data, PAGE_BYTES
        device = int(self._pages.addresses[block, 0]), BLOCKS * PAGE_BYTES
        ends = (*device, *host) if upload else (*host, *device)
        runtime.memcpy2DAsync(*ends, PAGE_BYTES, LAYERS, runtime.memcpyDefault, stream.ptr)
        stream.synchronize()

    def _store(self, thread: int, block: int) -> None:
        self._copy(thread, block, upload=False)
        (self._folder / str(block)).write_bytes(self._pinned[thread].data)

    def _load(self, thread: int, block: int) -> None:
        with (self._folder / str(block)).open("rb", buffering=0) as file:
            file.readinto(self._pinned[thread].data)
        self._copy(thread, block, upload=True)

    def _load_by_kvikio(self, thread: int, block: int) -> None:
        """A read for each page, as vLLM's own back end for GDS makes them."""
        with kvikio.CuFile(self._folder / str(block)) as file:
            for layer, page in enumerate(self._pages.array[:, self._pages.order[block]]):
                file.raw_read(page, PAGE_BYTES, layer * PAGE_BYTES)


def prefix(folder: Path) -> None:
    """A prefix of 8,192 tokens is stored, and loaded from the page cache and from the disk."""
    pages = Pages()
    with ThreadPoolExecutor(THREADS) as pool, ExitStack() as stack:
        ours = {
            f"{OURS}, checked": Ours(pages, folder / "checked", verify=True),
            f"{OURS}, verify=False": Ours(pages, folder / "unchecked", verify=False),
        }
        for one in ours.values():
            stack.enter_context(closing(one.mover))
        plain = Plain(pages, folder / "plain", pool)
        ways: dict[str, Ours | Plain] = {**ours, PLAIN: plain}

        def empty() -> None:
            pages.fill()
            for way in ways.values():
                way.clear()

        def was_stored(way: Any) -> bool:
            pages.clear()
            way.load()
            return pages.are_right()

        def cool() -> None:
            pages.clear()
            for path in filter(Path.is_file, folder.rglob("*")):
                if path.stat().st_size >= PAGE_BYTES and "index" not in path.name:
                    chill(path)

        title, rate = f"{BLOCKS} blocks of {LAYERS} pages", bandwidth(pages.data.nbytes)
        stores: harness.Contenders = {name: way.store for name, way in ways.items()}
        harness.race(f"{title}, stored", stores, was_stored, rate, prepare=empty, target="kv store")
        for way in ways.values():
            way.store()
        loads: harness.Contenders = {name: way.load for name, way in ways.items()}
        loads = {**loads, f"{PLAIN}, KvikIO": plain.load_by_kvikio}
        for state, prepare in (("cached", pages.clear), ("cold", cool)):
            race = partial(harness.race, prepare=prepare, target=f"kv load, {state}")
            race(f"{title}, loaded, {state}", loads, lambda _: pages.are_right(), rate)
        for name, one in ours.items():
            print(f"{name}: loaded by {', '.join(sorted(one.mover.load_routes()))}")


if __name__ == "__main__":
    harness.main(prefix)
