"""Whole models and distributed checkpoints, beside PyTorch and safetensors."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gds_store.adapters.torch import CheckpointReader, CheckpointWriter
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import gds_store as gs
from bench import harness
from bench.harness import MIB, OURS, bandwidth, chill, noise, race, thousands, warm
from gds_store.cli.bench.timing import LEAST_TURNS
from tests import ranks, s3


def _each_file(folder: Path, action: Callable[[Path], None]) -> None:
    for path in folder.iterdir():
        action(path)
    ctypes.CDLL(None).malloc_trim(0)  # A program's one load gets new pages.


def _same(found: dict[str, Any], expected: dict[str, Any]) -> bool:
    return found.keys() == expected.keys() and all(
        torch.equal(found[n], expected[n]) for n in found
    )


def _state() -> dict[str, Any]:
    matrices = torch.from_numpy(noise(512 * MIB).view("i4")).reshape(64, 1024, 2048)
    return {f"w{number}": matrix.clone() for number, matrix in enumerate(matrices)}


def checkpoint(folder: Path) -> None:
    """Targets: 3x the stock reader, and 2x the stock writer."""
    warnings.simplefilter("ignore")
    state, rate = _state(), bandwidth(512 * MIB)
    into = {name: torch.zeros_like(tensor) for name, tensor in state.items()}

    def loaded(reader: Any) -> Any:
        dcp.load(into, storage_reader=reader(folder))
        return into

    def check(found: Any) -> bool:
        is_same = _same(found, state)
        for tensor in found.values():
            tensor.zero_()
        return is_same

    def empty() -> None:
        _each_file(folder, Path.unlink)

    writers = {OURS: CheckpointWriter, "FileSystemWriter": dcp.FileSystemWriter}
    race(
        "Saving 512 MiB in 64 tensors, synced",
        {n: partial(dcp.save, state, storage_writer=kind(folder)) for n, kind in writers.items()},
        lambda _: check(loaded(dcp.FileSystemReader)),
        rate,
        prepare=empty,
    )
    readers = {OURS: CheckpointReader, "FileSystemReader": dcp.FileSystemReader}
    for name, action in (("cold", chill), ("cached", warm)):
        race(
            f"Loading it, {name}",
            {n: partial(loaded, kind) for n, kind in readers.items()},
            check,
            rate,
            prepare=partial(_each_file, folder, action),
        )


def _reshard(folder: str) -> Any:
    """On each of two ranks: the seconds of each turn, and what ours read over its share."""
    mesh, sizes = init_device_mesh("cpu", (2,)), list[int]()
    store = gs.Store(folder, on_transfer=lambda transfer: sizes.append(transfer.nbytes))
    readers = {OURS: CheckpointReader((store, "")), "stock": dcp.FileSystemReader(folder)}
    seconds: dict[tuple[str, str], list[float]] = {}
    for axis, layout in enumerate(("rows", "columns")):
        share = partial(distribute_tensor, device_mesh=mesh, placements=[Shard(axis)])
        expected = {name: share(t, src_data_rank=None) for name, t in _state().items()}
        into = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
        for state, action in (("cold", chill), ("cached", warm)):
            for name, reader in [*readers.items()] * LEAST_TURNS:

                def prepare(action: Any = action, into: Any = into) -> None:
                    for tensor in into.values():
                        tensor.zero_()
                    _each_file(Path(folder), action)
                    dist.barrier()

                def check(_: object, into: Any = into, expected: Any = expected) -> bool:
                    return all(
                        torch.equal(into[n].to_local(), expected[n].to_local()) for n in into
                    )

                load = partial(dcp.load, into, storage_reader=reader)
                taken, _ = harness.measure(load, check, prepare, 1, rehearse=False)
                seconds.setdefault((f"by {layout}, {state}", name), []).append(taken)
    return seconds, sum(sizes) / (4 * LEAST_TURNS * 256 * MIB)


def resharding(folder: Path) -> None:
    """Targets: 3x the stock reader, and at most 1.1 times a rank's share."""
    warnings.simplefilter("ignore")
    dcp.save(_state(), checkpoint_id=folder)
    (seconds, read), _ = ranks.run(2, _reshard, folder)
    print(
        f"\n512 MiB saved by one rank and loaded by two, each of which read {read:.3f} of its share"
    )
    for case in dict.fromkeys(case for case, _ in seconds):
        ours, stock = (float(np.median(seconds[case, name])) for name in (OURS, "stock"))
        print(f"  {case:24}{bandwidth(512 * MIB)(ours):>14}   {stock / ours:.2f}x FileSystemReader")


def _columns(url: str, options: dict[str, str], together: bool) -> int:
    sizes: list[int] = []
    store = gs.Store(url, device="cpu", options=options, on_transfer=lambda t: sizes.append(t[0]))
    index = np.s_[:, dist.get_rank() * 512 : (dist.get_rank() + 1) * 512]
    expected = {name: tensor[index].numpy() for name, tensor in list(_state().items())[:16]}
    group = dist.group.WORLD if together else None
    found = gs.load((store, "m"), select=dict.fromkeys(expected, index), group=group)
    if not all(np.array_equal(found[name], part) for name, part in expected.items()):
        raise SystemExit("wrong bytes")
    return sum(sizes)


def group(folder: Path) -> None:
    """Target: 1.1 times the file."""
    save_file(dict(list(_state().items())[:16]), path := folder / "m")
    print("\nFour ranks load their columns of 128 MiB from S3: bytes fetched over the file's")
    with s3.serve() as server:
        (prefix := s3.Prefix(server)).put("m", path.read_bytes())
        for title, together in (("each by itself", False), ("with group", True)):
            fetched = sum(ranks.run(4, _columns, prefix.url, prefix.options, together))
            print(f"  {title:24}{fetched / path.stat().st_size:.3f}")


def experts(folder: Path) -> None:
    """Targets: 1x safetensors, also with `into`, and tensor by tensor within 2x of `safe_open`."""

    def ours(path: Path) -> Any:
        with gs.open_tensors(path, device="cpu", framework="torch") as tensors:
            return {name: tensors[name][...] for name in tensors}

    def theirs(path: Path) -> Any:
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name).clone() for name in list(file.keys())}

    def copied(path: Path) -> Any:
        return {name: tensor.clone() for name, tensor in load_file(path).items()}

    def filled(path: Path, into: dict[str, Any]) -> Any:
        return {name: into[name].copy_(tensor) for name, tensor in load_file(path).items()}

    def zero(into: dict[str, Any]) -> None:
        for tensor in into.values():
            tensor.zero_()

    for count in (2_000, 20_000):
        values = torch.from_numpy(noise(count * 4096).view("i2")).reshape(count, 32, 64)
        tensors = {f"experts.{index}.weight": v.clone() for index, v in enumerate(values)}
        save_file(tensors, path := folder / str(count))
        check, rate = partial(_same, expected=tensors), thousands(count)
        whole = {
            OURS: partial(gs.load, path, device="cpu", framework="torch"),
            "safetensors, mapped and cloned": partial(copied, path),
            "safetensors, pread": partial(load_file, path, backend="pread"),
        }
        race(f"{count:,} tensors of 4 KiB, cached", whole, check, rate)
        into = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
        fillers = {
            f"{OURS}, into": partial(gs.load, path, into=into),
            "safetensors, mapped, and copy_": partial(filled, path, into),
        }
        race("The same, into tensors that exist", fillers, check, rate, prepare=partial(zero, into))
        single = {f"{OURS} open_tensors": partial(ours, path), "safe_open": partial(theirs, path)}
        race("The same, into new ones, tensor by tensor", single, check, rate)


if __name__ == "__main__":
    harness.main(checkpoint, resharding, group, experts)
