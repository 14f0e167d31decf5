"""System calls that seldom fail. tests/campaign/test_injection.py tries them all."""

import errno
import os
from types import SimpleNamespace

import pytest

import gds_store as gs
from gds_store.services.fs import drafts, service
from tests.shim import intercepted
from tests.support import Folder, open_descriptors


@pytest.fixture
def store(tmp_path):
    (tmp_path / "f").write_bytes(b"old")
    return gs.Store(tmp_path, device="cpu")


def fail(*arguments, **options):
    raise OSError(errno.EIO, os.strerror(errno.EIO))


@pytest.fixture
def failing_close(monkeypatch):
    close = os.close
    monkeypatch.setattr(os, "close", lambda fd: fail(close(fd)))


def read_and_fail_to_close(folder):
    for page_cache in ("use", "bypass"):
        store = gs.Store(folder, device="cpu", page_cache=page_cache)
        with intercepted(["close"], lambda fd: errno.EIO), store.open("f") as file:
            assert file.read() == store.read("f").tobytes() == b"old"


def test_a_failed_close_does_not_fail_a_read(store, tmp_path, shimmed):
    shimmed(read_and_fail_to_close, tmp_path)


def test_a_write_error_that_only_close_reports_leaves_the_old_file(store, tmp_path, failing_close):
    with pytest.raises(gs.StoreError, match="Input/output error"):
        store.write("f", b"new", durable=False)
    with pytest.raises(gs.StoreError, match="Input/output error"), store.open("f", "wb") as file:
        file.write(b"new")
    assert Folder(tmp_path).contents() == {"f": b"old"}


def test_an_append_that_cannot_begin_closes_its_file(store, monkeypatch):
    before = open_descriptors()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", fail)
        with pytest.raises(gs.StoreError, match="Input/output error"):
            store.open("f", "ab")
    assert open_descriptors() <= before


def test_a_named_draft_that_cannot_begin_is_removed(store, tmp_path, monkeypatch):
    stat = os.stat
    with monkeypatch.context() as patch:
        patch.setattr(drafts, "_open_unnamed", lambda directory: None)
        patch.setattr(os, "stat", lambda path: (fail if drafts.RESERVED in path else stat)(path))
        with pytest.raises(gs.StoreError, match="Input/output error"):
            store.write("f", b"new")
    assert os.listdir(tmp_path) == ["f"]


def test_a_link_is_not_left_out_of_a_listing_for_a_fault(store, tmp_path):
    (tmp_path / "link").symlink_to("f")
    (tmp_path / "loop").symlink_to("loop")
    assert {entry.path for entry in store.list()} == {"f", "link"}
    with pytest.raises(OSError, match="Input/output error"):
        service._listable(SimpleNamespace(name="link", stat=fail, is_symlink=lambda: True))


def test_a_tree_is_not_called_deleted_because_it_cannot_be_seen(store, tmp_path, monkeypatch):
    Folder(tmp_path).put("d/f", b"x")
    lstat, calls = os.lstat, []

    def only_once(*arguments, **options):
        calls.append(arguments)
        return (lstat if len(calls) == 1 else fail)(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "lstat", only_once)
        with pytest.raises(gs.StoreError, match="Input/output error"):
            store.delete("d", recursive=True)
    assert (tmp_path / "d/f").exists()
