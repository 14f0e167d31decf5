"""The cache beside a plain file, no cache, and other caches. S3 is a server on loopback."""

from __future__ import annotations

import importlib
import importlib.util
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import numpy as np

import gds_store as gs
from bench import harness
from bench.harness import GIB, MIB, OURS, bandwidth, equal, noise, race
from tests import s3


def open_store(server: s3.Server, *layers: gs.layers.Cache) -> gs.Store:
    return gs.Store(f"s3://{server.bucket}", options=server.options, device="cpu", layers=layers)


def by_fsspec(kind: str, server: s3.Server, folder: Path) -> Callable[[], Any]:
    options = {"key": s3.KEY, "secret": s3.SECRET, "endpoint_url": server.endpoint}
    filesystem = fsspec.filesystem(
        kind, target_protocol="s3", target_options=options, cache_storage=str(folder / kind)
    )

    def read() -> Any:
        with filesystem.open(f"{server.bucket}/large") as file:
            return file.read()

    return read


def by_multi_storage_client(server: s3.Server, folder: Path) -> Callable[[], Any]:
    """Its telemetry is off unless it is configured."""
    library = importlib.import_module("multistorageclient")
    place = {"base_path": server.bucket, "endpoint_url": server.endpoint, "region_name": s3.REGION}
    keys = {"access_key": s3.KEY, "secret_key": s3.SECRET}
    profile = {
        "storage_provider": {"type": "s3", "options": place},
        "credentials_provider": {"type": "S3Credentials", "options": keys},
        "caching_enabled": True,
    }
    cache = {"size": "4G", "location": str(folder / "msc")}
    config = library.StorageClientConfig.from_dict(
        {"profiles": {"bench": profile}, "cache": cache}, profile="bench"
    )
    return partial(library.StorageClient(config).read, "large")


def disk_hit(folder: Path) -> None:
    data = noise(GIB)
    check, rate = partial(equal, expected=data), bandwidth(GIB)
    plain = gs.Store(folder, device="cpu")
    plain.write("plain", data)
    with s3.serve() as server:
        open_store(server).write("large", data)
        cache = gs.layers.Cache(disk=folder / "ours", disk_bytes=2 * GIB)
        store = open_store(server, cache)
        cache.prefetch(store, "large")
        files = [folder / "plain", *(folder / "ours/files").iterdir()]
        hit = {f"{OURS} disk hit": partial(store.read, "large")}
        beside_plain = hit | {"a plain file, by Store.read": partial(plain.read, "plain")}

        def chill() -> None:
            for file in files:
                harness.chill(file)

        race("1 GiB from the disk", beside_plain, check, rate, prepare=chill)
        out = np.zeros_like(data)
        into: harness.Contenders = {
            f"{OURS} disk hit": partial(store.read_into, "large", out),
            "a plain file, by Store.read_into": partial(plain.read_into, "plain", out),
        }

        def by_read() -> None:
            for file in files:
                harness.warm(file)

        def by_stores() -> None:
            for read in 2 * [*into.values()]:  # What is read a second time stays.
                read()

        # Who brought a file into the page cache decides the size of its folios, and so the speed.
        for warm, how in ((by_read, "read()"), (by_stores, "their stores")):
            chill()
            warm()
            title = f"1 GiB from the page cache, both brought there by {how}"
            race(title, beside_plain, check, rate)
            title, wipe = "The same, into memory that is there", partial(out.fill, 0)
            race(title, into, lambda _: check(out), rate, prepare=wipe)

        peers = {f"fsspec {k}": by_fsspec(k, server, folder) for k in ("simplecache", "blockcache")}
        race("1 GiB from the page cache, beside fsspec", hit | peers, check, rate, runs=2)
        if importlib.util.find_spec("multistorageclient"):
            peers = {"multi-storage-client": by_multi_storage_client(server, folder)}
            race("The same, beside NVIDIA's", hit | peers, check, rate, runs=2)
        else:
            print("\nabsent: multi-storage-client")
        if cache.stats().fetched_bytes != GIB:
            raise SystemExit("some reads were no hits")


def first_read(folder: Path) -> None:
    data = noise(512 * MIB)
    with s3.serve() as server:
        (uncached := open_store(server)).write("large", data)
        on_disk = gs.layers.Cache(disk=folder / "ours", disk_bytes=GIB)
        on_host = gs.layers.Cache(host_bytes=GIB)

        def empty() -> None:
            on_host.close()
            shutil.rmtree(folder / "ours", ignore_errors=True)

        def read_through(cache: gs.layers.Cache, store: gs.Store) -> Any:
            before, array = cache.stats(), store.read("large")
            after = cache.stats()
            kept = after.disk.held_bytes + after.host.held_bytes
            if after.fetched_bytes - before.fetched_bytes != data.nbytes or kept < data.nbytes:
                raise SystemExit("the cache did not fetch and keep it all")
            return array

        readers: harness.Contenders = {
            f"{OURS}, disk tier": partial(read_through, on_disk, open_store(server, on_disk)),
            f"{OURS}, host tier": partial(read_through, on_host, open_store(server, on_host)),
            "no cache": partial(uncached.read, "large"),
        }
        title, check = f"A first read of 512 MiB from {server.kind}", partial(equal, expected=data)
        race(title, readers, check, bandwidth(data.nbytes), prepare=empty, rehearse_each_turn=True)


if __name__ == "__main__":
    harness.main(disk_hit, first_read)
