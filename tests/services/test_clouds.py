"""Google and Azure, through OpenDAL, against the mocks of tests/clouds.py."""

import base64
import gzip
import itertools
import json
import os
import re
import signal
import threading
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import opendal
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from typer.testing import CliRunner

import gds_store as gs
from gds_store.cli import make_app
from gds_store.services.opendal import settings
from gds_store.services.opendal.google import GoogleService
from gds_store.services.opendal.service import OpendalService
from tests import clouds, servers
from tests.clouds import Blob
from tests.servers import Response
from tests.support import MIB, noise, packed

PAYLOAD = noise(12 * MIB + 1)
OFFLINE = {"disable_vm_metadata": "true", "disable_config_load": "true"}
KINDS = {
    "gcs": (clouds.Google, OFFLINE | {"token": "t"}),
    "azblob": (clouds.Azure, {"account_name": "me", "account_key": clouds.AZURE_KEY}),
}
on_azure = pytest.mark.parametrize("cloud", ["azblob"], indirect=True)
on_google = pytest.mark.parametrize("cloud", ["gcs"], indirect=True)


@pytest.fixture(autouse=True)
def no_accounts(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AZURE_", "STORAGE_EMULATOR"))]:
        monkeypatch.delenv(name)


@pytest.fixture(params=KINDS)
def cloud(request):
    kind, options = KINDS[scheme := request.param]
    with servers.Server(mock := kind()) as server:
        options = options | {"endpoint": server.url}

        def store(*, by_operator=False, device="cpu", **more):
            if by_operator:
                operator = opendal.Operator.from_uri(f"{scheme}://box", **options)
                return gs.Store(operator, device=device, **more)
            return gs.Store(f"{scheme}://box", options=options, device=device, **more)

        yield SimpleNamespace(
            mock=mock, blobs=mock.blobs, server=server, options=options, store=store
        )


def gets(cloud):
    return [request for request in cloud.server.requests if "range" in request.headers]


def meeting(count, is_guest):
    """A fault that answers none of the first so many requests before all of them have come."""
    barrier, arrivals = threading.Barrier(count, timeout=20), itertools.count()

    def fault(request, answer):
        if is_guest(request) and next(arrivals) < count:
            barrier.wait()
        return answer(request)

    return fault


def test_the_verbs(cloud):
    store, name = cloud.store(), "d/a b#?%41+é"
    store.write(name, PAYLOAD)
    store.write("d/e/empty", b"")
    assert cloud.blobs[name].data == store.read(name).tobytes() == PAYLOAD
    assert sorted(path for path, _ in store.list(recursive=True)) == ["d", name, "d/e", "d/e/empty"]
    assert (store.stat("d").is_dir, store.read("d/e/empty").size) == (True, 0)
    store.delete(name)
    assert list(cloud.blobs) == ["d/e/empty"]


def test_an_exclusive_write_loses_to_one_that_came_between(cloud):
    with pytest.raises(gs.AlreadyExists), cloud.store().open("f", "xb") as file:  # noqa: PT012
        file.write(b"second")
        cloud.blobs["f"] = Blob(b"first")
    assert cloud.blobs["f"].data == b"first"


def test_a_hundred_ranges_are_in_flight_with_no_thread_for_each(cloud):
    cloud.blobs["f"], offsets = Blob(data := bytes(PAYLOAD) * 2), np.arange(100) * 200_000
    meet, names = meeting(100, lambda request: "range" in request.headers), set()

    def fault(request, answer):
        response = meet(request, answer)
        names.update(t.name for t in threading.enumerate() if "process_request" not in t.name)
        return response

    cloud.server.fault, before = fault, {thread.name for thread in threading.enumerate()}
    found = cloud.store(by_operator=True).read_ranges("f", offsets, 10)
    assert found.tobytes() == packed(data, offsets, [10] * 100)
    assert len(names - before) < 4
    assert len(gets(cloud)) == 100


@pytest.mark.parametrize("limit", [{"threads": 2}, {"staging_bytes": 4 * MIB}])
def test_ranges_in_flight_are_bounded(cloud, limit):
    cloud.blobs["f"], places = Blob(PAYLOAD), threading.Semaphore(2)

    def fault(request, answer):
        if not places.acquire(blocking=False):
            return Response(403)
        threading.Event().wait(0.01)
        places.release()
        return answer(request)

    cloud.server.fault = fault
    assert cloud.store(by_operator=True, **limit).read("f").tobytes() == PAYLOAD


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("fault", [None, "busy", "cut"])
def test_each_byte_comes_once_and_a_failed_range_again(cloud, request, device, fault):
    def fail(request, answer):
        if not (fault and request.range and request.range[0] == 2 * MIB) or next(failures):
            return answer(request)
        return Response(503) if fault == "busy" else replace(answer(request), cut_at=9)

    to_host = request.getfixturevalue("cupy").asnumpy if device == "cuda" else np.asarray
    cloud.blobs["f"], cloud.server.fault, failures = Blob(PAYLOAD), fail, itertools.count()
    transfers = []
    store = cloud.store(by_operator=True, device=device, on_transfer=transfers.append)
    assert to_host(store.read("f")).tobytes() == PAYLOAD
    assert len(gets(cloud)) == 7 + bool(fault)
    assert "through OpenDAL" in transfers[0].reason


def test_a_failed_range_is_not_retried_unasked(cloud):
    cloud.blobs["f"] = Blob(PAYLOAD)
    cloud.server.fault = lambda r, answer: Response(503) if r.range else answer(r)
    with pytest.raises(ConnectionError):
        cloud.store(by_operator=True, layers=[gs.layers.Retry(attempts=1)]).read("f")
    asked = [request.headers["range"] for request in gets(cloud)]
    assert len(asked) == len(set(asked))


@pytest.mark.parametrize("by_operator", [True, False])
def test_two_versions_are_never_mixed(cloud, by_operator):
    cloud.blobs["f"] = Blob(PAYLOAD)
    with cloud.store(by_operator=by_operator).open("f") as file:
        cloud.blobs["f"] = Blob(PAYLOAD[::-1])
        with pytest.raises(gs.Changed):
            file.read()


def service_account():
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    key = rsa.generate_private_key(65537, 2048).private_bytes(*pem, serialization.NoEncryption())
    told = {"type": "service_account", "client_email": "a@example.com", "private_key": key.decode()}
    return base64.b64encode(json.dumps(told).encode()).decode()


@pytest.mark.parametrize(
    ("cloud", "login", "mark"),
    [
        ("gcs", {"token": "t"}, "alt=media"),
        ("gcs", {"skip_signature": True}, "alt=media"),
        ("azblob", {"account_key": clouds.AZURE_KEY}, "sig="),
        ("azblob", {"sas_token": "?sv=1&sig=s"}, "?sv=1&sig=s"),
    ],
    indirect=["cloud"],
)
def test_ranges_go_by_the_engine_where_a_url_can_be_had(cloud, login, mark):
    for name in ("token", "account_key"):
        cloud.options.pop(name, None)
    cloud.options.update(login, root="d")
    cloud.blobs["d/a #%41"], transfers = Blob(PAYLOAD), []
    assert cloud.store(on_transfer=transfers.append).read("a #%41").tobytes() == PAYLOAD
    assert "by libcurl" in transfers[0].reason
    assert all(mark in r.target and r.headers["user-agent"] == "gds-store" for r in gets(cloud))


@on_google
def test_googles_signed_url_is_of_the_opened_version_and_the_very_name(cloud, monkeypatch):
    """OpenDAL asks a fixed host for a service account's token, so here a token does the rest."""
    signer = opendal.Operator(
        "gcs", bucket="box", endpoint=cloud.server.url, **OFFLINE, credential=service_account()
    )
    cloud.blobs |= {"a": Blob(PAYLOAD), "a#b": Blob(PAYLOAD[::-1])}
    service = GoogleService("gcs://box", cloud.options)
    vars(service).update(_base=service._base, _options={"credential": "key"})
    monkeypatch.setattr(
        OpendalService, "_sign", partial(OpendalService._sign, OpendalService(signer, {}))
    )
    store = gs.Store(service, device="cpu", on_transfer=(transfers := []).append)
    assert store.read("a").tobytes() == PAYLOAD
    assert all("X-Goog-Signature" in request.target for request in gets(cloud))
    assert store.read("a#b").tobytes() == PAYLOAD[::-1]
    assert "cannot sign this name" in transfers[1].reason
    with store.open("a") as file:
        cloud.blobs["a"] = Blob(PAYLOAD[::-1])
        with pytest.raises(gs.Changed):
            file.read()


@on_azure
def test_a_refused_url_is_told_of_and_one_that_expires_is_signed_anew(cloud):
    cloud.blobs["f"], transfers, count = Blob(PAYLOAD), [], itertools.count()
    store = cloud.store(on_transfer=transfers.append)
    cloud.server.fault = lambda r, answer: Response(403) if "sig=" in r.target else answer(r)
    assert store.read("f").tobytes() == PAYLOAD
    assert re.search("through OpenDAL, as .*403", transfers[0].reason)
    cloud.server.fault = lambda r, answer: Response(403) if next(count) == 3 else answer(r)
    assert store.read("f").tobytes() == PAYLOAD
    assert "by libcurl" in transfers[1].reason


def test_read_many_has_a_hundred_objects_in_flight(cloud):
    cloud.blobs |= {f"{n}": Blob(b"x" * n) for n in range(101)}
    cloud.server.fault = meeting(100, lambda request: True)
    assert list(map(len, cloud.store().read_many(list(cloud.blobs)))) == list(range(101))
    with pytest.raises(gs.NotFound, match="absent"):
        cloud.store().read_many(["1", "absent"])


def test_an_upload_keeps_as_many_parts_in_flight_as_staging_holds(cloud):
    cloud.server.fault = meeting(12, lambda request: len(request.body) > MIB)
    cloud.store().write("f", data := bytes(65 * MIB))
    assert cloud.blobs["f"].data == data


@pytest.mark.parametrize("name", ["vocab.json", "vocab.json.gz"])
def test_an_object_that_is_stored_with_gzip_is_unpacked(cloud, name, tmp_path):
    cloud.blobs[name] = Blob(gzip.compress(text := b"word " * 4000 + b"end"), "gzip")
    store = cloud.store()
    assert store.read(name).tobytes() == store.read_many([name])[0].tobytes() == text
    assert store.read(name, offset=len(text) - 3).tobytes() == b"end"
    assert store.stat(name).size == len(text)
    cached = cloud.store(layers=[gs.layers.Cache(host_bytes=8 * MIB)])
    assert cached.read(name).tobytes() == cached.read(name).tobytes() == text
    options = [f"--source-option={key}={value}" for key, value in cloud.options.items()]
    url = f"{'gs' if 'token' in cloud.options else 'azblob'}://box/{name}"
    assert CliRunner().invoke(make_app(), ["cp", *options, url, str(tmp_path)]).exit_code == 0
    assert (tmp_path / name).read_bytes() == text


def test_a_sharded_save_replaces_the_last(cloud):
    where = cloud.store(), "m/model.safetensors"
    for value in (1, 2):
        gs.save(where, {name: np.full(4, value) for name in "ab"}, shard_bytes=32)
    assert [tensor[0] for tensor in gs.load(where).values()] == [2, 2]
    assert len(cloud.blobs) == 3


def test_a_refused_token_is_permission_denied(cloud):
    cloud.server.fault, store = lambda request, answer: Response(401), cloud.store()
    for call in (store.read, store.exists, store.list, lambda path: store.write(path, b"x")):
        with pytest.raises(gs.PermissionDenied, match="Check the credentials"):
            call("f")


@on_google
def test_no_credentials_is_permission_denied(cloud):
    with pytest.raises(gs.PermissionDenied, match="credential"):
        gs.Store("gs://box", options=OFFLINE | {"endpoint": cloud.server.url}).read("f")


@on_google
@pytest.mark.parametrize("spelling", ["http://{}", "{}", "http://{}/"])
def test_googles_emulator_variable(cloud, monkeypatch, spelling):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", spelling.format(cloud.server.url[7:]))
    assert settings.resolve("gs", "box", {})[1]["endpoint"] == cloud.server.url
    assert settings.resolve("gs", "box", {"endpoint": "http://x/"})[1] == {"endpoint": "http://x"}
    cloud.blobs["f"] = Blob(PAYLOAD)
    assert gs.Store("gs://box", options=OFFLINE, device="cpu").read("f").tobytes() == PAYLOAD
    assert not any("authorization" in request.headers for request in cloud.server.requests)


@on_azure
def test_a_copy_returns_once_azure_has_made_it(cloud):
    cloud.blobs["a"], cloud.mock.pending_looks = Blob(b"weights"), 2
    cloud.store().copy("a", "b")
    assert cloud.blobs["b"].data == b"weights"


@on_azure
def test_a_copy_that_never_ends_is_an_error(cloud):
    cloud.blobs["a"], cloud.mock.pending_looks = Blob(b"weights"), 10**6
    with pytest.raises(gs.StoreError, match="still pending"):
        cloud.store(layers=[gs.layers.Retry(timeout_seconds=0.5)]).copy("a", "b")


@on_azure
def test_a_data_lakes_folders_are_directories(cloud):
    folders, files = ["t", "t/empty", "t/year=1"], ["t/_SUCCESS", "t/year=1/part"]
    cloud.blobs |= {name: Blob(b"", is_folder=True) for name in folders}
    cloud.blobs |= {name: Blob(b"x" * ("part" in name)) for name in files}
    store = cloud.store()
    listed = [(path, metadata.is_dir) for path, metadata in store.list(recursive=True)]
    assert sorted(listed) == sorted((name, name in folders) for name in folders + files)
    assert all(store.stat(name).is_dir for name in folders)
    for verb in (store.read, store.delete, lambda path: store.read_many([path])):
        with pytest.raises(gs.IsADirectory):
            verb("t")
    store.delete("t/empty")
    assert "t/empty" not in cloud.blobs
    store.delete("t", recursive=True)
    assert not cloud.blobs


@on_azure
@pytest.mark.parametrize(
    "url",
    [
        "abfss://box@me.dfs.core.windows.net/d",
        "wasbs://box@me.blob.core.windows.net/d",
        "az://box@me/d",
        "abfs://box/d",
    ],
)
def test_hadoops_urls_reach_the_given_endpoint(cloud, url):
    options = cloud.options | {"endpoint": f"{cloud.server.url}/"}
    assert settings.resolve(*url.split("://"), options) == ("azblob://box/d", cloud.options)
    cloud.blobs["d/f"] = Blob(b"ok")
    assert gs.Store(url, options=options, device="cpu").read("f").tobytes() == b"ok"


@pytest.mark.parametrize(
    ("url", "options", "target"),
    [
        ("azdls://me/box/d", {"account_key": clouds.AZURE_KEY}, "/box/d/f"),
        ("azfile://me/box/d", {"account_key": clouds.AZURE_KEY}, "/box/d/f"),
        ("webhdfs://127.0.0.1/d", {}, "/webhdfs/v1/d"),
    ],
)
def test_a_given_endpoint_wins_over_the_urls_host(url, options, target):
    with servers.Server(lambda request: Response(403)) as server:
        options = options | {"endpoint": server.url}
        assert ":///" in settings.resolve(*url.split("://"), options)[0]
        with pytest.raises(gs.PermissionDenied):
            gs.Store(url, options=options).stat("f")
    assert server.requests[0].target.startswith(target)


ME = {"account_name": "me", "endpoint": "https://me.blob.core.windows.net"}
YOU = {"account_name": "you", "endpoint": "https://you.blob.core.windows.net"}
CHINA = ME | {"endpoint": "https://me.blob.core.chinacloudapi.cn"}
WITH_KEY, KEY = "AccountName=me;AccountKey=a2V5=;X=y", {"account_key": "a2V5="}
PORTAL = f"BlobEndpoint={ME['endpoint']}/;SharedAccessSignature=?sv=1&sig=s"


@pytest.mark.parametrize(
    ("text", "location", "options", "expected"),
    [
        (WITH_KEY, "box", {}, ME | KEY),
        ("accountname=me; accountkey=a2V5=;", "box", {}, ME | KEY),
        (WITH_KEY, "box@me.dfs.core.windows.net", {}, ME | KEY),
        (WITH_KEY, "box", {"endpoint": ME["endpoint"] + "/"}, ME | KEY),
        (WITH_KEY, "box", {"sas_token": "?s"}, ME | {"sas_token": "s"}),
        (WITH_KEY + ";EndpointSuffix=core.chinacloudapi.cn", "box", {}, CHINA | KEY),
        (PORTAL, "box", {}, ME | {"sas_token": "sv=1&sig=s"}),
        (PORTAL, "box@me.dfs.core.windows.net", {}, ME | {"sas_token": "sv=1&sig=s"}),
        # One account's secrets are for that account alone.
        (WITH_KEY, "box", {"account_name": "you"}, YOU),
        (PORTAL, "box@you.dfs.core.windows.net", {}, YOU),
        (WITH_KEY, "box@me.dfs.core.chinacloudapi.cn", {}, CHINA),
        (WITH_KEY, "box", {"endpoint": "http://x"}, {"endpoint": "http://x"}),
    ],
)
def test_azures_connection_strings(monkeypatch, text, location, options, expected):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    assert settings.resolve("az", location, options) == ("azblob://box", expected)


def test_azures_emulator_by_its_connection_string(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", "UseDevelopmentStorage=true")
    found = settings.resolve("az", "box", {})[1]
    assert found["endpoint"] == f"http://127.0.0.1:10000/{found['account_name']}"


def test_a_url_cannot_send_azures_tokens_elsewhere():
    with pytest.raises(gs.InvalidPath, match="not one of Azure's"):
        settings.resolve("abfss", "box@me.dfs.example.com", {})
    with pytest.raises(ValueError, match="account 'me', and the option 'you'"):
        settings.resolve("abfss", "box@me.dfs.core.windows.net", {"account_name": "you"})


@on_google
def test_ctrl_c_ends_a_read_whose_ranges_stall(cloud):
    def stall(request, answer):
        if "range" not in request.headers:
            return answer(request)
        if next(arrivals) == 6:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return cloud.server.stall(request, answer)

    cloud.blobs["f"], cloud.server.fault, arrivals = Blob(PAYLOAD), stall, itertools.count()
    store = cloud.store(by_operator=True)
    with pytest.raises(KeyboardInterrupt):
        store.read("f")
    cloud.server.fault = lambda request, answer: answer(request)
    assert store.read("f").tobytes() == PAYLOAD
