"""The verbs that move no bytes to or from the caller."""

import pickle
from datetime import UTC, datetime, timedelta

import pytest

import gds_store as gs

pytestmark = pytest.mark.on("fs-host", "memory-host", "s3-host")
# An object store has prefixes for directories, and no rename.
hierarchical = pytest.mark.on("fs-host", "memory-host")

NAMES = [
    " a ",
    "a b",
    "a=b+c",
    "%20",
    "#?",
    "é",
    "e\u0301",
    "日本",
    "a\\b",
    "a\nb",
    "..a",
    "...",
    "-",
    "*",
]
BAD_PATHS = ["..", "../x", "d/../../x", "d/../f", "/etc/passwd", "a\0b", "d//f", "\ud800"]


def listing(store, *path, **options):
    return sorted((e.path, e.metadata.is_dir) for e in store.list(*path, **options))


def test_stat_describes_files_and_directories(store, seed):
    seed("d/f", 7)
    file = store.stat("d/f")
    assert (file.size, file.is_dir) == (7, False)
    assert abs(datetime.now(UTC) - file.modified) < timedelta(minutes=5)
    assert [store.stat(path)[:2] for path in ("d", "d/", "", ".")] == [(0, True)] * 4
    with pytest.raises(gs.NotFound):
        store.stat("gone")
    with pytest.raises(gs.NotADirectory):
        store.stat("d/f/")


def test_the_etag_follows_the_version(store):
    store.write("f", b"one")
    first = store.stat("f").etag
    assert store.stat("f").etag == first
    store.write("f", b"two")
    assert store.stat("f").etag != first


def test_exists(store, seed):
    seed("d/f", 1)
    assert [store.exists(p) for p in ("d", "d/f", "./d/./f")] == [True] * 3
    assert [store.exists(p) for p in ("gone", "d/f/g", "d/f/")] == [False] * 3


def test_list(store, seed):
    for path in ("a", "d/b", "d/e/c", "dd"):
        seed(path, 3)
    assert listing(store) == [("a", False), ("d", True), ("dd", False)]
    assert listing(store, "d") == listing(store, "d/") == [("d/b", False), ("d/e", True)]
    assert listing(store, "d", recursive=True) == [("d/b", False), ("d/e", True), ("d/e/c", False)]
    assert all(entry.metadata == store.stat(entry.path) for entry in store.list(recursive=True))


def test_list_fails_at_the_call(store, seed):
    seed("f", 1)
    with pytest.raises(gs.NotFound):
        store.list("gone")
    with pytest.raises(gs.NotADirectory):
        store.list("f")


def test_entries_may_be_deleted_during_a_listing(store, seed):
    store.create_dir("d")
    for n in range(50):
        seed(f"d/{n}/f", 1)
    for entry in store.list("d", recursive=True):
        store.delete(entry.path, recursive=True)
    assert listing(store, recursive=True) == [("d", True)]


def test_create_dir(store, seed):
    seed("f", 1)
    for _ in range(2):
        store.create_dir("a/b/")
    assert listing(store, "a") == [("a/b", True)]
    assert listing(store, "a/b") == []
    with pytest.raises(gs.AlreadyExists):
        store.create_dir("f")


@hierarchical
def test_no_directory_is_made_below_a_file(store, seed):
    seed("f", 1)
    with pytest.raises(gs.NotADirectory):
        store.create_dir("f/g")


def test_delete(store, setup, seed, backend):
    store.create_dir("d")
    store.create_dir("d/e")
    payload = seed("keep", 1)
    seed("d/e/f", 1)
    for missing in ("gone", "gone/too", "keep/below", "keep/"):
        store.delete(missing)
    with pytest.raises(gs.IsADirectory, match="recursive=True"):
        store.delete("d")
    with pytest.raises(gs.InvalidPath, match="root"):
        store.delete("", recursive=True)
    store.delete("d/e/f")
    store.delete("d/e")
    assert listing(store, "d") == []
    seed("d/e/f", 1)
    store.delete("d", recursive=True)
    assert backend.contents() == {"keep": payload}
    assert setup.service == "s3" or not store.exists("d")  # SeaweedFS keeps emptied directories.


@hierarchical
@pytest.mark.parametrize("target", ["new/parents/f", "old"])
def test_copy_and_rename(store, seed, backend, target):
    payload, old = seed("f", 100_000), seed("old", 200_000)
    store.copy("f", target)
    assert backend.contents() == {"old": old} | {"f": payload, target: payload}
    seed(target, 5)
    store.rename("f", target)
    assert backend.contents() == {"old": old} | {target: payload}


@hierarchical
@pytest.mark.parametrize("verb", ["copy", "rename"])
def test_a_failed_copy_or_rename_changes_nothing(store, seed, backend, verb):
    before = {"f": seed("f", 5), "d/g": seed("d/g", 6)}
    move = getattr(store, verb)
    move("f", "./f")
    with pytest.raises(gs.NotFound, match=f"{verb} 'gone' to 'new/f'"):
        move("gone", "new/f")
    with pytest.raises(gs.IsADirectory):
        move("f", "d")
    with pytest.raises(gs.NotADirectory):
        move("f", "d/g/h")
    with pytest.raises((gs.IsADirectory, gs.NotADirectory)):
        move("f", "new/")
    assert backend.contents() == before
    assert not store.exists("new")


@pytest.mark.on("s3-host")
def test_an_object_store_copies_but_does_not_rename(store, seed, backend):
    payload = seed("d/f", 100)
    store.copy("d/f", "./d/f")
    store.copy("d/f", "e/g")
    with pytest.raises(gs.NotFound):
        store.copy("gone", "h")
    with pytest.raises(gs.IsADirectory):
        store.copy("d", "h")
    with pytest.raises(gs.Unsupported, match="Copy, and then delete"):
        store.rename("d/f", "h")
    assert backend.contents() == {"d/f": payload, "e/g": payload}


@hierarchical
def test_directories_are_renamed_but_not_copied(store, seed, backend):
    payload, other = seed("d/f", 5), seed("full/g", 6)
    with pytest.raises(gs.IsADirectory):
        store.copy("d", "e")
    with pytest.raises(gs.InvalidPath, match="into itself"):
        store.rename("d", "d/e/f")
    with pytest.raises(gs.AlreadyExists):
        store.rename("d", "full")
    with pytest.raises(gs.NotADirectory):
        store.rename("d", "full/g")
    store.rename("d", "a/b")
    assert backend.contents() == {"a/b/f": payload, "full/g": other}


def test_names_are_kept_exactly(store, setup, backend):
    # SeaweedFS itself makes a slash of the one, and moto cannot route the other.
    altered = {"SeaweedFS": "a\\b", "moto": "a\nb"}
    kind = backend.server.kind if setup.service == "s3" else None
    names = [name for name in NAMES if name != altered.get(kind)]
    for name in names:
        store.write(f"{name}/{name}", name.encode(), durable=False)
    assert backend.contents() == {f"{name}/{name}": name.encode() for name in names}
    assert listing(store) == sorted((name, True) for name in names)
    assert [store.read(f"{name}/{name}").tobytes().decode() for name in names] == names


@pytest.mark.parametrize("path", BAD_PATHS, ids=ascii)
def test_every_verb_refuses_a_bad_path(store, seed, backend, path):
    payload = seed("d/f", 1)
    for call in [
        *(store.stat, store.exists, store.read, store.list, store.create_dir, store.delete),
        *(store.open, store.explain),
        lambda path: store.open(path, "wb"),
        lambda path: store.write(path, b""),
        lambda path: store.read_into(path, bytearray()),
        lambda path: store.read_ranges(path, [], []),
        lambda path: store.read_many([path]),
        lambda path: store.copy(path, "g"),
        lambda path: store.copy("d/f", path),
        lambda path: store.rename(path, "g"),
        lambda path: store.rename("d/f", path),
    ]:
        with pytest.raises(gs.InvalidPath):
            call(path)
    assert backend.contents() == {"d/f": payload}


def test_a_store_pickles(setup, seed):
    payload = seed("d/f", 100)
    copy = pickle.loads(pickle.dumps(setup.open_store(threads=3)))
    assert copy.read("d/f").tobytes() == payload
