"""Chunked arrays to the host, beside TensorStore, Zarr, netCDF4 and h5py. The files are cached.

Each contender opens the array and reads it, so that none has decoded chunks at hand.
"""

from __future__ import annotations

import importlib
import importlib.util
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import netCDF4
import numcodecs
import numpy as np
import zarr

import gds_store as gs
from bench import harness
from bench.harness import MIB, OURS, bandwidth, race, shrunk

CUBE_BYTES = 256 * MIB
GRID = 360, 720


def zarr3(folder: Path) -> None:
    """Target: 1x."""
    _zarr(folder / "a.zarr", "Zarr 3 with its defaults", "zarr3")


def zarr2(folder: Path) -> None:
    """Target: 1x."""
    _zarr(
        folder / "a.zarr", "Zarr 2 in Blosc", "zarr", zarr_format=2, compressors=numcodecs.Blosc()
    )


def shards(folder: Path) -> None:
    options = {"chunks": (8, 45, 45), "shards": (32, *GRID)}
    _zarr(folder / "a.zarr", "Zarr 3 in shards", "zarr3", **options)


def netcdf(folder: Path) -> None:
    """Target: 2.5x."""
    values, path = _cube(CUBE_BYTES // 2), folder / "a.nc"
    with netCDF4.Dataset(path, "w") as file:
        names = [file.createDimension(*each).name for each in zip("tyx", values.shape, strict=True)]
        file.createVariable("a", "f4", names, zlib=True)[...] = values

    def theirs() -> Any:
        with netCDF4.Dataset(path) as file:
            file.set_auto_maskandscale(False)
            return file["a"][...]

    _race("NetCDF with zlib", path, values, {"netCDF4": theirs})


def owners(folder: Path) -> None:
    """Codecs that we leave to the owner. Target: at most 1.5x its CPU time."""
    values, path = _cube(CUBE_BYTES // 8), folder / "a.h5"

    def by_h5py() -> Any:
        with h5py.File(path) as file:
            return file["a"][...]

    for chunks in (True, (4, 16, 16)):
        with h5py.File(path, "w") as file:
            file.create_dataset("a", data=values, chunks=chunks, compression="lzf")
        _race("HDF5 in LZF", path, values, {"h5py": by_h5py})
    options = {"zarr_format": 2, "filters": numcodecs.Delta("i4")}
    values, path = values.view("i4"), folder / "a.zarr"
    zarr.create_array(path, data=values, chunks=(8, 90, 90), **options)
    _race("Zarr 2 with Delta", path, values, {"Zarr": partial(_by_zarr, path)})


def _cube(nbytes: int) -> Any:
    """Temperatures to a hundredth of a degree: a smooth field, and noise."""
    steps = max(shrunk(nbytes) // (4 * GRID[0] * GRID[1]), 8)
    y, x = np.ogrid[: GRID[0], : GRID[1]]
    field = (280 + 20 * np.sin(y / 115) + 5 * np.cos(x / 40)).astype("f4")
    return (field + np.random.default_rng(0).standard_normal((steps, *GRID), "f4")).round(2)


def _zarr(path: Path, title: str, driver: str, **options: Any) -> None:
    zarr.create_array(path, data=(values := _cube(CUBE_BYTES)), **options)
    peers = {"Zarr": partial(_by_zarr, path)}
    if importlib.util.find_spec("tensorstore"):
        spec = {"driver": driver, "kvstore": {"driver": "file", "path": str(path)}}
        tensorstore = importlib.import_module("tensorstore")
        peers["TensorStore"] = partial(lambda: tensorstore.open(spec).result().read().result())
    else:
        print("TensorStore is not installed")
    _race(title, path, values, peers)


def _by_zarr(path: Path) -> Any:
    return zarr.open_array(path, mode="r")[...]


def _race(title: str, path: Path, values: Any, peers: dict[str, Any]) -> None:
    opened = partial(gs.open_array, path, device="cpu")
    race(
        f"{title}, {values.nbytes // MIB} MiB in chunks of {opened().chunks}",
        {OURS: lambda: opened()[...], **peers},
        lambda found: np.array_equal(found, values),
        bandwidth(values.nbytes),
    )


if __name__ == "__main__":
    harness.main(zarr3, zarr2, shards, netcdf, owners)
