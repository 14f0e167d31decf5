"""The Zarr store under real arrays, on each kind of service, and at the edges of its keys."""

import asyncio
import threading

import numpy as np
import pytest

import gds_store as gs
from gds_store.services.memory import MemoryService
from tests.support import optional, python, watched

zarr = optional("zarr")

from gds_store.adapters.zarr import GdsStore  # noqa: E402
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest  # noqa: E402
from zarr.buffer import cpu  # noqa: E402

DATA = np.arange(40 * 30, dtype="f4").reshape(40, 30)


def value(payload):
    return cpu.Buffer.from_bytes(payload)


def keys(listing):
    async def collect():
        return sorted([key async for key in listing])

    return asyncio.run(collect())


@pytest.mark.filterwarnings("ignore:Object at xy")  # SeaweedFS lists an emptied folder a while.
@pytest.mark.parametrize("service", ["fs", "memory", "s3"])
@pytest.mark.parametrize("shards", [None, (20, 30)])
def test_groups_of_arrays_round_trip(make_setup, service, shards):
    setup = make_setup(service, "host")
    store = GdsStore((setup.open_store(), "data.zarr"))
    group = zarr.open_group(store, mode="w")
    for name in ("a/x", "a/xy"):
        group.create_array(name, shape=(60, 30), dtype="f4", chunks=(10, 30), shards=shards)
        group[name][:40] = DATA
    del group["a/xy"]

    again = zarr.open_group(store, mode="r")
    assert [name for name, _ in again["a"].members()] == ["x"]
    assert np.array_equal(again["a/x"][13:27, 4], DATA[13:27, 4])
    assert not again["a/x"][40:].any()
    stored = setup.backend.contents()
    sizes = [len(data) for path, data in stored.items() if path.startswith("data.zarr/a/x")]
    assert again["a/x"].nbytes_stored() == sum(sizes)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zarrs_own_store_and_ours_read_each_other(tmp_path, site, zarr_format):
    zarr.create_array(tmp_path / "theirs", data=DATA, chunks=(9, 9), zarr_format=zarr_format)
    zarr.create_array(GdsStore(tmp_path / "ours"), data=DATA, zarr_format=zarr_format)
    for store in (GdsStore(tmp_path / "theirs"), GdsStore(f"{site.url}/theirs"), tmp_path / "ours"):
        assert np.array_equal(zarr.open_array(store, mode="r")[:], DATA)


@pytest.mark.filterwarnings("ignore:Creating a zarr.buffer.gpu")
@pytest.mark.parametrize("route", ["bounce", "cufile"])
def test_chunks_go_straight_to_and_from_the_gpu(make_setup, cupy, route):
    transfers = []
    setup = make_setup("fs", route)
    # Zarr chooses the memory, whatever the store would.
    store = GdsStore(setup.open_store(device="cpu", on_transfer=transfers.append))
    options = {"config": {"write_empty_chunks": True}, "compressors": None, "chunks": (20, 30)}
    with zarr.config.enable_gpu():
        array = zarr.create_array(store, shape=DATA.shape, dtype="f4", **options)
        transfers.clear()
        array[:] = cupy.asarray(DATA)
        found = array[:]
    assert isinstance(found, cupy.ndarray)
    assert np.array_equal(found.get(), DATA)
    assert setup.backend.contents()["c/1/0"] == DATA[20:].tobytes()
    assert {t.route for t in transfers} == {route}
    assert sum(t.nbytes for t in transfers) == 2 * DATA.nbytes


def test_host_buffers_are_numpys_whatever_the_stores_options(tmp_path):
    optional("torch")
    (tmp_path / "k").write_bytes(b"abc")
    found = GdsStore(gs.Store(tmp_path, framework="torch")).get_sync("k")
    assert isinstance(found.as_array_like(), np.ndarray)


@pytest.mark.parametrize(
    ("byte_range", "expected"),
    [
        (RangeByteRequest(7, 99), b"789"),
        (RangeByteRequest(20, 30), b""),
        (RangeByteRequest(4, 4), b""),
        (OffsetByteRequest(10), b""),
        (OffsetByteRequest(11), b""),
        (SuffixByteRequest(0), b""),
        (SuffixByteRequest(99), b"0123456789"),
    ],
)
def test_ranges_stop_at_the_end(tmp_path, byte_range, expected):
    (tmp_path / "f").write_bytes(b"0123456789")
    assert GdsStore(tmp_path).get_sync("f", byte_range=byte_range).to_bytes() == expected


def test_a_negative_range_is_refused(tmp_path):
    with pytest.raises(ValueError, match="byte_range"):
        GdsStore(tmp_path).get_sync("f", byte_range=OffsetByteRequest(-1))


@pytest.mark.parametrize("key", ["missing", "folder", "folder/file/below", ""])
def test_only_files_are_keys(tmp_path, key):
    store = GdsStore(tmp_path)
    store.set_sync("folder/file", value(b"x"))
    assert asyncio.run(store.get(key)) is None
    assert not asyncio.run(store.exists(key))


def test_a_key_cannot_leave_the_root(tmp_path):
    (tmp_path / "secret").write_bytes(b"x")
    store = GdsStore((gs.Store(tmp_path), "root"))
    for call in (store.get, store.delete, store.delete_dir):
        with pytest.raises(gs.InvalidPath):
            asyncio.run(call("../secret"))
    assert (tmp_path / "secret").exists()


def test_a_fault_is_not_taken_for_an_empty_chunk(tmp_path):
    def refuse(moved):
        raise PermissionError("no")

    (tmp_path / "k").write_bytes(b"x")
    with pytest.raises(gs.PermissionDenied):
        asyncio.run(GdsStore(gs.Store(tmp_path, layers=watched(refuse))).get("k"))


def test_a_strided_value_is_written_by_its_values(tmp_path):
    strided = np.frombuffer(b"a-b-c-", "u1")[::2]
    GdsStore(tmp_path).set_sync("k", cpu.Buffer.from_array_like(strided))
    assert (tmp_path / "k").read_bytes() == b"abc"


def test_set_if_not_exists_looks_first_where_the_service_cannot():
    class Plain(MemoryService):
        def writer(self, key, *, if_not_exists, **options):
            if if_not_exists:
                raise gs.Unsupported("no conditions")
            return super().writer(key, if_not_exists=False, **options)

    store = GdsStore(gs.Store(Plain()))
    for payload in (b"first", b"second"):
        asyncio.run(store.set_if_not_exists("k", value(payload)))
    assert store.get_sync("k").to_bytes() == b"first"


def test_small_files_that_are_wanted_together_are_one_call_off_the_loop(tmp_path, monkeypatch):
    def read_files(*arguments, real=gs.core.read_files):
        calls.append((threading.current_thread() is threading.main_thread(), len(arguments[1])))
        return real(*arguments)

    calls, payloads = [], {"a": b"x", "large": bytes(2 << 20), "b": b""}
    for key, payload in payloads.items():
        (tmp_path / key).write_bytes(payload)
    monkeypatch.setattr(gs.core, "read_files", read_files)
    wanted = [(key, None) for key in (*payloads, "missing")]
    *found, missing = asyncio.run(
        GdsStore(tmp_path).get_partial_values(cpu.buffer_prototype, wanted)
    )
    assert ([buffer.to_bytes() for buffer in found], missing) == ([*payloads.values()], None)
    assert calls == [(False, 4)]


def test_stores_are_equal_if_they_name_one_place(tmp_path):
    memory = GdsStore("memory://")
    assert memory == memory.with_read_only(True)
    assert memory != GdsStore("memory://")
    assert GdsStore(tmp_path / "a") == GdsStore((gs.Store(tmp_path), "a"))
    assert GdsStore(tmp_path) == GdsStore(gs.Store(tmp_path)) != GdsStore(tmp_path / "other")


def test_a_prefix_is_made_of_whole_names(tmp_path):
    store = GdsStore(tmp_path)
    for key in ("c/0", "cc/0"):
        store.set_sync(key, value(b"x"))
    assert keys(store.list_prefix("c")) == ["c/0"]
    assert keys(store.list_prefix("c/0")) == keys(store.list_dir("nothing")) == []


def test_many_chunks_are_one_transfer(tmp_path):
    store = GdsStore(gs.Store(tmp_path, on_transfer=(transfers := []).append))
    array = zarr.create_array(store, data=(values := np.arange(640)), chunks=(10,))
    with zarr.config.set({"async.concurrency": 64}):
        transfers.clear()
        np.testing.assert_array_equal(array[:], values)
    assert len(transfers) == 1

    (tmp_path / "shard").write_bytes(payload := bytes(range(256)))
    ranges = [RangeByteRequest(start, start + 3) for start in range(0, 256, 4)]
    transfers.clear()
    found = asyncio.run(
        store.get_partial_values(cpu.buffer_prototype, [("shard", r) for r in ranges])
    )
    numbered = store.get_ranges_sync("shard", ranges, prototype=cpu.buffer_prototype)
    for buffers in (found, dict(numbered).values()):
        assert [buffer.to_bytes() for buffer in buffers] == [
            payload[r.start : r.end] for r in ranges
        ]
    assert len(transfers) == 2


def test_a_read_works_at_exit(tmp_path):
    code = """
        import atexit, sys, zarr
        from gds_store.adapters.zarr import GdsStore

        array = zarr.create_array(GdsStore(sys.argv[1]), shape=(1,), dtype="u1", compressors=None)
        array[0] = 7
        atexit.register(lambda: print(array[0]))
    """
    assert python(code, tmp_path) == "7"


def test_an_array_by_a_url_is_said_to_go_through_the_host(tmp_path, cupy):
    zarr.create_array(tmp_path, data=DATA)
    with zarr.config.enable_gpu(), pytest.warns(UserWarning, match="host bytes.*GdsStore"):
        zarr.open_array(f"gds://{tmp_path}", mode="r", storage_options={"gds": {"gds": "require"}})
