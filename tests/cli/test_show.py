"""The entry point, ls, stat and cat."""

import os

import pytest

from gds_store import __version__
from gds_store.cli import show

ODD_NAME = b"[bold]\x1b[31m\xff"


@pytest.fixture(autouse=True)
def tree(tmp_path):
    (tmp_path / "d/sub").mkdir(parents=True)
    (tmp_path / "d/a b").write_bytes(b"0123456789")
    (tmp_path / "d/sub/empty").touch()
    (tmp_path / "link").symlink_to("d/sub")
    os.utime(tmp_path / "d/a b", (0, 86400))


def test_version(cli):
    assert cli("--version") == (0, f"gds-store {__version__}\n".encode(), [])


@pytest.mark.parametrize("arguments", ["nope", "cat", "cp a", "ls --nope", "cat a --size -1"])
def test_wrong_usage_is_one_line(cli, arguments):
    status, out, errors = cli(*arguments.split())
    assert (status, out, len(errors)) == (2, b"", 1)


@pytest.mark.parametrize(
    "path", ["d", "d/", "./d//.", "d/sub/..", "link/..", "{}/d", "file://{}/d", "gds://{}/d"]
)
def test_every_spelling_lists_the_directory(cli, tmp_path, path):
    assert cli("ls", path.format(tmp_path)) == (0, b"a b\nsub/\n", [])


def test_ls_of_the_current_directory_does_not_descend_through_links(cli):
    assert cli("ls", "-R").out == b"d/\nd/a b\nd/sub/\nd/sub/empty\nlink/\n"


def test_ls_of_several_paths_names_each_in_full(cli):
    assert cli("ls", "link", "d/a b").out == b"link/empty\nd/a b\n"


def test_long_listing(cli):
    assert cli("ls", "-l", "d").out.startswith(b"10  1970-01-02T00:00:00Z  a b\n -  ")


def test_stat(cli, tmp_path):
    lines = cli("stat", f"file://{tmp_path}/d/a%20b").out.decode().splitlines()
    fields = dict(line.split() for line in lines[1:])
    assert fields.pop("etag") != "-"
    assert fields == {"type": "file", "size": "10", "modified": "1970-01-02T00:00:00Z"}


@pytest.mark.parametrize("command", ["ls", "stat", "cat"])
@pytest.mark.parametrize("path", ["d/../missing", "d/a b/", "missing/../d", "nope://bucket/key"])
def test_bad_path_is_named_and_the_rest_goes_on(cli, command, path):
    status, out, [error] = cli(command, path, "d/a b")
    assert (status, out) == (1, cli(command, "d/a b").out)
    assert error.startswith(f"gds-store: {path}: ")


def test_error_shows_no_credentials_and_no_control_characters(cli):
    assert "secret" not in cli("ls", "nope://user:secret@bucket/key?token=secret").errors[0]
    assert cli("cat", "a\nb").errors == [r"gds-store: a\nb: No such file or directory"]


def test_odd_name_is_exact_in_a_pipe_and_escaped_on_a_terminal(cli, on_terminal, tmp_path):
    (tmp_path / "d/sub/empty").rename(tmp_path / "d/sub" / os.fsdecode(ODD_NAME))
    assert cli("ls", "link").out == ODD_NAME + b"\n"
    assert on_terminal("ls", "link").strip() == rb"[bold]\x1b[31m\xff"


@pytest.mark.parametrize(
    ("options", "expected"),
    [("", b"0123456789"), ("--offset 2 --size 7", b"2345678"), ("--offset 10", b"")],
)
def test_cat_in_several_pieces(cli, monkeypatch, options, expected):
    monkeypatch.setattr(show, "_PIECE_BYTES", 3)
    assert cli("cat", "d/a b", "d/a b", *options.split()) == (0, 2 * expected, [])


@pytest.mark.parametrize("options", ["--offset 11", "--offset 4 --size 7", "--size 1K"])
def test_cat_past_the_end_prints_nothing(cli, options):
    status, out, [error] = cli("cat", "d/a b", *options.split())
    assert (status, out) == (1, b"")
    assert "which has 10 bytes" in error


def test_cat_is_quiet_when_its_reader_leaves(start, tmp_path):
    (tmp_path / "long").write_bytes(bytes(1 << 20))
    process = start("cat", "long")
    assert process.stdout.read(1) == b"\0"
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 1)


def test_cat_reports_a_full_disk(start):
    with open("/dev/full", "wb") as full:
        process = start("cat", "d/a b", stdout=full)
    assert (process.stderr.read(), process.wait()) == (b"gds-store: No space left on device\n", 1)
