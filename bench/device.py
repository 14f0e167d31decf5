"""Local files into GPU memory, beside KvikIO and plain CuPy.

On the simulated GPU the figures show the software's overhead, and nothing about any hardware.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import kvikio
import kvikio.defaults
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

import gds_store as gs
from bench import harness
from bench.harness import GIB, MIB, OURS, SHRINK, bandwidth, chill, noise, shrunk, warm

THREADS = sorted({1, 4, 16, min(len(os.sched_getaffinity(0)), 64)})
BOUNCE = f"{OURS}, bounce"
PINNED = f"{harness.LIMIT}: a pinned copy"
# KvikIO's settings change between the contenders.
race = partial(harness.race, rehearse_each_turn=True)


class KvikioSettings:
    """Changes KvikIO's process-wide settings only when needed, so in an unmeasured run."""

    def __init__(self) -> None:
        self._current: dict[str, object] = {}

    def run(self, settings: dict[str, object], work: Callable[[], Any]) -> Any:
        if settings != self._current:
            kvikio.defaults.set(settings)
            self._current = settings
        return work()

    def each(
        self, work: Callable[[], Any], *, compat: bool = True, direct: bool = False
    ) -> dict[str, Any]:
        """A contender for each number of threads."""
        name = "KvikIO" + ", compatibility" * compat + ", O_DIRECT" * direct
        mode = kvikio.CompatMode.ON if compat else kvikio.CompatMode.OFF
        settings = {"compat_mode": mode, "auto_direct_io_read": direct}
        return {
            f"{name}, {n} threads": partial(self.run, {**settings, "num_threads": n}, work)
            for n in THREADS
        }


KVIKIO = KvikioSettings()


def holds(array: Any, expected: NDArray[np.uint8]) -> bool:
    """Compares, and then spoils the array so that it cannot pass again unfilled."""
    same = harness.equal(array.get(), expected)
    array.data.memset(0, array.nbytes)
    cupy.cuda.runtime.deviceSynchronize()
    return same


def by_kvikio(path: Path) -> Any:
    array = cupy.empty(path.stat().st_size, np.uint8)
    with kvikio.CuFile(path) as file:
        file.read(array)
    return array


def uploaded(array: NDArray[np.uint8]) -> Any:
    result = cupy.asarray(array)
    cupy.cuda.get_current_stream().synchronize()
    return result


def readers(path: Path) -> dict[str, Callable[[], Any]]:
    return {
        BOUNCE: partial(gs.Store(path.parent, device="cuda", gds="never").read, path.name),
        "numpy.fromfile, cupy.asarray": lambda: uploaded(np.fromfile(path, np.uint8)),
        **KVIKIO.each(partial(by_kvikio, path)),
    }


def pinned_empty(nbytes: int) -> NDArray[np.uint8]:
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)


def pinned_copy(data: NDArray[np.uint8]) -> Callable[[], Any]:
    """What the link gives, with no storage behind it."""
    pinned = pinned_empty(data.nbytes)
    pinned[:] = data

    def upload() -> Any:
        (array := cupy.empty(data.nbytes, np.uint8)).set(pinned)
        cupy.cuda.get_current_stream().synchronize()
        return array

    return upload


def cached(folder: Path) -> None:
    targets = {GIB: "large read", 4096: "small read"}
    for full, runs in [(GIB, 5), (4096, 1500), (256 * MIB, 10), (64 * MIB, 20), (4 * MIB, 300)]:
        (data := noise(size := shrunk(full))).tofile(path := folder / f"{size}")
        harness.sync(path)
        contenders = {**readers(path), PINNED: pinned_copy(data)}
        rate = bandwidth(size) if full > MIB else harness.latency
        check = partial(holds, expected=data)
        race(
            f"{size:,} bytes, cached", contenders, check, rate, runs=runs, target=targets.get(full)
        )


def pinned_download(array: Any) -> Callable[[], NDArray[np.uint8]]:
    """What the link gives towards the host."""
    return partial(array.get, out=pinned_empty(array.nbytes))


def downloaded(produced: NDArray[np.uint8], expected: NDArray[np.uint8]) -> bool:
    """As `holds`, for host memory."""
    same = harness.equal(produced, expected)
    produced[:] = 0
    return same


def save(folder: Path) -> None:
    """The time for which `save(wait=False)` holds up its caller."""
    array, path = uploaded(data := noise(shrunk(GIB))), folder / "saved.safetensors"
    tensors = {f"layers.{n:02}": row for n, row in enumerate(array.reshape(16, -1))}

    def check(produced: Any) -> bool:
        if isinstance(produced, np.ndarray):
            return downloaded(produced, data)
        produced.result()
        saved = safetensors.numpy.load_file(path)
        path.unlink()
        return harness.equal(np.concatenate([saved[name] for name in tensors]), data)

    contenders = {
        f"{OURS}, save(wait=False)": partial(gs.save, path, tensors, wait=False),
        "cupy.asnumpy": array.get,
        PINNED: pinned_download(array),
    }
    title = f"{data.nbytes:,} bytes saved, until the call returns"
    harness.race(title, contenders, check, bandwidth(data.nbytes), target="save")


def tensor_cache(folder: Path) -> None:
    """Blocks of 2 MiB, between the GPU and the host tier, and then the device tier."""
    array = uploaded(data := noise(shrunk(GIB)))
    count = max(data.nbytes // (2 * MIB), 4)
    blocks = {f"block {n}": row for n, row in enumerate(array.reshape(count, -1))}
    out, rate = cupy.empty_like(array), bandwidth(data.nbytes)

    with gs.TensorCache(host_bytes=2 * data.nbytes + 64 * MIB) as cache:

        def get() -> Any:
            cache.get_many(blocks, out=out.reshape(count, -1))
            return out

        def was_put(produced: Any) -> bool:
            return holds(get(), data) if produced is None else downloaded(produced, data)

        def empty() -> None:
            for key in blocks:
                cache.delete(key)

        title = f"{data.nbytes:,} bytes in {count} blocks"
        putters: harness.Contenders = {
            f"{OURS}, TensorCache": partial(cache.put_many, blocks),
            "cupy.asnumpy": array.get,
            PINNED: pinned_download(array),
        }
        harness.race(f"{title}, put", putters, was_put, rate, prepare=empty, target="cache put")
        cache.put_many(blocks)
        getters: harness.Contenders = {
            f"{OURS}, TensorCache": get,
            "cupy.asarray": partial(uploaded, data),
            PINNED: pinned_copy(data),
        }
        check = partial(holds, expected=data)
        harness.race(f"{title}, got", getters, check, rate, target="cache get")
        harness.race(f"{title}, put into new memory", putters, was_put, rate, prepare=cache.close)

    with gs.TensorCache(device_bytes=2 * data.nbytes) as cache:
        cache.put_many(blocks)
        getters = {f"{OURS}, TensorCache": get, "a copy on the GPU": partial(copied, array)}
        harness.race(f"{title}, got from the device tier", getters, check, rate)


def copied(array: Any) -> Any:
    result = cupy.empty_like(array)
    result.data.copy_from_device_async(array.data, array.nbytes)
    cupy.cuda.get_current_stream().synchronize()
    return result


def busy(folder: Path) -> None:
    # One small read may slip by between two turns of the other thread, so a run makes many.
    for size, reads, runs in [(shrunk(256 * MIB), 1, 5), (4096, max(200 // SHRINK, 2), 1)]:
        (data := noise(size)).tofile(path := folder / f"{size}")
        harness.sync(path)
        contenders = {name: partial(repeated, read, reads) for name, read in readers(path).items()}
        rate = bandwidth(size) if reads == 1 else partial(latency_of_one, reads)
        with harness.busy():
            title, check = f"{size:,} bytes, cached, busy", partial(holds, expected=data)
            race(title, contenders, check, rate, runs=runs)


def repeated(read: Callable[[], Any], times: int) -> Any:
    for _ in range(times - 1):
        read()
    return read()


def latency_of_one(reads: int, seconds: float) -> str:
    return harness.latency(seconds / reads)


def cold(folder: Path) -> None:
    (data := noise(size := shrunk(GIB))).tofile(path := folder / "large")
    contenders = readers(path) | KVIKIO.each(partial(by_kvikio, path), direct=True)
    check = partial(holds, expected=data)
    title = f"{size / GIB:.3g} GiB, cold"
    race(title, contenders, check, bandwidth(size), prepare=partial(chill, path), runs=3)


def ranges(folder: Path) -> None:
    (data := noise(shrunk(GIB))).tofile(path := folder / "large")
    pages = np.random.default_rng(0).choice(len(data) // 4096, 20_000 // SHRINK, replace=False)
    store = gs.Store(folder, device="cuda", gds="never")

    def one_by_one() -> Any:
        rows = cupy.empty((len(pages), 4096), np.uint8)
        with kvikio.CuFile(path) as file:
            reads = zip(rows, (pages * 4096).tolist(), strict=True)
            for future in [file.pread(row, file_offset=at) for row, at in reads]:
                future.get()
        return rows

    contenders = {
        BOUNCE: lambda: store.read_ranges("large", pages * 4096, 4096),
        "numpy.memmap, cupy.asarray": lambda: uploaded(
            np.memmap(path, mode="r").reshape(-1, 4096)[pages]
        ),
        # Reads this small stay on the calling thread, so more threads change nothing.
        **dict(list(KVIKIO.each(one_by_one).items())[:1]),
    }
    check = partial(holds, expected=data.reshape(-1, 4096)[pages])
    for state, prepare in {"cold": chill, "cached": warm}.items():
        title, rate = f"{len(pages):,} random 4 KiB ranges, {state}", harness.thousands(len(pages))
        race(title, contenders, check, rate, prepare=partial(prepare, path), runs=3)


def write(folder: Path) -> None:
    array, path = uploaded(data := noise(shrunk(512 * MIB))), folder / "written"

    def through_kvikio() -> None:
        with kvikio.CuFile(path, "w") as file:
            file.write(array)
        harness.sync(path)

    def through_numpy() -> None:
        array.get().tofile(path)
        harness.sync(path)

    def remove() -> None:
        path.unlink(missing_ok=True)
        harness.sync(folder)

    def check(_: object) -> bool:
        return harness.equal(np.fromfile(path, np.uint8), data)

    writers = {
        BOUNCE: partial(gs.Store(folder, gds="never").write, "written", array),
        "cupy.asnumpy, tofile": through_numpy,
        **KVIKIO.each(through_kvikio),
    }
    title = f"{data.nbytes / MIB:g} MiB written and synced"
    race(title, writers, check, bandwidth(data.nbytes), prepare=remove, runs=3)


def cufile(folder: Path) -> None:
    store = gs.Store(folder, device="cuda", gds="require")
    for full, states in [(256 * MIB, "cold cached busy"), (4 * MIB, "cached"), (4096, "cached")]:
        (data := noise(size := shrunk(full))).tofile(path := folder / f"{size}")
        read = partial(store.read, path.name)
        ours = partial(KVIKIO.run, {"compat_mode": kvikio.CompatMode.AUTO}, read)
        try:
            ours()
        except gs.GdsUnavailable as error:
            return print(f"\nNo cufile route here: {error.cause}")
        peers = KVIKIO.each(partial(by_kvikio, path), compat=False)
        contenders, check = {f"{OURS}, cufile": ours, **peers}, partial(holds, expected=data)
        rate, runs = (bandwidth(size), 10) if full > 4 * MIB else (harness.latency, 300)
        for state in states.split():
            prepare = partial(chill, path) if state == "cold" else lambda: None
            with harness.busy() if state == "busy" else nullcontext():
                title = f"{size:,} bytes through cuFile, {state}"
                race(title, contenders, check, rate, prepare=prepare, runs=runs)
    return None


if __name__ == "__main__":
    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    harness.main(cached, save, tensor_cache, busy, cold, ranges, write, cufile)
