"""The case `cache` of bench/pool.py: latency and jitter beside a bare Dask actor and Valkey."""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from distributed import Client

import gds_store as gs
from bench import harness, pool_model, valkey
from bench.harness import MIB, OURS

ACTOR = "a bare Dask actor"
BATCH = 256
ROUNDS = 10


class Contender(NamedTuple):
    put: Callable[[str, Any], object]
    get: Callable[[str], Any]
    put_many: Callable[[Mapping[str, Any]], object]
    get_many: Callable[[list[str]], list[Any]]


def contenders(stack: ExitStack) -> dict[str, Contender]:
    """Each is one server process, reached directly."""
    pool = stack.enter_context(gs.AcceleratorPool.local(1))
    ours = pool.cache(host_bytes=256 * MIB)
    client = stack.enter_context(Client(pool.client.scheduler.address, direct_to_workers=True))
    actor = client.submit(pool_model.Dictionary, actor=True).result()

    def method(name: str) -> Callable[..., Any]:
        bound = getattr(actor, name)
        return lambda *arguments: bound(*arguments).result()

    found = {
        OURS: Contender(ours.put, ours.get, ours.put_many, ours.get_many),
        ACTOR: Contender(*map(method, Contender._fields)),
    }
    if not (valkey.find() and importlib.util.find_spec("redis")):
        print(f"\nValkey is absent: pip install redis; {valkey.INSTALL}")
        return found
    import redis

    server = stack.enter_context(redis.Redis(valkey.HOST, stack.enter_context(valkey.serve())))
    found["Valkey, of plain bytes"] = Contender(
        lambda key, value: server.set(key, value.data),
        server.get,
        lambda mapping: server.mset({key: value.data for key, value in mapping.items()}),
        server.mget,
    )
    return found


def compare(
    title: str,
    peers: Mapping[str, Contender],
    call: Callable[[Contender], Any],
    check: Callable[[Any], bool],
    calls: int,
) -> float:
    """Our median. The contenders take turns, and the first round is not measured."""
    samples: dict[str, list[float]] = {name: [] for name in peers}
    for _ in range(ROUNDS + 1):
        for name, peer in peers.items():
            for _ in range(calls // ROUNDS):
                began = time.perf_counter()
                produced = call(peer)
                samples[name].append(time.perf_counter() - began)
                if not check(produced):
                    raise SystemExit("wrong bytes")
    times = {n: np.percentile(s[calls // ROUNDS :], [50, 99]) for n, s in samples.items()}
    print(f"\n{title:32}{'p50':>12}{'p99':>12}")
    for name, (median, tail) in times.items():
        line = f"  {name:30}{harness.latency(median):>12}{harness.latency(tail):>12}"
        if name != OURS:
            line += f"   ours takes {times[OURS][0] / median:.2f}x as long"
        print(line, flush=True)
    return float(times[OURS][0])


def single(peers: Mapping[str, Contender], nbytes: int, calls: int) -> float:
    value = harness.noise(nbytes)
    compare(f"SET of {nbytes:,} bytes", peers, lambda p: p.put("k", value), lambda _: True, calls)
    return compare(
        f"GET of {nbytes:,} bytes",
        peers,
        lambda peer: peer.get("k"),
        lambda got: harness.equal(got, value),
        calls,
    )


def cache(folder: Path) -> None:
    """Target: `get_many` within 3x of one `get`."""
    with ExitStack() as stack:
        peers = contenders(stack)
        one = single(peers, 256, 2000)
        single(peers, MIB, 300)
        rows = harness.noise(BATCH * 256).reshape(BATCH, -1)
        mapping = {f"key-{index}": row for index, row in enumerate(rows)}
        keys, title = [*mapping], f"of {BATCH} keys of 256 bytes"
        compare(f"SET {title}", peers, lambda p: p.put_many(mapping), lambda _: True, 200)
        many = compare(
            f"GET {title}",
            peers,
            lambda peer: peer.get_many(keys),
            lambda got: harness.equal([*got], rows),
            200,
        )
        print(f"\nget_many of {BATCH} keys takes {many / one:.2f}x as long as one get")
