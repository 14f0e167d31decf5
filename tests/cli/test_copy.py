"""cp."""

import os
import stat
import sys
from pathlib import Path

import pytest

from gds_store.cli import terminal
from gds_store.cli.transfer import file_copy
from gds_store.files import WriteFile

DATA = os.urandom(10_000)


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.setattr(file_copy, "PIECE_BYTES", 3000)
    monkeypatch.setattr(file_copy, "SMALL_BYTES", 1000)
    (tmp_path / "d/hollow").mkdir(parents=True)
    (tmp_path / "d/large").write_bytes(DATA)
    (tmp_path / "d/empty").touch()
    (tmp_path / "old").write_bytes(b"old")
    (tmp_path / "into").mkdir()


def contents(folder="."):
    paths = Path(folder).rglob("*")
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in paths}


@pytest.mark.parametrize(
    ("target", "made"),
    [("new", "new"), ("old", "old"), ("into", "into/large"), ("new/", "new/large"), (".", "large")],
)
def test_file_is_copied(cli, target, made):
    assert cli("cp", "d/large", target) == (0, b"", [])
    assert Path(made).read_bytes() == DATA


@pytest.mark.parametrize(
    ("source", "target", "made"),
    [
        *(("d", "new/", "new/d"), ("d", "into", "into/d"), ("d", ".//into/.", "into/d")),
        *(("d/", "new", "new"), ("d/", "new/", "new"), ("d/", "into", "into")),
        ("d/.", "into", "into"),
    ],
)
def test_tree_is_copied_to_one_place_each_time(cli, source, target, made):
    for data in (DATA, b"the next release"):
        Path("d/large").write_bytes(data)
        assert cli("cp", "-r", source, target) == (0, b"", [])
        assert contents(made) == {"hollow": None, "large": data, "empty": b""}


def test_a_copy_is_not_nested_in_the_one_before(cli):
    assert cli("cp", "-r", "d", "new") == (0, b"", [])
    status, _, [error] = cli("cp", "-r", "d", "new")
    assert (status, contents("new")) == (1, contents("d"))
    assert "Copy d/ to update it" in error


def test_links_are_followed_but_not_in_circles(cli):
    Path("into/link").symlink_to("../d")
    Path("into/circle").symlink_to(".")
    status, _, [error] = cli("cp", "-r", "into", "new")
    assert (status, os.listdir("new"), contents("new/link")) == (1, ["link"], contents("d"))
    assert error.startswith("gds-store: into/circle: ")


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("old d/../old", "old: it is the same file as d/../old"),
        ("old .", "old: it is the same file as ./old"),
        ("old alias", "old: it is the same file as alias"),
        ("d new", "d: it is a directory. Pass -r."),
        ("-r d d/hollow", "d: a directory cannot be copied into itself"),
        ("old d/large new", "new: several sources need a directory to go into"),
        ("missing new", "missing: No such file or directory"),
        ("d/large old/new", "old/new: Not a directory"),
        ("pipe old", "pipe: it is a pipe, a socket or a device, not a regular file"),
    ],
)
def test_refusal_changes_nothing(cli, arguments, error):
    Path("alias").symlink_to("old")
    os.mkfifo("pipe")
    before = contents()
    assert cli("cp", *arguments.split()) == (1, b"", [f"gds-store: {error}"])
    assert contents() == before


def test_one_source_does_not_overwrite_another(cli):
    Path("large").write_bytes(b"other")
    status, _, errors = cli("cp", "d/large", "large", "old", "into")
    assert (status, len(errors), contents("into")) == (1, 1, {"large": DATA, "old": b"old"})


@pytest.fixture
def midway(monkeypatch):
    """Takes what is to happen after each piece has been written."""

    def arrange(event):
        write = WriteFile.write
        monkeypatch.setattr(WriteFile, "write", lambda *call: (write(*call), event())[0])

    return arrange


@pytest.fixture
def umask():
    previous = os.umask(0o027)
    yield
    os.umask(previous)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.usefixtures("umask")
@pytest.mark.parametrize("target", ["new", "deep/new", "link"])
@pytest.mark.parametrize(
    ("mode", "expected"), [(0o600, 0o600), (0o700, 0o700), (0o400, 0o400), (0o4777, 0o750)]
)
def test_new_file_gets_the_mode_of_its_source(cli, target, mode, expected):
    Path("link").symlink_to("old")
    os.chmod("d/large", mode)
    assert cli("cp", "d/large", target) == (0, b"", [])
    assert (mode_of(target), Path(target).read_bytes()) == (expected, DATA)


def test_private_bytes_never_lie_in_a_readable_file(cli, monkeypatch):
    seen, write = [], WriteFile.write

    def watched(file, data):
        seen.append(mode_of(file.descriptor()))
        return write(file, data)

    monkeypatch.setattr(WriteFile, "write", watched)
    os.chmod("d/large", 0o600)
    assert (cli("cp", "d/large", "new").status, set(seen)) == (0, {0o600})


@pytest.mark.usefixtures("umask")
def test_new_directory_gets_the_mode_of_its_source_and_old_things_keep_theirs(cli):
    for path, mode in {"d": 0o700, "d/hollow": 0o555, "old": 0o666, "into": 0o755}.items():
        os.chmod(path, mode)
    for arguments in ("d new", "d/. into", "d/large old"):
        assert cli("cp", "-r", *arguments.split()).status == 0
    assert [*map(mode_of, ("new", "new/hollow", "old", "into"))] == [0o700, 0o750, 0o666, 0o755]


@pytest.mark.parametrize("leads_to", ["nowhere", "broken"])
def test_dangling_link_is_reported_and_the_rest_copied(cli, leads_to):
    expected = contents("d")
    Path("d/hollow/broken").symlink_to(leads_to)
    error = "gds-store: d/hollow/broken: it is a link that leads nowhere"
    assert (cli("cp", "-r", "d", "new"), contents("new")) == ((1, b"", [error]), expected)


def test_interrupt_leaves_the_old_file(cli, midway):
    def interrupt():
        raise KeyboardInterrupt

    before = contents()
    midway(interrupt)
    assert cli("cp", "d/large", "old") == (130, b"", [])
    assert contents() == before


def test_source_that_changes_is_blamed(cli, midway):
    midway(lambda: os.truncate("d/large", 9999))
    status, _, [error] = cli("cp", "d/large", "old")
    assert (status, Path("old").read_bytes()) == (1, b"old")
    assert error.startswith("gds-store: d/large: ")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_long_copy_shows_a_bar_on_a_terminal(cli, monkeypatch, is_terminal):
    monkeypatch.setattr(terminal, "_QUIET_SECONDS", -1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    status, out, errors = cli("cp", "d/large", "new")
    assert (status, out, "10.0 kB" in "".join(errors)) == (0, b"", is_terminal)
