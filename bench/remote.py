"""nginx with TLS and an S3 server on loopback, into new host memory, beside opendal and obstore."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import obstore
import opendal
from obstore.store import HTTPStore, S3Store

import gds_store as gs
from bench import harness, nginx
from bench.bucket import Model, serve
from bench.bucket.peers import Obstore
from bench.harness import MIB, OURS, bandwidth, equal, noise, race
from tests import s3

SIZE = 512 * MIB


def clients(server: s3.Server) -> tuple[gs.Store, opendal.Operator, S3Store]:
    options = server.options
    names = ("endpoint", "region", "access_key_id", "secret_access_key")
    config: Any = {name: options[name] for name in names}
    return (
        gs.Store(f"s3://{server.bucket}", options=options, device="cpu"),
        opendal.Operator("s3", bucket=server.bucket, **options),
        S3Store(server.bucket, config=config, client_options={"allow_http": True}),
    )


def large_object(folder: Path) -> None:
    data = noise(SIZE)
    with s3.serve() as server:
        store, operator, objects = clients(server)
        store.write("large", data)

        def in_parts(threads: int) -> list[Any]:
            def get(start: int) -> Any:
                return obstore.get_range(objects, "large", start=start, length=8 * MIB)

            with ThreadPoolExecutor(threads) as pool:
                return list(pool.map(get, range(0, SIZE, 8 * MIB)))

        readers: dict[str, Callable[[], Any]] = {
            OURS: partial(store.read, "large"),
            "opendal read": partial(operator.read, "large"),
            "obstore get": lambda: obstore.get(objects, "large").bytes(),
        }
        for n in (4, 16):
            readers[f"opendal read, {n} x 8 MiB"] = partial(
                operator.read, "large", concurrent=n, chunk=8 * MIB
            )
            readers[f"obstore get_range, {n} x 8 MiB, left in parts"] = partial(in_parts, n)
        title, check = f"512 MiB from {server.kind}", partial(equal, expected=data)
        race(title, readers, check, bandwidth(SIZE), rehearse_each_turn=True)


def over_tls(folder: Path) -> None:
    (data := noise(256 * MIB)).tofile(folder / "large")
    with nginx.serve(folder) as url:
        store, objects = gs.Store(url, device="cpu"), HTTPStore.from_url(url)

        def in_parts(threads: int) -> list[Any]:
            def get(start: int) -> Any:
                return obstore.get_range(objects, "large", start=start, length=8 * MIB)

            with ThreadPoolExecutor(threads) as pool:
                return list(pool.map(get, range(0, data.nbytes, 8 * MIB)))

        readers: dict[str, Callable[[], Any]] = {
            OURS: partial(store.read, "large"),
            "obstore get": lambda: obstore.get(objects, "large").bytes(),
            **{f"obstore get_range, {n} x 8 MiB, in parts": partial(in_parts, n) for n in (4, 16)},
        }
        check, rate = partial(equal, expected=data), bandwidth(data.nbytes)
        race("256 MiB from nginx over TLS", readers, check, rate, rehearse_each_turn=True)
        with harness.busy():
            race("The same, busy", readers, check, rate, rehearse_each_turn=True)


def tls_cpu(folder: Path) -> None:
    """Targets: 200 µs of CPU for an object of 4 KiB, and 0.97 s for a GB. nginx stands for S3."""
    (files := folder / "test").mkdir()
    (large := noise(256 * MIB)).tofile(files / "large")
    small, keys = noise(1000 * 4096).reshape(1000, -1), [f"{n}.bin" for n in range(1000)]
    for key, row in zip(keys, small, strict=True):
        row.tofile(files / key)
    with nginx.serve(folder) as url:
        options: Any = {"endpoint": url, "region": "us-east-1"}
        options |= {"access_key_id": "key", "secret_access_key": "secret"}
        store = gs.Store("s3://test", options=options, device="cpu")
        objects = S3Store("test", config=options)

        def whole(key: str) -> Any:
            return obstore.get(objects, key).bytes()

        def show(title: str, readers: harness.Contenders, expected: Any, units: float) -> None:
            check = partial(equal, expected=expected)
            costs = {
                name: harness.measure(work, check, lambda: None, runs=3)[1] / units
                for name, work in readers.items()
            }
            print(f"\nCPU for {title}, from nginx over TLS")
            for name, seconds in costs.items():
                ratio = f"   {seconds / costs['obstore']:.2f}x CPU" * (name != "obstore")
                print(f"  {name:38}{seconds * 1e3:10.3f} ms{ratio}", flush=True)

        readers: dict[str, Callable[[], Any]] = {
            f"{OURS}, read_many": partial(store.read_many, keys),
            f"{OURS}, read": lambda: list(map(store.read, keys)),
            "obstore": lambda: list(map(whole, keys)),
        }
        show("an object of 4 KiB", readers, small, len(keys))
        readers = {OURS: partial(store.read, "large"), "obstore": partial(whole, "large")}
        show("a GB", readers, large, large.nbytes / 1e9)


def ranges(folder: Path) -> None:
    data = noise(SIZE)
    pages = np.random.default_rng(0).choice(SIZE // 4096, 1000, replace=False)
    starts = (pages * 4096).tolist()
    data.tofile(folder / "large")
    with serve(folder, Model(slowdown=1)) as bucket:
        store = gs.Store(bucket.url, options=bucket.options, device="cpu")
        objects = Obstore(bucket).store

        def by_obstore(gap: int) -> list[Any]:
            lengths = [4096] * len(starts)
            return list(
                obstore.get_ranges(objects, "large", starts=starts, lengths=lengths, coalesce=gap)
            )

        readers = {
            OURS: partial(store.read_ranges, "large", starts, 4096),
            **{
                f"obstore get_ranges, gaps of {gap >> 10} KiB": partial(by_obstore, gap)
                for gap in (0, 256 << 10, MIB)
            },
        }
        title = "1,000 scattered 4 KiB ranges from the modelled bucket"
        check = partial(equal, expected=data.reshape(-1, 4096)[pages])
        race(title, readers, check, lambda seconds: f"{seconds:.2f} s", runs=3)


if __name__ == "__main__":
    harness.main(over_tls, tls_cpu, large_object, ranges)
