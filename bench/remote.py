"""nginx with TLS and an S3 server on loopback, into new host memory, beside opendal and obstore."""

from __future__ import annotations

import asyncio
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import obstore
import opendal
from obstore.store import HTTPStore, S3Store

import gds_store as gs
from bench import harness, nginx
from bench.harness import MIB, OURS, bandwidth, equal, noise, race
from tests import s3

SIZE = 512 * MIB
DELAY_SECONDS = 0.03


def clients(server: s3.Server, endpoint: str) -> tuple[gs.Store, opendal.Operator, S3Store]:
    options = server.options | {"endpoint": endpoint}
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
        store, operator, objects = clients(server, server.endpoint)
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
        race(title, readers, check, bandwidth(SIZE), runs=2)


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
        race("256 MiB from nginx over TLS", readers, check, rate, runs=3)
        with harness.busy():
            race("The same, busy", readers, check, rate, runs=3)


def _delay(port: int, ready: Connection) -> None:
    """Relays TCP, and holds back whatever the client sends."""

    async def pipe(source: asyncio.StreamReader, sink: asyncio.StreamWriter, wait: float) -> None:
        try:
            while data := await source.read(MIB):
                await asyncio.sleep(wait)
                sink.write(data)
                await sink.drain()
        except ConnectionError:
            pass
        sink.close()

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answers, requests = await asyncio.open_connection("127.0.0.1", port, limit=MIB)
        await asyncio.gather(pipe(reader, requests, DELAY_SECONDS), pipe(answers, writer, 0))

    async def serve() -> None:
        server = await asyncio.start_server(relay, "127.0.0.1", 0)
        ready.send(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(serve())


@contextmanager
def delayed(endpoint: str) -> Iterator[str]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    port = int(endpoint.rpartition(":")[2])
    process = context.Process(target=_delay, args=(port, theirs), daemon=True)
    process.start()
    try:
        yield f"http://127.0.0.1:{ours.recv()}"
    finally:
        process.kill()


def ranges(folder: Path) -> None:
    data = noise(SIZE)
    pages = np.random.default_rng(0).choice(SIZE // 4096, 1000, replace=False)
    starts = (pages * 4096).tolist()
    with s3.serve() as server, delayed(server.endpoint) as endpoint:
        clients(server, server.endpoint)[0].write("large", data)
        store, _, objects = clients(server, endpoint)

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
        title = f"1,000 scattered 4 KiB ranges from {server.kind}, 30 ms added to each request"
        check = partial(equal, expected=data.reshape(-1, 4096)[pages])
        race(title, readers, check, lambda seconds: f"{seconds:.2f} s", runs=3)


if __name__ == "__main__":
    harness.main(over_tls, large_object, ranges)
