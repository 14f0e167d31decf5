"""Compressed chunks into a GPU: decoded there, beside the host's decoders and an upload.

On the simulated GPU only `share` says anything, as it counts and does not time.
"""

from __future__ import annotations

import importlib
import importlib.util
import zlib
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Literal

import cupy
import numpy as np
from numpy.typing import NDArray

import gds_store as gs
from bench import harness, records
from bench.harness import MIB, OURS, SHRINK, bandwidth, chill, shrunk, warm

Field = NDArray[np.float32]
# The summary takes the quickest of those whose names begin so.
HOST = "host"
_ZSTD = {"name": "zstd", "configuration": {"level": 0, "checksum": False}}


def field(count: int, chunk_bytes: int) -> Field:
    """Waves and noise, with ten bits kept as in weather data. Each row is a chunk."""
    values = np.random.default_rng(0).random((count, chunk_bytes // 4), np.float32)
    values += 280 + 20 * np.sin(np.arange(values.shape[1], dtype=np.float32) / 500)
    values.view(np.uint32)[...] &= 0xFFFF_E000
    return values


def zarr_3(path: Path, data: Field) -> None:
    chunk, shard = ((rows, data.shape[1]) for rows in (1, min(len(data), 256)))
    create = importlib.import_module("zarr").create_array
    create(path, data=data, chunks=chunk, shards=shard, compressors=[_ZSTD])


def zarr_2(path: Path, data: Field) -> None:
    blosc = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1}
    create = importlib.import_module("zarr").create_array
    create(path, data=data, chunks=(1, data.shape[1]), compressors=blosc, zarr_format=2)


def hdf5(path: Path, data: Field, **filters: Any) -> None:
    with importlib.import_module("h5py").File(path, "w") as file:
        file.create_dataset("a", data=data, chunks=(1, data.shape[1]), **filters)


def hdf5_deflate(path: Path, data: Field) -> None:
    """As `hdf5` with shuffle and gzip would, on all cores."""

    def encoded(row: Field) -> bytes:
        return zlib.compress(row.view(np.uint8).reshape(-1, 4).T.tobytes(), 4)

    with importlib.import_module("h5py").File(path, "w") as file, ThreadPoolExecutor() as pool:
        filters = {"chunks": (1, data.shape[1]), "shuffle": True, "compression": "gzip"}
        dataset = file.create_dataset("a", data.shape, data.dtype, **filters)
        for row, chunk in enumerate(pool.map(encoded, data)):
            dataset.id.write_direct_chunk((row, 0), chunk)


def _files(path: Path) -> list[Path]:
    return [file for file in (path, *path.rglob("*")) if file.is_file()]


def _has(*packages: str) -> bool:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        print(f"\nNot installed: {', '.join(missing)}")
    return not missing


def _ours(source: Any, decode: Literal["auto", "gpu", "host"]) -> Any:
    array = gs.open_array(source, device="cuda", decode=decode)
    return array[...]


def _tensorstore(path: Path, driver: str, pinned: Field) -> Any:
    """It decodes on all cores, straight into pinned memory."""
    library = importlib.import_module("tensorstore")
    stored = library.open({"driver": driver, "kvstore": f"file://{path}"}).result()
    library.array(pinned, copy=False, write=True).write(stored).result()
    (array := cupy.empty(pinned.shape, pinned.dtype)).set(pinned)
    cupy.cuda.get_current_stream().synchronize()
    return array


def _holds(array: Any, expected: Field) -> bool:
    """Compares, and then spoils the array so that its memory cannot pass again unfilled."""
    same = array.get().tobytes() == expected.tobytes()
    array.data.memset(0, array.nbytes)
    cupy.cuda.runtime.deviceSynchronize()
    return bool(same)


def race(folder: Path) -> None:
    data = field(max(1024 // SHRINK, 4), shrunk(MIB))
    memory = cupy.cuda.alloc_pinned_memory(data.nbytes)
    pinned = np.frombuffer(memory, data.dtype, data.size).reshape(data.shape)
    cases: dict[str, tuple[Callable[[Path, Field], None], str, str | None]] = {
        "Zarr 3 in Zstandard": (zarr_3, "zarr", "zarr3"),
        "Zarr 2 in Blosc": (zarr_2, "zarr", "zarr"),
        "HDF5 in Deflate": (hdf5_deflate, "h5py", None),
    }
    for name, (write, owner, driver) in cases.items():
        if not _has(owner):
            continue
        write(path := folder / write.__name__, data)
        for file in _files(path):
            harness.sync(file)
            warm(file)
        contenders = {
            f'{OURS}, decode="gpu"': partial(_ours, path, "gpu"),
            f'{HOST}: {OURS}, decode="host"': partial(_ours, path, "host"),
        }
        if driver and _has("tensorstore"):
            peer = partial(_tensorstore, path, driver, pinned)
            contenders[f"{HOST}: TensorStore, and a pinned copy"] = peer
        title = f"{name}, {len(data)} chunks of {data[0].nbytes:,} bytes, cached"
        check = partial(_holds, expected=data)
        harness.race(title, contenders, check, bandwidth(data.nbytes), target=name)


def cold(folder: Path) -> None:
    """Whether cuFile pays for chunks that are a file each, which it has to register one by one."""
    if not _has("zarr"):
        return
    data = field(max(1024 // SHRINK, 4), shrunk(MIB))
    zarr_2(path := folder / "cold", data)

    def prepare() -> None:
        for file in _files(path):
            chill(file)

    contenders = {
        f'{OURS}, gds="auto"': partial(_ours, (gs.Store(folder), path.name), "gpu"),
        'gds="never"': partial(_ours, (gs.Store(folder, gds="never"), path.name), "gpu"),
    }
    title = f"Zarr 2 in Blosc, {len(data)} files of {data[0].nbytes:,} decoded bytes, cold"
    check = partial(_holds, expected=data)
    harness.race(title, contenders, check, bandwidth(data.nbytes), prepare=prepare)


def share(folder: Path) -> None:
    """Of a cold file's stored chunks, the bytes that go by cuFile under the default `gds`."""
    data = field(32, MIB)
    cases: dict[str, tuple[Callable[[Path, Field], None], str, Any]] = {
        "HDF5, shuffled": (partial(hdf5, shuffle=True), "h5py", "auto"),
        "HDF5 in bitshuffle and LZ4": (
            partial(hdf5, compression=32008, compression_opts=(0, 2)),
            "hdf5plugin",
            "auto",
        ),
        "HDF5 in Deflate": (hdf5_deflate, "h5py", "gpu"),
        "A shard of Zarr 3 in Zstandard": (zarr_3, "zarr", "gpu"),
        "Zarr 2 in Blosc, a file for each chunk": (zarr_2, "zarr", "auto"),
    }
    for number, (name, (write, owner, decode)) in enumerate(cases.items()):
        if not _has(owner):
            continue
        importlib.import_module(owner)
        write(path := folder / str(number), data)
        transfers: list[gs.Transfer] = []
        store = gs.Store(folder, on_transfer=transfers.append)
        array = gs.open_array((store, path.name), device="cuda", decode=decode)
        for file in _files(path):
            chill(file)
        transfers.clear()
        if not _holds(array[...], data):
            raise SystemExit("wrong bytes")
        routes = Counter[str]()
        for transfer in (t for t in transfers if t.route != "host"):
            routes[transfer.route] += transfer.nbytes
        reasons = sorted(
            {t.reason for t in transfers if t.route == "bounce" or "by bounce" in t.reason}
        )
        outcome = (
            f'{name}, decode="{decode}": {routes["cufile"] / routes.total():.0%} of the chunks'
        )
        print(outcome := "; ".join([outcome, *reasons[:2]]))
        records.add("route", route="cufile", outcome=outcome)


if __name__ == "__main__":
    harness.main(share, race, cold)
