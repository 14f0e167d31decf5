import errno
import fcntl
import itertools
import os
import shutil
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import gds_store as gs
from gds_store import core, system
from tests.shim import READS, WRITES, intercepted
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


def count_samples(folder):
    for size, samples in [(2 * MIB, 2), (8 * MIB, 8), (24 * MIB, 16)]:
        with intercepted(["mincore"]) as asked:
            read = gs.Store(folder, device="cpu").read("blob", size=size)
        assert read.tobytes() == PAYLOAD[:size]
        assert len(asked) == 1 + samples  # The first tells whether the kernel answers truly.


def test_a_short_read_asks_about_few_pages(tmp_path, shimmed):
    (tmp_path / "blob").write_bytes(PAYLOAD)
    shimmed(count_samples, tmp_path)


def is_direct(fd):
    return bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT)


def read_a_file_whose_first_third_is_cached(folder):
    store, out = gs.Store(folder, threads=1), np.empty(24 * MIB, "u1")
    with open(Path(folder, "blob"), "r+b") as file:  # Clean pages may be evicted at any moment.
        file.write(PAYLOAD[: 8 * MIB])
    direct = []
    with intercepted(READS, lambda fd: direct.append(is_direct(fd))):
        store.read_into("blob", out)
    assert out.tobytes() == PAYLOAD[: 24 * MIB]
    third = len(direct) // 3
    assert direct == [False] * third + [True] * 2 * third


def test_the_cached_part_of_a_file_is_not_fetched_again(cold, shimmed):
    shimmed(read_a_file_whose_first_third_is_cached, cold.parent)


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


def read_in_crumbs(folder, device):
    for page_cache in ("use", "bypass"):
        store = gs.Store(folder, device=device, gds="never", page_cache=page_cache)
        outs = [store.read("blob", size=size) for size in (4, 5000, 1)]
        with intercepted(READS, lambda fd: -3):
            store.read_into("blob", outs, offset=2)
            with store.open("blob") as file:
                assert file.read_ranges([9, 0], 5).tobytes() == PAYLOAD[9:14] + PAYLOAD[:5]
        assert b"".join(out.tobytes() for out in outs) == PAYLOAD[2:5007]


def test_short_counts_are_continued(setup, tmp_path, shimmed):
    setup.backend.put("blob", PAYLOAD)
    shimmed(read_in_crumbs, tmp_path, setup.memory.device)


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


def refuse_o_direct(folder, device, when):
    def if_direct(fd):
        return errno.EINVAL * is_direct(fd)

    if when == "open":  # The core opens other files by openat.
        refusal = intercepted(["open", "open64"], lambda path: errno.EINVAL)
    else:
        names = [*READS, *WRITES, "io_submit"]
        refusal = intercepted(names, lambda fd: errno.EINVAL if fd > 1 << 20 else if_direct(fd))
    transfers = []
    options = {"device": device, "gds": "never", "on_transfer": transfers.append}
    store = gs.Store(folder, page_cache="bypass", **options)
    with refusal:
        whole = gs.Store(folder, **options).read("blob")
        assert store.read_ranges("blob", OFFSETS, 99).tobytes() == packed(PAYLOAD, OFFSETS, 99)
        store.write("copy", whole)
    assert Path(folder, "copy").read_bytes() == whole.tobytes() == PAYLOAD
    note = "buffered I/O, as O_DIRECT was refused (Invalid argument)"
    assert [note in transfer.reason for transfer in transfers] == [True] * 3


@pytest.mark.parametrize("when", ["open", "read"])
def test_a_refusal_of_o_direct_falls_back_and_says_so(setup, cold, shimmed, when):
    shimmed(refuse_o_direct, cold.parent, setup.memory.device, when)


def read_ranges_without(folder, device):
    store = gs.Store(folder, device=device, gds="never", page_cache="bypass")
    for forbidden in ("io_setup", "io_submit", "io_getevents"):
        with intercepted([forbidden], lambda context: errno.EPERM):
            assert store.read_ranges("blob", OFFSETS, 99).tobytes() == packed(PAYLOAD, OFFSETS, 99)
    with intercepted(READS, expected=False):
        assert store.read_ranges("blob", OFFSETS, 99).tobytes() == packed(PAYLOAD, OFFSETS, 99)


def test_direct_ranges_go_by_aio_or_do_without(setup, tmp_path, shimmed):
    if not core.aio_workers():
        pytest.skip("this system has no Linux AIO")
    setup.backend.put("blob", PAYLOAD)
    shimmed(read_ranges_without, tmp_path, setup.memory.device)


def fail_beside_slow_workers(folder, device, page_cache):
    main, working, turns = threading.main_thread(), set(), itertools.count()

    def slow_or_failing(fd):
        if threading.current_thread() is main:
            return time.sleep(0.05)
        working.add(turn := next(turns))
        try:
            if turn < 2:
                return time.sleep(0.4)
            return errno.EIO
        finally:
            working.remove(turn)

    store = gs.Store(folder, device=device, gds="never", page_cache=page_cache, threads=4)
    out = store.read("blob")
    out[:] = 0xEE
    with intercepted(READS, slow_or_failing), pytest.raises(OSError, match="Input/output"):
        store.read_into("blob", out)
    assert not working
    assert out.tobytes()[-MIB:] == b"\xee" * MIB


@pytest.mark.parametrize("page_cache", ["use", "bypass"])
def test_a_call_raises_only_once_its_workers_have_stopped(setup, tmp_path, shimmed, page_cache):
    setup.backend.put("blob", PAYLOAD)
    shimmed(fail_beside_slow_workers, tmp_path, setup.memory.device, page_cache)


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
