import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import gds_store as gs
from tests.cluster.clusters import eventually, shards
from tests.support import MIB, optional

ARRAYS = {
    "": np.float32(3),
    "empty": np.empty((0, 3), "i2"),
    "bfloat16": np.array([[1, -2]], ml_dtypes.bfloat16),
    "strided \udc80": np.arange(12.0).reshape(3, 4).T,
    "big-endian": np.arange(3, dtype=">i4"),
    "records": np.array([(1, 2.5)], [("a", "u1"), ("b", "f8")]),
    "dates": np.array(["2020-01-02"], "M8[D]"),
    "long" * 99: np.arange(MIB // 8),
    "odd": np.arange(MIB + 1).astype("u1"),
}


def test_it_has_the_methods_of_a_tensor_cache(pool):
    def public(value):
        return {name for name in dir(value) if not name.startswith("_")}

    local = {"clear", "contains_many", "keys", "pinned", "routes"}
    assert public(pool.cache()) == public(gs.TensorCache()) - local


@pytest.mark.parametrize("tier", ["device", "host"])
def test_arrays_keep_their_dtype_shape_and_bytes(pool, request, tier):
    if tier == "device":
        request.getfixturevalue("gpu_nodes")
    cache = pool.cache(**{f"{tier}_bytes": 8 * MIB})
    cache.put_many(ARRAYS)
    *found, missing = cache.get_many([*ARRAYS, "missing"])
    assert missing is None
    for array, got in zip(ARRAYS.values(), found, strict=True):
        assert (got.dtype, got.shape, got.tobytes()) == (array.dtype, array.shape, array.tobytes())
        assert got.flags.writeable
        assert got.flags.aligned
    stats = cache.stats()
    assert (getattr(stats, tier).hits, stats.misses) == (len(ARRAYS), 1)
    assert getattr(stats, tier).budget_bytes == 16 * MIB


def test_put_replaces_and_delete_removes(pool):
    cache = pool.cache(host_bytes=MIB)
    cache.put("k", array := np.zeros(2))
    array += 1
    cache.get("k")[:] = 5
    assert cache.get("k").tolist() == [0, 0]
    cache.put("k", b"ab")
    assert cache.get("k").tobytes() == b"ab"
    cache.put("k", np.zeros(MIB))  # It fits no tier.
    assert cache.get("k") is None
    cache.put("k", array)
    cache.delete("k")
    cache.delete("k")
    assert cache.get_many(["k", "k"]) == [None, None]
    assert cache.get_many([]) == []


def test_out_is_filled_and_a_miss_leaves_it_alone(pool):
    cache = pool.cache(host_bytes=MIB)
    cache.put_many({"a": np.full(2, 1), "c": np.full(2, 3)})
    out = np.zeros((3, 2), int)
    assert [row is None for row in cache.get_many(["a", "b", "c"], out=out)] == [False, True, False]
    assert out.tolist() == [[1, 1], [0, 0], [3, 3]]
    assert cache.get("c", out=(row := out[1])) is row
    with pytest.raises(ValueError, match="out is"):
        cache.get("a", out=np.zeros(3))


def test_bad_input_is_named_and_puts_nothing(pool):
    cache = pool.cache(host_bytes=MIB)
    for call, error, words in [
        (lambda: cache.put_many({"a": np.ones(1), 2: np.ones(1)}), TypeError, "must be a str"),
        (lambda: cache.put_many({"a": np.ones(1), "b": [1]}), TypeError, "not an array"),
        (lambda: cache.put([], np.ones(1)), TypeError, "must be a str"),
        (lambda: cache.put_many([]), TypeError, "mapping"),
        (lambda: cache.get_many("a"), TypeError, "not one key"),
        (lambda: cache.get_many(["a"], out=[]), ValueError, "0 arrays"),
        (lambda: pool.cache(host_bytes=-1), ValueError, "host_bytes"),
        (lambda: pool.cache(name=1), TypeError, "name"),
        (lambda: pickle.dumps(cache), TypeError, "by its name"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert cache.get("a") is None


def test_the_gpu_fills_first_and_sinks_to_the_host_within_budgets(gpu_nodes, pool):
    cache = pool.cache(device_bytes=2 * MIB, host_bytes=3 * MIB)
    cache.put_many({str(i): np.full(MIB, i, "u1") for i in range(40)})
    stats = cache.stats()
    assert (stats.device.held_bytes, stats.host.held_bytes) == (4 * MIB, 6 * MIB)
    found = dict(enumerate(cache.get_many(map(str, range(40)))))
    assert [(got == i).all() for i, got in found.items() if got is not None] == [True] * 10


def test_arrays_return_to_their_device_and_framework(cupy, pool):
    cache = pool.cache(device_bytes=8 * MIB)
    for count in (3, MIB // 8):
        cache.put("k", cupy.asarray(values := np.arange(count)))
        np.testing.assert_array_equal(cache.get("k").get(), values)
        np.testing.assert_array_equal(cache.get("k", device="cpu"), values)
    torch = optional("torch")
    cache.put("k", tensor := torch.tensor([1.0, -2.0], dtype=torch.bfloat16))
    assert torch.equal(cache.get("k"), tensor)


def test_clients_share_a_cache_by_name_until_the_last_closes_it(make_pool):
    first, second = make_pool(), make_pool()
    ours, theirs = (pool.cache(host_bytes=MIB, name="shared") for pool in (first, second))
    ours.put("k", np.array([1]))
    assert theirs.get("k") == 1
    assert second.cache(host_bytes=MIB).get("k") is None
    assert second.cache(host_bytes=MIB, name="other").get("k") is None
    with pytest.raises(ValueError, match=f"host_bytes={MIB}"):
        second.cache(host_bytes=2 * MIB, name="shared")
    theirs.put("k", np.array([2]))
    assert ours.get("k") == 2
    first.close()
    assert theirs.get("k") == 2
    theirs.close()
    assert theirs.get("k") is None


def test_a_dropped_cache_is_freed(pool, client):
    eventually(lambda: not shards(client))
    cache = pool.cache(host_bytes=MIB)
    assert shards(client) == 2
    del cache
    eventually(lambda: gc.collect() >= 0 and not shards(client))  # Dask's futures are in cycles.


def test_threads_read_their_own_writes(pool):
    cache = pool.cache(host_bytes=MIB)

    def work(key):
        for step in range(20):
            cache.put(key, np.array([step]))
            assert cache.get(key) == step

    with ThreadPoolExecutor(4) as threads:
        assert len([*threads.map(work, "abcd")]) == 4
