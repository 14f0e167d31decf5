"""The machine, and a round trip between a file and its GPU by each route."""

from __future__ import annotations

import importlib.util
import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Literal

import cupy
import numpy as np

import gds_store as gs
from bench import harness, records
from bench.harness import MIB, noise, shrunk

PACKAGES = ("torch", "jax", "transformers", "safetensors", "instanttensor", "fastsafetensors")
NVCOMP = "nvidia-libnvcomp-cu12", "nvidia-libnvcomp-cu13"


def machine(folder: Path) -> None:
    versions = [f"Python {platform.python_version()}", f"CuPy {cupy.__version__}"]
    for name in (*PACKAGES, "kvikio-cu12", "kvikio-cu13", *NVCOMP):
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    cuda, cores = cupy.cuda.runtime.driverGetVersion(), len(os.sched_getaffinity(0))
    card = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    simulated = importlib.util.find_spec("simgpu") is not None
    details = (
        f"driver for CUDA {cuda // 1000}.{cuda % 1000 // 10}, {cores} cores, "
        f"Linux {platform.release()}; {', '.join(versions)}"
    )
    print(f"{card}; {details}\nThe core is {importlib.import_module('gds_store._core').__file__}")
    records.add("machine", card=card, simulated=simulated, details=details)


def _round_trip(folder: Path, route: str, gds: Literal["never", "require"]) -> str:
    (data := noise(shrunk(256 * MIB))).tofile(path := folder / "original")
    harness.chill(path)
    transfers: list[gs.Transfer] = []
    store = gs.Store(folder, device="cuda", gds=gds, on_transfer=transfers.append)
    try:
        array = store.read("original")
        store.write("copy", array)
    except gs.GdsUnavailable as error:
        return f"not available: {error.cause}"
    if not (harness.equal(array.get(), data) and harness.equal(np.fromfile(folder / "copy"), data)):
        raise SystemExit(f"wrong bytes by {route}")
    if (taken := [transfer.route for transfer in transfers]) != [route, route]:
        raise SystemExit(f"asked for {route}, and got {taken}")
    read, written = (harness.bandwidth(t.nbytes)(t.seconds) for t in transfers)
    return f"the right bytes, read cold at {read} and written at {written}"


def _report(route: str, outcome: str) -> None:
    print(f"{route}: {outcome}")
    records.add("route", route=route, outcome=outcome)


def bounce(folder: Path) -> None:
    _report("bounce", _round_trip(folder, "bounce", "never"))


def cufile(folder: Path) -> None:
    _report("cufile", _round_trip(folder, "cufile", "require"))


if __name__ == "__main__":
    harness.main(machine, bounce, cufile)
