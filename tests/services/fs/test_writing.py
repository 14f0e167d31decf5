import errno
import os
import resource
import stat
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import gds_store as gs
from gds_store.services.fs import drafts
from tests.shim import WRITES, intercepted
from tests.support import MIB, noise, python, python_command


@pytest.fixture(params=["unnamed", "named"])
def draft_kind(request, monkeypatch):
    """Network file systems have no O_TMPFILE."""
    if request.param == "named":
        monkeypatch.setattr(drafts, "_open_unnamed", lambda directory: None)
    return request.param


@pytest.fixture
def store(tmp_path, draft_kind):
    return gs.Store(tmp_path, device="cpu")


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_new_file_looks_as_if_open_had_made_it(store, tmp_path):
    previous = os.umask(0o027)
    try:
        store.write("d/f", b"x")
    finally:
        os.umask(previous)
    assert (mode_of(tmp_path / "d"), mode_of(tmp_path / "d/f")) == (0o750, 0o640)
    assert (os.listdir(tmp_path), (tmp_path / "d/f").stat().st_nlink) == (["d"], 1)


def test_a_replaced_file_keeps_its_mode_and_owner(store, tmp_path):
    (path := tmp_path / "f").write_bytes(b"old")
    path.chmod(0o600)
    owner = (12, 34) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    store.write("f", b"new")
    assert (mode_of(path), path.stat().st_uid, path.stat().st_gid) == (0o600, *owner)


def test_a_replaced_file_keeps_its_attributes(store, tmp_path):
    (path := tmp_path / "f").write_bytes(b"old")
    try:
        os.setxattr(path, "user.origin", b"lab")
    except OSError:
        pytest.skip("the temporary directory has no extended attributes")
    store.write("f", b"new")
    assert os.getxattr(path, "user.origin") == b"lab"


def test_the_file_that_replaces_a_link_is_as_private_as_what_that_led_to(store, tmp_path):
    (tmp_path / "step").touch(0o600)
    for name, target in ("latest", "step"), ("lost", "gone"):
        (tmp_path / name).symlink_to(target)
        store.write(name, b"new")
    store.write("usual", b"new")
    assert stat.S_IMODE((tmp_path / "latest").lstat().st_mode) == 0o600
    assert (tmp_path / "lost").lstat().st_mode == (tmp_path / "usual").stat().st_mode


def test_links_are_read_through_but_replaced_and_deleted_themselves(store, tmp_path):
    (tmp_path / "blobs").mkdir()
    (blob := tmp_path / "blobs/1").write_bytes(b"weights")
    (tmp_path / "d").mkdir()
    for name, target in {
        "f": blob,
        "g": blob,
        "dir": blob.parent,
        "lost": "gone",
        "loop": ".",
    }.items():
        (tmp_path / "d" / name).symlink_to(target)
    assert store.read("d/f").tobytes() == store.read("d/dir/1").tobytes() == b"weights"
    listed = {entry.path: entry.metadata.size for entry in store.list("d", recursive=True)}
    assert listed == {"d/f": 7, "d/g": 7, "d/dir": 0, "d/loop": 0}

    store.write("d/f", b"new")
    assert not (tmp_path / "d/f").is_symlink()
    store.delete("d/loop/", recursive=True)
    assert (tmp_path / "d/g").exists()
    store.delete("d", recursive=True)
    assert (os.listdir(tmp_path), blob.read_bytes()) == (["blobs"], b"weights")


def test_durable_syncs_the_file_first_and_then_each_changed_directory(store, tmp_path, monkeypatch):
    synced = []
    path = tmp_path / "a/b/f"
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    store.write("quick", b"x", durable=False)
    store.write("a/b/f", b"x")
    folders = [(folder.stat().st_ino, True) for folder in path.parents[:3]]
    assert synced == [(path.stat().st_ino, False), *folders]


def write_in_crumbs(folder):
    with intercepted(WRITES, lambda fd: -3) as calls:
        gs.Store(folder).write("f", [b"0123", b"", b"456789"])
    assert len(calls) == 4


def test_short_writes_are_continued(tmp_path, shimmed):
    shimmed(write_in_crumbs, tmp_path)
    assert (tmp_path / "f").read_bytes() == b"0123456789"


def test_more_buffers_than_one_call_takes(store):
    payload = noise(3000)
    store.write("f", [payload[n : n + 1] for n in range(3000)])
    store.read_into("f", outs := [bytearray(1) for _ in range(3000)])
    assert b"".join(outs) == payload


@pytest.mark.parametrize("route", ["host", "bounce", "cufile"])
@pytest.mark.parametrize("size", [2 * MIB, 9 * MIB])
def test_running_out_of_room_loses_nothing(make_setup, draft_kind, route, size):
    setup = make_setup("fs", route)
    old, data = setup.seed("f", 5), setup.memory.of(noise(size))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
    try:
        with pytest.raises(gs.StoreError, match="File too large") as caught:
            setup.open_store().write("f", data)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert setup.backend.contents() == {"f": old}


def test_a_full_disk_loses_nothing(tmp_path):
    code = """
        import os, subprocess, sys, gds_store
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", sys.argv[1]], check=True)
        store = gds_store.Store(sys.argv[1], device="cpu")
        store.write("f", b"old")
        for size in (2 << 20, 9 << 20):
            try:
                store.write("f", bytes(size))
            except gds_store.StoreError as error:
                print(error.errno, os.listdir(sys.argv[1]), store.read("f").tobytes())
    """
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run(["env", *private, "true"], capture_output=True).returncode:
        pytest.skip("a small disk needs a mount namespace, which this user cannot have")
    printed = subprocess.check_output([*private, *python_command(code, tmp_path)], text=True)
    assert printed.splitlines() == [f"{errno.ENOSPC} ['f'] b'old'"] * 2


def test_kill_9_leaves_a_whole_file_and_no_pile(store, tmp_path, draft_kind):
    code = """
        import itertools, sys, gds_store
        from gds_store.services.fs import drafts
        if sys.argv[2] == "named":
            drafts._open_unnamed = lambda directory: None
        store = gds_store.Store(sys.argv[1], device="cpu")
        for n in itertools.count():
            store.write("f", bytes([n % 256]) * 300_000, durable=False)
            if not n:
                print(flush=True)
    """
    for round_ in range(8):
        command = python_command(code, tmp_path, draft_kind)
        with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            time.sleep(0.003 * round_)
            child.kill()
        content = (tmp_path / "f").read_bytes()
        assert content == content[:1] * 300_000
        assert [entry.path for entry in store.list(recursive=True)] == ["f"]
        assert len([path for path in tmp_path.rglob("*") if path.is_file()]) <= 2
    store.write("f", b"x")
    assert os.listdir(tmp_path) == ["f"]


def test_a_sweep_spares_live_drafts_and_those_of_other_machines(store, tmp_path):
    (folder := tmp_path / f"{drafts.RESERVED}{os.geteuid()}").mkdir()
    for name in (f"{drafts._boot_id()}-dead", "elsewhere-recent", "elsewhere-old"):
        (folder / name).touch()
    os.utime(folder / "elsewhere-old", (0, 0))
    with store.open("slow", "wb") as slow:
        slow.write(b"whole")
        slow.flush()
        for _ in range(2):
            store.write("f", b"x")
    assert os.listdir(folder) == ["elsewhere-recent"]
    assert (tmp_path / "slow").read_bytes() == b"whole"
    with pytest.raises(gs.InvalidPath, match="unfinished writes"):
        store.read(f"{folder.name}/elsewhere-recent")


def test_dead_drafts_do_not_keep_a_directory_from_being_deleted(store, tmp_path):
    (folder := tmp_path / "d" / f"{drafts.RESERVED}0").mkdir(parents=True)
    (folder / f"{drafts._boot_id()}-dead").touch()
    store.delete("d")
    assert os.listdir(tmp_path) == []


def test_writers_in_one_directory_do_not_trip_over_each_other(store, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: store.write(f"{n % 3}", b"x", durable=False), range(600)))
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "2"]


def test_a_long_name_is_fine_until_the_system_refuses_it(store):
    for _ in range(2):
        store.write("n" * 255, b"x")
    with pytest.raises(gs.InvalidPath, match="too long"):
        store.write("n" * 256, b"x")


def test_copy_and_rename_cross_file_systems(store, tmp_path, monkeypatch):
    def elsewhere(*arguments):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    (tmp_path / "f").write_bytes(payload := noise(9 * MIB))
    replace = os.replace
    monkeypatch.setattr(os, "copy_file_range", elsewhere)
    monkeypatch.setattr(
        os, "replace", lambda a, b: (elsewhere if a[-2:] == "/f" else replace)(a, b)
    )
    store.rename("f", "g")
    assert (os.listdir(tmp_path), (tmp_path / "g").read_bytes()) == (["g"], payload)


def test_exit_and_fork_with_open_files(tmp_path, draft_kind):
    code = """
        import os, sys, gds_store
        from gds_store.services.fs import drafts
        if sys.argv[2] == "named":
            drafts._open_unnamed = lambda directory: None
        store = gds_store.Store(sys.argv[1], device="cpu")
        kept, left = store.open("kept", "wb"), store.open("left", "wb")
        log = store.open("log", "ab")
        for file in (kept, left, log):
            file.write(b"once")
        if not os.fork():
            sys.exit()
        print(os.wait()[1])
        kept.close()
        reader = store.open("kept")
    """
    assert python(code, tmp_path, draft_kind) == "0"
    assert {e.path: (tmp_path / e.path).read_bytes() for e in gs.Store(tmp_path).list()} == {
        "kept": b"once",
        "left": b"once",
        "log": b"once",
    }


def test_renaming_one_hard_link_over_another(store, tmp_path):
    store.write("a", b"x")
    os.link(tmp_path / "a", tmp_path / "b")
    store.rename("a", "./a")
    store.rename("a", "b")
    assert os.listdir(tmp_path) == ["b"]


def test_a_parent_that_leads_nowhere_is_named(store, tmp_path):
    (tmp_path / "d").symlink_to("gone")
    with pytest.raises(gs.NotADirectory, match="leads nowhere"):
        store.write("d/f", b"x")


def test_a_private_file_stays_private_when_it_is_copied_or_moved(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        (tmp_path / "elsewhere").symlink_to(elsewhere)
        (tmp_path / "f").touch(0o600)
        (store := gs.Store(tmp_path)).copy("f", "copy")
        store.write("elsewhere/moved", b"old")
        store.rename("f", "elsewhere/moved")
        modes = {(tmp_path / name).stat().st_mode & 0o777 for name in ("copy", "elsewhere/moved")}
    assert modes == {0o600}
