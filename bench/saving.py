"""Saving a checkpoint, synced, beside safetensors."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

import gds_store as gs
from bench import harness
from bench.harness import MIB, OURS, bandwidth, noise, race

NBYTES = 512 * MIB
TENSORS = 128
MANY_TENSORS = 100_000


def synced(folder: Path) -> None:
    _race(f"{NBYTES >> 20} MiB in {TENSORS} tensors, synced", folder, _tensors(NBYTES, TENSORS))


def many(folder: Path) -> None:
    for count in (MANY_TENSORS // 10, MANY_TENSORS):
        _race(f"{count:,} tensors of 256 bytes, synced", folder, _tensors(256 * count, count))


def _race(title: str, folder: Path, tensors: dict[str, Any]) -> None:
    path = folder / "model.safetensors"

    def theirs() -> None:
        safetensors.numpy.save_file(tensors, path)
        harness.sync(path)
        harness.sync(folder)

    def remove() -> None:
        path.unlink(missing_ok=True)
        harness.sync(folder)

    def check(_: object) -> bool:
        return _same(safetensors.numpy.load_file(path), tensors)

    savers = {f"{OURS} save": lambda: gs.save(path, tensors), "safetensors, then fsync": theirs}
    rate = bandwidth(sum(tensor.nbytes for tensor in tensors.values()))
    race(title, savers, check, rate, prepare=remove, runs=3)


def _tensors(nbytes: int, count: int) -> dict[str, Any]:
    """Each in memory of its own, which is aligned no better than a model's."""
    rows = noise(nbytes).view(np.float32).reshape(count, -1)
    return {f"layers.{index}.weight": row.copy() for index, row in enumerate(rows)}


def _same(found: dict[str, Any], tensors: dict[str, Any]) -> bool:
    return found.keys() == tensors.keys() and all(
        found[name].tobytes() == tensor.tobytes() for name, tensor in tensors.items()
    )


if __name__ == "__main__":
    harness.main(synced, many)
