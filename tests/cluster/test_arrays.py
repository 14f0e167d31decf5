import logging

import numpy as np
import pytest

import gds_store as gs
from tests.support import optional

VALUES = np.arange(48, dtype="f4").reshape(8, 6)


@pytest.fixture
def lazy(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    return gs.open_array(tmp_path / "x.npy")


def test_chunks_load_into_each_workers_own_device(pool, client, cluster, lazy):
    def where(chunk):
        from gds_store.memory.arrays import device_of

        return np.array([[device_of(chunk)]])

    array = pool.array(lazy, chunks=(2, -1))
    assert (array.shape, array.dtype, array.numblocks) == (VALUES.shape, VALUES.dtype, (4, 1))
    devices = array.map_blocks(where, meta=np.empty((0, 0), "U8"), chunks=(1, 1))
    assert devices.compute(scheduler=client).ravel().tolist() == [cluster.device] * 4


def test_a_client_without_a_gpu_gets_numpy(pool, client, lazy):
    array = pool.array(lazy, chunks=(4, -1))
    for index in (..., np.s_[1:3, 2]):
        result = array[index].compute(scheduler=client)
        assert (type(result), result.tolist()) == (np.ndarray, VALUES[index].tolist())
        assert result.flags.writeable


def test_a_client_with_a_gpu_gets_cupy(cupy, pool, client, lazy):
    result = pool.array(lazy).compute(scheduler=client)
    assert isinstance(result, cupy.ndarray)
    assert result.tolist() == VALUES.tolist()
    for write in (lambda out: np.negative(result, out=out), lambda out: np.copyto(out, result)):
        with pytest.raises(TypeError, match="into a NumPy array"):
            write(np.empty_like(VALUES))


def test_a_worker_that_cannot_load_a_task_logs_no_secret(pool, site, tmp_path, monkeypatch, caplog):
    protocol = optional("distributed.protocol")
    np.save(tmp_path / "x.npy", VALUES)
    store = gs.Store(site.url, options={"token": (secret := "hunter2-in-a-graph")})
    array = pool.array(gs.open_array((store, "x.npy")))
    frames = protocol.dumps({"run_spec": protocol.ToPickle({**array.dask})})  # as a scheduler does
    monkeypatch.delattr("gds_store.formats.arrays.dask_arrays._Source")
    monkeypatch.setattr(logging.getLogger("distributed"), "propagate", True)
    with caplog.at_level("INFO", "distributed"), pytest.raises(AttributeError):
        protocol.loads(frames)
    assert "Failed to deserialize b" in caplog.text
    assert secret not in caplog.text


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
    kept = client.persist(pool.array(lazy))
    client.gather(client.futures_of(kept))
    gs.save(tmp_path / "x.npy", -VALUES)
    newer = pool.array(gs.open_array(tmp_path / "x.npy"))
    np.testing.assert_array_equal(newer.compute(scheduler=client), -VALUES)
    np.testing.assert_array_equal(kept.compute(scheduler=client), VALUES)


def test_a_time_to_live_does_not_make_a_worker_give_an_old_version(pool, client, tmp_path):
    cache = gs.layers.Cache(disk=tmp_path / "cache", disk_bytes=1 << 24, ttl_seconds=600)
    np.save(tmp_path / "x.npy", VALUES)
    gs.Store(tmp_path, layers=[cache]).read("x.npy")
    gs.save(tmp_path / "x.npy", -VALUES)
    array = pool.array(gs.open_array((gs.Store(tmp_path, layers=[cache]), "x.npy")))
    assert array.compute(scheduler=client).tolist() == (-VALUES).tolist()


def test_another_file_under_the_path_is_an_error(pool, client, cluster, tmp_path, monkeypatch):
    for worker in cluster.workers:
        np.save(cluster.folder / worker / "own.npy", -VALUES)
    np.save(tmp_path / "own.npy", VALUES)
    monkeypatch.chdir(tmp_path)
    array = pool.array(gs.open_array("/proc/self/cwd/own.npy"))
    with pytest.raises(gs.Changed, match="this worker"):
        array.compute(scheduler=client)


def test_what_workers_cannot_read_is_refused(pool):
    gs.save((store := gs.Store("memory://"), "x.npy"), VALUES)
    with pytest.raises(ValueError, match="memory://"):
        pool.array(gs.open_array((store, "x.npy")))
    with pytest.raises(TypeError, match="what open_array returns"):
        pool.array(VALUES)
