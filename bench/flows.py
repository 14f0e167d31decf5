"""Flows from storage: how well reading overlaps computing, and whether memory stays flat."""

from __future__ import annotations

import itertools
import multiprocessing
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gds_store as gs
from bench import harness
from bench.harness import GIB, MIB, OURS, chill, measure, noise
from gds_store import system
from gds_store.memory import cuda

FILE_BYTES = 4 * GIB
CHUNK_BYTES = 16 * MIB
CHUNKS = FILE_BYTES // CHUNK_BYTES
DISTINCT_CHUNKS = 16
ROUNDS = 3


class Checksum:
    """Sums the words of each chunk, and as its work takes the sines of `passes` times as many.

    With a `queue` it runs there, whoever calls it, one batch after another as on a GPU.
    """

    def __init__(self, queue: Executor | None) -> None:
        self._queue = queue
        self.passes = 0.02

    def __call__(self, chunks: Any) -> Any:
        return (
            self._queue.submit(self._sums, chunks).result() if self._queue else self._sums(chunks)
        )

    def _sums(self, chunks: Any) -> Any:
        words = chunks.view(np.uint64)
        sums, left = words.sum(axis=1), self.passes
        while left > 0:
            np.sin(words[:, : int(words.shape[1] * min(left, 1))])
            left -= 1
        return sums


def _write(path: Path) -> tuple[Any, list[int]]:
    """Some chunks to compute on without reading, and the sum of each chunk in the file."""
    chunks, sums = noise(DISTINCT_CHUNKS * CHUNK_BYTES).reshape(DISTINCT_CHUNKS, -1), []
    with path.open("wb") as file:
        for number, chunk in zip(range(CHUNKS), itertools.cycle(chunks)):
            chunk.view(np.uint64)[0] = number
            sums.append(int(chunk.view(np.uint64).sum()))
            file.write(chunk.data)
    return chunks, sums


def overlap(folder: Path) -> None:
    """A cold file, through a kernel that is tuned to take as long as the read.

    The targets are 1.2x the slower of the two alone, and 1.5x as fast as the loop. Without a GPU
    one core stands in for it, and then every core computes, so that the read must take from them.
    A flow allocates its buffers in each run, while the loops and the read alone are given theirs.
    """
    chunks, sums = _write(folder / "f")
    found = cuda.probe()
    if isinstance(found, gs.DeviceError):
        # Two callers keep the queue from running dry.
        with ThreadPoolExecutor(1) as queue:
            _overlap(folder, "cpu", "one core, for want of a GPU", Checksum(queue), 2, chunks, sums)
        cores = system.cores()
        _overlap(folder, "cpu", f"all {cores} cores", Checksum(None), cores, chunks, sums)
    else:
        name = found.runtime.getDeviceProperties(0)["name"].decode()
        _overlap(folder, "cuda:0", name, Checksum(None), 1, found.cupy.asarray(chunks), sums)


def _overlap(
    folder: Path,
    device: str,
    where: str,
    kernel: Checksum,
    lanes: int,
    chunks: Any,
    sums: list[int],
) -> None:
    # Left to itself, a store would keep a file in the page cache that it is asked for this often.
    store = gs.Store(folder, device=device, page_cache="bypass")
    source = gs.Flow.from_chunks((store, "f"), chunk_bytes=CHUNK_BYTES)
    buffer, pool = np.empty_like(chunks[:8]), ThreadPoolExecutor(lanes)

    def pieces() -> Iterator[Any]:
        for offset in range(0, FILE_BYTES, buffer.nbytes):
            store.read_into("f", buffer, offset=offset)
            yield buffer

    def one(chunk: Any) -> int:
        return int(kernel(chunk[None])[0])

    def read_alone() -> int:
        return sum(piece.nbytes for piece in pieces())

    def compute_alone() -> list[int]:
        return list(pool.map(one, itertools.islice(itertools.cycle(chunks), CHUNKS)))

    def seconds(work: Callable[[], Any], check: Callable[[Any], bool]) -> float:
        chill(folder / "f")
        started = time.perf_counter()
        produced, taken = work(), time.perf_counter() - started
        if not check(produced):
            raise SystemExit("wrong sums")
        return taken

    reading = measure(read_alone, FILE_BYTES.__eq__, partial(chill, folder / "f"), 3)[0]
    for _ in range(3):
        kernel.passes *= reading / seconds(compute_alone, bool)

    def through_map_gpu() -> list[int]:
        return source.map_gpu(kernel, devices=[device]).map(int).collect()

    def double_buffered() -> list[int]:
        totals: list[int] = []
        computing: list[Iterator[int]] = []
        halves = itertools.cycle(np.split(buffer, 2))
        for offset, half in zip(range(0, FILE_BYTES, buffer.nbytes // 2), halves, strict=False):
            store.read_into("f", half, offset=offset)
            computing.append(pool.map(one, half))
            if len(computing) == 2:
                totals += computing.pop(0)
        return [*totals, *computing.pop()]

    loop = "a read-then-compute loop"
    contenders: dict[str, Callable[[], list[int]]] = {
        loop: lambda: [total for piece in pieces() for total in pool.map(one, piece)],
        "double buffering by hand": double_buffered,
        f"{OURS}, map_gpu": through_map_gpu,
        f"{OURS}, map": source.map(one, workers=lanes).collect,
        **_spdl(store, one, lanes),
    }
    checked = {
        "reading alone": (read_alone, FILE_BYTES.__eq__),
        "the kernel alone": (compute_alone, lambda f: f[-DISTINCT_CHUNKS:] == sums[-len(chunks) :]),
        **{name: (work, sums.__eq__) for name, work in contenders.items()},
    }
    rounds = [[seconds(*pair) for pair in checked.values()] for _ in range(ROUNDS)]
    medians = dict(zip(checked, np.median(rounds, axis=0), strict=True))
    slower = max(medians["reading alone"], medians["the kernel alone"])
    print(f"\n{FILE_BYTES // GIB} GiB, cold, through a kernel tuned to the read, on {where}")
    for name, taken in medians.items():
        line = f"  {name:32}{taken:6.2f} s"
        if name in contenders:
            line += f"   takes {taken / slower:.2f}x the slower alone"
            line += f", {medians[loop] / taken:.2f}x as fast as the loop"
        print(line, flush=True)
    pool.shutdown()


def _spdl(store: gs.Store, one: Callable[[Any], int], lanes: int) -> dict[str, Any]:
    """SPDL has no reader for raw files, so it gets ours, and as much room to read ahead."""
    try:
        from spdl.pipeline import PipelineBuilder
    except ImportError:
        print("SPDL is absent")
        return {}

    def run() -> list[int]:
        pipeline = (
            PipelineBuilder()
            .add_source(range(0, FILE_BYTES, CHUNK_BYTES))
            .pipe(
                lambda offset: store.read("f", offset=offset, size=CHUNK_BYTES),
                concurrency=8,
                output_order="input",
            )
            .pipe(one, concurrency=lanes, output_order="input")
            .add_sink(8)
            .build(num_threads=8 + lanes)
        )
        with pipeline.auto_stop():
            return list(pipeline)

    return {"SPDL, on Store.read": run}


def _negated(batch: Any) -> Any:
    return -batch


def _peak_bytes(case: str, folder: Path, scale: int, pause_seconds: float) -> tuple[int, int]:
    """In a new process: the most host memory that it held, and what CuPy's pool grew to."""
    chunks = gs.Flow.from_chunks(folder / str(scale), chunk_bytes=4 * MIB)
    flow, per_pause = {
        "from_chunks, map": (chunks.map(_negated, workers=2), 1),
        "from_chunks, map_gpu": (chunks.map_gpu(_negated), 1),
        "from_iter, map_gpu": (gs.Flow.from_iter(range(scale * 10**6)).map_gpu(_negated), 5000),
    }[case]
    pool_bytes = 0
    for _ in itertools.islice(flow, 0, None, per_pause):
        time.sleep(pause_seconds)
        if isinstance(found := cuda.probe(), cuda.Cuda):
            pool_bytes = max(pool_bytes, found.cupy.get_default_memory_pool().total_bytes())
    status = Path("/proc/self/status").read_text().split()
    return int(status[status.index("VmHWM:") + 1]) << 10, pool_bytes


def memory(folder: Path) -> None:
    for scale in (1, 10):
        with (folder / str(scale)).open("wb") as file:
            file.truncate(scale * GIB)
    print("\nPeak MiB of a process (and of the GPU's pool), for 1 GiB of chunks or 1,000,000 items")
    print(f"  {'':24}{'as is':>16}{'10x as long':>16}{'slow consumer':>16}")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for case in ("from_chunks, map", "from_chunks, map_gpu", "from_iter, map_gpu"):
            line = f"  {case:24}"
            for scale, pause_seconds in ((1, 0), (10, 0), (1, 0.01)):
                host, gpu = pool.submit(_peak_bytes, case, folder, scale, pause_seconds).result()
                line += f"{f'{host // MIB}' + f' ({gpu // MIB})' * bool(gpu):>16}"
            print(line, flush=True)


def iteration(_: Path) -> None:
    items = range(2_000_000)
    flow = gs.Flow.from_iter(items)
    harness.race(
        "Time for each small item",
        {
            "a Python generator": lambda: deque((item for item in items), 1),
            f"{OURS}, from_iter": lambda: deque(flow, 1),
            f"{OURS}, from_iter, map": lambda: deque(flow.map(abs), 1),
            f"{OURS}, from_iter, with a report": lambda: deque(flow.iterate(on_report=id), 1),
        },
        lambda last: last[0] == items[-1],
        lambda seconds: f"{seconds / len(items) * 1e9:.0f} ns",
        runs=3,
    )


if __name__ == "__main__":
    harness.main(overlap, memory, iteration)
