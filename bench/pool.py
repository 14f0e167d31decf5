"""A pool on loopback: a remote node against a local one, scaling, traffic, and the cache.

python -m bench.pool [offload] [scaling] [traffic] [cache]
"""

from __future__ import annotations

import socket
import struct
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil  # type: ignore[import-untyped]

import gds_store as gs
from bench import harness, pool_model
from bench.harness import GIB, MIB
from bench.pool_cache import cache

SINGLE = gs.batching.Single()
# tcpi_bytes_acked and tcpi_bytes_received, in Linux's struct tcp_info.
_TCP_COUNTERS = struct.Struct("120xQQ")


def modelled(seconds: float) -> gs.Kernel:
    return gs.Kernel(cpu=partial(pool_model.occupy, seconds))


def matches(rows: Any) -> Callable[[Iterable[Any]], bool]:
    return lambda items: all(np.array_equal(a, b) for a, b in zip(items, rows, strict=True))


def offload(folder: Path) -> None:
    """Target: 0.95x. The bytes go to the node, and as many come back."""
    rows, kernel = harness.noise(512 * MIB).reshape(-1, 16 * MIB), modelled(0.1)
    flow = gs.Flow.from_iter(rows)
    with gs.AcceleratorPool.local(1) as pool:

        def submit() -> list[Any]:
            return [f.result()[0] for f in [pool.submit(kernel, row[None]) for row in rows]]

        harness.race(
            f"{len(rows)} batches of 16 MiB on a MODELLED processor that takes 100 ms for each",
            {
                "the processor, here": flow.map_gpu(
                    kernel, batching=SINGLE, devices=["cpu"]
                ).collect,
                "gds_store map_gpu, on a node": flow.map_gpu(
                    kernel, batching=SINGLE, devices=[], pool=pool
                ).collect,
                "gds_store submit, on a node": submit,
            },
            matches(rows),
            harness.bandwidth(rows.nbytes),
            runs=2,
        )


def scaling(folder: Path) -> None:
    """Target: 3.6x."""
    rows, kernel = harness.noise(40 * MIB).reshape(-1, MIB // 4), modelled(0.02)
    rows.tofile(folder / "rows")
    sources = {
        "sent by the client": gs.Flow.from_iter(rows),
        "of a warm file": gs.Flow.from_chunks(
            (gs.Store(folder, device="cpu"), "rows"), chunk_bytes=MIB // 4
        ),
    }
    with gs.AcceleratorPool.local(1) as one, gs.AcceleratorPool.local(4) as four:
        for title, flow in sources.items():
            on = partial(flow.map_gpu, kernel, batching=SINGLE, devices=[])
            harness.race(
                f"{len(rows)} batches of 256 KiB {title}; MODELLED nodes take 20 ms for each",
                {"1 node": on(pool=one).collect, "gds_store, 4 nodes": on(pool=four).collect},
                matches(rows),
                lambda seconds: f"{len(rows) / seconds:.0f} /s",
                prepare=partial(harness.warm, folder / "rows"),
                runs=2,
            )


def socket_bytes() -> dict[tuple[Any, Any], int]:
    """What each TCP connection of this process has carried, both ways, by the kernel's count."""
    counts = {}
    for connection in psutil.Process().net_connections("tcp4"):
        with suppress(OSError), socket.fromfd(connection.fd, socket.AF_INET, connection.type) as s:
            info = s.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_COUNTERS.size)
            counts[connection.laddr, connection.raddr] = sum(_TCP_COUNTERS.unpack(info))
    return counts


def traffic(folder: Path) -> None:
    """Target: under 1%. The scheduler is in this process, so its heartbeats count too."""
    (data := harness.noise(GIB // 2)).tofile(folder / "data")
    sums = data.view(np.uint64).reshape(-1, MIB // 2).sum(axis=1).tolist()
    store = gs.Store(folder, device="cpu", on_transfer=pool_model.record)
    chunks = gs.Flow.from_chunks((store, "data"), chunk_bytes=4 * MIB)
    kernel = gs.Kernel(cpu=lambda batch: batch.view(np.uint64).sum(axis=1))
    print("\nA sum for each 4 MiB of a file of 512 MiB: what passes through the client")
    with gs.AcceleratorPool.local(2) as pool:
        flows = {"the nodes read": chunks, "the client reads": chunks.map(lambda chunk: chunk)}
        for title, flow in flows.items():
            pool_model.transfers.clear()
            before, began = socket_bytes(), time.perf_counter()
            if flow.map_gpu(kernel, devices=[], pool=pool).collect() != sums:
                raise SystemExit("wrong bytes")
            rate = harness.bandwidth(data.nbytes)(time.perf_counter() - began)
            sent = sum(count - before.get(ends, 0) for ends, count in socket_bytes().items())
            read = sum(transfer.nbytes for transfer in pool_model.transfers)
            shares = f"{sent / data.nbytes:9.3%} by its sockets{read / data.nbytes:9.3%} read by it"
            print(f"  {title:20}{shares}{rate:>14}")


if __name__ == "__main__":
    harness.main(offload, scaling, traffic, cache)
