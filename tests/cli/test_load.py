"""`gds-store load`."""

import re
import time

import numpy as np
import pytest

from tests import servers
from tests.formats import samples
from tests.formats.samples import numbers


@pytest.fixture
def model(tmp_path):
    shards = [{"embed": numbers(500, 100)}, {"head\n\x1b[2J": numbers(3, dtype="i2")}]
    samples.write_shards(tmp_path / "model", shards)


@pytest.mark.parametrize(("device", "route"), [("cpu", "host"), ("cuda:0", "bounce")])
def test_it_lists_loads_and_reports(request, cli, model, device, route):
    if device != "cpu":
        request.getfixturevalue("cupy")
    status, out, errors = cli("load", "model", "--device", device)
    lines = out.decode().splitlines()
    assert (status, errors) == (0, [])
    assert lines[:2] == [
        "200.0 kB  float32  [500, 100]  embed",
        r" 6 bytes  int16    [3]         head\n\x1b[2J",
    ]
    assert re.fullmatch(rf"2 tensors, 200.0 kB to {device} in [\d.]+ s, [\d.]+ GB/s", lines[2])
    assert lines[3].startswith(f"route {route}, 20")


def test_a_url_and_a_selection(cli, model, site):
    status, out, _ = cli("load", f"{site.url}/model", "--select", "e*", "--device", "cpu")
    assert status == 0
    assert b"embed\n1 tensor, " in out
    assert b"ranged requests" in out


def test_layers_are_listed_in_their_order(cli, tmp_path):
    np.savez(tmp_path / "x.npz", **dict.fromkeys(["h.10.a", "h.2.b", "embed", "h.2.a"], numbers(1)))
    names = [line.split()[-1] for line in cli("load", "x.npz").out.decode().splitlines()[:4]]
    assert names == ["embed", "h.2.a", "h.2.b", "h.10.a"]


def test_a_npy_file(cli, tmp_path):
    np.save(tmp_path / "x.npy", numbers(4))
    assert cli("load", "x.npy").out.startswith(b"16 bytes  float32  [4]\n1 tensor, ")


def test_a_terminal_sees_the_progress_of_a_slow_load(tmp_path, model, on_terminal):
    files = servers.files(tmp_path)

    def slowly(request):
        if request.range and request.range[1] > 100_000:
            time.sleep(0.6)
        return files(request)

    with servers.Server(slowly) as site:
        shown = on_terminal("load", f"{site.url}/model", "--device", "cpu")
    assert b"/200.0 kB" in shown


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["absent"], 1, "absent: No such file"),
        (["model/page"], 1, "model/page: it is an HTML"),
        (["model"], 1, "model: model/model-00002-of-00002.safetensors: the index names this shard"),
        (["model", "--select", "z*"], 1, "model: no tensor matches"),
        (["model", "--device", "tpu"], 2, "device must be"),
    ],
)
def test_a_failure_is_one_line(cli, tmp_path, model, arguments, status, message):
    (tmp_path / "model/page").write_text("<html>")
    (tmp_path / "model/model-00002-of-00002.safetensors").unlink()
    ran = cli("load", *arguments)
    assert (ran.status, ran.out, len(ran.errors)) == (status, b"", 1)
    assert message in ran.errors[0]
