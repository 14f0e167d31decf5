"""The adapters: arrays beside `Store`, and bytes beside the libraries that they stand in for."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import opendal
from gds_store.adapters import opendal as our_opendal

import gds_store as gs
from bench import harness
from bench.harness import GIB, MIB, OURS, bandwidth, equal, latency, noise, race, warm

READ_BYTES = GIB
WRITE_BYTES = 512 * MIB
SMALL_BYTES = 4096


def arrays(folder: Path) -> None:
    (data := noise(READ_BYTES)).tofile(path := folder / "large")
    store, filesystem = gs.Store(folder), fsspec.filesystem("gds")
    operator = our_opendal.Operator("gds", root=str(folder))

    def through_a_file() -> Any:
        with fsspec.open(f"gds://{path}") as file:
            return file.read_array(device="cpu")

    readers = {
        "Store.read": lambda: store.read("large", device="cpu"),
        f"{OURS} fsspec cat_array": lambda: filesystem.cat_array(str(path), device="cpu"),
        f"{OURS} fsspec open, read_array": through_a_file,
        f"{OURS} opendal read_array": lambda: operator.read_array("large", device="cpu"),
    }
    warm(path)
    title, check = f"{_words(READ_BYTES)} as an array, cached", partial(equal, expected=data)
    race(title, readers, check, bandwidth(READ_BYTES), runs=2)


def reads(folder: Path) -> None:
    _reads(folder, READ_BYTES)
    _reads(folder, SMALL_BYTES)


def writes(folder: Path) -> None:
    _writes(folder, WRITE_BYTES)
    _writes(folder, SMALL_BYTES)


def _reads(folder: Path, nbytes: int) -> None:
    (data := noise(nbytes)).tofile(path := folder / "read")
    warm(path)
    rate, runs = (latency, 5000) if nbytes < MIB else (bandwidth(nbytes), 5)
    for readers in (
        {name: partial(fs.cat_file, str(path)) for name, fs in _filesystems().items()},
        {name: partial(operator.read, path.name) for name, operator in _operators(folder).items()},
    ):
        title = f"{_words(nbytes)} as bytes, cached"
        race(title, readers, partial(equal, expected=data), rate, runs=runs)


def _writes(folder: Path, nbytes: int) -> None:
    array, path = noise(nbytes), folder / "written"
    data = array.tobytes()

    def remove() -> None:
        path.unlink(missing_ok=True)
        harness.sync(folder)

    def check(_: object) -> bool:
        return equal(np.fromfile(path, np.uint8), array)

    rate, runs = (latency, 300) if nbytes < MIB else (bandwidth(nbytes), 5)
    filesystems, operators = _filesystems().items(), _operators(folder).items()
    for how, writers in {
        "not synced": {name: partial(fs.pipe_file, str(path), data) for name, fs in filesystems},
        "synced": {name: partial(op.write, path.name, data) for name, op in operators},
    }.items():
        race(f"{_words(nbytes)} written, {how}", writers, check, rate, prepare=remove, runs=runs)


def _filesystems() -> dict[str, Any]:
    # The adapter creates parents, which the local filesystem does with this option.
    local = fsspec.filesystem("file", auto_mkdir=True)
    return {f"{OURS} fsspec": fsspec.filesystem("gds"), "fsspec LocalFileSystem": local}


def _operators(folder: Path) -> dict[str, Any]:
    return {
        f"{OURS} opendal": our_opendal.Operator("gds", root=str(folder)),
        'opendal "fs"': opendal.Operator("fs", root=str(folder)),
    }


def _words(nbytes: int) -> str:
    return f"{nbytes >> 20} MiB" if nbytes >= MIB else f"{nbytes >> 10} KiB"


if __name__ == "__main__":
    harness.main(arrays, reads, writes)
