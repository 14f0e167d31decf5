import numpy as np
import pytest

import gds_store as gs

VALUES = np.arange(48, dtype="f4").reshape(8, 6)


@pytest.fixture
def lazy(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    return gs.open_array(tmp_path / "x.npy")


def on_host(array):
    return array.map_blocks(lambda chunk: chunk.get() if hasattr(chunk, "get") else chunk)


def test_chunks_load_into_each_workers_own_device(pool, client, cluster, lazy):
    def where(chunk):
        from gds_store.memory.arrays import device_of

        return np.array([[device_of(chunk)]])

    array = pool.array(lazy, chunks=(2, -1))
    assert (array.shape, array.dtype, array.numblocks) == (VALUES.shape, VALUES.dtype, (4, 1))
    devices = array.map_blocks(where, meta=np.empty((0, 0), "U8"), chunks=(1, 1))
    assert devices.compute(scheduler=client).ravel().tolist() == [cluster.device] * 4
    np.testing.assert_array_equal(on_host(array).compute(scheduler=client), VALUES)
    np.testing.assert_array_equal(on_host(array[1:5, 2]).compute(scheduler=client), VALUES[1:5, 2])


def test_chunks_pass_between_workers(pool, client, lazy):
    (chunk,) = client.compute(pool.array(lazy).to_delayed().ravel().tolist(), workers="a")
    moved = client.submit(
        lambda chunk: (type(chunk).__module__, chunk.tolist()), chunk, workers="b"
    )
    kind = client.submit(lambda chunk: type(chunk).__module__, chunk, workers="a")
    assert moved.result(30) == (kind.result(), VALUES.tolist())


def test_an_array_opened_for_the_host_stays_there(pool, client, lazy, tmp_path):
    array = pool.array(gs.open_array(tmp_path / "x.npy", device="cpu"), chunks=3)
    assert array.sum().compute(scheduler=client) == VALUES.sum()


def test_two_versions_of_a_file_are_two_arrays(pool, client, lazy, tmp_path):
    kept = client.persist(on_host(pool.array(lazy)))
    client.gather(client.futures_of(kept))
    gs.save(tmp_path / "x.npy", -VALUES)
    newer = on_host(pool.array(gs.open_array(tmp_path / "x.npy")))
    np.testing.assert_array_equal(newer.compute(scheduler=client), -VALUES)
    np.testing.assert_array_equal(kept.compute(scheduler=client), VALUES)


def test_another_file_under_the_path_is_an_error(pool, client, cluster, tmp_path, monkeypatch):
    for worker in cluster.workers:
        np.save(cluster.folder / worker / "own.npy", -VALUES)
    np.save(tmp_path / "own.npy", VALUES)
    monkeypatch.chdir(tmp_path)
    array = pool.array(gs.open_array("/proc/self/cwd/own.npy"))
    with pytest.raises(gs.Changed, match="this worker"):
        on_host(array).compute(scheduler=client)


def test_what_workers_cannot_read_is_refused(pool):
    gs.save((store := gs.Store("memory://"), "x.npy"), VALUES)
    with pytest.raises(ValueError, match="memory://"):
        pool.array(gs.open_array((store, "x.npy")))
    with pytest.raises(TypeError, match="what open_array returns"):
        pool.array(VALUES)
