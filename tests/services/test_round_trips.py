"""How often a verb has to wait for a bucket, one answer after another."""

import threading
from contextlib import contextmanager

import fsspec
import numpy as np
import pytest

import gds_store as gs
from bench.bucket import Model, serve
from tests import servers
from tests.support import optional

TENSORS = {f"layer.{n}.weight": np.full(100, n, "f4") for n in range(200)}


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bucket")
    gs.save(folder / "plain/model.safetensors", TENSORS)
    gs.save(folder / "sharded/model.safetensors", TENSORS, shard_bytes=20_000)
    (folder / "files").mkdir()
    for number in range(40):
        (folder / f"files/{number}").write_bytes(b"x")
    with serve(folder, Model(slowdown=1, wait_seconds=0)) as running:
        yield running


@pytest.fixture
def proxy(bucket):
    with servers.Server(servers.forward(bucket.endpoint)) as server:
        server.store = gs.Store(
            bucket.url, options=bucket.options | {"endpoint": server.url}, device="cpu"
        )
        yield server


@contextmanager
def together(proxy, count, is_guest):
    """None of the first so many requests is answered before all of them have come."""
    barrier, guests = threading.Barrier(count, timeout=20), []

    def fault(request, answer):
        if is_guest(request):
            guests.append(request)
            if any(request is guest for guest in guests[:count]):
                barrier.wait()
        return answer(request)

    proxy.fault = fault
    yield
    assert len(guests) >= count
    assert not barrier.broken


def distinct(proxy):
    """A request that is late gets a second one, which does not count."""
    return len({(r.method, r.target, r.range and r.range[1]) for r in proxy.requests})


def assert_loaded(found):
    assert {name: array[0] for name, array in found.items()} == {
        name: array[0] for name, array in TENSORS.items()
    }


def test_a_file_takes_its_header_and_then_its_data(proxy):
    assert_loaded(gs.load((proxy.store, "plain/model.safetensors")))
    assert distinct(proxy) <= 2


@pytest.mark.parametrize(("folder", "most_requests"), [("plain", 6), ("sharded", 9)])
def test_what_a_folder_may_hold_is_asked_for_at_once(proxy, folder, most_requests):
    with together(proxy, 3, lambda request: "list-type" not in request.target):
        assert_loaded(gs.load((proxy.store, folder)))
    assert distinct(proxy) <= most_requests


def test_shards_are_opened_at_once(proxy):
    with together(proxy, 4, lambda request: "-of-" in request.target):
        assert_loaded(gs.load((proxy.store, "sharded")))


def test_a_plain_save_looks_around_once_before_and_once_after(proxy):
    with together(proxy, 2, lambda request: True):
        gs.save((proxy.store, "new/m.safetensors"), TENSORS)
    assert distinct(proxy) <= 5


@pytest.mark.parametrize(
    ("earlier", "count", "has_get"),
    [
        pytest.param(0, 4, True, id="the claim, both versions and the old index"),
        pytest.param(3, 4, False, id="the shards"),
        pytest.param(8, 4, True, id="the checks under the lock"),
        pytest.param(13, 3, True, id="the release and the new index"),
        pytest.param(15, 4, False, id="the old shards"),
    ],
)
def test_a_sharded_save_sends_together(proxy, earlier, count, has_get):
    """`earlier` leaves out GETs, as a late one is sent twice, and may come last of its round."""
    gs.save(where := (proxy.store, "saved/m.safetensors"), TENSORS, shard_bytes=20_000)
    proxy.requests.clear()
    others = []

    def is_guest(request):
        has_turn = len(others) >= earlier
        if request.method != "GET":
            others.append(request)
            return has_turn
        return has_turn and has_get and "list-type" not in request.target

    with together(proxy, count, is_guest):
        gs.save(where, TENSORS, shard_bytes=20_000, wait=False).result()
    assert len(others) == 19
    assert sum("list-type" in request.target for request in proxy.requests) == 3
    assert_loaded(gs.load(where))
    assert len(list(proxy.store.list("saved"))) == 5


def test_shards_from_a_gpu_wait_for_the_callers_stream(proxy, cupy, simgpu):
    grid = cupy.zeros((50, 100), "f4")
    tensors = {"a": grid, "b": grid.T, "c": grid, "d": grid.T}
    proxy.store.exists("gpu")  # The first request is slow, and the work would be done by then.
    simgpu.delay(200_000)
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(3):
            grid += 1
        simgpu.delay(0)
        gs.save(where := (proxy.store, "gpu/m.safetensors"), tensors, shard_bytes=20_000)
    assert [set(array.flat) for array in gs.load(where).values()] == [{3}] * 4


def test_a_shard_that_is_refused_takes_the_others_along(proxy):
    gs.save(where := (proxy.store, "refused/m.safetensors"), {"old": np.ones(1)})
    # The others have arrived by then. One that came after its deletion would wait for a sweep.
    arrived = threading.Barrier(4, timeout=20)

    def fault(request, answer):
        if request.method != "PUT" or "-of-" not in request.target:
            return answer(request)
        response = servers.Response(403) if "-00003-" in request.target else answer(request)
        arrived.wait()
        return response

    proxy.fault = fault
    with pytest.raises(gs.PermissionDenied):
        gs.save(where, TENSORS, shard_bytes=20_000)
    assert [path for path, _ in proxy.store.list("refused")] == [where[1]]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_goes_up_side_by_side_and_comes_down_once(proxy, monkeypatch):
    torch = optional("torch")
    from gds_store.adapters.torch import CheckpointReader, CheckpointWriter
    from torch.distributed import checkpoint

    monkeypatch.setattr("gds_store.adapters.torch._writer._FILE_BYTES", 1_500_000)
    sizes = [3] + [10_000] * 20 + [100_000, 100_100] * 2
    state = {str(n): torch.arange(size, dtype=torch.float32) + n for n, size in enumerate(sizes)}
    checkpoint.save(state, storage_writer=CheckpointWriter(where := (proxy.store, "ranks")))
    proxy.requests.clear()
    with together(proxy, 2, lambda r: r.method == "PUT" and ".distcp" in r.target):
        checkpoint.save(state, storage_writer=CheckpointWriter(where))
    assert sum(request.method != "GET" for request in proxy.requests) == 12
    proxy.requests.clear()
    transfers, found = [], {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    store = proxy.store.variant(on_transfer=transfers.append)
    checkpoint.load(found, storage_reader=CheckpointReader((store, "ranks")))
    assert all(torch.equal(found[name], state[name]) for name in state)
    assert len(transfers) <= 5  # the metadata, and of each file the heads and then the data
    assert sum(t.nbytes for t in transfers) < 1.1 * 4 * sum(sizes)


def test_the_files_beside_a_models_weights_are_asked_for_at_once(proxy, tmp_path, monkeypatch):
    transformers = optional("transformers")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    from gds_store.adapters.transformers import from_pretrained

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, n_positions=4)
    (model := transformers.GPT2LMHeadModel(config)).save_pretrained(tmp_path)
    for path in tmp_path.iterdir():
        proxy.store.write(f"gpt/{path.name}", path.read_bytes())
    with together(proxy, 3, lambda request: request.target.endswith((".json", ".safetensors"))):
        found = from_pretrained(type(model), (proxy.store, "gpt"))
    assert found.lm_head.weight.equal(model.lm_head.weight)


def test_a_flow_asks_for_many_files_at_once(proxy):
    with together(
        proxy, 40, lambda request: "/files/" in request.target and request.method == "GET"
    ):
        assert len(list(gs.Flow.from_files((proxy.store, "files/*")))) == 40


def test_bytes_behind_s3fs_go_by_the_s3_service(bucket):
    optional("s3fs")
    options = {"key": "key", "secret": "secret", "endpoint_url": bucket.endpoint}
    fs, root = fsspec.url_to_fs(f"gds::{bucket.url}/chain", s3=options)
    fs.pipe_file(f"{root}/first", b"1")
    assert len(fs.ls(root)) == 1
    fs.pipe_file(f"{root}/second", b"2")
    assert len(fs.ls(root)) == 2
    bucket.take_log()
    assert fs.cat_file(f"{root}/second") == b"2"
    assert len(bucket.take_log()) == 1
