"""Each way in which the library moves bytes between the host and a GPU, as a user would call it.

A job prepares, and returns its work. The work returns arrays that equal `VALUES`.
"""

import pickle
from functools import partial

import numpy as np

import gds_store as gs
from tests.support import MIB, optional

VALUES = np.arange(3 * MIB, dtype="f4").reshape(-1, 1024)
JOBS = {}


def job(function):
    JOBS[function.__name__] = function
    return function


def load(store, name):
    return gs.load((store, name), device="cpu")


@job
def read(store, on_gpu):
    store.write("raw", VALUES)
    return lambda: [store.read("raw"), *store.read_many(["raw"])]


@job
def write(store, on_gpu):
    return lambda: store.write("raw", on_gpu) and [store.read("raw", device="cpu")]


@job
def save_in_the_background(store, on_gpu):
    return lambda: gs.save((store, "a.npy"), on_gpu, wait=False).result() or [load(store, "a.npy")]


@job
def sharded_model(store, on_gpu):
    gs.save((store, "m.safetensors"), {"a": VALUES, "b": VALUES, "c": VALUES}, shard_bytes=MIB)
    return lambda: list(gs.load((store, "m.safetensors")).values())


@job
def cast(store, on_gpu):
    gs.save((store, "a.npy"), VALUES.astype("f8"))
    return lambda: [gs.load((store, "a.npy"), into=on_gpu, cast=True)]


@job
def strided_target(store, on_gpu):
    gs.save((store, "a.npy"), VALUES.T.copy())
    return lambda: [gs.load((store, "a.npy"), into=on_gpu.T).T]


@job
def parquet(store, on_gpu):
    pa, pq = optional("pyarrow"), optional("pyarrow.parquet")
    pq.write_table(pa.table({"x": VALUES.reshape(-1)}), sink := pa.BufferOutputStream())
    store.write("t.parquet", sink.getvalue())
    return lambda: [gs.read_table((store, "t.parquet"))["x"]]


def tensor_cache(store, on_gpu, **budgets):
    cache = gs.TensorCache(**budgets)

    def work():
        cache.put_many({"a": on_gpu, "b": on_gpu})
        return [*cache.get_many(["a", "b"]), cache.get("a", device="cpu")]

    return work


JOBS["small_host_tier"] = partial(tensor_cache, host_bytes=30 * MIB)
JOBS["large_host_tier"] = partial(tensor_cache, host_bytes=100 * MIB)
JOBS["device_tier"] = partial(tensor_cache, device_bytes=13 * MIB, host_bytes=30 * MIB)


@job
def object_cache(store, on_gpu):
    cached = gs.Store(
        "memory://", layers=[gs.layers.Cache(device_bytes=MIB << 6, host_bytes=MIB << 6)]
    )
    cached.write("raw", VALUES)
    return lambda: [cached.read("raw", device=d) for d in ("cuda", "cuda", "cuda", "cpu")]


def mapped(store, on_gpu, items):
    flow = gs.Flow.from_iter(list(VALUES.reshape(items, -1)))
    flow = flow.map_gpu(
        lambda batch: batch, devices=["cuda"], batching=gs.batching.Fixed(items // 2)
    )
    return lambda: [np.stack(flow.collect())]


JOBS["map_gpu_of_small_items"] = partial(mapped, items=3072)
JOBS["map_gpu_of_large_items"] = partial(mapped, items=4)


@job
def dask_chunk(store, on_gpu):
    optional("dask.array")
    from gds_store.formats.arrays.dask_arrays import as_chunk

    return lambda: [pickle.loads(pickle.dumps(as_chunk(on_gpu)))]


def check(arrays):
    assert arrays
    for array in arrays:
        assert (
            array if isinstance(array, np.ndarray) else array.get()
        ).tobytes() == VALUES.tobytes()
