"""Weights and rows into host memory, beside safetensors, fastsafetensors, Run:ai and NumPy."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gds_store as gs
from bench import harness
from bench.harness import GIB, MIB, OURS, bandwidth, chill, noise, race, thousands, warm

Tensors = dict[str, Any]
_module = importlib.import_module


def _safetensors_numpy(path: Path) -> Tensors:
    return dict(_module("safetensors.numpy").load_file(path))


def _safetensors_into(path: Path, into: Tensors) -> Tensors:
    for name, array in _safetensors_numpy(path).items():
        into[name][...] = array
    return into


def _zero(arrays: Tensors) -> None:
    for array in arrays.values():
        array.fill(0)


def _safetensors_torch(path: Path) -> Tensors:
    """Its tensors are views of a mapping, and no byte is loaded until they are copied."""
    return {name: t.clone() for name, t in _module("safetensors.torch").load_file(path).items()}


def _safetensors_pread(path: Path) -> Tensors:
    return dict(_module("safetensors.torch").load_file(path, backend="pread"))


def _fastsafetensors(path: Path) -> Tensors:
    with _module("fastsafetensors").fastsafe_open([str(path)], nogds=True, device="cpu") as file:
        return {name: file.get_tensor(name) for name in list(file.keys())}


def _runai(path: Path) -> Tensors:
    with _module("runai_model_streamer").SafetensorsStreamer() as streamer:
        streamer.stream_file(str(path), owned=True)
        return dict(streamer.get_tensors())


PEERS: dict[str, tuple[str, Callable[[Path], Tensors]]] = {
    "safetensors, NumPy": ("safetensors", _safetensors_numpy),
    "safetensors, PyTorch, mapped and cloned": ("safetensors", _safetensors_torch),
    "safetensors, PyTorch, pread": ("safetensors", _safetensors_pread),
    "fastsafetensors": ("fastsafetensors", _fastsafetensors),
    "Run:ai Model Streamer": ("runai_model_streamer", _runai),
}


def _installed(*modules: str) -> bool:
    absent = [module for module in modules if not importlib.util.find_spec(module)]
    for module in absent:
        print(f"{module} is absent")
    return not absent


def _copy_of_gpt2(folder: Path) -> Path | None:
    """On the disk that is measured."""
    if _installed("safetensors", "torch", "huggingface_hub"):
        if cached := _module("tests.models").cached("gpt2"):
            return Path(shutil.copy(cached, folder))
        print("GPT-2 is absent; `python -m tests.models` fetches it")
    return None


def _same(produced: Tensors, expected: Tensors) -> bool:
    return produced.keys() == expected.keys() and all(
        np.array_equal(produced[name], array) for name, array in expected.items()
    )


def _trim() -> None:
    """A program's one load gets new pages. Whether a repeat does is an accident of the heap."""
    ctypes.CDLL(None).malloc_trim(0)


def _forget(path: Path) -> None:
    chill(path)
    _trim()


def _ceiling(path: Path) -> None:
    """No loader can beat the disk."""
    data, store = np.fromfile(path, np.uint8), gs.Store(path.parent, device="cpu")
    check, prepare = partial(np.array_equal, data), partial(chill, path)
    seconds, _ = harness.measure(partial(store.read, path.name), check, prepare, runs=3)
    print(
        f"  {'(the bare file by O_DIRECT, into new memory)':46}{bandwidth(len(data))(seconds):>14}"
    )


def gpt2(folder: Path) -> None:
    if not (path := _copy_of_gpt2(folder)):
        return
    loaders = {
        f"{OURS}, NumPy": partial(gs.load, path, device="cpu"),
        f"{OURS}, PyTorch": partial(gs.load, path, device="cpu", framework="torch"),
    }
    loaders |= {name: partial(f, path) for name, (module, f) in PEERS.items() if _installed(module)}
    check, rate = partial(_same, expected=_safetensors_numpy(path)), bandwidth(path.stat().st_size)
    race("GPT-2, cold", loaders, check, rate, prepare=partial(_forget, path), runs=3)
    _ceiling(path)
    warm(path)
    race("GPT-2, cached", loaders, check, rate, prepare=_trim, runs=3)
    race("GPT-2, cached, where malloc may keep the last run's pages", loaders, check, rate, runs=3)


def rows(folder: Path) -> None:
    table = noise(GIB).view(np.uint32).reshape(-1, 1024)
    np.save(path := folder / "table.npy", table)
    chosen = np.random.default_rng(0).choice(len(table), 4096, replace=False)
    readers = {
        f"{OURS} open_array": lambda: gs.open_array(path, device="cpu")[chosen],
        'numpy.load(mmap_mode="r")': lambda: np.load(path, mmap_mode="r")[chosen],
    }
    check, rate = partial(np.array_equal, table[chosen]), thousands(len(chosen))
    title = "4,096 random 4 KiB rows of a 1 GiB .npy"
    race(f"{title}, cold", readers, check, rate, prepare=partial(chill, path))
    warm(path)
    race(f"{title}, cached", readers, check, rate)


def many_tensors(folder: Path) -> None:
    if not _installed("safetensors"):
        return
    for count in (1_000, 10_000, 100_000):
        values = noise(count * 256).view(np.uint32).reshape(count, 8, 8)
        tensors = {f"layers.{index}.weight": value for index, value in enumerate(values)}
        _module("safetensors.numpy").save_file(tensors, path := folder / f"{count}.safetensors")
        into = {name: np.empty_like(value) for name, value in tensors.items()}
        loaders = {
            OURS: partial(gs.load, path, device="cpu"),
            "safetensors, NumPy": partial(_safetensors_numpy, path),
        }
        check = partial(_same, expected=tensors)
        race(f"{count:,} tensors of 256 bytes", loaders, check, thousands(count), runs=3)
        fillers = {
            f"{OURS}, into": partial(gs.load, path, into=into),
            "safetensors, NumPy, and a copy": partial(_safetensors_into, path, into),
        }
        prepare = partial(_zero, into)
        race("The same, into arrays that exist", fillers, check, thousands(count), prepare=prepare)


_PEAK = """
import re, sys, numpy as np, gds_store as gs
from bench.harness import chill, warm, Path
from safetensors import safe_open

def kibibytes(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

path, state, mode = Path(sys.argv[1]), *sys.argv[2:]
options = {"device": "cpu"}
if mode == "into":
    with safe_open(path, "np") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}
    options = {"into": {name: np.ones(shape, "f4") for name, shape in shapes.items()}}
(chill if state == "cold" else warm)(path)
before = kibibytes("VmRSS")
tensors = gs.load(path, **options)
made = 0 if mode == "into" else sum(tensor.nbytes for tensor in tensors.values())
print((kibibytes("VmHWM") - before) * 1024 - made)
"""


def peak_memory(folder: Path) -> None:
    if not (path := _copy_of_gpt2(folder)):
        return
    print("\nGPT-2, peak resident memory beyond the tensors, each in a new process")
    for state in ("cold", "cached"):
        for mode in ("new arrays", "into"):
            extra = int(subprocess.check_output([sys.executable, "-c", _PEAK, path, state, mode]))
            print(f"  {f'{state}, {mode}':46}{extra / MIB:10.0f} MiB")


if __name__ == "__main__":
    harness.main(gpt2, rows, many_tensors, peak_memory)
