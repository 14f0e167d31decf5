"""Reads under a limit: a slow link, ranks that share one, and few descriptors.

The link is the peer. Each reader is a new process with default settings.
"""

from __future__ import annotations

import multiprocessing
import resource
import time
import zlib
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Barrier

import gds_store as gs
from bench.bucket import Bucket, Model, most_in_flight, serve
from bench.bucket.race import gigabits
from bench.harness import GIB, MIB, noise, shrunk

_USUAL_DESCRIPTORS = 1024


def _read(options: Mapping[str, str], keys: list[str], start: Barrier) -> tuple[float, float, int]:
    """When it began and ended, and the CRC-32 of all that it read."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (_USUAL_DESCRIPTORS, most_files))
    store = gs.Store(Bucket.url, options=options, device="cpu")
    store.exists(keys[0])
    start.wait()
    began = time.monotonic()
    arrays = store.read_many(keys) if keys[1:] else [store.read(keys[0])]
    ended, crc = time.monotonic(), 0
    start.wait()
    for array in arrays:
        crc = zlib.crc32(array, crc)
    return began, ended, crc


def _fill_link(title: str, folder: Path, model: Model, ranks: int, files: int, nbytes: int) -> None:
    data, keys = noise(shrunk(nbytes)), [f"{number}.bin" for number in range(files)]
    for key, part in zip(keys, data.reshape(files, -1), strict=True):
        part.tofile(folder / key)
    context = multiprocessing.get_context("spawn")
    with (
        serve(folder, model) as bucket,
        context.Manager() as manager,
        ProcessPoolExecutor(ranks, context) as pool,
    ):
        start = manager.Barrier(ranks, timeout=120)
        readers = [pool.submit(_read, bucket.options, keys, start) for _ in range(ranks)]
        began, ended, crcs = zip(*(reader.result() for reader in readers), strict=True)
        log = bucket.take_log()
    if set(crcs) != {zlib.crc32(data.data)}:
        raise SystemExit("wrong bytes")
    seconds, total = (max(ended) - min(began)) / model.slowdown, ranks * data.nbytes
    print(f"\n{title} (modelled, time slowed {model.slowdown:g}x)")
    print(
        f"  {gigabits(total)(seconds)}, {total / seconds / model.link_rate:.2f}x the link; "
        f"{len(log)} requests, {most_in_flight(log)} at once, "
        f"{sum(exchange.nbytes for exchange in log) / total:.2f}x the bytes",
        flush=True,
    )


def slow_link(folder: Path) -> None:
    """Target: 0.9x the link."""
    model = Model(slowdown=1, link_rate=100e6 / 8)
    _fill_link("96 MiB over a link of 100 Mb/s", folder, model, 1, 1, 96 * MIB)


def ranks(folder: Path) -> None:
    """Target: 0.9x the link."""
    title = "Eight ranks read 192 MiB each over one link of 10 Gb/s"
    _fill_link(title, folder, Model(link_rate=10e9 / 8), 8, 1, 192 * MIB)


def descriptors(folder: Path) -> None:
    """Target: 0.9x the link."""
    title = "2,048 objects of 512 KiB with 1,024 descriptors, over a link of 10 Gb/s"
    _fill_link(title, folder, Model(link_rate=10e9 / 8), 1, 2048, GIB)
