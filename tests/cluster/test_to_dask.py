"""Arrays and flows on Dask's own schedulers, with no pool."""

import numpy as np
import pytest

import gds_store as gs
from tests.support import optional

da = optional("dask.array")
VALUES = np.arange(48, dtype="f4").reshape(8, 6)


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    return tmp_path / "x.npy"


@pytest.fixture(params=["sync", "threads", "processes", "distributed"])
def scheduler(request):
    return request.getfixturevalue("client") if request.param == "distributed" else request.param


def test_an_array_mixes_with_others(path, scheduler):
    array = gs.open_array(path, device="cpu").to_dask(chunks=(4, 6))
    assert type(array._meta) is np.ndarray
    mixed = array * da.ones(VALUES.shape, chunks=4) + VALUES
    np.testing.assert_array_equal(mixed.compute(scheduler=scheduler), 2 * VALUES)


@pytest.mark.parametrize("scheduler", ["threads", "distributed"], indirect=True)
def test_chunks_on_a_gpu_mix_too_and_their_meta_is_true(cupy, path, scheduler):
    array = gs.open_array(path).to_dask(chunks=(4, 6))
    assert isinstance(array._meta, cupy.ndarray)
    assert type(array.blocks[0].compute(scheduler=scheduler)) is type(array._meta)
    for mixed in (
        array * da.ones(VALUES.shape, dtype="f4"),
        da.ones(VALUES.shape, dtype="f4") * array,
    ):
        result = mixed.compute(scheduler=scheduler)
        assert isinstance(result, cupy.ndarray)
        assert result.tolist() == VALUES.tolist()


def test_what_dask_makes_of_gpu_chunks_has_a_true_meta_and_mixes(cupy, path):
    array = gs.open_array(path).to_dask(chunks=(4, 6))
    for derive in (lambda x: x.max(axis=0), lambda x: x[[5, 1]], lambda x: x[1, 1]):
        mixed = derive(array) + da.ones(6, dtype="f4")
        result = mixed.compute(scheduler="sync")
        assert type(result) is type(mixed._meta)
        assert result.tolist() == (derive(VALUES) + np.ones(6)).tolist()


def test_a_pools_array_mixes_for_a_client_without_a_gpu(pool, client, path):
    mixed = pool.array(gs.open_array(path), chunks=(4, 6)) * da.ones(VALUES.shape, dtype="f4")
    np.testing.assert_array_equal(mixed.compute(scheduler=client), VALUES, strict=True)


def test_a_flow_gives_each_item_once(path, scheduler):
    flow = gs.Flow.from_rows(gs.open_array(path, device="cpu"), rows=1, shuffle_seed=1)
    bag = flow.map_gpu(lambda rows: -rows, devices=["cpu"]).map(np.sum).to_dask(3)
    assert bag.npartitions == 3
    assert sorted(bag.compute(scheduler=scheduler)) == sorted(-VALUES.sum(axis=1))


def test_items_on_a_gpu_pass_between_workers_and_to_a_client_without_one(pool, client, path):
    flow = gs.Flow.from_chunks(path, offset=128, chunk_bytes=24).map(lambda row: {"row": row})
    items = client.compute(flow.to_dask(4)).result(30)
    assert {type(item["row"]) for item in items} == {np.ndarray}
    assert sorted(item["row"].view("f4").tolist() for item in items) == VALUES.tolist()


def test_a_shard_of_a_flow_is_divided_further():
    bag = gs.Flow.from_iter(range(20)).shard(1, 2).to_dask(3)
    assert sorted(bag.compute(scheduler="sync")) == [*range(1, 20, 2)]


def test_partitions_that_find_different_files_raise(tmp_path):
    def add_one(item):
        (tmp_path / "a.bin").touch()

    for name in "bc":
        (tmp_path / f"{name}.bin").touch()
    bag = gs.Flow.from_files((gs.Store(tmp_path, device="cpu"), "*.bin")).map(add_one).to_dask(2)
    with pytest.raises(gs.Changed, match="different sources"):
        bag.compute(scheduler="sync")


def test_what_cannot_be_divided_is_refused():
    with pytest.raises(TypeError, match="iterator"):
        gs.Flow.from_iter(iter([1])).to_dask()
    with pytest.raises(ValueError, match="right after the source"):
        gs.Flow.from_iter([1]).map(abs).shard(0, 2).to_dask()
