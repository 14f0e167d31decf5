"""A folder that release 0.2 wrote becomes one of format 2, whatever happens meanwhile."""

import errno
import json
import os
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import gds_store as gs
from gds_store.cache.tiers import migration, schema
from gds_store.cache.tiers.folder import boot_id
from gds_store.cli.cache import app
from tests.layers.release_0_2 import make
from tests.support import python


def unpack(place):
    """As if 0.2 had just used every entry."""
    with tarfile.open(Path(make.__file__).with_name("cache.tar.xz")) as archive:
        archive.extractall(place, filter="data")
    with closing(sqlite3.connect(place / "cache/index.sqlite")) as index, index:
        index.execute("UPDATE totals SET boot = ?", (boot_id(),))
        index.execute("UPDATE entries SET protected = 1")
    return place / "cache"


def require_objects(folder):
    with gs.layers.Cache(disk=folder, **make.BUDGET) as cache:
        store = gs.Store(make.Shelf(), layers=[cache], device="cpu")
        assert {key: store.read(key).tobytes() for key in make.OBJECTS} == make.OBJECTS
        assert cache.stats().fetched_bytes == 0


def require_arrays(tensors):
    for key, array in make.ARRAYS.items():
        np.testing.assert_array_equal(tensors.get(key), array, strict=True)


def require_whole(folder):
    require_objects(folder)
    assert [path.name for path in folder.glob("gds-store-*")] == ["gds-store-cache-v2"]
    assert (folder / "entries").is_file()
    with closing(sqlite3.connect(folder / "index.sqlite")) as index:
        sums = "SELECT count(*), sum(cost), sum(cost * protected) FROM files"
        totals = "SELECT entries, cost, protected_cost FROM totals"
        assert index.execute(sums).fetchall() == index.execute(totals).fetchall()
        kinds = "SELECT DISTINCT substr(name, 1, 1), protected FROM files"
        assert sorted(index.execute(kinds)) == [("b", 1), ("t", 0), ("v", 1)]
    with gs.TensorCache(disk=folder, **make.BUDGET) as tensors:
        require_arrays(tensors)


MIGRATORS = """
    import itertools, os, signal, sqlite3, sys, gds_store as gs
    from gds_store.cache.tiers import index, migration
    from tests.layers.test_cache_migration import Path, unpack
    root, how = Path(sys.argv[1]), sys.argv[2]
    if how == "two renames":
        migration._exchange = lambda *paths: False

    def migrate(folder, last_step):
        steps = itertools.count()

        def step(*what):
            if next(steps) == last_step:
                os.kill(os.getpid(), signal.SIGKILL)

        def connect(*arguments, connect=sqlite3.connect, **options):
            connection = connect(*arguments, **options)
            changes = ("DROP TRIGGER moved", "UPDATE totals", "COMMIT")
            connection.set_trace_callback(lambda text: text.startswith(changes) and step())
            return connection

        sqlite3.connect = connect
        sys.addaudithook(lambda event, _: event in ("os.rename", "ctypes.dlsym") and step())
        migration._create = lambda path, create=migration._create: (step(), create(path))
        return gs.TensorCache(disk=folder, disk_bytes=64 << 20).stats().disk.held_bytes == 0

    def start(folder, last_step=None):
        if (pid := os.fork()) == 0:
            os._exit(migrate(folder, last_step))
        return pid

    for number in itertools.count():
        folder = unpack(root / str(number))
        status = os.waitpid(start(folder, number), 0)[1]
        assert status in (0, signal.SIGKILL)
        assert [os.waitpid(pid, 0)[1] for pid in [start(folder), start(folder)]] == [0, 0]
        if status == 0:
            break
"""


@pytest.mark.parametrize("how", ["exchange", "two renames"])
def test_after_a_kill_at_any_step_two_processes_finish_it_at_once(tmp_path, how):
    python(MIGRATORS, tmp_path, how)
    assert len(os.listdir(tmp_path)) >= 8
    for place in tmp_path.iterdir():
        require_whole(place / "cache")


def test_a_running_process_of_0_2_can_neither_serve_nor_keep_an_array(tmp_path):
    """These are the calls by which it finds a file, trusts a copy, and lets a failed put pass."""
    folder = unpack(tmp_path)
    copied = list((folder / "entries").iterdir())
    with closing(sqlite3.connect(folder / "index.sqlite")) as running:
        assert len(running.execute("SELECT name FROM entries").fetchall()) == len(copied)
        require_whole(folder)
        with pytest.raises(sqlite3.OperationalError, match="no such table"):
            running.execute("SELECT name FROM entries")
    assert not any(map(os.path.exists, copied))
    with pytest.raises(NotADirectoryError):
        os.scandir(folder / "entries")


def test_what_0_2_deleted_after_half_a_move_does_not_come_back(tmp_path):
    folder = unpack(tmp_path)
    (folder / "entries").rename(folder / "files")
    (folder / "entries").mkdir()
    (folder / "index.sqlite").unlink()
    assert gs.TensorCache(disk=folder, **make.BUDGET).get("scalar") is None


def refuse_the_move(patch):
    def refuse(*paths):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    patch.setattr(migration, "_move_files", refuse)


def refuse_the_tables(patch):
    def install(connection, install=schema.install):
        connection.execute("PRAGMA max_page_count = 1")  # SQLite's own error for a full disk
        install(connection)

    patch.setattr(schema, "install", install)


@pytest.mark.parametrize("refuse", [refuse_the_move, refuse_the_tables])
def test_a_folder_that_cannot_be_migrated_is_read_as_it_is_until_it_can(tmp_path, refuse):
    folder = unpack(tmp_path)
    index = (folder / "index.sqlite").read_bytes()
    with pytest.MonkeyPatch.context() as patch:
        refuse(patch)
        require_objects(folder)
        tensors = gs.TensorCache(disk=folder, **make.BUDGET)
        require_arrays(tensors)
        assert (folder / "index.sqlite").read_bytes() == index
    with tensors, gs.TensorCache(disk=folder, **make.BUDGET) as other:
        require_whole(folder)
        require_arrays(tensors)
        other.put("scalar", np.array(7))
        assert tensors.get("scalar") == 7
        tensors.put("scalar", np.array(8))
        assert other.get("scalar") == 8


@pytest.mark.parametrize("refuse", [refuse_the_move, refuse_the_tables])
def test_a_delete_holds_though_the_folder_cannot_be_migrated(tmp_path, refuse):
    folder = unpack(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        refuse(patch)
        with gs.TensorCache(disk=folder, **make.BUDGET) as tensors:
            tensors.delete("scalar")
    with gs.TensorCache(disk=folder, **make.BUDGET) as tensors:
        assert tensors.contains_many(["scalar", "floats"]) == [False, True]


def test_each_command_takes_a_folder_of_0_2(tmp_path, capfd):
    for number, words in enumerate([["prune"], ["verify"], ["stats", "--json"]]):
        folder = unpack(tmp_path / str(number))
        count = len(os.listdir(folder / "entries"))
        assert not app([words[0], str(folder), *words[1:]], standalone_mode=False)
        require_whole(folder)
    facts = json.loads(capfd.readouterr().out.splitlines()[-1])
    assert (facts["format"], facts["entries"]) == (2, count)
