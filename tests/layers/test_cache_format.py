"""A cache must open as docs/cache-format.md describes it, and as 0.2 wrote it."""

import hashlib
import json
import os
import re
import sqlite3
import struct
import tarfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import xxhash

import gds_store as gs
from tests.layers.caching import rot
from tests.layers.release_0_2 import make
from tests.support import MIB, REPOSITORY

BOOT_ID = Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def digest(text, digits):
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:digits]


def tensor(key, data, *description):
    text = json.dumps(description).encode()
    return f"t{digest(key, 40)}", 0, data + text + struct.pack("<I", len(text))


def entries_for(path):
    status, identity = path.stat(), f"file {path}"
    tag = f"{status.st_ino}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    blocks = "b" + digest(identity, 16) + digest(f"{identity}\0{tag}\0{status.st_size}", 32)
    parts = "".join(digest(part, 4) for part in identity.split("/")[:12])
    version = json.dumps([tag, status.st_size, True, time.time()]).encode()
    return [
        (blocks, 0, path.read_bytes()[:MIB]),
        (blocks, MIB, path.read_bytes()[MIB:]),
        (f"v{parts}{digest(identity, 32)}", 0, version),
        tensor("é\ud800", struct.pack("<2f", 1.5, -2), "'<f4'", [1, 2], None, "cpu", "gone"),
        tensor("k" * 99, b"\x80\x3f", "bfloat16", [], None, "cuda:7", "gone"),
    ]


def build(folder, entries, *, indexed):
    (folder / "files").mkdir(parents=True)
    (folder / "gds-store-cache-v2").touch()
    rows = []
    for name, start, data in entries:
        checksum = xxhash.xxh3_64_hexdigest(f"{name}-{start}".encode() + data)
        (path := folder / f"files/{name}-{start}-{len(data)}-{checksum}").write_bytes(data)
        rows.append((name, start, len(data), checksum, 0, 1, -(-len(data) // 4096) * 4096 + 768))
        if indexed:
            seal = xxhash.xxh3_64_intdigest(f"{BOOT_ID}-{path.stat().st_ino}".encode()) % 10**9
            os.utime(path, ns=(0, seal))
    if indexed:
        page = Path(REPOSITORY, "docs/cache-format.md").read_text()
        with closing(sqlite3.connect(folder / "index.sqlite")) as index, index:
            index.executescript(re.search("```sql(.*?)```", page, re.DOTALL)[1])
            totals = len(rows), sum(row[-1] for row in rows), 8 * MIB, BOOT_ID
            index.execute("INSERT INTO totals VALUES (?, ?, 0, ?, ?)", totals)
            index.executemany("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
    return sum(row[-1] for row in rows)


@pytest.mark.parametrize("indexed", [False, True])
def test_a_folder_made_by_the_description_is_read_and_written(origin, indexed):
    payload = origin.put("f", MIB + 5)
    cost = build(origin.disk, entries_for(origin.root / "f"), indexed=indexed)
    assert origin.store(origin.cache()).read("f").tobytes() == payload
    assert origin.read_bytes == 0
    origin.calls.clear()
    assert origin.store(cache := origin.cache(ttl_seconds=600)).read("f").tobytes() == payload
    assert (origin.calls, cache.stats().disk.held_bytes) == ([], cost)

    tensors = gs.TensorCache(disk=origin.disk, disk_bytes=8 * MIB)
    floats, scalar = tensors.get_many(["é\ud800", "k" * 99], device="cpu")
    assert (floats.dtype, floats.tolist()) == ("f4", [[1.5, -2]])
    assert (scalar.dtype.name, scalar.shape, float(scalar)) == ("bfloat16", (), 1)
    tensors.put("new", b"x")
    assert tensors.stats().disk.held_bytes == cost + 4096 + 768


def test_the_described_seal_is_trusted(origin):
    build(origin.disk, [tensor("k", b"\0", "'|u1'", [1], None, "cpu", "")], indexed=True)
    rot(origin.files()[0])
    assert gs.TensorCache(disk=origin.disk, disk_bytes=MIB, verify=False).get("k").tolist() == [1]


def test_a_folder_that_release_0_2_wrote_opens_whole(tmp_path):
    with tarfile.open(Path(make.__file__).with_name("cache.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    assert make.identities() == json.loads((tmp_path / "identities.json").read_text())
    for ttl_seconds in (None, 60):
        cache = gs.layers.Cache(disk=tmp_path / "cache", ttl_seconds=ttl_seconds, **make.BUDGET)
        store = gs.Store(make.Shelf(), layers=[cache], device="cpu")
        assert {key: store.read(key).tobytes() for key in make.OBJECTS} == make.OBJECTS
        assert cache.stats().fetched_bytes == 0
    tensors = gs.TensorCache(disk=tmp_path / "cache", **make.BUDGET)
    for key, array in make.ARRAYS.items():
        np.testing.assert_array_equal(tensors.get(key), array, strict=True)
