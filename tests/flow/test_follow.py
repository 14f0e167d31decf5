import json
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import gds_store as gs
from gds_store.flow.sources import live
from tests.formats.samples import replace, to_numpy
from tests.support import REPOSITORY, noise


@pytest.fixture(autouse=True)
def settle_soon(monkeypatch):
    monkeypatch.setattr(live, "SETTLE_SECONDS", 0.01)


def append(path, payload):
    with path.open("ab") as file:
        file.write(payload)


def test_a_log_that_grows_while_it_is_read(tmp_path):
    def write():
        for start in range(5, len(payload), 999):
            append(path, payload[start : start + 999])

    payload, found = noise(3_000_000), b""
    (path := tmp_path / "log").write_bytes(payload[:5])
    store = gs.Store(tmp_path, layers=[gs.layers.Cache(host_bytes=1 << 24), gs.layers.Metrics()])
    flow = gs.Flow.from_chunks((store, "log"), record_bytes=100, offset=0, follow=True)
    (writer := threading.Thread(target=write)).start()
    for chunk in flow.map_gpu(lambda batch: batch):
        assert len(chunk) % 100 == 0
        if len(found := found + to_numpy(chunk).tobytes()) == len(payload):
            break
    writer.join()
    assert found == payload


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda path: path.write_bytes(b"ab"), "cut"),
        (lambda path: replace(path, b"abcdefgh"), "replaced"),
        (lambda path: path.write_bytes(b"ABCDEFGH"), "rewritten"),
        (lambda path: path.unlink(), "deleted"),
    ],
)
def test_more_than_an_append_is_a_change(tmp_path, change, words):
    (path := tmp_path / "log").write_bytes(b"abcde")
    chunks = iter(gs.Flow.from_chunks(path, record_bytes=2, offset=2, follow=True))
    assert to_numpy(next(chunks)).tobytes() == b"cd"
    change(path)
    with pytest.raises(gs.Changed, match=f"{words}.*before byte 4"):
        next(chunks)


@pytest.mark.parametrize("successor", [None, b"new"])
def test_a_rotated_log_is_read_to_its_end(tmp_path, monkeypatch, successor):
    monkeypatch.setattr(live, "SETTLE_SECONDS", 0.3)
    (path := tmp_path / "log").write_bytes(b"ab")
    store = gs.Store(tmp_path, layers=[gs.layers.Metrics()], device="cpu")
    chunks = map(bytes, gs.Flow.from_chunks((store, "log"), record_bytes=2, follow=True))
    assert next(chunks) == b"ab"
    append(path, b"cd")
    append(path.rename(tmp_path / "log.1"), b"ef")
    if successor:
        path.write_bytes(successor)
    rest = []
    with pytest.raises(gs.Changed, match="before byte 6"):
        rest.extend(chunks)
    assert b"".join(rest) == b"cdef"


def test_a_file_that_is_open_for_writing_waits_its_turn(tmp_path):
    store = gs.Store(tmp_path, layers=[gs.layers.Metrics()], device="cpu")
    with open(tmp_path / "a.bin", "wb", buffering=0) as file:
        if not store.service.has_writer("a.bin"):
            pytest.skip("this file system does not tell of a file's writers")
        file.write(b"first ")
        (tmp_path / "b.bin").write_bytes(b"whole")
        items = map(bytes, gs.Flow.from_files((store, "*.bin"), follow=True))
        assert next(items) == b"whole"
        file.write(b"second")
    assert next(items) == b"first second"


def test_an_object_that_grows_in_a_bucket(s3, monkeypatch):
    monkeypatch.setattr(live, "_REMOTE_POLL_SECONDS", 0)
    s3.put("log", b"abc")
    store = gs.Store(s3.url, options=s3.options, device="cpu")
    chunks = map(
        bytes, gs.Flow.from_chunks((store, "log"), chunk_bytes=2, record_bytes=2, follow=True)
    )
    assert next(chunks) == b"ab"
    s3.put("log", b"abcdef")
    assert next(chunks) == b"cd"
    s3.put("log", b"Abcdefgh")
    assert next(chunks) == b"ef"  # It came with the opening of the old version.
    with pytest.raises(gs.Changed, match="rewritten"):
        next(chunks)


def test_a_folder_that_gets_new_files(tmp_path):
    np.save(tmp_path / "b.npy", 1)
    items = map(int, gs.Flow.from_files(tmp_path / "*.npy", follow=True))
    assert next(items) == 1
    np.save(tmp_path / "a.npy", 2)
    assert next(items) == 2
    np.save(tmp_path / "b.npy", [3, 4])
    with pytest.raises(gs.Changed, match="after the flow gave it"):
        next(items)


def test_it_cannot_be_sharded(tmp_path):
    with pytest.raises(ValueError, match="depends on timing"):
        gs.Flow.from_files(tmp_path / "*", follow=True).shard(0, 2).collect()


def test_the_example_keeps_its_total_through_kills(tmp_path):
    records, log, state = np.arange(3000).tobytes(), tmp_path / "log", tmp_path / "state"
    command = [sys.executable, REPOSITORY / "examples" / "follow_log.py", log, state, "3000"]
    for start in (0, 9001):
        append(log, records[start : start + 4001])
        with subprocess.Popen(command) as process:
            while not (state.exists() and json.loads(state.read_text())["offset"] > start):
                assert process.poll() is None
                time.sleep(0.01)
            append(log, records[start + 4001 : start + 9001])
            process.kill()
    append(log, records[18002:])
    assert int(subprocess.check_output(command)) == sum(range(3000))
