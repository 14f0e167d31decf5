"""What becomes of a writing file, by each way in which it can end."""

import asyncio
import contextlib
import gc
import gzip
import io
import os
import random
import subprocess
import zipfile

import pytest

import gds_store as gs
from tests.support import MIB, noise, python_command

on_host = pytest.mark.on("fs-host", "memory-host", "s3-host")


def test_a_block_that_raises_changes_nothing(store, seed, backend, memory):
    old = seed("blob", 5)
    with contextlib.suppress(KeyError), store.open("blob", "wb") as file:
        file.write(memory.of(noise(2 * MIB)))
        raise KeyError
    assert file.closed
    with (
        contextlib.suppress(KeyError),
        store.open("blob", "wb") as file,
        io.TextIOWrapper(file) as text,
    ):
        text.write("half")
        raise KeyError
    assert backend.contents() == {"blob": old}


@on_host
def test_a_dropped_file_is_published_if_it_was_written(store, seed, backend):
    old = seed("untouched", 5)
    store.open("untouched", "wb")
    store.open("plain", "wb").write(b"plain")
    io.TextIOWrapper(store.open("text", "wb")).write("text")
    with gzip.open(store.open("packed", "wb"), "wb") as file:
        file.write(b"packed")
    del file
    cycle = [io.TextIOWrapper(store.open("cycle", "wb"))]
    cycle.append(cycle)
    cycle[0].write("cycle")
    del cycle
    gc.collect()
    found = backend.contents()
    assert gzip.decompress(found.pop("packed")) == b"packed"
    assert found == {"untouched": old, "plain": b"plain", "text": b"text", "cycle": b"cycle"}


@on_host
def test_a_dropped_wrapper_leaves_the_file_to_its_owner(store, backend):
    with store.open("kept", "wb") as file:
        io.TextIOWrapper(file).write("text")
        file.write(b" and more")
    assert backend.contents() == {"kept": b"text and more"}


@pytest.mark.on("fs-host", "fs-cufile", "memory-bounce", "s3-host")
@pytest.mark.parametrize("size", [5, 17 * MIB])
def test_a_close_during_an_exception_replaces_and_loses_nothing(store, backend, memory, size):
    expected = {}
    for number, name in enumerate(["d/f", "d/f.partial", "d/f.2.partial"]):
        expected[name] = noise(size, number)
        file = store.open("d/f", "wb")
        file.write(memory.of(expected[name]))
        with pytest.raises(KeyError, match=f"'{name[2:]}'"), contextlib.closing(file):
            raise KeyError
    assert backend.contents() == expected


@on_host
def test_an_earlier_exception_casts_no_doubt_and_a_later_one_does(store, seed, backend):
    for name in ("outer", "later"):
        backend.put(name, b"old")
    try:
        raise KeyError
    except KeyError:
        try:
            raise KeyError
        except KeyError:
            outer, later = store.open("outer", "wb"), store.open("later", "wb")
        outer.write(b"new")
        outer.close()
    later.write(b"new")
    with contextlib.suppress(KeyError), contextlib.closing(later):
        raise KeyError
    assert backend.contents() == {"outer": b"new", "later": b"old", "later.partial": b"new"}


@on_host
def test_the_end_of_an_iterator_is_no_failure(store, backend):
    backend.put("f", b"old")
    file, pieces = store.open("f", "wb"), iter([b"n", b"ew"])
    try:
        while True:
            file.write(next(pieces))
    except StopIteration:
        file.close()
    assert backend.contents() == {"f": b"new"}


@on_host
def test_asyncio_tells_the_same_exceptions_apart(store, backend):
    async def main():
        early = await store.aio.open("early", "wb")
        await early.write(b"new")
        try:
            raise KeyError
        except KeyError:
            await early.close()
            late = await store.aio.open("late", "wb")
            await late.write(b"new")
            await late.close()

    for name in ("early", "late"):
        backend.put(name, b"old")
    asyncio.run(main())
    assert backend.contents() == {"early": b"old", "early.partial": b"new", "late": b"new"}


def test_the_bytes_beside_a_private_file_are_private(tmp_path):
    (tmp_path / "f").touch(0o600)
    with (
        contextlib.suppress(KeyError),
        io.TextIOWrapper(gs.Store(tmp_path).open("f", "wb")) as text,
    ):
        text.write("secret")
        raise KeyError
    assert (tmp_path / "f.partial").stat().st_mode & 0o777 == 0o600


def test_the_bytes_beside_a_file_with_the_longest_name_are_kept(tmp_path):
    (tmp_path / (name := "é" * 127)).write_bytes(b"old")
    store = gs.Store(tmp_path)
    with contextlib.suppress(KeyError), contextlib.closing(store.open(name, "wb")) as file:
        file.write(b"new")
        raise KeyError
    found = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert found == {name: b"old", "é" * 123 + ".partial": b"new"}


@pytest.mark.parametrize(("ending", "suffix"), [("pass", ""), ("raise KeyError", ".partial")])
def test_files_left_open_at_the_end_of_a_program(tmp_path, ending, suffix):
    code = f"""
        import gzip, io, os, sys, threading, time, zipfile, gds_store as gs
        store, began = gs.Store(sys.argv[1]), threading.Event()

        def work():
            file = store.open("daemon", "wb")
            file.write(b"half")
            began.set()
            time.sleep(99)

        threading.Thread(target=work, daemon=True).start()
        began.wait()
        text = gzip.open(store.open("text", "wb"), "wt")
        archive = zipfile.ZipFile(store.open("archive", "wb"), "w")
        text.write("text"), archive.writestr("member", "member")
        {ending}
    """
    for name in (names := ["daemon", "text", "archive"]):
        (tmp_path / name).write_bytes(b"old")
    subprocess.run(python_command(code, tmp_path), timeout=60)
    assert gzip.decompress((tmp_path / f"text{suffix}").read_bytes()) == b"text"
    with zipfile.ZipFile(tmp_path / f"archive{suffix}") as archive:
        assert archive.read("member") == b"member"
    assert (tmp_path / "daemon.partial").read_bytes() == b"half"
    assert {(tmp_path / name).read_bytes() for name in (names if suffix else names[:1])} == {b"old"}


@pytest.mark.on("fs-host", "fs-bounce", "direct-host", "direct-bounce", "fs-cufile")
def test_a_local_file_seeks_as_pythons_does(store, backend, memory, tmp_path_factory):
    draw = random.Random(0)
    with open(tmp_path_factory.mktemp("model") / "f", "w+b") as model:
        with store.open("f", "wb") as file:
            for step in range(120):
                size = draw.randrange(1, draw.choice([10, 10_000, 3 * MIB]))
                match draw.choice(["write", "write", "seek", "back", "read", "truncate"]):
                    case "write":
                        data = noise(size, step)
                        assert file.write(memory.of(data)) == model.write(data)
                    case "seek":
                        assert file.seek(size) == model.seek(size)
                    case "back":
                        size = min(size, model.seek(0, os.SEEK_END))
                        assert file.seek(-size, os.SEEK_END) == model.seek(-size, os.SEEK_END)
                    case "read":
                        assert file.read(size) == model.read(size)
                    case "truncate":
                        assert file.truncate(size + MIB) == model.truncate(size + MIB)
                assert file.tell() == model.tell()
        model.seek(0)
        assert backend.contents() == {"f": model.read()}


@pytest.mark.on("memory-host", "s3-host")
def test_other_files_say_that_they_cannot_seek(store):
    with store.open("f", "wb") as file:
        assert not file.seekable()
        with pytest.raises(io.UnsupportedOperation, match="not a local file"):
            file.seek(0)
