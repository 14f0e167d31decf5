"""Nodes that join, die, restart and hang, and a scheduler that does."""

import os
import time

import numpy as np
import pytest

import gds_store as gs
from tests.cluster.clusters import Cluster, eventually, fails, patiently, shards
from tests.support import MIB, noise, optional, python

KEYS = [f"key-{i}" for i in range(60)]
SINGLE = gs.batching.Single()


def fill(cache, value):
    cache.put_many({key: np.array(value) for key in KEYS})


def values(cache):
    return {None if found is None else int(found) for found in cache.get_many(KEYS)}


def join(cluster, name, *pools, **options):
    cluster.add(name, **options)
    eventually(lambda: all(name in pool.nodes for pool in pools))


def test_killing_a_node_changes_neither_a_flow_nor_a_request(pool, cluster, tmp_path):
    def kernel(x):
        if os.environ["NODE_NAME"] == "c":
            (tmp_path / f"reached-{x.size}").touch()
            time.sleep(60)
        while not (tmp_path / "reached-1").exists():  # So the third request goes to "c".
            time.sleep(0.01)
        return x

    def killer(item):
        if "c" in cluster.workers:
            eventually(lambda: len([*tmp_path.glob("reached-*")]) == 2)
            cluster.kill("c")
        return item

    (tmp_path / "raw").write_bytes(payload := noise(40 * 4096))
    join(cluster, "c", pool)
    futures = [pool.submit(kernel, np.array([i])) for i in range(3)]
    flow = gs.Flow.from_chunks(tmp_path / "raw", chunk_bytes=4096)
    shares, reports = gs.schedule.Static([1, 1, 1]), []
    flow = flow.map_gpu(kernel, batching=SINGLE, schedule=shares, devices=[], pool=pool).map(killer)
    assert b"".join(map(bytes, flow.collect(on_report=reports.append))) == payload
    assert "@c was lost" in reports[0].stages[1].note
    assert [future.result()[0] for future in futures] == [*range(3)]


def test_no_old_value_comes_back_as_nodes_join_and_leave(make_pool, cluster):
    first, second = make_pool(), make_pool()
    private = first.cache(host_bytes=MIB)
    writer, sleeper = (pool.cache(host_bytes=MIB, name="churn") for pool in (first, second))
    for cache in (private, writer):
        fill(cache, 1)
    assert values(sleeper) == {1}

    join(cluster, "c", first, gpu=False)
    for cache in (private, writer):
        assert values(cache) == {1, None}
        fill(cache, 2)
        for key in KEYS[::2]:
            cache.delete(key)

    # The keys of "c" go back to the nodes that had their first values.
    cluster.kill("c")
    for cache in (sleeper, private, writer):
        assert values(cache) == {2, None}
        assert cache.get_many(KEYS[::2]) == [None] * 30
    for cache in (private, writer):
        fill(cache, 3)
    assert values(private) == values(sleeper) == {3}


def test_a_node_that_hangs_is_left_out_and_wakes_without_old_values(make_pool, cluster):
    pool = make_pool(timeout_seconds=2.5)
    private, shared = pool.cache(host_bytes=MIB), pool.cache(host_bytes=MIB, name="hang")
    for cache in (private, shared):
        fill(cache, 1)
    shares = gs.schedule.Static([1, 1])
    flow = gs.Flow.from_iter(range(40))
    items = iter(flow.map_gpu(lambda x: x, batching=SINGLE, schedule=shares, devices=[], pool=pool))
    assert next(items) == 0
    with cluster.frozen(cluster.workers["b"]):
        fill(private, 2)  # Some of this is left waiting in the sockets of "b".
        assert [*items] == [*range(1, 40)]
        fill(private, 3)
        assert values(private) == {3}
        assert values(shared) == {1, None}
        with pytest.raises(gs.DeviceError, match="cannot be written: the node b is lost"):
            fill(shared, 2)
    patiently(lambda: "b" in pool.nodes)
    assert values(private) == {3, None}
    fill(shared, 3)
    assert values(shared) == {3}


def test_a_cluster_from_no_workers_to_no_scheduler(tmp_path):
    distributed = optional("distributed")
    with (
        Cluster(tmp_path) as cluster,
        distributed.Client(cluster.address, set_as_default=False, timeout=60) as client,
        patiently(lambda: gs.AcceleratorPool(client, timeout_seconds=0.3)) as hasty,
        gs.AcceleratorPool(client, timeout_seconds=120) as patient,
    ):
        flow = gs.Flow.from_iter(range(30))
        uses = [
            lambda: hasty.submit(abs, np.ones(1)).result(),
            lambda: flow.map_gpu(abs, pool=hasty).collect(),
            hasty.cache,
        ]
        early = patient.submit(abs, np.array([-1]))
        for use in uses:
            fails(use, r"no node for 0\.3 s")

        cluster.add("only", gpu=False)
        assert early.result(60) == 1
        patiently(lambda: hasty.nodes == {"only": "cpu"})
        fails(lambda: hasty.submit(gs.Kernel(gpu=abs), np.ones(1)).result(), "no node .* has a GPU")

        fill(cache := patient.cache(host_bytes=MIB), 1)
        items = iter(flow.map_gpu(abs, batching=SINGLE, devices=[], pool=patient))
        assert next(items) == 0
        cluster.kill("only")
        assert values(cache) == {None}
        cluster.add("only", gpu=False)
        assert [*items] == [*range(1, 30)]

        with cluster.frozen(cluster.scheduler), pytest.raises(gs.DeviceError, match="not answered"):
            hasty.cache()
        patiently(lambda: "only" in hasty.nodes)

        cluster.scheduler.kill()
        cluster.scheduler.wait()
        for use in uses[::-1]:
            fails(use, "the scheduler at .* is lost")


def test_a_forked_child_is_refused_and_a_dead_clients_memory_is_freed(cluster, client):
    def abandon_after(seconds):
        from gds_store.cluster import node

        before, node.ABANDONED_SECONDS = node.ABANDONED_SECONDS, seconds
        return before

    code = """
        import os, sys, distributed, gds_store as gs
        cache = gs.AcceleratorPool(distributed.Client(sys.argv[1])).cache(host_bytes=1 << 20)
        if os.fork():
            os.wait()
        else:
            try:
                cache.get("k")
            except gs.DeviceError as error:
                print(error, flush=True)
        os._exit(0)
    """

    def sessions():
        each = client.run(lambda dask_worker: len(dask_worker.plugins["gds-store"].sessions))
        return sum(each.values())

    assert "spawn" in python(code, cluster.address)
    eventually(lambda: not shards(client))
    assert sessions() >= 2
    usual, _ = client.run(abandon_after, 0).values()
    try:
        eventually(lambda: not sessions())
    finally:
        client.run(abandon_after, usual)


def test_a_node_that_joins_takes_part_in_a_running_flow(pool, cluster):
    def kernel(x):
        time.sleep(0.02)
        return np.full(len(x), os.environ["NODE_NAME"] == "c")

    flow = gs.Flow.from_iter(range(6000))
    ran = iter(flow.map_gpu(gs.Kernel(cpu=kernel), batching=SINGLE, devices=[], pool=pool))
    assert not next(ran)
    cluster.add("c")
    assert any(ran)
    ran.close()


def test_a_cache_stays_within_a_workers_memory_limit(pool, cluster, client):
    cluster.add("c", gpu=False, memory_limit=800 * MIB)
    eventually(lambda: "c" in pool.nodes)
    with pytest.warns(RuntimeWarning, match="half of its memory limit"):
        cache = pool.cache(host_bytes=4096 * MIB)
    with cache:
        for index in range(200):
            cache.put(str(index), np.full(8 * MIB, index, "u1"))
        assert cache.get("199")[-1] == 199
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        assert [worker["status"] for worker in workers] == ["running"] * 3


def test_a_worker_without_gds_store_can_join_and_is_no_node(pool, cluster, client):
    cluster.add("c", first="sys.modules['gds_store'] = None")
    assert client.submit(abs, -1, workers=["c"]).result(30) == 1
    assert pool.nodes.keys() == {"a", "b"}


def test_giving_up_on_a_result_that_waits_its_turn_spares_later_ones(pool, cluster):
    membership, calls = pool._membership, []
    tasks = membership.client.map(abs, range(8), workers=["b"], pure=False)
    eventually(lambda: all(task.done() for task in tasks))
    with cluster.frozen(cluster.workers["b"]):
        for task in tasks:  # More than Dask fetches at once.
            calls.append(membership.start(lambda task=task: membership.result(task)))
            time.sleep(0.03)
        for call in reversed(calls):
            call.cancel()
        time.sleep(0.1)
    assert pool.submit(abs, np.array([-1])).result(20) == 1


def test_a_batch_that_is_given_up_on_its_way_is_not_left_on_the_node(make_pool, cluster, client):
    def held(dask_worker):
        return [key for key in dask_worker.data if str(key).startswith("tuple")]

    pool = make_pool(timeout_seconds=2.5)
    for future in [pool.submit(abs, np.ones(MIB // 8)) for _ in range(4)]:
        future.result()  # Now there are connections, which take data while the node hangs.
    with cluster.frozen(cluster.workers["a"]):
        assert pool.submit(abs, np.ones(MIB // 8)).result(30).all()
    patiently(lambda: "a" in pool.nodes)
    eventually(lambda: not any(client.run(held).values()), 10)
