import re
import shutil
import threading
import time

import numpy as np
import pytest

import gds_store as gs
from gds_store.formats.headers.detection import HEAD_BYTES
from tests.support import MIB, noise, optional

CHUNK = 1 << 16
SINGLE = gs.batching.Single()
# The same path is another folder to each process.
OWN_FOLDER = "/proc/self/cwd"


def sources(store):
    """Flows of the same eight rows, which `seed` has written."""
    return {
        "chunks": lambda: gs.Flow.from_chunks((store, "raw"), chunk_bytes=CHUNK),
        "files": lambda: gs.Flow.from_files((store, "*.bin")),
        "npy files": lambda: gs.Flow.from_files((store, "row*.npy")),
        "rows": lambda: gs.Flow.from_rows(gs.open_array((store, "all.npy")), rows=1),
    }


def seed(folder, number=0):
    payload = noise(8 * CHUNK, number)
    rows = np.frombuffer(payload, "u1").reshape(8, -1)
    (folder / "raw").write_bytes(payload)
    np.save(folder / "all.npy", rows)
    for index, row in enumerate(rows):
        (folder / f"{index}.bin").write_bytes(row.tobytes())
        np.save(folder / f"row{index}.npy", row)
    return payload


def read_by_client(report):
    counts = re.findall(r"([\d,]+) bytes by", report.stages[0].note)
    return sum(int(count.replace(",", "")) for count in counts)


def joined(flow):
    return b"".join(item.tobytes() for item in flow)


@pytest.mark.parametrize(
    "schedule",
    [
        gs.schedule.Static([1, 1]),
        gs.schedule.WorkStealing(),
        gs.schedule.Predictive(),
        gs.schedule.Feedback(),
    ],
    ids=lambda schedule: type(schedule).__name__,
)
def test_nodes_are_processors_for_every_scheduler(pool, cluster, schedule):
    reports = []
    flow = gs.Flow.from_iter([(i, np.full(3, i)) for i in range(200)]).map_gpu(
        lambda i, x: (x, i), batching=gs.batching.Fixed(8), schedule=schedule, devices=[], pool=pool
    )
    results = flow.collect(on_report=reports.append)
    assert [(x.tolist(), i) for x, i in results] == [([i] * 3, i) for i in range(200)]
    stage, kind = reports[0].stages[1], "gpu" if cluster.gpus else "cpu"
    assert stage.shares.keys() == {f"{kind}@a", f"{kind}@b"}
    assert stage.copying_seconds > 0


def test_a_table_comes_back_with_its_strings_times_and_nulls(pool, tmp_path):
    pa = optional("pyarrow")
    table = pa.table({"city": ["Lima", None, "Oslo"], "on": pa.array([1, 2, 3], pa.date32())})
    optional("pyarrow.parquet").write_table(table, tmp_path / "t")
    flow = gs.Flow.from_table(tmp_path / "t", rows=2)
    assert pa.table(flow.map_gpu(lambda t: {**t}, devices=[], pool=pool)) == table


def test_items_on_the_clients_gpu_come_back_there(cupy, pool):
    items = [cupy.asarray(np.full(3, i)) for i in range(7)]
    flow = gs.Flow.from_iter(items)
    results = flow.map_gpu(lambda x: x, batching=gs.batching.Fixed(3), devices=[], pool=pool)
    assert [item.get().tolist() for item in results] == [[i] * 3 for i in range(7)]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", sources(None))
def test_nodes_read_the_source_and_the_client_does_not(pool, tmp_path, kind):
    payload, reports = seed(tmp_path), []
    flow = sources(gs.Store(tmp_path))[kind]().map_gpu(lambda x: x, pool=pool)
    assert joined(flow.collect(on_report=reports.append)) == payload
    assert not reports[0].stages[1].shares.get("cpu")
    headers = 8 * HEAD_BYTES if kind == "npy files" else 0
    assert read_by_client(reports[0]) <= headers


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_node_keeps_its_parts_and_its_cache_between_runs(pool, site, tmp_path):
    (tmp_path / "raw").write_bytes(payload := noise(8 * MIB))
    store = gs.Store(site.url, layers=[gs.layers.Cache(host_bytes=64 * MIB)])
    flow = gs.Flow.from_chunks((store, "raw"), chunk_bytes=MIB)
    flow = flow.map_gpu(lambda x: x, batching=SINGLE, pool=pool)

    def ranges():
        site.requests.clear()
        assert joined(flow) == payload
        # The request for the version brings a few KiB of the start.
        return {request.range for request in site.requests if request.range[1] >= MIB}

    assert ranges()
    # On a busy machine a node may fall so far behind that it loses a part.
    assert not (ranges() and ranges() and ranges())


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", ["chunks", "files"])
def test_a_time_to_live_does_not_make_a_node_give_an_old_version(pool, tmp_path, kind):
    store = gs.Store(tmp_path, layers=[gs.layers.Cache(host_bytes=MIB, ttl_seconds=600)])
    for number in range(2):
        store.write("raw" if kind == "chunks" else "0.bin", payload := noise(4 * CHUNK, number))
        assert joined(sources(store)[kind]().map_gpu(lambda x: x, pool=pool)) == payload


@pytest.mark.parametrize("there", ["nothing", "other bytes"])
@pytest.mark.parametrize("kind", sources(None))
def test_a_node_that_lacks_the_file_is_sent_the_bytes(
    pool, cluster, tmp_path, monkeypatch, request, kind, there
):
    name = tmp_path.name
    (tmp_path / name).mkdir()
    payload = seed(tmp_path / name)
    if there == "other bytes":
        for worker in cluster.workers:
            (folder := cluster.folder / worker / name).mkdir()
            request.addfinalizer(lambda folder=folder: shutil.rmtree(folder))
            seed(folder, 1)
    monkeypatch.chdir(tmp_path)
    flow = sources(gs.Store(f"{OWN_FOLDER}/{name}"))[kind]()
    with pytest.warns(RuntimeWarning, match="cannot read the source, so it is sent the bytes"):
        assert joined(flow.map_gpu(lambda x: x, pool=pool)) == payload


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_nodes_read_a_bucket_with_the_clients_options(pool, s3):
    payload, reports = noise(4 * CHUNK), []
    for index in range(4):
        s3.put(f"{index}.bin", payload[index * CHUNK :][:CHUNK])
    flow = sources(gs.Store(s3.url, options=s3.options))["files"]().map_gpu(lambda x: x, pool=pool)
    assert joined(flow.collect(on_report=reports.append)) == payload
    assert "bytes by" not in reports[0].stages[0].note


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", ["chunks", "rows", "raw", "all.npy"])
def test_an_object_that_names_no_version_is_read_by_the_client(pool, site, tmp_path, kind):
    def anonymous(request, answer):
        response = answer(request)
        for name in [*response.headers]:
            if name.lower() in ("etag", "last-modified"):
                del response.headers[name]
        return response

    site.fault, payload, reports = anonymous, seed(tmp_path), []
    store = gs.Store(site.url)
    source = sources(store).get(kind, lambda: gs.Flow.from_files((store, kind)))
    flow = source().map_gpu(lambda x: x, devices=[], pool=pool)
    assert joined(flow.collect(on_report=reports.append)) == payload
    assert read_by_client(reports[0]) >= len(payload)


def test_a_store_in_memory_is_read_by_the_client(pool):
    (store := gs.Store("memory://")).write("raw", payload := noise(8 * CHUNK))
    flow = sources(store)["chunks"]().map_gpu(lambda x: x, devices=[], pool=pool)
    assert joined(flow) == payload


def test_a_file_that_is_gone_for_all_is_the_usual_error(pool, tmp_path):
    seed(tmp_path)
    flow = sources(gs.Store(tmp_path))["rows"]().map_gpu(lambda x: x, pool=pool)
    (tmp_path / "all.npy").unlink()
    with pytest.raises(gs.Changed, match=r"all\.npy"):
        flow.collect()


def test_a_kernels_exception_names_the_item_and_shows_the_nodes_traceback(pool):
    def picky(x):
        if 5 in x.tolist():
            raise ValueError("not five")
        return x

    flow = gs.Flow.from_iter(range(9)).map_gpu(picky, devices=[], pool=pool)
    with pytest.raises(gs.FlowError, match=r"picky.*5.*not five") as caught:
        flow.collect()
    assert "in picky" in str(caught.value.__cause__.__cause__)


def test_a_batch_too_large_for_a_node_is_split(pool):
    def frugal(x):
        if len(x) > 2:
            raise MemoryError
        return x

    flow = gs.Flow.from_iter(range(16))
    flow = flow.map_gpu(frugal, batching=gs.batching.Fixed(8), devices=[], pool=pool)
    assert flow.collect() == [*range(16)]


def test_a_break_does_not_wait_for_the_nodes(pool, tmp_path):
    def stuck(x):
        while x.tolist()[0] and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return x

    flow = gs.Flow.from_iter(range(99))
    schedule = gs.schedule.Static([1, 1])
    try:
        for _ in flow.map_gpu(stuck, batching=SINGLE, schedule=schedule, devices=[], pool=pool):
            break
        assert not [thread for thread in threading.enumerate() if thread.name == "gds-flow"]
    finally:
        (tmp_path / "go").touch()
    assert pool.submit(lambda x: x, np.ones(1)).result() == 1


def test_secrets_stay_out_of_keys_logs_and_errors(pool, client, cluster, site, tmp_path):
    secret = "hunter2-very-secret"
    payload = seed(tmp_path)
    store = gs.Store(f"{site.url}?signature={secret}", options={"token": secret})
    flow = sources(store)["chunks"]()
    assert joined(flow.map_gpu(lambda x: x, pool=pool)) == payload
    with pytest.raises(gs.FlowError) as failed:
        flow.map_gpu(lambda x: 1 / 0, pool=pool).collect()
    array = pool.array(gs.open_array((store, "all.npy")), chunks=(4, -1))
    (tmp_path / "all.npy").unlink()
    with pytest.raises(gs.Changed) as changed:
        array.compute(scheduler=client)
    shown = [failed.getrepr(chain=True, style="native"), changed.value, pool, array, {**array.dask}]
    assert "Changed" in cluster.logs()
    assert secret not in "".join(map(str, shown)) + cluster.logs()


def test_mappings_go_to_the_nodes_and_back(pool):
    flow = gs.Flow.from_iter([{"a": n, "b": np.ones(2)} for n in range(5)])
    swapped = flow.map_gpu(lambda batch: {"c": batch["a"]}, devices=[], pool=pool)
    assert swapped.collect() == [{"c": n} for n in range(5)]
