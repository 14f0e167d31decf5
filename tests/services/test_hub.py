import json
import pickle

import numpy as np
import pytest

import gds_store as gs
from gds_store.services.http import hub as hub_service
from tests import models, servers
from tests.servers import Response
from tests.support import MIB, lacking, noise, optional

PAYLOAD = noise(20 * MIB)


@pytest.fixture
def hub(site, tmp_path, monkeypatch):
    """A mirror that takes only GET, and sends each file on to `site`."""
    optional("huggingface_hub.constants")  # It keeps the HF_ENDPOINT that it is imported under.
    (tmp_path / "blob").write_bytes(PAYLOAD)
    tree = [
        {"type": "file", "path": "d/blob", "size": len(PAYLOAD), "oid": "1"},
        {"type": "directory", "path": "d/e", "oid": "2"},
    ]

    def answer(request):
        if request.method != "GET":
            return Response(405)
        if "/tree/main/d?" in request.target:
            return Response(200, {}, json.dumps(tree).encode())
        found = "/resolve/" in request.target and request.target.endswith("/blob")
        return Response(302, {"Location": f"{site.url}/blob"}) if found else Response(404)

    with servers.Server(answer) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
        yield server


@pytest.mark.parametrize(
    ("url", "options", "asked"),
    [
        ("hf://o/m", {}, "/o/m/resolve/main/blob"),
        ("hf://o/m", {"revision": "v1", "repo_type": "dataset"}, "/datasets/o/m/resolve/v1/blob"),
        ("hf://o/m@release%2Fv2/d", {}, "/o/m/resolve/release%2Fv2/d/blob"),
        ("hf://spaces/o/m@refs/tags/v1", {}, "/spaces/o/m/resolve/refs%2Ftags%2Fv1/blob"),
        ("hf://o/m?revision=abc", {}, "/o/m/resolve/abc/blob"),
    ],
)
@pytest.mark.parametrize("by_hub", [True, False])
def test_the_revision_and_the_type_are_those_named(hub, monkeypatch, url, options, asked, by_hub):
    if not by_hub:
        monkeypatch.setattr(hub_service, "can_read", lambda options: False)
        options = options | {"endpoint": hub.url, "download_mode": "http"}
        hub.fault = lambda request, answer: Response(403)
        with pytest.raises(gs.StoreError):
            gs.Store(url, options=options).read("blob")
        kind, _, rest = asked.partition("o/m/resolve/")
        assert f"{kind}o/m/" in hub.requests[0].target
        assert f"/{rest.partition('/')[0]}" in hub.requests[0].target
    else:
        assert gs.Store(url, options=options, device="cpu").read("blob").tobytes() == PAYLOAD
        assert [r.target for r in hub.requests if r.method == "GET"] == [asked]


def test_the_token_is_for_the_hub_alone(hub, site):
    gs.Store("hf://o/m", device="cpu").read("blob")
    assert hub.requests[0].headers["authorization"] == "Bearer hf_secret"
    assert not any("authorization" in request.headers for request in site.requests)


def test_two_revisions_are_refused(hub):
    with pytest.raises(ValueError, match="revision 'a', and the option 'b'"):
        gs.Store("hf://o/m@a", options={"revision": "b"})


@pytest.mark.parametrize(
    ("status", "words"), [(404, "'o/m' and its revision 'v9'"), (401, "TOKEN")]
)
def test_a_refusal_names_what_was_asked_for(hub, status, words):
    hub.fault = lambda request, answer: Response(status)
    store = gs.Store("hf://o/m@v9")
    for verb, path in ((store.read, "blob"), (store.stat, "")):
        with pytest.raises(gs.StoreError, match=words):
            verb(path)


def test_folders(hub):
    store = gs.Store("hf://o/m")
    assert [(path, m.is_dir) for path, m in store.list("d")] == [("d/blob", False), ("d/e", True)]
    assert [path for path, _ in gs.Store("hf://o/m/d").list()] == ["blob", "e"]
    assert (store.stat("d").is_dir, store.exists("gone")) == (True, False)


def test_a_real_model_by_its_name():
    optional("huggingface_hub")
    if not (path := models.cached("distilgpt2")):
        lacking("distilgpt2 from the hub")
    name, url = "transformer.wpe.weight", f"hf://{models.FILES['distilgpt2'][0]}"
    try:
        found = gs.load(url, device="cpu", select=name)
    except ConnectionError as error:
        lacking(f"the hub ({error.cause})")
    assert np.array_equal(found[name], gs.load(path, device="cpu", select=name)[name])


def test_a_pickle_holds_no_saved_token(hub):
    pickled = pickle.dumps(gs.Store("hf://o/m", device="cpu"))
    assert b"hf_secret" not in pickled
    assert pickle.loads(pickled).read("blob", size=9).tobytes() == PAYLOAD[:9]
    assert hub.requests[-1].headers["authorization"] == "Bearer hf_secret"


def test_a_missing_revision_is_named(hub):
    with pytest.raises(gs.NotFound, match="revision 'nope'"):
        gs.load("hf://o/m@nope")
