"""Races against the modelled bucket, with default settings. Every figure is modelled."""

from __future__ import annotations

import importlib
import os
import shutil
import zlib
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import safetensors.numpy

import gds_store as gs
from bench import harness, remote
from bench.bucket import Bucket, Model, limits, peers, serve
from bench.bucket.race import gigabits, installed, milliseconds, race, run
from bench.harness import GIB, MIB, OURS, equal, noise, shrunk
from gds_store.memory import cuda

SIZE = shrunk(GIB)
OBSTORE = f"obstore, {peers.IN_FLIGHT} at a time"


def _store(bucket: Bucket, device: str = "cpu") -> gs.Store:
    """Its client is loaded, as the peers' are."""
    store = gs.Store(bucket.url, options=bucket.options, device=device)
    store.exists("absent")
    return store


def _obstores(bucket: Bucket, keys: list[str]) -> dict[str, Any]:
    """Which is faster depends on the cores."""
    return {
        OBSTORE: partial(peers.Obstore(bucket).objects, keys),
        "obstore, all at once": partial(peers.Obstore(bucket).objects, keys, len(keys)),
    }


def to_host(folder: Path) -> None:
    """Target: 35 Gb/s."""
    (data := noise(SIZE)).tofile(folder / "large")
    with serve(folder, Model()) as bucket:
        readers = {
            OURS: partial(_store(bucket).read, "large"),
            f"{OBSTORE}, in parts": partial(peers.Obstore(bucket).parts, "large", SIZE),
        }
        race("1 GiB to the host", bucket, readers, partial(equal, expected=data), gigabits(SIZE))


def to_gpu(folder: Path) -> None:
    """Target: 25 Gb/s, within the default 128 MiB of staging."""
    if isinstance(found := cuda.probe(), gs.DeviceError):
        print(f"\n1 GiB to a GPU is left out: {found}")
        return
    (data := noise(SIZE)).tofile(folder / "large")

    def upload(part: Any) -> Any:
        return found.cupy.asarray(np.frombuffer(part, np.uint8))

    def check(produced: Any) -> bool:
        parts = produced if isinstance(produced, list) else [produced]
        return equal([part.get() for part in parts], data)

    with serve(folder, Model()) as bucket:
        readers = {
            OURS: partial(_store(bucket, "cuda").read, "large"),
            f"{OBSTORE}, and CuPy": partial(peers.Obstore(bucket).parts, "large", SIZE, upload),
        }
        race("1 GiB to a GPU", bucket, readers, check, gigabits(SIZE))


def stalls(folder: Path) -> None:
    """Target: 20 Gb/s, with at most 10% more requests."""
    (data := noise(SIZE)).tofile(folder / "large")
    check = partial(equal, expected=data)
    with serve(folder, Model()) as bucket:
        usual = run(bucket, partial(_store(bucket).read, "large"), check).requests
    with serve(folder, Model(stall_share=0.03)) as bucket:
        readers = {
            OURS: partial(_store(bucket).read, "large"),
            f"{OBSTORE}, in parts": partial(peers.Obstore(bucket).parts, "large", SIZE),
        }
        title = "1 GiB to the host, where 3% of the requests stall"
        found = race(title, bucket, readers, check, gigabits(SIZE))
    print(f"  {found[OURS].requests / usual - 1:+.0%} requests, beside {usual} with no stalls")


def gpt2(folder: Path) -> None:
    """Target: 12 Gb/s, and ahead of Run:ai's streamer."""
    if not (weights := importlib.import_module("tests.models").cached("gpt2")):
        print("\nGPT-2 is absent; `python -m tests.models` fetches it")
        return
    (folder / "gpt2").mkdir()
    for name in (weights.name, "config.json"):
        shutil.copy(weights.with_name(name), folder / "gpt2")
    expected = safetensors.numpy.load_file(weights)

    def check(found: Any) -> bool:
        return found.keys() == expected.keys() and all(
            np.array_equal(found[name], array) for name, array in expected.items()
        )

    with serve(folder, Model()) as bucket, mock.patch.dict(os.environ, bucket.environment):
        os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
        loaders = {OURS: partial(gs.load, (_store(bucket), "gpt2"))}
        if installed("runai_model_streamer_s3"):
            loaders["Run:ai Model Streamer"] = partial(peers.runai, f"{bucket.url}/gpt2")
        race("GPT-2's folder", bucket, loaders, check, gigabits(weights.stat().st_size))


def write(folder: Path) -> None:
    """Target: 1x awscrt."""
    (data := noise(SIZE)).tofile(folder / "source")
    (empty := folder / "bucket").mkdir()
    with serve(empty, Model()) as bucket, mock.patch.dict(os.environ, bucket.environment):
        store = _store(bucket)

        def check(_: object) -> bool:
            crc, checksummed = bucket.audit("large")
            if not checksummed:
                print("  an upload had no true checksum")
            store.delete("large")
            return crc == zlib.crc32(data.data)

        writers: dict[str, Any] = {OURS: partial(store.write, "large", data)}
        if installed("awscrt"):
            upload = partial(peers.Crt(bucket).upload, folder / "source", "large")
            writers["awscrt, aiming at 100 Gb/s"] = upload
        race("1 GiB written, with checksums", bucket, writers, check, gigabits(SIZE))


def small_objects(folder: Path) -> None:
    """Targets: 1x obstore, and one request for one object."""
    data, keys = noise(500 * 110_000).reshape(500, -1), [f"{n}.jpg" for n in range(500)]
    for key, row in zip(keys, data, strict=True):
        row.tofile(folder / key)
    with serve(folder, Model()) as bucket:
        store, peer = _store(bucket), peers.Obstore(bucket)
        readers = {OURS: partial(store.read_many, keys), **_obstores(bucket, keys)}
        check = partial(equal, expected=data)
        race("500 objects of 110 KB", bucket, readers, check, milliseconds)
        readers = {OURS: partial(store.read, keys[0]), "obstore": partial(peer.objects, keys[:1])}
        race("One of them", bucket, readers, partial(equal, expected=data[0]), milliseconds)


def prefix(folder: Path) -> None:
    """Target: 1x obstore, which neither checks the blocks nor puts them in the caller's memory."""
    count = max(256 // harness.SHRINK, 8)
    data, keys = noise(count * MIB // 2).reshape(count, -1), [f"{n}" for n in range(count)]
    with gs.TensorCache(remote=folder) as cache:
        cache.put_many(dict(zip(keys, data, strict=True)))
    for key, row in zip(keys, data, strict=True):
        row.tofile(folder / key)
    with serve(folder, Model()) as bucket:
        cache, pages = gs.TensorCache(remote=(_store(bucket), "")), np.ones_like(data)

        def check(found: Any) -> bool:
            is_right = equal(found, data)
            pages.fill(0)
            return is_right

        readers = {OURS: partial(cache.get_many, keys, out=pages), **_obstores(bucket, keys)}
        race(f"A prefix of {count} blocks of 512 KiB", bucket, readers, check, milliseconds)


if __name__ == "__main__":
    under_limits = limits.slow_link, limits.ranks, limits.descriptors
    races = to_host, to_gpu, stalls, gpt2, write, small_objects, prefix
    harness.main(*races, *under_limits, remote.tls_cpu)
