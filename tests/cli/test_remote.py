"""The commands on S3 and HTTP."""

import json
import os
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from gds_store.cli.transfer import file_copy
from gds_store.memory import cuda
from tests import s3 as servers
from tests import servers as web

DATA = os.urandom(10_000)
TREE = {"d/a b": DATA, "d/sub/empty": b""}
BRIEF = ("--max-size", "64K", "--seconds", "0.001")


def flags(options, flag="-o"):
    return [word for key, value in options.items() for word in (flag, f"{key}={value}")]


@pytest.fixture
def remote(cli, s3):
    """Runs a command with the server's options, on a prefix that holds `TREE`."""
    for path, payload in TREE.items():
        s3.put(path, payload)
    return lambda *arguments: cli(*arguments, *flags(s3.options))


@pytest.mark.parametrize("path", ["d", "d/"])
def test_ls(remote, s3, path):
    assert remote("ls", f"{s3.url}/{path}") == (0, b"a b\nsub/\n", [])
    assert remote("ls", "-R", f"{s3.url}/{path}").out == b"a b\nsub/\nsub/empty\n"


def test_a_final_slash_means_the_prefix_where_the_name_is_an_object_too(cli):
    with servers.serve("moto") as server:  # SeaweedFS cannot hold both.
        s3, options = servers.Prefix(server), flags(server.options)
        s3.put("d", b"object")
        s3.put("d/f", DATA)
        assert cli("ls", f"{s3.url}/d/", *options) == (0, b"f\n", [])
        assert cli("ls", f"{s3.url}/d", *options).out == f"{s3.url}/d\n".encode()
        assert cli("cp", "-r", f"{s3.url}/d/", "copy", *options).status == 0
        assert Path("copy/f").read_bytes() == DATA
        assert "it is a file" in cli("ls", f"{s3.url}/d/f/", *options).errors[0]


def test_a_key_is_shown_with_its_question_mark_but_no_secret(remote, s3):
    s3.put("why?v=1", DATA)
    assert remote("ls", url := f"{s3.url}/why?v=1").out == f"{url}\n".encode()
    for query in ("secret_access_key", "a=b&X-Amz-Signature"):
        [error] = remote("ls", f"{s3.url}/why?{query}=hunter22").errors
        assert "hunter22" not in error


def test_stat_and_cat(remote, s3):
    assert b"directory" in remote("stat", f"{s3.url}/d").out
    assert b"10000" in remote("stat", f"{s3.url}/d/a b").out
    assert remote("cat", f"{s3.url}/d/a b", "--offset", 5, "--size", "1K").out == DATA[5:1029]


def test_tree_goes_down_and_up_again(remote, s3, monkeypatch):
    monkeypatch.setattr(file_copy, "PIECE_BYTES", 3000)
    assert remote("cp", "-r", f"{s3.url}/d", ".") == (0, b"", [])
    assert {path: Path(path).read_bytes() for path in TREE} == TREE
    os.mkdir("d/hollow")
    assert remote("cp", "-r", "d", f"{s3.url}/copy") == (0, b"", [])
    assert s3.contents() == TREE | {"copy/a b": DATA, "copy/sub/empty": b""}
    assert remote("ls", f"{s3.url}/copy").out == b"a b\nhollow/\nsub/\n"


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_cp_downloads_each_byte_once_and_several_pieces_at_a_time(
    cli, tmp_path, monkeypatch, takes_ranges
):
    monkeypatch.setattr(file_copy, "PIECE_BYTES", piece_bytes := 256 << 10)
    monkeypatch.setattr(file_copy, "SMALL_BYTES", 1000)
    (tmp_path / "source").write_bytes(data := os.urandom(9 * piece_bytes + 1))
    files, sent, together = web.files(tmp_path), [], threading.Barrier(3, timeout=20)

    def answer(request):
        if takes_ranges and request.range and 0 < request.range[0] // piece_bytes < 4:
            together.wait()
        response = files(request if takes_ranges else replace(request, headers={}))
        sent.append((request.range and request.range[1], len(response.body)))
        return response

    with web.Server(answer) as server:
        assert cli("cp", f"{server.url}/source", "copy") == (0, b"", [])
    assert Path("copy").read_bytes() == data
    if takes_ranges:
        # A late request gets a second one, which ends at the same byte. `stat` fetches one byte.
        assert sum(dict(sorted(sent)).values()) == len(data) + 1
    else:
        assert len(sent) <= 3  # A look at the size begins a download too.


def test_one_url_on_two_servers_names_two_objects(cli, s3):
    s3.put("x", DATA)
    url = f"{s3.url}/x"
    assert "same file" in cli("cp", url, url, *flags(s3.options)).errors[0]
    with servers.serve("moto") as server:
        other = servers.Prefix(server)
        other.prefix = s3.prefix
        sides = (
            *flags({"endpoint": s3.server.endpoint}, "--source-option"),
            *flags({"region": servers.REGION}, "--target-option"),
        )
        assert cli("cp", url, url, *flags(server.options), *sides) == (0, b"", [])
        assert other.contents() == {"x": DATA}


@pytest.mark.parametrize("name", ["a b", "x=1+2", "%2F"])
def test_presigned_url(cli, s3, name):
    s3.put(name, DATA)
    url = s3.presign(name)
    assert cli("cat", url) == (0, DATA, [])
    assert cli("cp", url, ".") == (0, b"", [])
    assert Path(name).read_bytes() == DATA
    shown = cli("stat", url).out + cli("ls", "-l", url).out
    assert shown.count(b"10000") >= 2
    assert b"Signature" not in shown


@pytest.mark.parametrize("command", ["ls", "stat", "cat", "cp {} new", "cp old {}", "bench"])
def test_failure_on_http_hides_the_query(cli, s3, command):
    Path("old").touch()
    words = (command if "{}" in command else command + " {}").split()
    status, out, [error] = cli(*(word.format(s3.presign("missing")) for word in words))
    assert (status, out, os.listdir()) == (1, b"", ["old"])
    assert "/missing" in error
    assert "Signature" not in error


@pytest.mark.parametrize("command", ["ls", "cat", "bench", "doctor"])
def test_wrong_key_is_one_line_that_hides_it(cli, s3, command):
    if s3.server.kind == "moto":
        pytest.skip("moto's server checks no credentials")
    options = s3.options | {"secret_access_key": "hunter22"}
    status, out, [error] = cli(command, f"{s3.url}/x", *flags(options))
    assert (status, out) == (1, b"")
    assert "denied" in error
    assert "hunter22" not in error


@pytest.mark.parametrize(
    "arguments",
    [
        "ls -o hunter22",
        "bench . nope://user:hunter22@host/x?key=hunter22",
        "doctor . secret_access_key=hunter22",
        "nope://host/x?key=hunter22",
    ],
)
def test_wrong_usage_hides_secrets(cli, arguments):
    status, _, [error] = cli(*arguments.split())
    assert (status, "hunter22" in error) == (2, False)


def test_unknown_option_is_named(cli, s3):
    status, _, [error] = cli("cat", s3.presign("x"), "-o", "nope=hunter22")
    assert (status, "'nope'" in error, "hunter22" in error) == (1, True, False)


@pytest.mark.parametrize("path", ["", "/new/", "/d/a b", "/a%20b"])
def test_bench_compares_routes_and_leaves_nothing(remote, s3, path):
    status, out, _ = remote("bench", s3.url + path, "--json", *BRIEF)
    report = json.loads(out)
    names = {"plain", "host"} | ({"bounce"} if isinstance(cuda.probe(), cuda.Cuda) else set())
    measured = {(result["work"], result["contender"]) for result in report["results"]}
    assert measured == {(work, name) for work in ("read", "write") for name in names}
    assert {"what": "cufile", "why": "cuFile reads local files only"} in report["not_run"]
    assert (status, s3.contents()) == (0, TREE)


def test_failed_bench_leaves_nothing(remote, s3, monkeypatch):
    monkeypatch.setattr("gds_store.cli.bench.contenders.Route.write", lambda *call: None)
    assert (remote("bench", s3.url, *BRIEF).status, s3.contents()) == (1, TREE)


def test_bench_refuses_a_read_only_service(cli, s3):
    s3.put("x", DATA)
    status, _, [error] = cli("bench", s3.presign("x"))
    assert (status, "read-only" in error) == (1, True)


def test_doctor_says_that_remote_data_bounces(remote, s3):
    status, out, _ = remote("doctor", "--json", s3.url)
    report = json.loads(out)
    route = "bounce" if isinstance(cuda.probe(), cuda.Cuda) else "host"
    assert (status, report["path"], report["route"]) == (0, s3.url, route)
    assert report["obstacles"][0]["cause"] == "cuFile reads local files only"
    assert s3.contents() == TREE
