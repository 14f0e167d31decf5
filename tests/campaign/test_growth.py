"""Ten times the job takes about ten times the steps of Python, with a cache and without."""

import cProfile
import pstats

import numpy as np
import pytest

import gds_store as gs


def files(store, n):
    for number in range(n):
        store.write(f"d/{number}", b"x", durable=False)
    return [f"d/{number}" for number in range(n)]


def tensors(n):
    return {str(number): np.ones(2) for number in range(n)}


def model(store, n, **options):
    gs.save((store, "m.safetensors"), tensors(n), **options)
    return store, "m.safetensors"


def blob(store, n):
    store.write("blob", bytes(n * 9000), durable=False)
    return np.random.default_rng(0).permutation(n) * 9000


def short_reads(store, offsets):
    with store.open("blob") as file:
        return [(file.seek(offset), file.readinto(bytearray(9))) for offset in offsets]


def by_key(store, arrays):
    cache = gs.TensorCache(host_bytes=len(arrays) * 1024)
    return cache.put_many(arrays), cache.get_many(arrays)


# What each prepares, and what it then does with that.
JOBS = {
    "write": (lambda store, n: n, files),
    "read_many": (files, lambda store, paths: store.read_many(paths)),
    "list": (files, lambda store, _: list(store.list(recursive=True))),
    "delete": (files, lambda store, paths: list(map(store.delete, paths))),
    "rename": (files, lambda store, paths: [store.rename(path, f"{path}!") for path in paths]),
    "read_ranges": (blob, lambda store, offsets: store.read_ranges("blob", offsets, 9)),
    "readinto": (blob, short_reads),
    "save": (lambda store, n: n, model),
    "save shards": (lambda store, n: n, lambda store, n: model(store, n, shard_bytes=16)),
    "load": (model, lambda store, where: gs.load(where)),
    "load shards": (lambda s, n: model(s, n, shard_bytes=16), lambda s, where: gs.load(where)),
    "into": (
        lambda s, n: (model(s, n), tensors(n)),
        lambda s, both: gs.load(both[0], into=both[1]),
    ),
    "from_files": (files, lambda store, _: gs.Flow.from_files((store, "d/*")).collect()),
    "TensorCache": (lambda store, n: tensors(n), by_key),
}


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("name", JOBS)
def test_the_work_is_linear(tmp_path, name, cached, long, monkeypatch):
    def steps(n):
        cache = gs.layers.Cache(disk=tmp_path / f"c{n}", disk_bytes=1 << 30, ttl_seconds=600)
        store = gs.Store(tmp_path / str(n), device="cpu", threads=1, layers=[cache] * cached)
        prepare, work = JOBS[name]
        prepared = prepare(store, n)
        with cProfile.Profile() as profile:
            work(store, prepared)
        return pstats.Stats(profile).total_calls

    # The profile sees this thread alone.
    monkeypatch.setattr("gds_store.runtime.pool.ThreadPool.try_start", lambda *arguments: False)
    n = 200 if long else 6
    steps(1)
    assert steps(10 * n) < 14 * steps(n)
