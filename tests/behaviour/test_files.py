import contextlib
import gc
import io
import os
import pickle
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gds_store as gs
from tests.support import MIB, noise, open_descriptors, watched

on_host = pytest.mark.on("fs-host", "memory-host", "s3-host")
sizes = st.integers(0, 20) | st.integers(0, 150_000)
steps = st.lists(st.tuples(st.sampled_from(["read", "readinto", "array", "seek", "line"]), sizes))


@pytest.mark.also_on("http-host", "http-bounce")
@given(steps=steps)
def test_reads_and_seeks_mix_as_in_any_file(store, seed, memory, steps):
    model = io.BytesIO(seed("blob", 140_000))
    with store.open("blob") as file:
        for step, size in steps:
            if step == "read":
                assert file.read(size) == model.read(size)
            elif step == "readinto":
                out, expected = memory.empty(size), model.read(size)
                assert file.readinto(out) == len(expected)
                assert memory.to_bytes(out) == expected.ljust(size, b"\xee")
            elif step == "array":
                assert memory.to_bytes(file.read_array(size)) == model.read(size)
            elif step == "seek":
                assert file.seek(size) == model.seek(size)
            else:
                assert file.readline(size) == model.readline(size)
            assert file.tell() == model.tell()
        assert file.read() == model.read()


@pytest.mark.also_on("http-host", "http-bounce")
def test_reads_stop_at_the_end(store, backend):
    backend.put("digits", b"0123456789")
    with store.open("digits") as file:
        assert file.read(2**60) == b"0123456789"
        assert file.seek(-3, os.SEEK_END) == 7
        assert file.read(99) == b"789"
        with pytest.raises(ValueError, match="before the start"):
            file.seek(-11, os.SEEK_END)


@pytest.mark.also_on("http-host", "http-bounce")
def test_readinto_counts_bytes(store, backend, memory):
    backend.put("digits", b"0123456789")
    out = memory.empty(4).view("u2")
    with store.open("digits") as file:
        assert file.readinto(out) == 4
    assert memory.to_bytes(out) == b"0123"


@pytest.mark.also_on("http-host", "http-bounce")
def test_a_header_and_its_data_come_through_one_file(store, backend, memory):
    values = np.arange(5, dtype="f4")
    backend.put("blob", b"abc" + values.tobytes())
    with store.open("blob") as file:
        with pytest.raises(ValueError, match="23 bytes are not a whole number"):
            file.read_array(dtype="float32")
        assert file.read(3) == b"abc"
        assert memory.to_bytes(file.read_ranges([2, 0], 1)) == b"ca"
        with pytest.raises(gs.OutOfRange):
            file.read_ranges([23], 1)
        array = file.read_array(dtype="float32")
    assert (array.dtype, array.tolist()) == (values.dtype, values.tolist())


@pytest.mark.on("fs-host", "fs-bounce", "fs-cufile", "memory-host", "memory-bounce")
def test_a_file_keeps_its_version(setup, seed, memory):
    store = setup.open_store(gds="auto", page_cache="bypass")
    payload = seed("blob", 5 * MIB)
    with store.open("blob") as file:
        first = file.read(5)
        store.write("blob", memory.of(b"other"))
        second = memory.to_bytes(file.read_array(4 * MIB))
        store.delete("blob")
        store.close()
        assert first + second + file.read() == payload


@pytest.mark.on("s3-host", "s3-bounce", "http-host", "http-bounce")
def test_a_remote_file_cannot_go_on_without_its_version(store, seed):
    payload = seed("blob", 2 * MIB)
    with store.open("blob") as file:
        assert file.read(5) == payload[:5]
        for size in (2 * MIB, 5):
            seed("blob", size, seed=1)
            with pytest.raises(gs.Changed):
                file.read_array()


def test_a_writer_publishes_on_close(store, seed, backend, memory):
    old = seed("blob", 5)
    parts = [b"head", noise(5 * MIB + 1), b"", noise(4097), noise(2 * MIB)]
    with store.open("blob", "wb") as file:
        for n, part in enumerate(parts):
            assert file.write(memory.of(part) if n % 2 else part) == len(part)
        file.flush()
        assert file.tell() == sum(map(len, parts))
        assert store.read("blob", device="cpu").tobytes() == old
        assert [entry.path for entry in store.list()] == ["blob"]
    assert backend.contents() == {"blob": b"".join(parts)}


@on_host
def test_a_writer_publishes_while_another_error_is_handled(store, backend):
    @contextlib.contextmanager
    def saving_on_failure():
        try:
            yield
        except KeyError:
            with io.TextIOWrapper(store.open("saved", "wb")) as text:
                text.write("b")

    early = store.open("early", "wb")
    early.write(b"a")
    try:
        raise KeyError
    except KeyError:
        early.close()
    with saving_on_failure():
        raise KeyError
    assert backend.contents() == {"early": b"a", "saved": b"b"}


@on_host
def test_a_writer_whose_write_failed_cannot_publish(setup, seed, backend):
    def fail_first(offset):
        if offset == 0:
            raise OSError(5, "Input/output error")

    old = seed("blob", 5)
    file = setup.open_store(layers=watched(fail_first)).open("blob", "wb")
    with pytest.raises(gs.StoreError, match="Input/output"):
        file.write(noise(2 * MIB))
    with pytest.raises(gs.StoreError, match="earlier write"):
        file.close()
    assert file.closed
    assert backend.contents() == {"blob": old}


@on_host
@pytest.mark.conditional_writes
def test_exclusive_mode_fails_at_open_or_else_at_close(store, backend):
    first, second = store.open("blob", "xb"), store.open("blob", "xb")
    first.write(b"first")
    first.close()
    with pytest.raises(gs.AlreadyExists):
        second.close()
    with pytest.raises(gs.AlreadyExists):
        store.open("blob", "xb")
    assert backend.contents() == {"blob": b"first"}


@pytest.mark.on("fs-host", "direct-bounce", "memory-host", "memory-bounce")
def test_append_shows_as_it_is_flushed(store, backend, memory):
    long = noise(9 * MIB + 1)
    with store.open("d/log", "ab") as file:
        file.write(b"one")
        file.flush()
        assert backend.contents() == {"d/log": b"one"}
    with store.open("d/log", "ab") as file:
        assert file.tell() == 3
        file.write(memory.of(long))
    store.open("d/log", "ab").write(b"dropped")
    assert backend.contents() == {"d/log": b"one" + long + b"dropped"}


@pytest.mark.on("fs-cufile")
def test_cufile_cannot_append(store, memory):
    file = store.open("log", "ab")
    with pytest.raises(gs.GdsUnavailable, match="append"):
        file.write(memory.of(b"x"))


@on_host
@pytest.mark.parametrize("mode", ["rb", "wb", "ab"])
def test_closing_twice_is_harmless(store, setup, seed, mode):
    if (setup.service, mode) == ("s3", "ab"):
        with pytest.raises(gs.Unsupported, match="cannot append"):
            store.open("blob", mode)
        return
    seed("blob", 5)
    store.open("blob", mode).close()  # A cache connects to its index at its first use.
    gc.collect()
    before = open_descriptors()
    file = store.open("blob", mode)
    assert (file.name, file.mode, file.readable()) == ("blob", mode, mode == "rb")
    file.close()
    file.close()
    assert setup.service == "s3" or open_descriptors() <= before  # It keeps its connections.
    with pytest.raises(ValueError, match="closed"):
        file.read_ranges([0], 1) if mode == "rb" else file.write(b"x")


@on_host
def test_open_refuses_what_it_cannot_do(store):
    with pytest.raises(ValueError, match="mode must be"):
        store.open("blob", "r+b")
    with pytest.raises(gs.NotFound, match="open 'blob'"):
        store.open("blob")


@pytest.mark.on("s3-host", "http-host")
def test_remote_text_costs_few_requests(store, backend, transfers):
    backend.put("lines", b"line\n" * 400_000)
    assert sum(1 for _ in io.TextIOWrapper(store.open("lines"))) == 400_000
    assert len(transfers) <= 3


@on_host
def test_the_usual_consumers_of_files_work(store):
    values = np.arange(300_000.0)
    with store.open("a.npy", "wb") as file:
        np.save(file, values)
    with store.open("a.zip", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("member", b"text")
    with store.open("a.pickle", "wb") as file:
        pickle.dump(values, file, protocol=5)
    with io.TextIOWrapper(store.open("a.txt", "wb"), "utf-8") as text:
        text.write("é\nb\n")

    np.testing.assert_array_equal(np.load(store.open("a.npy")), values)
    np.testing.assert_array_equal(pickle.load(store.open("a.pickle")), values)
    assert zipfile.ZipFile(store.open("a.zip")).read("member") == b"text"
    assert list(io.TextIOWrapper(store.open("a.txt"), "utf-8")) == ["é\n", "b\n"]
