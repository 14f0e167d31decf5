"""The Hub's habits: links that hold for one range and expire, a rate limit, and pushes."""

import hashlib
import json
import pickle
import re
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np
import pytest

import gds_store as gs
from gds_store.services import retry
from tests import servers
from tests.servers import Response
from tests.support import MIB, noise, optional

PAYLOAD = noise(9 * MIB)


@pytest.fixture
def hub(tmp_path):
    """`push` makes a commit of a folder that its argument fills. Links expire with `links`."""
    optional("huggingface_hub")
    commits, files = [], servers.files(tmp_path)

    def push(fill):
        commits.append(commit := hashlib.sha1(bytes(len(commits))).hexdigest())
        (tmp_path / commit).mkdir()
        fill(tmp_path / commit)

    def resolve(request):
        if request.target.startswith("/o/old/"):
            return Response(307, {"Location": request.target.replace("/old/", "/m/")})
        if not (match := re.fullmatch("/o/m/resolve/([^/]+)/(.*)", request.target)):
            return Response(404)
        commit = commits[-1] if match[1] == "main" else match[1]
        if not (tmp_path / commit / unquote(match[2])).is_file():
            return Response(404, {"X-Repo-Commit": commit})
        link = f"{cdn.url}/{commit}/{match[2]}?{state.links}&{request.headers.get('range', '')}"
        return Response(302, {"X-Repo-Commit": commit, "Location": link})

    def deliver(request):
        links, _, signed_range = request.target.partition("?")[2].partition("&")
        holds = int(links) == state.links and signed_range in ("", request.headers.get("range"))
        return files(request) if holds else Response(403)

    def store(url="hf://o/m", **more):
        return gs.Store(url, options={"endpoint": server.url, "token": "t"}, device="cpu", **more)

    with servers.Server(deliver) as cdn, servers.Server(resolve) as server:
        state = SimpleNamespace(server=server, cdn=cdn, push=push, store=store, links=0)
        yield state


def blob(data):
    return lambda folder: (folder / "blob").write_bytes(data)


def model(value):
    def fill(folder):
        shards = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate("xy", 1)}
        for name, shard in shards.items():
            gs.save(folder / shard, {name: np.full(2 * MIB, value, "u1")})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))

    return fill


def push_after_first_answer(hub, fill):
    def fault(request, answer):
        response, hub.server.fault = answer(request), lambda request, answer: answer(request)
        hub.push(fill)
        return response

    hub.server.fault = fault


def values(tensors):
    return {int(np.asarray(tensors[name][-1:])[0]) for name in "xy"}


@pytest.mark.parametrize(("url", "requests"), [("hf://o/m", 1), ("hf://o/old", 2)])
def test_the_hub_is_asked_once_for_a_file_and_with_no_range(hub, url, requests):
    hub.push(blob(PAYLOAD))
    assert hub.store(url).read("blob").tobytes() == PAYLOAD
    assert [(r.method, r.range) for r in hub.server.requests] == [("HEAD", None)] * requests
    assert len(hub.cdn.requests) > 1
    assert not any("authorization" in request.headers for request in hub.cdn.requests)


def test_an_expired_link_is_renewed_once_and_for_the_same_commit(hub):
    hub.push(blob(PAYLOAD))
    with hub.store().open("blob") as file:
        hub.push(blob(PAYLOAD[::-1]))
        hub.links += 1
        assert file.read() == PAYLOAD
    assert len(hub.server.requests) == 2


def test_a_link_that_never_holds_is_an_error(hub):
    hub.push(blob(PAYLOAD))
    hub.cdn.fault = lambda request, answer: Response(403)
    with pytest.raises(gs.PermissionDenied):
        hub.store().read("blob")
    assert len(hub.server.requests) == 2


def test_the_rate_limits_window_is_waited_for(hub, monkeypatch):
    def limit(request, answer):
        is_first = len(hub.server.requests) == 1
        return Response(429, {"RateLimit": '"resolvers";r=0;t=55'}) if is_first else answer(request)

    def note(*arguments):
        pauses.append(pause_after(*arguments))
        return 0

    hub.push(blob(b"ok"))
    hub.server.fault, pauses, pause_after = limit, [], retry.pause_after
    monkeypatch.setattr(retry, "pause_after", note)
    assert hub.store().read("blob").tobytes() == b"ok"
    assert 55 <= pauses[0] < 60


def test_a_load_is_of_one_commit_and_the_next_of_the_new_one(hub):
    hub.push(model(1))
    push_after_first_answer(hub, model(2))
    store = hub.store()
    assert values(gs.load((store, ""))) == {1}
    assert values(gs.load((store, ""))) == {2}


def test_a_snapshot_reads_the_commit_that_it_listed(hub):
    def with_a_tree(request, answer):
        if "/tree/" not in request.target:
            return answer(request)
        hub.push(blob(b"newer"))
        return Response(200, {}, b'[{"type": "file", "path": "blob", "size": 3, "oid": "0"}]')

    hub.push(blob(b"old"))
    hub.server.fault, store = with_a_tree, hub.store().snapshot()
    assert [store.read(path).tobytes() for path, _ in store.list()] == [b"old"]


def test_open_tensors_keeps_its_commit_in_a_pickle_too(hub):
    hub.push(model(1))
    with gs.open_tensors((hub.store(), "")) as tensors:
        hub.push(model(2))
        assert values(tensors) == {1}
        assert pickle.loads(pickle.dumps(tensors["y"]))[-1] == 1


def test_a_caches_time_to_live_does_not_mix_commits(hub):
    hub.push(model(1))
    store = hub.store(layers=[gs.layers.Cache(host_bytes=64 * MIB, ttl_seconds=3600)])
    assert gs.load((store, ""), select="x")["x"][0] == 1
    hub.push(model(2))
    assert values(gs.load((store, ""))) == {2}
    hub.cdn.requests.clear()
    assert values(gs.load((store, ""))) == {2}
    # A load opens each shard anew, to see its version. The data comes from the cache.
    assert {r.headers["range"] for r in hub.cdn.requests if "-of-" in r.target} <= {"bytes=0-4096"}


def test_from_pretrained_takes_config_and_weights_of_one_commit(hub):
    torch, transformers = optional("torch"), optional("transformers")
    from gds_store.adapters.transformers import from_pretrained

    def gpt2(value):
        sizes = {"n_embd": 4, "n_head": 1, "n_layer": 1, "n_positions": 4, "vocab_size": 8}
        made = transformers.GPT2Model(transformers.GPT2Config(**sizes, commit=value))
        torch.nn.init.constant_(made.wte.weight, value)
        return made.save_pretrained

    hub.push(gpt2(1))
    push_after_first_answer(hub, gpt2(2))
    found = from_pretrained(transformers.GPT2Model, (hub.store(), ""))
    assert found.config.commit == found.wte.weight[0, 0] == 1
