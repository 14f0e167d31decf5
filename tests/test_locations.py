"""A path, a URL and a pair all name one object."""

import pytest

import gds_store as gs
from gds_store.store.locations import locate


def test_every_spelling_finds_the_file(tmp_path, monkeypatch):
    (tmp_path / "a b").write_bytes(b"abc")
    monkeypatch.chdir(tmp_path)
    for location in ["a b", tmp_path / "a b", (tmp_path / "a b").as_uri(), (gs.Store("."), "a b")]:
        store, path = locate(location)
        assert store.stat(path).size == 3


@pytest.mark.parametrize("folder", [".", "d/..", "d/../"])
def test_a_folder_may_have_no_name_of_its_own(folder, tmp_path, monkeypatch):
    (tmp_path / "d").mkdir()
    monkeypatch.chdir(tmp_path)
    store, path = locate(folder)
    assert [entry.path for entry in store.list(path)] == ["d"]


@pytest.mark.parametrize(
    ("location", "kind", "words"),
    [
        ("", gs.InvalidPath, "empty"),
        ("memory://x", gs.InvalidPath, "new, empty store"),
        (b"x", TypeError, "not bytes"),
        (("dir", "x"), TypeError, "pair"),
    ],
)
def test_what_names_nothing_is_refused(location, kind, words):
    with pytest.raises(kind, match=words):
        locate(location)
