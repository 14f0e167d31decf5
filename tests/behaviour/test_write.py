import errno
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gds_store as gs
from tests.support import MIB, HostMemory, noise, watched

positions = st.sampled_from([0, 1, 4095, 4096, 4097, 8192]) | st.integers(0, 50_000)


@pytest.mark.parametrize("size", [0, 1, 4096, 70_001, 9 * MIB + 5])
@pytest.mark.parametrize("durable", [True, False])
def test_write_stores_the_bytes(store, backend, memory, setup, transfers, size, durable):
    payload = noise(size)
    transfer = store.write("a/b/blob", memory.of(payload), durable=durable)
    assert backend.contents() == {"a/b/blob": payload}
    assert (transfer.nbytes, transfer.route) == (size, setup.route)
    assert transfers == [transfer]


@given(
    cuts=st.lists(positions, max_size=5),
    skew=st.sampled_from([0, 0, 1, 512]),
    chunk=st.sampled_from([4096, 8192, 5 * 4096]),
)
def test_a_list_is_written_in_turn(store, backend, memory, set_piece_bytes, cuts, skew, chunk):
    set_piece_bytes(chunk)
    payload = noise(max(cuts, default=0))
    parts = [memory.of(payload[a:b], skew) for a, b in pairwise(sorted([0, *cuts]))]
    store.write("blob", parts, durable=False)
    assert backend.contents() == {"blob": payload}


def test_host_and_device_memory_mix_in_one_list(store, backend, memory, setup):
    head, body, tail = b"header", noise(50_000), b"!"
    transfer = store.write("blob", [head, memory.of(body), tail])
    assert backend.contents() == {"blob": head + body + tail}
    assert transfer.route == setup.route
    assert setup.route == "host" or "7 bytes by host" in transfer.reason

    outs = [bytearray(4), memory.empty(50_000), HostMemory().empty(3)]
    store.read_ranges("blob", [50_000, 0], [7, 50_000], out=outs)
    joined = bytes(outs[0]) + memory.to_bytes(outs[1]) + outs[2].tobytes()
    assert joined == body[-6:] + tail + head + body[:-6]


def test_a_shorter_object_replaces_a_longer_one(store, seed, backend, memory):
    seed("blob", 100_000)
    store.write("blob", memory.of(b"new"))
    assert backend.contents() == {"blob": b"new"}


def test_the_data_may_change_after_the_call(store, backend, memory):
    data = memory.of(b"first")
    store.write("blob", data)
    data[:] = memory.of(b"later")
    assert backend.contents() == {"blob": b"first"}


def test_if_not_exists_keeps_the_old_object(store, seed, backend, memory):
    payload = seed("blob", 5)
    with pytest.raises(gs.AlreadyExists):
        store.write("blob", memory.of(b"new"), if_not_exists=True)
    assert backend.contents() == {"blob": payload}


@pytest.mark.conditional_writes
def test_exactly_one_racing_creator_wins(store, backend, memory):
    start = threading.Barrier(8)

    def create(path, n):
        data = memory.of(bytes([n]) * 50_000)
        start.wait()
        try:
            store.write(path, data, if_not_exists=True, durable=False)
        except gs.AlreadyExists:
            return None
        return n

    with ThreadPoolExecutor(8) as pool:
        for path in ("a", "b/c", "d/e/f"):
            [winner] = (n for n in pool.map(create, [path] * 8, range(8)) if n is not None)
            assert backend.contents()[path] == bytes([winner]) * 50_000


def test_each_read_is_one_whole_version(store, setup, backend, memory, set_piece_bytes):
    set_piece_bytes(8192)
    versions = [bytes([n]) * (60_000 + n) for n in range(3)]
    backend.put("blob", versions[0])

    seen = {memory.to_bytes(store.read("blob"))}

    def rewrite(version):
        data = memory.of(version)
        for _ in range(25):
            store.write("blob", data, durable=False)

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(rewrite, version) for version in versions[1:]]
        while not all(writer.done() for writer in writers):
            try:
                seen.add(memory.to_bytes(store.read("blob")))
            except gs.Changed:
                assert setup.route == "cufile" or setup.service == "s3"  # They cannot hold one.
            assert {entry.path for entry in store.list()} <= {"blob"}
        assert [writer.result() for writer in writers] == [None, None]
    assert seen <= set(versions)
    assert list(backend.contents()) == ["blob"]


# To a layer an upload is one call. For a part that fails see services/s3/test_server.py.
@pytest.mark.on("fs-host", "direct-host", "direct-bounce", "memory-host", "memory-bounce")
@pytest.mark.parametrize("path", ["blob", "new/parents/blob"])
def test_a_failure_halfway_leaves_what_was_there(
    setup, seed, backend, memory, path, set_piece_bytes
):
    set_piece_bytes(64 << 10)

    def fill_up(offset):
        if offset >= 20 * MIB:
            raise OSError(errno.ENOSPC, "No space left on device")

    payload = seed("blob", 5)
    store = setup.open_store(layers=watched(fill_up))
    with pytest.raises(gs.StoreError, match="No space left") as caught:
        store.write(path, memory.of(noise(25 * MIB)))
    assert isinstance(caught.value, OSError)
    assert caught.value.errno == errno.ENOSPC
    assert backend.contents() == {"blob": payload}
    assert [entry.path for entry in store.list(recursive=True)] == ["blob"]


@pytest.mark.parametrize(
    ("path", "error"),
    [
        ("d", gs.IsADirectory),
        ("", gs.IsADirectory),
        ("new/", gs.IsADirectory),
        ("d/f/g/h", gs.NotADirectory),
    ],
)
def test_files_and_directories_do_not_replace_each_other(
    store, setup, seed, backend, memory, path, error
):
    if setup.service == "s3" and path.startswith("d"):
        pytest.skip("in an object store one name may be both an object and a prefix")
    payload = seed("d/f", 5)
    with pytest.raises(error):
        store.write(path, memory.of(b"new"))
    assert backend.contents() == {"d/f": payload}
