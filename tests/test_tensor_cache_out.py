"""`TensorCache.get` fills strided arrays and lists of them, and nothing between their items."""

import numpy as np
import pytest

import gds_store as gs
from tests.support import MIB, optional

VALUE = np.arange(2 * 6 * 8, dtype="f4").reshape(2, 6, 8)
INDICES = {
    "a page": np.s_[:, 1, :6, :8],
    "steps": np.s_[:, 0, ::2, 1::2],
    "backwards": np.s_[::-1, 2, 5::-1, :8],
}


@pytest.fixture(params=["device", "host", "disk"])
def cache(request, tmp_path):
    if request.param == "device":
        request.getfixturevalue("cupy")
    disk = tmp_path if request.param == "disk" else None
    with gs.TensorCache(disk=disk, **{f"{request.param}_bytes": 32 * MIB}) as cache:
        cache.put_many({"key": VALUE, "other": -VALUE})
        yield cache


@pytest.fixture(params=["numpy", "cupy"])
def xp(request):
    return np if request.param == "numpy" else request.getfixturevalue("cupy")


def pools(xp):
    expected = np.full((2, 3, 12, 16), -1, "f4")
    return xp.array(expected), expected


@pytest.mark.parametrize("index", INDICES.values(), ids=INDICES)
def test_a_strided_array(cache, xp, index):
    pool, expected = pools(xp)
    expected[index], out = VALUE, pool[index]
    assert cache.get("key", out=out) is out
    assert pool.tobytes() == expected.tobytes()


def test_a_list_of_pieces_for_each_key(cache, xp):
    pool, expected = pools(xp)
    outs = [[pool[1:, page, :6, :8], pool[:1, page, 6:, 8:]] for page in range(3)]
    found = cache.get_many(["key", "gone", "other"], out=outs, wait=False).result()
    for page, value in ((0, VALUE), (2, -VALUE)):
        expected[1, page, :6, :8], expected[0, page, 6:, 8:] = value
    assert [item is None for item in found] == [False, True, False]
    assert pool.tobytes() == expected.tobytes()


def test_a_transposed_tensor(cache):
    out = optional("torch").zeros(8, 6, 2).permute(2, 1, 0)
    assert np.array_equal(cache.get("key", out=out).numpy(), VALUE)


def test_what_cannot_take_the_items_is_refused_untouched(cache):
    pool, expected = pools(np)
    shared = np.lib.stride_tricks.as_strided(pool, VALUE.shape, (0, 32, 4))
    for out in (pool[:, 0, :5, :8], [pool[:1, 0, :6, :8]], shared, pool.view("i4")[:, 0, :6, :8]):
        with pytest.raises(ValueError, match=r"out|broadcast"):
            cache.get("key", out=out)
    with pytest.raises(ValueError, match="separate runs"):
        cache.get("key", out=np.zeros(1 << 18, "u1")[::2])
    assert pool.tobytes() == expected.tobytes()
