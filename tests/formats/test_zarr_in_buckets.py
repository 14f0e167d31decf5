"""Zarr on S3: how many requests a read takes, and what happens to the array meanwhile."""

from collections import Counter

import numpy as np
import pytest

import gds_store as gs
from gds_store.formats.arrays.zarr import layout
from tests import servers
from tests.formats.samples import assert_same
from tests.support import optional

zarr = optional("zarr")

VALUES = np.random.default_rng(0).integers(1, 1000, (48, 20, 20), "i4")
VALUES[32:] = 0  # The last chunk is missing.


@pytest.fixture
def put(tmp_path, s3):
    def put(values=VALUES, **options):
        zarr.create_array(tmp_path, data=values, overwrite=True, **options)
        for path in tmp_path.rglob("*"):
            if path.is_file():
                s3.put(f"a.zarr/{path.relative_to(tmp_path)}", path.read_bytes())

    return put


@pytest.fixture
def proxy(s3):
    with servers.Server(servers.forward(s3.server.endpoint)) as server:
        server.store = gs.Store(s3.url, options=s3.options | {"endpoint": server.url}, device="cpu")
        yield server


def requests_for(proxy, lazy, index, values=VALUES):
    """By chunk or shard. One that is late gets a second, which does not count."""
    proxy.requests.clear()
    assert_same(lazy[index], values[index])
    asked = {(r.target, r.range and r.range[1]) for r in proxy.requests if "/c/" in r.target}
    return Counter(target.rpartition("/c/")[2] for target, _ in asked)


def test_a_chunk_takes_one_request_even_if_it_is_missing(put, proxy):
    put(chunks=(16, 20, 20))
    lazy = gs.open_array((proxy.store, "a.zarr"))
    assert requests_for(proxy, lazy, ...) == {"0/0/0": 1, "1/0/0": 1, "2/0/0": 1}
    for row in 0, 1, 40:
        assert requests_for(proxy, lazy, row) == {f"{row // 16}/0/0": 1}


def test_so_it_does_for_a_gpu(cupy, put, proxy):
    put(chunks=(16, 20, 20), compressors=None)
    lazy = gs.open_array((proxy.store, "a.zarr"), device="cuda", decode="gpu")
    assert requests_for(proxy, lazy, ...) == {"0/0/0": 1, "1/0/0": 1, "2/0/0": 1}


def test_the_index_of_a_shard_is_kept_while_it_is_current(put, proxy):
    put(**(options := {"chunks": (8, 20, 20), "shards": (48, 20, 20)}))
    lazy = gs.open_array((proxy.store, "a.zarr"))
    assert [requests_for(proxy, lazy, row).total() for row in (8, 16, 17, 40)] == [3, 2, 1, 1]
    put(VALUES[::-1], **options)
    assert requests_for(proxy, lazy, 40, VALUES[::-1]).total() == 3


def test_an_array_that_is_replaced_during_a_long_read(put, proxy, monkeypatch):
    put(chunks=(16, 20, 20))
    lazy = gs.open_array((proxy.store, "a.zarr"))
    monkeypatch.setattr(layout, "_RECHECK_SECONDS", 0)
    check, first = layout.ZarrLayout._check, [True]

    def check_and_replace(self, file):
        check(self, file)
        if first and first.pop():
            put(VALUES.astype("f4"), chunks=(16, 20, 20))

    monkeypatch.setattr(layout.ZarrLayout, "_check", check_and_replace)
    with pytest.raises(gs.Changed):
        lazy[:]


@pytest.mark.parametrize("shards", [None, (16, 20, 20)])
def test_a_time_to_live_never_mixes_two_arrays(put, s3, proxy, shards):
    cache = gs.layers.Cache(host_bytes=1 << 20, ttl_seconds=600)
    options = s3.options | {"endpoint": proxy.url}
    store = gs.Store(s3.url, options=options, device="cpu", layers=[cache])
    layout, url = {"chunks": (16, 20, 20), "shards": shards}, (store, "a.zarr")
    put(**layout)
    assert_same((old := gs.open_array(url))[:16], VALUES[:16])
    proxy.requests.clear()
    assert_same(gs.open_array(url)[:16], VALUES[:16])
    assert not [request for request in proxy.requests if "/c/" in request.target]

    put(floats := VALUES.astype("f4"), **layout)
    assert_same(gs.open_array(url)[:16], floats[:16])
    put(**layout)
    gs.open_array(url)
    put(floats, **layout)
    with pytest.raises(gs.Changed):
        old[:32]
    put(**layout)
    assert_same(old[:32], VALUES[:32])
