"""Random chunks of a Zarr array, beside Zarr's `LocalStore` and TensorStore."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from gds_store.adapters.zarr import GdsStore
from zarr.core.common import concurrent_map
from zarr.core.sync import sync
from zarr.storage import LocalStore

from bench import harness
from bench.harness import MIB, OURS, bandwidth, chill, equal, noise, race, warm

ARRAY_BYTES = 64 * MIB
AT_ONCE = 10  # Zarr's own default


def small(folder: Path) -> None:
    _chunks(folder, chunk_bytes=64 << 10, count=200)


def large(folder: Path) -> None:
    _chunks(folder, chunk_bytes=2 * MIB, count=20)


def _chunks(folder: Path, chunk_bytes: int, count: int) -> None:
    """Each row is a chunk, and is not compressed, so that the time is the store's and Zarr's."""
    data = noise(ARRAY_BYTES).reshape(-1, chunk_bytes)
    zarr.create_array(LocalStore(folder), data=data, chunks=(1, chunk_bytes), compressors=None)
    rows = np.random.default_rng(0).choice(len(data), count, replace=False).tolist()
    files = [folder / f"c/{row}/0" for row in rows]
    check, rate = partial(equal, expected=data[rows]), bandwidth(count * chunk_bytes)
    stores = {f"{OURS} under Zarr": GdsStore(folder), "Zarr's LocalStore": LocalStore(folder)}

    for state, put in {"cached": warm, "cold": chill}.items():
        prepare = partial(_each, put, files)
        for at_once in (1, AT_ONCE):
            title = f"{count} random chunks of {chunk_bytes >> 10} KiB, {state}, {at_once} at once"
            readers = {name: _zarr(store, rows, at_once) for name, store in stores.items()}
            race(title, readers, check, rate, prepare=prepare)
            # It replaces Zarr as well as the store, so it is shown apart from the ratio.
            if importlib.util.find_spec("tensorstore"):
                seconds, _ = harness.measure(_tensorstore(folder, rows, at_once), check, prepare, 5)
                print(f"  {'TensorStore, without Zarr':46}{rate(seconds):>14}")
            else:
                print("  TensorStore is not installed")


def _each(put: Callable[[Path], None], files: list[Path]) -> None:
    for file in files:
        put(file)


def _zarr(store: Any, rows: list[int], at_once: int) -> Callable[[], Any]:
    array = zarr.open_array(store, mode="r")
    if at_once == 1:
        return lambda: [array[row] for row in rows]
    requests = [(row,) for row in rows]
    return lambda: sync(concurrent_map(requests, array.async_array.getitem, at_once))


def _tensorstore(folder: Path, rows: list[int], at_once: int) -> Callable[[], Any]:
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(folder)}}
    array = importlib.import_module("tensorstore").open(spec, read=True).result()

    def read() -> list[Any]:
        futures: list[Any] = []
        for row in rows:
            if len(futures) >= at_once:
                futures[-at_once].result()
            futures.append(array[row].read())
        return [future.result() for future in futures]

    return read


if __name__ == "__main__":
    harness.main(small, large)
