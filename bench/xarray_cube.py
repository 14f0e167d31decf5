"""A year of a Zarr cube from the modelled bucket, by the engine "gds" and by xarray on s3fs."""

from __future__ import annotations

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray
import zarr

import gds_store as gs
from bench import harness
from bench.bucket import Bucket, Model, serve
from bench.bucket.peers import IN_FLIGHT
from bench.bucket.race import milliseconds, race
from bench.harness import OURS, SHRINK

GRID = 181 // SHRINK, 360
YEAR = "2001"


def year(folder: Path) -> None:
    """Target: 4x xarray on s3fs with its defaults. Each turn opens the cube anew."""
    expected = _write_cube(folder / "cube.zarr")
    check = partial(np.array_equal, expected)
    with serve(folder, Model()) as bucket:
        store = gs.Store(bucket.url, options=bucket.options, device="cpu")
        store.exists("absent")  # Its client is loaded, as the peer's is after its first turn.
        ours = partial(_read_year, (store, "cube.zarr"), engine="gds")
        title = f"Open a cube and read {YEAR}: {len(expected)} chunks, {expected.nbytes >> 20} MiB"
        peers = {"xarray on s3fs": None, f"xarray on s3fs, tuned to {IN_FLIGHT} at once": IN_FLIGHT}
        for name, at_once in peers.items():
            readers = {OURS: ours, name: partial(_by_s3fs, bucket, at_once)}
            race(title, bucket, readers, check, milliseconds, turns=2 if SHRINK == 1 else 1)


def _write_cube(path: Path) -> Any:
    """Two years of days, a chunk for each, with Zarr's default codec. Returns the second year."""
    days = xarray.date_range("2000-01-01", "2001-12-31")
    values = np.random.default_rng(0).normal(280, 10, (len(days), *GRID)).round(1).astype("f4")
    coords = {"time": days, "lat": np.linspace(-90, 90, GRID[0]), "lon": np.arange(GRID[1])}
    cube = xarray.Dataset({"air": (("time", "lat", "lon"), values)}, coords)
    with warnings.catch_warnings(action="ignore"):  # Zarr 3 has no standard for consolidation.
        cube.to_zarr(path, encoding={"air": {"chunks": (1, *GRID)}}, consolidated=True)
    return cube["air"].sel(time=YEAR).to_numpy()


def _read_year(url: Any, **options: Any) -> Any:
    with xarray.open_dataset(url, **options) as cube:
        return cube["air"].sel(time=YEAR).to_numpy()


def _by_s3fs(bucket: Bucket, at_once: int | None) -> Any:
    options: dict[str, Any] = {
        "endpoint_url": bucket.endpoint,
        "key": bucket.options["access_key_id"],
        "secret": bucket.options["secret_access_key"],
        "client_kwargs": {"region_name": bucket.options["region"]},
    }
    if at_once:
        options["config_kwargs"] = {"max_pool_connections": at_once}
    with zarr.config.set({"async.concurrency": at_once} if at_once else {}):
        return _read_year(f"{bucket.url}/cube.zarr", engine="zarr", storage_options=options)


if __name__ == "__main__":
    harness.main(year)
