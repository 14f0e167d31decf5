"""Loading a prefix from a cold disk into vLLM's host cache, beside its `fs` tier.

It needs the environment of `make test-vllm`. A real engine makes both tiers. They get the calls of
its scheduler: look-ups until all have an answer, and then one load for each request.
"""

from __future__ import annotations

import ctypes
import importlib
import os
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gds_store as gs
from bench.harness import MIB, OURS, bandwidth, equal, forget, main, noise, race, shrunk, sync

# What `blocks_per_chunk` is by default, and a size that spares either tier most of its files.
SETTINGS = {1: "as by default", 16: "blocks_per_chunk=16"}
PEER = "vLLM's fs"
PREFIX_BYTES = 256 * MIB


class Tier:
    """One of an engine's secondary tiers, which holds a key for each row of the host cache."""

    def __init__(self, tier: Any, view: memoryview, payload: NDArray[np.uint8]) -> None:
        self._tier, self._view = tier, view
        self._keys = [
            os.urandom(32) + bytes(4) for _ in range(len(payload) // tier.block_size_bytes)
        ]
        self.rows()[:] = payload
        tier.submit_store(self._job(0, range(len(self._keys)), is_load=False))
        self._wait(1)

    def rows(self) -> NDArray[np.uint8]:
        return np.asarray(self._view).view(np.uint8)[: len(self._keys)].reshape(-1)

    def load(self, requests: int) -> NDArray[np.uint8]:
        from vllm.v1.kv_offload.base import LookupResult

        tier, shares = self._tier, np.array_split(range(len(self._keys)), requests)
        jobs = [self._job(number, share, is_load=True) for number, share in enumerate(shares)]
        for job in jobs:
            for key in job.requested_keys:
                tier.lookup(key, job.req_context)
        tier.on_schedule_end(None)
        for job in jobs:
            while tier.lookup(job.requested_keys[-1], job.req_context) is LookupResult.RETRY:
                time.sleep(1e-4)
                tier.on_schedule_end(None)
            tier.submit_load(job)
        self._wait(requests)
        for job in jobs:
            tier.on_request_finished(job.req_context)
        return self.rows()

    def _job(self, number: int, rows: Any, *, is_load: bool) -> Any:
        from vllm.v1.kv_offload.base import ReqContext
        from vllm.v1.kv_offload.tiering.manager import TieringTransferJob

        keys, ids = [self._keys[row] for row in rows], np.array(rows)
        room = {"alloc_fn": lambda *_: (keys, ids)} if is_load else {"chunk_ids": ids}
        return TieringTransferJob(number, ReqContext(str(number)), keys, is_load, **room)

    def _wait(self, jobs: int) -> None:
        while jobs:
            time.sleep(1e-3)  # a quick step of the engine
            for result in self._tier.get_finished_jobs():
                if not result.success:
                    raise SystemExit(f"a job of {self._tier.tier_type} failed")
                jobs -= 1


def _load_the_peers_core(scratch: Path) -> None:
    """Without it the peer falls back to Python. It links to CUDA's libraries, and calls none."""
    for name in ("libnvrtc.so.13", "libc10_cuda.so", "libtorch_cuda.so"):
        try:
            ctypes.CDLL(name)
        except OSError:
            empty = ["cc", "-shared", "-xc", os.devnull, f"-Wl,-soname,{name}"]
            subprocess.run([*empty, "-o", scratch / name], check=True)
            ctypes.CDLL(str(scratch / name))
    if not vars(importlib.import_module("vllm.v1.kv_offload.tiering.fs.io"))["_HAS_FSIO_C"]:
        raise SystemExit("vLLM's fs tier has not found its compiled part")


def _race(folder: Path, name: str, layers: int, width: int) -> None:
    """`width` is the number of a layer's heads for keys, times their size."""
    (plugins := folder / "plugins").mkdir()
    importlib.import_module("tests.vllm.cpu").install_platform(plugins)
    harness = importlib.import_module("tests.vllm.harness")
    _load_the_peers_core(plugins)

    block_bytes = layers * width * harness.TOKENS * 4
    blocks = max(shrunk(PREFIX_BYTES) // block_bytes // max(SETTINGS), 1) * max(SETTINGS)
    payload, data = noise(blocks * block_bytes), folder / "data"
    model, tiers = harness.write_model(folder / "model"), dict[str, Tier]()
    with ExitStack() as stack:
        for chunk, setting in SETTINGS.items():
            ours = {"disk": f"{data}/ours{chunk}", "disk_bytes": 2 * payload.nbytes}
            extra = harness.extra_config("tier", ours, payload.nbytes) | {"blocks_per_chunk": chunk}
            extra["secondary_tiers"].append({"type": "fs", "root_dir": f"{data}/fs{chunk}"})
            shape = {"num_hidden_layers": layers, "head_dim": width // harness.HEADS}
            small = {"max_model_len": 64, "num_gpu_blocks_override": 8}
            engine = harness.Engine(model, "tier", {}, extra=extra, hf_overrides=shape, **small)
            manager = stack.enter_context(engine).scheduler.connector.scheduler.manager
            view = manager.primary_tier.get_kv_memoryview()
            for who, tier in zip((OURS, PEER), manager.secondary_tiers, strict=True):
                tiers[f"{who}, {setting}"] = Tier(tier, view, payload)
        payload.tofile(data / "whole")
        store = stack.enter_context(gs.Store(data))
        # Closing a descriptor of SQLite's files would drop this process's locks on them.
        files = [path for path in data.rglob("*") if path.is_file() and "index" not in path.name]
        files = [path for path in files if path.stat().st_size >= block_bytes]
        for path in files:
            sync(path)

        def one_file(tier: Tier) -> NDArray[np.uint8]:
            store.read_into("whole", tier.rows())
            return tier.rows()

        # Each engine has memory of its own, which the disk may fill at another rate.
        limits = {
            f"limit: one bare file, {setting}": partial(one_file, tiers[f"{OURS}, {setting}"])
            for setting in SETTINGS.values()
        }

        def prepare() -> None:
            for tier in list(tiers.values())[::2]:
                tier.rows()[:] = 0
            for path in files:
                forget(path)

        for requests in (1, 8):
            contenders: dict[str, Callable[[], Any]] = {
                who: partial(tier.load, min(requests, blocks // max(SETTINGS)))
                for who, tier in tiers.items()
            }
            results = race(
                f"{name}: {blocks} blocks of {block_bytes >> 10} KiB, cold, for {requests} at once",
                contenders | limits,
                lambda rows: equal(rows, payload),
                bandwidth(payload.nbytes),
                prepare=prepare,
            )
            for setting in SETTINGS.values():
                we, they = results[f"{OURS}, {setting}"], results[f"{PEER}, {setting}"]
                speed, cpu = they.seconds.over(we.seconds), we.cpu.over(they.cpu)
                print(f"  both {setting}: {speed.median:.2f}x at {cpu.median:.2f}x CPU")


def small(folder: Path) -> None:
    _race(folder, "SmolLM2-135M", layers=30, width=3 * 64)


def large(folder: Path) -> None:
    _race(folder, "Llama-3.1-8B", layers=32, width=8 * 128)


if __name__ == "__main__":
    main(small, large)
