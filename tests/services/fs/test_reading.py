import errno
import os
import resource
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

import gds_store as gs
from gds_store import system
from gds_store.services.fs import batch, syscalls
from gds_store.services.fs.page_cache import PageCache
from tests.support import (
    MIB,
    drop_from_cache,
    noise,
    packed,
    python,
    python_command,
    watched,
)

PAYLOAD = noise(24 * MIB + 123)
OFFSETS = np.random.default_rng(0).integers(0, 24 * MIB, 300)


@pytest.fixture(params=["host", "bounce"])
def setup(request, make_setup):
    return make_setup("fs", request.param)


@pytest.fixture
def cold(tmp_path):
    (path := tmp_path / "blob").write_bytes(PAYLOAD)
    drop_from_cache(path)
    if "not cached" not in gs.Store(tmp_path, device="cpu").explain("blob").reason:
        pytest.skip("files in the temporary directory cannot be made cold")
    return path


def read_and_reason(setup, **options):
    out = setup.memory.empty(len(PAYLOAD))
    reason = setup.open_store(**options).read_into("blob", out).reason
    assert setup.memory.to_bytes(out) == PAYLOAD
    return reason


def test_auto_caches_a_file_that_is_read_again(setup, cold):
    store = setup.open_store()
    assert store.explain("blob") == store.explain("blob")
    assert "O_DIRECT, as the bytes are not cached" in read_and_reason(setup)
    os.pread(fd := os.open(cold, os.O_RDONLY), 1, len(PAYLOAD) // 2)  # the mark has arrived
    os.close(fd)
    assert "read often" in store.explain("blob").reason
    assert "buffered I/O, as the bytes are read often" in read_and_reason(setup)
    assert "buffered I/O, as the bytes are cached" in read_and_reason(setup)
    drop_from_cache(cold)
    assert "O_DIRECT" in read_and_reason(setup)


def test_auto_leaves_a_file_uncached_that_would_not_fit(setup, cold, monkeypatch):
    monkeypatch.setattr(system, "spare_memory_bytes", lambda: len(PAYLOAD))
    assert ["O_DIRECT" in read_and_reason(setup) for _ in range(3)] == [True] * 3


def test_a_scan_in_parts_is_no_repeat(cold):
    store, out = gs.Store(cold.parent), np.empty(4 * MIB, "u1")
    for offset in range(0, 24 * MIB, 4 * MIB):
        assert "O_DIRECT" in store.read_into("blob", out, offset=offset).reason


def test_processes_that_read_one_file_together_share_the_cache(cold):
    code = """
        import sys, numpy, gds_store
        store, out = gds_store.Store(sys.argv[1]), numpy.empty(24 << 20, "u1")
        print(flush=True), input()
        print(store.read_into("blob", out).reason)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = [subprocess.Popen(python_command(code, cold.parent), **pipes) for _ in range(4)]
    for child in children:
        child.stdout.readline()
    for child in children:
        print(file=child.stdin, flush=True)
    reasons = [child.communicate()[0] for child in children]
    assert sorted("O_DIRECT" in reason for reason in reasons) == [False, False, False, True]


def test_the_policies_are_obeyed(setup, cold):
    for _ in range(2):
        assert 'O_DIRECT, as page_cache="bypass"' in read_and_reason(setup, page_cache="bypass")
    assert 'buffered I/O, as page_cache="use"' in read_and_reason(setup, page_cache="use")
    assert "O_DIRECT" in read_and_reason(setup, page_cache="bypass")


@pytest.mark.parametrize(("size", "samples"), [(2 * MIB, 2), (8 * MIB, 8), (24 * MIB, 16)])
def test_a_short_read_asks_about_few_pages(tmp_path, monkeypatch, size, samples):
    (tmp_path / "blob").write_bytes(PAYLOAD)
    asked, holds = [], PageCache.holds
    monkeypatch.setattr(PageCache, "holds", lambda self, at: asked.append(at) or holds(self, at))
    assert gs.Store(tmp_path, device="cpu").read("blob", size=size).tobytes() == PAYLOAD[:size]
    assert sum(offset < size for offset in asked) == samples


def test_the_cached_part_of_a_file_is_not_fetched_again(cold):
    with cold.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        file.read(8 * MIB)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    assert gs.Store(cold.parent, device="cpu").read("blob").tobytes() == PAYLOAD
    fetched = (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) * 512
    assert 12 * MIB < fetched < 20 * MIB


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's file")
def test_a_cold_file_of_another_user_is_taken_for_cold(cold):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        os.chmod(path := shutil.copy(cold, folder), 0o644)
        drop_from_cache(path)
        code = """
            import os, sys, gds_store
            store = gds_store.Store(sys.argv[1], device="cpu", on_transfer=print)
            os.setuid(65534)
            store.read("blob")
            open(sys.argv[1] + "/blob", "rb").read()
            store.read("blob")
            for refused in (lambda: store.write("blob", b""), lambda: store.write("new", b"")):
                try:
                    refused()
                except gds_store.PermissionDenied:
                    print("denied")
        """
        first, second, *denials = python(code, folder).splitlines()
    assert "O_DIRECT, as the bytes are not cached" in first
    assert "the bytes are cached" in second
    assert denials == ["denied"] * 2


@pytest.mark.parametrize("page_cache", ["use", "bypass"])
def test_short_counts_are_continued(setup, monkeypatch, page_cache):
    payload, preadv = setup.seed("blob", 9000), os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, views, at: preadv(fd, [views[0][:3]], at))
    store = setup.open_store(page_cache=page_cache)
    outs = [setup.memory.empty(size) for size in (4, 5000, 1)]
    store.read_into("blob", outs, offset=2)
    assert b"".join(map(setup.memory.to_bytes, outs)) == payload[2:5007]


def test_signals_do_not_cut_a_read_short(cold):
    code = """
        import signal, sys, numpy, gds_store
        payload = numpy.fromfile(sys.argv[1] + "/blob", "u1")
        store = gds_store.Store(sys.argv[1], device="cpu", page_cache="bypass")
        offsets = numpy.arange(3000) * 8192
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 2e-4, 2e-4)
        whole, ranges = store.read("blob"), store.read_ranges("blob", offsets, 1)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print((whole == payload).all(), (ranges == payload[offsets]).all())
    """
    assert python(code, cold.parent) == "True True"


@pytest.mark.parametrize("when", ["open", "read"])
def test_a_refusal_of_o_direct_falls_back_and_says_so(setup, cold, monkeypatch, when):
    def reopen(fd, access):
        if when == "open":
            raise OSError(errno.EINVAL, "Invalid argument")
        return os.eventfd(0)  # Reading or writing it at an offset fails.

    monkeypatch.setattr(syscalls, "reopen_direct", reopen)
    for name, real in {"preadv": os.preadv, "pwritev": os.pwritev}.items():

        def refusing(fd, *rest, call=real):
            if "eventfd" in os.readlink(f"/proc/self/fd/{fd}"):
                raise OSError(errno.EINVAL, "Invalid argument")
            return call(fd, *rest)

        monkeypatch.setattr(os, name, refusing)
    monkeypatch.setattr(batch, "available", lambda: False)

    note, transfers = "buffered I/O, as O_DIRECT was refused (Invalid argument)", []
    assert note in read_and_reason(setup)
    store = setup.open_store(page_cache="bypass", on_transfer=transfers.append)
    got = store.read_ranges("blob", OFFSETS, 99)
    assert setup.memory.to_bytes(got) == packed(PAYLOAD, OFFSETS, 99)
    store.write("copy", setup.memory.of(PAYLOAD))
    assert (cold.parent / "copy").read_bytes() == PAYLOAD
    assert [note in transfer.reason for transfer in transfers] == [True, True]


@pytest.mark.parametrize("page_cache", ["use", "bypass"])
@pytest.mark.parametrize("forbidden", ["io_setup", "io_submit", "io_getevents", None])
def test_ranges_go_by_aio_or_do_without(setup, monkeypatch, page_cache, forbidden):
    def filtered(name, *arguments):
        if name == forbidden:
            raise OSError(errno.EPERM, "Operation not permitted")
        return system.syscall(name, *arguments)

    if not batch.available():
        pytest.skip("this system has no Linux AIO")
    setup.backend.put("blob", PAYLOAD)
    preads, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *a: preads.append(a) or preadv(*a))
    monkeypatch.setattr(batch, "syscall", filtered)
    if forbidden == "io_setup":
        monkeypatch.setattr(batch, "_contexts", batch.Stock(batch._Context))
    got = setup.open_store(page_cache=page_cache).read_ranges("blob", OFFSETS, 99)
    assert setup.memory.to_bytes(got) == packed(PAYLOAD, OFFSETS, 99)
    assert len(preads) > 200 if forbidden else not preads


@pytest.mark.parametrize("page_cache", ["use", "bypass"])
@pytest.mark.parametrize("change", ["shrink", "overwrite"])
def test_a_file_that_changes_during_a_read_is_an_error(setup, tmp_path, page_cache, change):
    def meddle(offset):
        with open(tmp_path / "blob", "r+b") as file:
            file.truncate(5000) if change == "shrink" else file.write(b"x")

    setup.backend.put("blob", PAYLOAD)
    os.utime(tmp_path / "blob", (0, 0))
    with pytest.raises(gs.Changed):
        setup.open_store(layers=watched(meddle), page_cache=page_cache).read("blob")


@pytest.mark.parametrize("route", ["host", "bounce", "cufile"])
@pytest.mark.parametrize("service", ["fs", "direct"])
def test_an_open_file_that_shrank_is_an_error(make_setup, tmp_path, service, route):
    setup = make_setup(service, route)
    setup.backend.put("blob", PAYLOAD)
    with setup.open_store().open("blob") as file:
        os.truncate(tmp_path / "blob", 5000)
        for read in (file.read_array, lambda: file.read_ranges(OFFSETS, 99)):
            with pytest.raises(gs.Changed):
                read()


def test_what_is_no_regular_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    store = gs.Store(tmp_path, device="cpu")
    for call in (store.read, lambda p: store.write(p, b"x"), lambda p: store.open(p, "ab")):
        with pytest.raises(gs.Unsupported, match="pipe"):
            call("pipe")
    assert Path(tmp_path, "pipe").is_fifo()
    with pytest.raises(gs.Unsupported, match="size"):
        gs.Store("/proc/self", device="cpu").read("status")


def test_memory_beyond_the_result_does_not_grow_with_the_file(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(768 * MIB)
    code = """
        import resource, sys, gds_store
        store = gds_store.Store(sys.argv[1], page_cache="bypass", staging_bytes=16 << 20)
        before = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 20
        print(store.read("sparse", offset=1, device="cpu").nbytes >> 20, before)
        print(*[line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line])
    """
    result, before, peak_kib = map(int, python(code, tmp_path).split())
    assert 0 <= peak_kib // 1024 - before - result < 32
