"""rm."""

import os
from pathlib import Path

import pytest

from tests import s3 as servers
from tests.cli.conftest import Place

TREE = {"model/w": b"1", "model/sub/w": b"2", "model-2/w": b"3", "*": b"4", "file": b"5"}
both_kinds = pytest.mark.parametrize("ends", ["local", "down"], indirect=True)


@pytest.fixture
def place(ends):
    ends[0].put(TREE)
    return ends[0]


@both_kinds
@pytest.mark.parametrize(
    ("names", "gone"),
    [
        ("file *", "file *"),
        ("-r model", "model/w model/sub/w"),
        ("-r model/", "model/w model/sub/w"),
    ],
)
def test_what_is_named_goes_and_nothing_else(cli, place, names, gone):
    arguments = [name if name == "-r" else f"{place.url}/{name}" for name in names.split()]
    assert cli("rm", *arguments) == (0, b"", [])
    assert set(place.files()) == TREE.keys() - set(gone.split())
    assert "-r" not in names or not os.path.exists("source/model")


@both_kinds
def test_one_refusal_spares_all(cli, place):
    refusals = {
        "mod": "no such file",
        "model*": "no patterns",
        "file/": "it is a file",
        "model//": '"//"',
        "model/.": '"."',
        "model/sub/..": '".."',
    }
    for name, cause in refusals.items():
        status, _, errors = cli("rm", "-r", f"{place.url}/model-2", f"{place.url}/{name}")
        assert (status, cause in errors[0], errors[1:]) == (
            1,
            True,
            ["gds-store: nothing was deleted"],
        )
    assert "Pass -r" in cli("rm", f"{place.url}/model").errors[0]
    assert place.files() == TREE


def test_a_buckets_root_is_refused_unasked(cli, bucket):
    bucket.proxy.fault = lambda request, answer: None
    for url in ("s3://box", "s3://box/", "s3://box//", "s3://box/.", "s3://box/a/.."):
        assert cli("rm", "-r", url).status == 1
    assert bucket.proxy.requests == []


def test_the_home_and_the_current_directory_are_refused(cli, monkeypatch, tmp_path):
    (place := Place("top")).put(before := {"home/file": b"x"})
    monkeypatch.setenv("HOME", str(tmp_path / "top/home"))
    for path in ("~", "~/", "top", ".", "./", ""):
        assert (cli("rm", "-r", path).status, place.files()) == (1, before)


def test_a_link_is_never_followed(cli):
    (place := Place("kept")).put(TREE)
    os.mkdir("tree")
    for link, to in {"link": "kept", "tree/link": "../kept", "broken": "nowhere"}.items():
        Path(link).symlink_to(to)
    assert "it is a link" in cli("rm", "-r", "link/").errors[0]
    assert cli("rm", "-r", "link", "tree", "broken") == (0, b"", [])
    assert (os.listdir(), place.files()) == (["kept"], TREE)


def test_a_final_slash_tells_a_prefix_from_an_object_of_its_name(cli):
    with servers.serve("moto") as server:  # SeaweedFS cannot hold both.
        s3, flags = servers.Prefix(server), [f"-o{k}={v}" for k, v in server.options.items()]
        for name, left in (("d", "d/e/f"), ("d/", "d")):
            s3.put("d", b"")
            s3.put("d/e/f", b"")
            assert cli("rm", "-r", f"{s3.url}/{name}", *flags) == (0, b"", [])
            assert list(s3.contents()) == [left]
