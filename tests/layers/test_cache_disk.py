"""The disk tier under faults: no wrong byte, no failed read, no broken budget."""

import os
import random
import shutil
import signal
import sqlite3
import stat
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

import gds_store as gs
from gds_store.cache.tiers import disk, index
from gds_store.cache.tiers.folder import Folder
from tests.layers.caching import Origin, rot, used_bytes
from tests.shim import READS, intercepted
from tests.support import MIB, REPOSITORY, noise, python, python_command


def overwrite(path):
    with path.open("r+b") as file:
        file.write(b"\0" * 100)


def regrow(path):
    size = path.stat().st_size
    os.truncate(path, 0)
    os.truncate(path, size)


def shorten(path):
    os.truncate(path, path.stat().st_size // 2)


DAMAGES = [os.unlink, shorten, regrow, overwrite]


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_fetched_again(origin, damage):
    payload, store = origin.put("f", 3 * MIB), origin.store(origin.cache(budget=8 * MIB))
    store.read("f")
    damage(origin.files()[1])
    assert store.read("f").tobytes() == store.read("f").tobytes() == payload
    assert origin.read_bytes == 4 * MIB


@pytest.mark.parametrize("host_bytes", [0, 8 * MIB])
@pytest.mark.parametrize("damage", DAMAGES)
def test_prefetch_replaces_a_damaged_entry(origin, damage, host_bytes):
    payload = origin.put("f", 3 * MIB)
    origin.store(origin.cache(budget=8 * MIB)).read("f")
    damage(origin.files()[1])
    store = origin.store(cache := origin.cache(budget=8 * MIB, host_bytes=host_bytes))
    cache.prefetch(store, "f")
    assert origin.read_bytes == 4 * MIB
    assert (store.read("f").tobytes(), origin.read_bytes) == (payload, 4 * MIB)


def damage_during_a_read(folder):
    for damage in DAMAGES:
        origin = Origin(Path(folder, damage.__name__))
        payload, store = origin.put("f", MIB), origin.store(origin.cache())
        store.read("f")
        pending = origin.files()

        def damage_first(fd, damage=damage, pending=pending):
            with suppress(IndexError):
                damage(pending.pop())

        with intercepted(READS, damage_first):
            assert store.read("f").tobytes() == payload
        assert not pending


def test_damage_or_eviction_during_a_read_does_not_show(tmp_path, shimmed):
    shimmed(damage_during_a_read, tmp_path)


@pytest.mark.parametrize("damage", [shorten, regrow])
def test_a_file_truncated_while_it_is_written_is_not_sealed(origin, monkeypatch, damage):
    payload, store = origin.put("f", 4 * MIB + 5), origin.store(origin.cache())

    def interrupted(fd, views):
        os.write(fd, views[0][:-5])
        damage(origin.files()[0])
        os.write(fd, views[0][-5:])

    with monkeypatch.context() as patch:
        patch.setattr(disk, "_write", interrupted)
        store.read("f")
    assert store.read("f").tobytes() == payload


def test_a_cut_too_short_to_leave_a_hole_is_found_too(origin, monkeypatch):
    payload, store = origin.put("f", 4 * MIB + 5), origin.store(origin.cache())
    write_at, cuts = disk.syscalls.write_at, [3]

    def write_and_cut(fd, *arguments, **options):
        write_at(fd, *arguments, **options)
        with suppress(IndexError):  # Several threads write.
            os.ftruncate(fd, os.fstat(fd).st_size - cuts.pop())

    with monkeypatch.context() as patch:
        patch.setattr(disk.syscalls, "write_at", write_and_cut)
        store.read("f")
    assert not cuts
    assert store.read("f").tobytes() == payload


def reboot(monkeypatch):
    for module in (disk, index):
        monkeypatch.setattr(module, "boot_id", lambda: "another boot")


def test_after_a_loss_of_power_bytes_are_checked_once(origin, monkeypatch):
    payload = origin.put("f", 3 * MIB)
    origin.store(origin.cache(budget=8 * MIB)).read("f")
    rot(origin.files()[0])  # Its size and times reached the disk, and its bytes did not.
    reboot(monkeypatch)
    store = origin.store(origin.cache(budget=8 * MIB))
    assert store.read("f").tobytes() == payload
    monkeypatch.delattr(disk, "_examine")
    assert (store.read("f").tobytes(), origin.read_bytes) == (payload, 4 * MIB)


def test_files_that_the_index_lost_with_the_power_count_again(origin, monkeypatch):
    tensors = gs.TensorCache(disk=origin.disk, disk_bytes=4 * MIB)
    tensors.put("k", b"old")
    earlier = {path: path.read_bytes() for path in [*origin.files(), origin.disk / "index.sqlite"]}
    tensors.put_many({"k": b"new", **{name: noise(MIB) for name in "abc"}})
    tensors.close()
    for path, content in earlier.items():
        path.write_bytes(content)
    reboot(monkeypatch)
    tensors.put("d", noise(MIB))
    assert used_bytes(origin.disk) <= 4 * MIB
    assert tensors.get("k") is None


@pytest.mark.parametrize("damage", [os.unlink, shorten, regrow, overwrite, "folder"])
def test_a_damaged_index_is_made_again(origin, damage):
    payload, store = origin.put("f", 2 * MIB), origin.store(origin.cache())
    store.read("f")
    shutil.rmtree(origin.disk) if damage == "folder" else damage(origin.disk / "index.sqlite")
    assert store.read("f").tobytes() == store.read("f").tobytes() == payload
    assert origin.read_bytes == (4 if damage == "folder" else 2) * MIB


def test_a_locked_index_fails_no_read(origin, monkeypatch):
    monkeypatch.setattr(index, "BUSY_SECONDS", 0.01)
    store = origin.store(origin.cache(ttl_seconds=60))
    store.write("f", b"old"), store.read("f")
    with closing(sqlite3.connect(origin.disk / "index.sqlite")) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert store.read("f").tobytes() == b"old"
        store.write("f", b"new")
    assert store.read("f").tobytes() == b"new"


@pytest.mark.parametrize("kind", ["IMMEDIATE", "EXCLUSIVE"])
def test_a_stopped_holder_of_the_index_is_waited_for_once(origin, monkeypatch, kind):
    monkeypatch.setattr(index, "BUSY_SECONDS", 0.2)
    payload, store = origin.put("f", 4 * MIB), origin.store(origin.cache(budget=8 * MIB))
    origin.put("first", 1), store.read("first")  # It opens the connections.
    waits, connect = [], sqlite3.connect

    def recording(path, timeout, **options):
        waits.append(timeout)
        return connect(path, timeout=timeout, **options)

    with closing(connect(origin.disk / "index.sqlite")) as other:
        monkeypatch.setattr(sqlite3, "connect", recording)
        other.execute(f"BEGIN {kind}")
        assert store.read("f").tobytes() == payload
        assert set(waits) == {index._STALLED_SECONDS}
    store.read("f"), store.read("f")
    assert (waits[-1], origin.read_bytes) == (0.2, 8 * MIB + 1)


@pytest.mark.parametrize("limit", [0, 2000, MIB])
def test_a_disk_that_takes_no_more_fails_no_read(origin, limit):
    origin.put("f", 3 * MIB)
    code = """
        import pathlib, resource, sys, gds_store as gs
        root, folder, limit = sys.argv[1:]
        cache = gs.layers.Cache(disk=folder, disk_bytes=1 << 30)
        store = gs.Store(root, device="cpu", layers=[cache])
        for most in (int(limit), int(limit), -1, -1):
            resource.setrlimit(resource.RLIMIT_FSIZE, (most, -1))
            transfer = store.read_into("f", out := bytearray(3 << 20))
            assert out == pathlib.Path(root, "f").read_bytes()
            print("origin" in transfer.reason)
    """
    assert python(code, origin.root, origin.disk, limit).split() == ["True"] * 3 + ["False"]


def test_a_disk_that_is_smaller_than_the_budget_evicts_too(origin, monkeypatch):
    def statvfs(path):
        return SimpleNamespace(f_blocks=1, f_frsize=1, f_bavail=6 * MIB - used_bytes(origin.disk))

    store = origin.store(origin.cache())
    monkeypatch.setattr(os, "statvfs", statvfs)
    for name in "aabcdefgh":
        if not (origin.root / name).exists():
            origin.put(name, MIB)
        store.read(name)
        assert used_bytes(origin.disk) <= 6 * MIB
    assert [name for name in "abcdefgh" if "disk tier" in store.explain(name).reason] == [*"afgh"]


def test_opening_and_hits_do_not_walk_the_entries(origin, monkeypatch):
    payload = origin.put("f", 10)
    origin.store(origin.cache()).read("f")
    monkeypatch.delattr(Folder, "file_names")
    monkeypatch.delattr(index, "_require_sound")
    assert origin.store(origin.cache()).read("f").tobytes() == payload
    assert origin.read_bytes == 10


def test_the_folder_is_private(origin):
    origin.put("f", 10)
    origin.store(origin.cache()).read("f")
    paths = [origin.disk, *origin.disk.rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}


@pytest.mark.parametrize("kind", [gs.layers.Cache, gs.TensorCache])
@pytest.mark.parametrize(
    ("name", "words"), [("thesis.tex", "is not a cache"), ("gds-store-cache-v3", "has format 3")]
)
def test_a_foreign_folder_is_refused_and_left_alone(tmp_path, kind, name, words):
    (tmp_path / name).write_text("x")
    with pytest.raises(gs.FormatError, match=words) as caught:
        kind(disk=tmp_path, disk_bytes=MIB)
    assert (caught.value.path, os.listdir(tmp_path)) == (str(tmp_path), [name])


def test_another_users_cache_is_refused(origin, monkeypatch):
    origin.cache()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(gs.PermissionDenied, match="another user"):
        origin.cache()


def test_eight_ranks_fetch_a_model_once(site, tmp_path):
    (tmp_path / "model").write_bytes(noise(20 * MIB))
    code = """
        import multiprocessing, pathlib, sys, gds_store as gs
        url, folder = sys.argv[1:]
        context = multiprocessing.get_context("fork")
        start, expected = context.Barrier(8), pathlib.Path(folder, "model").read_bytes()

        def rank():
            start.wait()
            cache = gs.layers.Cache(disk=f"{folder}/cache", disk_bytes=1 << 30)
            assert gs.Store(url, device="cpu", layers=[cache]).read("model").tobytes() == expected
            with fetched.get_lock():
                fetched.value += cache.stats().fetched_bytes

        fetched = context.Value("q")
        ranks = [context.Process(target=rank) for _ in range(8)]
        [process.start() for process in ranks]
        print({process.join() or process.exitcode for process in ranks}, fetched.value)
    """
    # By the caches' count, as the server's includes the second tries of late requests.
    assert python(code, site.url, tmp_path) == f"{{0}} {20 * MIB}"


WORKERS = """
    import os, random, sys, traceback
    import numpy as np, gds_store as gs
    root, folder, budget = sys.argv[1], sys.argv[2], int(sys.argv[3])
    store = gs.Store(root, device="cpu", layers=[gs.layers.Cache(disk=folder, disk_bytes=budget)])
    tensors = gs.TensorCache(host_bytes=1 << 20, disk=folder, disk_bytes=budget)
    payloads = {name: open(f"{root}/{name}", "rb").read() for name in sorted(os.listdir(root))}

    def work(seed):
        choices = random.Random(seed)
        for step in range(sys.maxsize):
            name, payload = choices.choice(list(payloads.items()))
            start, end = sorted(choices.randrange(len(payload)) for _ in "se")
            assert store.read(name, offset=start, size=end - start).tobytes() == payload[start:end]
            tensors.put(key := f"{seed}-{step % 3}", np.full(end // 8, step))
            found = tensors.get(key)
            assert found is None or np.array_equal(found, np.full(end // 8, step))
            os.write(2, b".")

    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            try:
                work(int(line))
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        print(pid, flush=True)
"""


def test_processes_survive_kills_and_damage(origin, tmp_path):
    choices, budget, log = random.Random(5), 12 * MIB, tmp_path / "log"
    for number, size in enumerate([100, 5000, MIB, 3 * MIB + 1, 7 * MIB, 9 * MIB]):
        origin.put(str(number), size)
    command = python_command(WORKERS, origin.root, origin.disk, budget)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with (
        log.open("ab") as errors,
        subprocess.Popen(command, cwd=REPOSITORY, stderr=errors, **pipes) as parent,
    ):

        def start(seed):
            print(seed, file=parent.stdin)
            return int(parent.stdout.readline())

        def halt(number):
            for pid in pids:
                os.kill(pid, number)
            for pid in pids:
                with open(f"/proc/{pid}/stat") as status:
                    while status.read().split()[2] not in "TZ":
                        status.seek(0)

        pids = [start(seed) for seed in range(4)]
        try:
            for seed in range(4, 64):
                steps = log.stat().st_size + choices.randrange(1, 8)
                while log.stat().st_size < steps:
                    time.sleep(0.001)
                os.kill(pids.pop(choices.randrange(4)), signal.SIGKILL)
                pids.append(start(seed))
                with suppress(FileNotFoundError, IndexError):
                    damage, file = choices.choice(DAMAGES), choices.choice(origin.files())
                    with file.open("r+b") as held:
                        # Only `verify` finds foreign bytes that came before the file's seal.
                        status = os.fstat(held.fileno())
                        if damage in (os.unlink, shorten):
                            damage(file)
                        elif status.st_mtime_ns == disk._seal_of(status.st_ino, status.st_mtime_ns):
                            damage(Path(f"/proc/self/fd/{held.fileno()}"))
                halt(signal.SIGSTOP)
                assert used_bytes(origin.disk) <= budget
                for pid in pids:
                    os.kill(pid, signal.SIGCONT)
        finally:
            halt(signal.SIGKILL)
    assert log.read_text().strip(".") == ""
    store = origin.store(cache := origin.cache(budget=budget))
    cache.prefetch(store, "3")
    assert store.read("3").tobytes() == (origin.root / "3").read_bytes()
    assert cache.stats().disk.hits == 4
