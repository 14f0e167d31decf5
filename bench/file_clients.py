"""h5py, pyarrow and PyTorch reading from S3 by gds::s3://, beside s3fs, with their requests."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
import h5py as hdf5
import numpy as np
import pyarrow as arrow
import torch
import torch.distributed.checkpoint as dcp
from pyarrow import parquet
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

from bench import harness
from bench.harness import MIB, OURS, noise, race
from tests import s3, servers

SIZE = 128 * MIB
PARTS = 64


class Job(NamedTuple):
    """`read` takes the URL of the folder and its options, and gives the parts by name."""

    read: Callable[[str, dict[str, str]], Any]
    parts: dict[str, Any]

    def check(self, found: Any) -> bool:
        return all(np.array_equal(found[name], part) for name, part in self.parts.items())


def _parts(nbytes: int) -> dict[str, Any]:
    return {f"part{n}": row for n, row in enumerate(noise(nbytes).view("i8").reshape(PARTS, -1))}


def h5py(folder: Path, nbytes: int) -> Job:
    def read(url: str, options: dict[str, str]) -> Any:
        with fsspec.open(f"{url}/a.h5", **options) as source, hdf5.File(source) as file:
            return {name: file[name][:] for name in parts}

    with hdf5.File(folder / "a.h5", "w") as file:
        for name, part in (parts := _parts(nbytes)).items():
            file.create_dataset(name, data=part, chunks=(len(part) // 8,))
    return Job(read, parts)


def pyarrow(folder: Path, nbytes: int) -> Job:
    def read(url: str, options: dict[str, str]) -> Any:
        with fsspec.open(f"{url}/a.parquet", **options) as source:
            return parquet.ParquetFile(source).read(list(wanted))

    table = arrow.table(parts := _parts(nbytes))
    parquet.write_table(table, folder / "a.parquet", len(table) // 4, use_dictionary=False)
    wanted = dict(list(parts.items())[::2])
    return Job(read, wanted)


def torch_load(folder: Path, nbytes: int) -> Job:
    def read(url: str, options: dict[str, str]) -> Any:
        with fsspec.open(f"{url}/a.pt", **options) as source:
            return torch.load(source)

    parts = _parts(nbytes)
    torch.save({name: torch.tensor(part) for name, part in parts.items()}, folder / "a.pt")
    return Job(read, parts)


def checkpoint(folder: Path, nbytes: int) -> Job:
    def read(url: str, options: dict[str, str]) -> Any:
        state = {name: torch.empty(len(part), dtype=torch.int64) for name, part in parts.items()}
        with warnings.catch_warnings(action="ignore"):  # It remarks that there is one process.
            dcp.load(state, storage_reader=FsspecReader(f"{url}/dcp", **options))
        return state

    parts = _parts(nbytes)
    with warnings.catch_warnings(action="ignore"):
        dcp.save({n: torch.tensor(part) for n, part in parts.items()}, checkpoint_id=folder / "dcp")
    return Job(read, parts)


def clients(folder: Path) -> None:
    jobs = {make.__name__: make(folder, SIZE) for make in (h5py, pyarrow, torch_load, checkpoint)}
    untyped: Any = servers
    with s3.serve() as server, untyped.Server(untyped.forward(server.endpoint)) as relay:
        prefix = s3.Prefix(server)
        for path in filter(Path.is_file, folder.rglob("*")):
            prefix.put(str(path.relative_to(folder)), path.read_bytes())
        urls = {OURS: f"gds::{prefix.url}", "s3fs": prefix.url}
        options = {"key": s3.KEY, "secret": s3.SECRET, "endpoint_url": server.endpoint}
        for title, job in jobs.items():
            readers = {name: partial(job.read, url, options) for name, url in urls.items()}
            race(title, readers, job.check, lambda seconds: f"{seconds:.2f} s")
            for name, url in urls.items():
                relay.requests.clear()
                job.read(url, options | {"endpoint_url": relay.url})
                print(f"  {name} makes {len(relay.requests)} requests")


if __name__ == "__main__":
    harness.main(clients)
