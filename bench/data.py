"""Tables, HDF5 and tar shards, beside pyarrow, h5py and webdataset. Local, and in a bucket.

It reads into a GPU if there is one, the simulated one too, and the peers then upload with CuPy.
"""

from __future__ import annotations

import io
import math
import subprocess
import sys
import tarfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs
import pyarrow.parquet as pq
import s3fs
import webdataset

import gds_store as gs
from bench import harness
from bench.bucket import Model, serve
from bench.harness import MIB, OURS, bandwidth, chill, noise, race, thousands
from gds_store.memory import cuda
from tests import s3

_found = cuda.probe()
upload: Callable[[Any], Any] = (
    np.asarray if isinstance(_found, gs.DeviceError) else _found.cupy.asarray
)
INTO = "into host memory" if isinstance(_found, gs.DeviceError) else "into the GPU"
DELAY_SECONDS = 0.03


def _host(array: Any) -> Any:
    return array.get() if hasattr(array, "get") else array


def _chill(folder: Path) -> None:
    for path in folder.iterdir():
        chill(path)


@contextmanager
def _bucket(folder: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """The folder as a modelled bucket: its name, and the settings that reach it."""
    model = Model(slowdown=1, wait_seconds=DELAY_SECONDS, connection_rate=math.inf)
    with serve(folder, model) as bucket:
        yield bucket.name, bucket.options


def _s3fs(options: dict[str, str]) -> Any:
    return s3fs.S3FileSystem(key=s3.KEY, secret=s3.SECRET, endpoint_url=options["endpoint"])


def _write_tables(folder: Path, rows: int) -> dict[str, Any]:
    columns = {f"c{n}": np.random.default_rng(n).random(rows) for n in range(20)}
    pq.write_table(table := pa.table(columns), folder / "parquet")
    with pa.ipc.new_file(str(folder / "arrow"), table.schema) as writer:
        writer.write_table(table, 1 << 20)
    return {name: columns[name] for name in ("c3", "c14")}


def tables(folder: Path) -> None:
    """Targets: Arrow 1.5x; Parquet 1x locally, and 1.3x from the modelled bucket."""
    expected = _write_tables(folder, 4 << 20)
    names, rate = list(expected), bandwidth(64 * MIB)

    def check(found: Any) -> bool:
        return all(np.array_equal(_host(found[name]), expected[name]) for name in names)

    def as_arrays(read: Callable[[], Any]) -> Any:
        return {
            name: upload(column.to_numpy())
            for name, column in zip(names, read().columns, strict=True)
        }

    def mapped() -> Any:
        table = pa.ipc.open_file(pa.memory_map(str(folder / "arrow"))).read_all()
        return table.select(names)

    def contenders(store: gs.Store, root: str, kind: str, fs: Any) -> dict[str, Any]:
        def scan() -> Any:
            return ds.dataset(f"{root}/{kind}", format=kind, filesystem=fs).to_table(names)

        def by_file() -> Any:
            if kind == "parquet":
                return pq.ParquetFile(f"{root}/{kind}", filesystem=fs, pre_buffer=True).read(names)
            options = pa.ipc.IpcReadOptions(included_fields=[int(name[1:]) for name in names])
            return pa.ipc.open_file(
                fs.open_input_file(f"{root}/{kind}"), options=options
            ).read_all()

        return {
            OURS: partial(gs.read_table, (store, kind), columns=names),
            "pyarrow.dataset": partial(as_arrays, scan),
            "pyarrow, the file's reader": partial(as_arrays, by_file),
        }

    for kind in ("arrow", "parquet"):
        players = contenders(gs.Store(folder), str(folder), kind, pa.fs.LocalFileSystem())
        players |= {"pyarrow, mapped": partial(as_arrays, mapped)} if kind == "arrow" else {}
        title = f"2 of 20 {kind} columns, cold, {INTO}"
        race(title, players, check, rate, prepare=partial(_chill, folder))
    with _bucket(folder) as (root, options):
        keys = {"access_key": s3.KEY, "secret_key": s3.SECRET, "region": s3.REGION}
        fs = pa.fs.S3FileSystem(**keys, endpoint_override=options["endpoint"])
        for kind in ("arrow", "parquet"):
            players = contenders(gs.Store(f"s3://{root}", options=options), root, kind, fs)
            race(f"2 of 20 {kind} columns, from the modelled bucket, {INTO}", players, check, rate)


def wide_tables(folder: Path) -> None:
    """Target: as many columns a second at 10,000 as at 1,000."""
    for count in (1000, 10_000):
        table = pa.table({f"c{n}": np.arange(100) + n for n in range(count)})
        pq.write_table(table, path := folder / f"{count}.parquet")

        def by_pyarrow(path: Path = path) -> dict[str, Any]:
            found = pq.read_table(path)
            arrays = (column.to_numpy() for column in found.columns)
            return dict(zip(found.column_names, arrays, strict=True))

        def check(found: Any, count: int = count) -> bool:
            return all(np.array_equal(found[f"c{n}"], np.arange(100) + n) for n in range(count))

        race(
            f"{count:,} Parquet columns of 100 rows, cached, into host memory",
            {OURS: partial(gs.read_table, path, device="cpu"), "pyarrow": by_pyarrow},
            check,
            thousands(count),
        )


def distinct_strings(folder: Path) -> None:
    """Target: at most twice pyarrow's CPU. It gives no codes, and we do."""
    numbers = np.random.default_rng(0).integers(1 << 62, size=1_000_000)
    table = pa.table({"id": [f"{number:032x}" for number in numbers.tolist()]})
    pq.write_table(table, path := folder / "ids.parquet")
    race(
        "A Parquet column of a million distinct strings, cached, into host memory",
        {OURS: partial(gs.read_table, path, device="cpu"), "pyarrow": partial(pq.read_table, path)},
        lambda found: pa.table(found).equals(table),
        thousands(len(table)),
    )


def hdf5(folder: Path) -> None:
    """Target: 5x."""
    values = noise(256 * MIB).view("u4").reshape(-1, 1024)
    with h5py.File(folder / "a.h5", "w") as file:
        file["contiguous"] = values
        file.create_dataset("chunked", data=values, chunks=(16, 1024))

    def compare(where: str, store: gs.Store, source: Callable[[], Any], count: int) -> None:
        rows = np.sort(np.random.default_rng(0).choice(len(values), count, replace=False))

        def ours(name: str) -> Any:
            return gs.open_array((store, "a.h5"), name=name)[rows]

        def theirs(name: str) -> Any:
            with h5py.File(source()) as file:
                return upload(file[name][rows])

        for name in ("contiguous", "chunked"):
            race(
                f"{count:,} random 4 KiB rows of {name} HDF5, {where}, {INTO}",
                {OURS: partial(ours, name), "h5py": partial(theirs, name)},
                lambda found: np.array_equal(_host(found), values[rows]),
                thousands(count) if count > 99 else lambda seconds: f"{count / seconds:.0f} /s",
                prepare=partial(_chill, folder),
            )

    compare("cold", gs.Store(folder), lambda: folder / "a.h5", 2048)
    with _bucket(folder) as (root, options):
        source = partial(_s3fs(options).open, f"{root}/a.h5", block_size=256 << 10)
        compare("from the modelled bucket", gs.Store(f"s3://{root}", options=options), source, 32)


def _write_shards(folder: Path, shards: int) -> list[int]:
    images = noise(500 * 110_000).reshape(500, -1)
    for shard in range(shards):
        with tarfile.open(folder / f"{shard:03}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for number, image in enumerate(images):
                for suffix, data in (("jpg", image.tobytes()), ("cls", b"%d" % number)):
                    (member := tarfile.TarInfo(f"{shard}-{number}.{suffix}")).size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    return [int(image.view("u8").sum()) for image in images] * shards


def shards(folder: Path) -> None:
    """Target: 2x. Samples are kept until the run ends, so that their bytes can be checked."""
    warnings.simplefilter("ignore")
    sums = _write_shards(folder, 4)
    paths = sorted(folder.iterdir())

    def theirs(urls: list[str]) -> list[Any]:
        samples = webdataset.WebDataset(urls, shardshuffle=False)
        return [{k: upload(np.frombuffer(s[k], "u1")) for k in ("jpg", "cls")} for s in samples]

    def compare(where: str, store: gs.Store, urls: list[str]) -> None:
        race(
            f"2,000 samples of 110 KB in 4 shards, {where}, {INTO}",
            {OURS: gs.Flow.from_tar((store, "*.tar")).collect, "webdataset": partial(theirs, urls)},
            lambda found: [int(_host(sample["jpg"]).view("u8").sum()) for sample in found] == sums,
            bandwidth(2000 * 110_000),
            prepare=partial(_chill, folder),
        )

    compare("cold", gs.Store(folder), [*map(str, paths)])
    with _bucket(folder) as (root, options):
        signed = [_s3fs(options).sign(f"{root}/{path.name}", 3600) for path in paths]
        compare("from the modelled bucket", gs.Store(f"s3://{root}", options=options), signed)


_PEAK = """
import re, sys, gds_store as gs
kind, folder, count = *sys.argv[1:3], int(sys.argv[3])
store = gs.Store(folder, device="cpu")
flow = {
    "parquet": lambda: gs.Flow.from_table((store, f"{count}/*.parquet")),
    "arrow": lambda: gs.Flow.from_table((store, f"{count}/*.arrow")),
    "tar": lambda: gs.Flow.from_tar((store, f"{count}/*.tar")),
    "h5": lambda: gs.Flow.from_rows(gs.open_array([(store, e.path) for e in store.list(str(count))
        if e.path.endswith(".h5")])),
}[kind]()
assert flow.fold(0, lambda total, item: total + 1) >= count // 2
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def memory(folder: Path) -> None:
    """Target: flat."""
    _write_tables(folder, 1 << 19)
    _write_shards(folder, 1)
    with h5py.File(folder / "h5", "w") as file:
        file.create_dataset(
            "t", data=noise(64 * MIB).reshape(-1, 4096), chunks=(256, 4096), shuffle=True
        )
    sources = {"parquet": "parquet", "arrow": "arrow", "tar": "000.tar", "h5": "h5"}
    print("\nPeak resident memory of a flow, in a new process, over 4 files and over 40")
    for kind, source in sources.items():
        line = f"  {kind:10}"
        for count in (4, 40):
            (folder / str(count)).mkdir(exist_ok=True)
            for number in range(count):
                (folder / f"{count}/{number}.{kind}").hardlink_to(folder / source)
            peak = subprocess.check_output([sys.executable, "-c", _PEAK, kind, folder, str(count)])
            line += f"{int(peak) >> 10:8} MiB"
        print(line, flush=True)


if __name__ == "__main__":
    harness.main(tables, wide_tables, distinct_strings, hdf5, shards, memory)
