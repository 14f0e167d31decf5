"""Legal answers are read, and answers that disagree are errors."""

import time
from dataclasses import replace
from email.utils import formatdate

import fsspec
import pytest

import gds_store as gs
from gds_store.services import retry
from tests import servers
from tests.servers import Response
from tests.support import MIB, noise, optional, packed

PAYLOAD = noise(5 * MIB)


@pytest.fixture
def store(site, tmp_path):
    (tmp_path / "blob").write_bytes(PAYLOAD)
    return gs.Store(site.url, device="cpu", layers=[gs.layers.Retry(attempts=2)])


def altered(site, change):
    site.fault = lambda request, answer: change(answer(request))


def without(response, name):
    return replace(response, headers=response.headers | {name: None})


def star(response):
    known = response.headers.get("Content-Range")
    return with_headers(response, {"Content-Range": known and f"{known.partition('/')[0]}/*"})


def with_headers(response, headers):
    return replace(response, headers=response.headers | headers)


LEGAL = {
    "a range with status 200": lambda r: replace(r, status=200),
    "a slice that says nothing of it": lambda r: without(replace(r, status=200), "Content-Range"),
    "no size in the range": star,
    "chunks": servers.chunked,
    "chunks and no size": lambda r: servers.chunked(star(r)),
    "early hints": lambda r: replace(r, early=b"HTTP/1.1 103 Early Hints\r\nETag: x\r\n\r\n"),
}


@pytest.mark.parametrize("change", LEGAL.values(), ids=LEGAL)
def test_every_byte_is_read(store, site, change):
    altered(site, change)
    assert store.stat("blob").size == len(PAYLOAD)
    assert store.read("blob").tobytes() == PAYLOAD
    offsets = [4 * MIB, 3, MIB]
    assert store.read_ranges("blob", offsets, 9).tobytes() == packed(PAYLOAD, offsets, 9)


def test_the_size_of_a_slice_does_not_pass_for_the_objects(store, site):
    def lie(response):
        return with_headers(response, {"Content-Range": f"bytes 0-{2 * MIB - 1}/{2 * MIB}"})

    altered(site, lambda r: lie(r) if len(site.requests) == 1 else r)
    assert store.read("blob").tobytes() == PAYLOAD


@pytest.mark.filterwarnings("error")
def test_compression_that_the_name_hides_is_told(store, site, tmp_path):
    (tmp_path / "a.gz").write_bytes(b"abc")
    altered(site, lambda r: with_headers(r, {"Content-Encoding": "gzip"}))
    assert store.read("a.gz").tobytes() == b"abc"
    with pytest.raises(gs.Unsupported, match="Content-Encoding: gzip"):
        store.read("blob")


def test_chunks_that_are_cut_or_too_many_are_errors(store, site):
    site.fault = lambda request, answer: replace(
        servers.chunked(Response(200, {}, PAYLOAD)), cut_at=MIB
    )
    with pytest.raises(ConnectionError):
        store.read("blob")
    altered(site, lambda r: servers.chunked(replace(r, body=r.body + b"!")))
    with pytest.raises(gs.StoreError, match="more bytes"):
        store.read("blob")


@pytest.mark.parametrize(
    ("first", "later", "error"),
    [
        ({"ETag": 'W/"1"'}, {"ETag": 'W/"1"', "Last-Modified": formatdate(0)}, "replaced"),
        ({}, {"Content-Encoding": "gzip"}, "compressed some"),
        ({"Content-Range": f"bytes 0-{2 * MIB - 1}/3000000"}, {}, "one version has 3000000 bytes"),
    ],
)
def test_a_later_answer_must_agree_with_the_first(store, site, first, later, error):
    altered(site, lambda r: with_headers(r, first if len(site.requests) == 1 else later))
    with pytest.raises(gs.StoreError, match=error):
        store.read("blob")


@pytest.mark.parametrize("asked", ["7", "date", "9999"])
def test_retry_after_sets_the_pause(store, site, monkeypatch, asked):
    pauses, pause_after = [], retry.pause_after

    def skip_pause(*arguments):
        return (seconds := pause_after(*arguments)) and (pauses.append(seconds) or 0)

    monkeypatch.setattr(retry, "pause_after", skip_pause)
    value = formatdate(time.time() + 60, usegmt=True) if asked == "date" else asked
    altered(site, lambda r: r if pauses else Response(429, {"Retry-After": value}))
    if asked == "9999":
        with pytest.raises(ConnectionError, match="pause of 9999 s"):
            store.stat("blob")
    else:
        store.stat("blob")
        assert 7 <= pauses[0] <= 7.2 if asked == "7" else 30 < pauses[0] < 61


def test_a_redirect_is_followed_once_until_its_place_expires(store, site, tmp_path):
    ticket = [1]

    def send_on(request):
        return Response(302, {"Location": f"{site.url}/blob?ticket={ticket[0]}"})

    site.fault = lambda request, answer: (
        answer(request) if request.target.endswith(f"={ticket[0]}") else Response(403)
    )
    with servers.Server(send_on) as front, gs.Store(front.url, device="cpu").open("x") as file:
        assert file.read() == PAYLOAD
        assert len(front.requests) == 1
        ticket[0] = 2
        assert file.read_ranges([MIB], 5).tobytes() == PAYLOAD[MIB:][:5]
        assert len(front.requests) == 2


@pytest.mark.parametrize("variable", ["http_proxy", "all_proxy"])
def test_each_hop_has_its_own_proxy(store, site, monkeypatch, variable):
    def relay(request):
        return site.answer(replace(request, target=request.target.removeprefix(site.url)))

    moved = Response(302, {"Location": f"{site.url}/blob"})
    with servers.Server(relay) as proxy, servers.Server(lambda _: moved) as front:
        monkeypatch.delenv("http_proxy", raising=False)
        monkeypatch.delenv("HTTP_PROXY", raising=False)
        monkeypatch.setenv(variable, proxy.url)
        monkeypatch.setenv("no_proxy", front.url.removeprefix("http://"))
        assert gs.Store(front.url, device="cpu").read("x").tobytes() == PAYLOAD
    assert {request.target for request in proxy.requests} == {f"{site.url}/blob"}
    assert front.requests[0].headers["user-agent"] == "gds-store"
    assert not site.requests


@pytest.fixture(params=["opendal", "s3fs"])
def bucket(request, s3):
    """A store on S3, and the server that stands between."""
    with servers.Server(servers.forward(s3.server.endpoint)) as relay:
        if request.param == "s3":
            url, options = s3.url, s3.options | {"endpoint": relay.url}
        elif request.param == "opendal":  # botocore has no word for this option.
            more = {"endpoint": relay.url, "disable_list_objects_v2": False}
            url, options = s3.url, s3.options | more
        else:
            optional("s3fs")
            login = {"key": s3.options["access_key_id"], "secret": s3.options["secret_access_key"]}
            wrapped = fsspec.filesystem("s3", endpoint_url=relay.url, **login)
            url, options = fsspec.filesystem("dir", path=s3.url[5:], fs=wrapped), None
        layers = [gs.layers.Retry(attempts=1)]
        yield gs.Store(url, options=options, device="cpu", layers=layers), relay


@pytest.mark.parametrize("told", [1, 5, 11])
def test_a_head_that_the_get_contradicts(bucket, s3, told):
    store, relay = bucket
    s3.put("k", b"0123456789")
    relay.fault = lambda request, answer: with_headers(
        answer(request), {"Content-Length": told} if request.method == "HEAD" else {}
    )
    with pytest.raises(gs.StoreError):
        store.read("k")


@pytest.mark.parametrize("bucket", ["opendal"], indirect=True)
def test_a_head_that_calls_it_empty(bucket, s3):
    test_a_head_that_the_get_contradicts(bucket, s3, 0)


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
class TestBucket:
    def test_a_short_range_from_the_wrong_place(self, bucket, s3):
        store, relay = bucket
        s3.put("k", b"0123456789")
        relay.fault = lambda request, answer: with_headers(
            answer(request), {"Content-Range": "bytes 6-8/10"} if request.range else {}
        )
        with pytest.raises(gs.StoreError, match="another range"):
            store.read("k", offset=2, size=2)

    @pytest.mark.parametrize("body", [b"<Error><Code>Slow</Code></Error>", b"<html></html>", b"?"])
    def test_a_listing_that_is_none(self, bucket, s3, body):
        store, relay = bucket
        s3.put("d/k", b"x")
        relay.fault = lambda request, answer: (
            Response(200, {}, body) if "list-type" in request.target else answer(request)
        )
        for verb in (store.list, store.exists):
            with pytest.raises(ConnectionError):
                verb("d")

    def test_a_user_who_may_not_list(self, bucket):
        def least_privilege(request, answer):
            listing = "list-type" in request.target
            found = None if listing else answer(request)
            return Response(403) if listing or found.status == 404 else found

        store, relay = bucket
        relay.fault, tensors = least_privilege, {"a": bytes(8), "b": bytes(8)}
        for shard_bytes in (8, None):
            gs.save((store, "m/model.safetensors"), tensors, shard_bytes=shard_bytes)
            assert list(gs.load((store, "m"))) == ["a", "b"]
        store.write("new", b"x", if_not_exists=True)
        with pytest.raises(gs.AlreadyExists):
            store.write("new", b"x", if_not_exists=True)
        store.delete("never there")
        with pytest.raises(gs.PermissionDenied):
            gs.load((store, "other"))


def test_the_gaps_that_are_fetched_are_reported(site, store):
    transfers = []
    counted = gs.Store(site.url, device="cpu", on_transfer=transfers.append)
    counted.read_ranges("blob", range(4 * MIB, 8000, -8000), 1000)
    fetched = sum(end - start for start, end in (request.range for request in site.requests[1:]))
    assert [transfer.nbytes for transfer in transfers] == [fetched]
    assert fetched < 4 * MIB


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_short_reads_of_every_kind_share_the_read_ahead(site, store, request, device):
    xp = request.getfixturevalue("cupy") if device == "cuda" else optional("numpy")
    out, found = xp.empty(10_000, "u1"), []
    with store.open("blob") as file:
        while len(found) < 450:
            found += [file.read(9), file.read_array(20_000, device=device).tobytes()]
            file.readinto(out)
            found.append(out.tobytes())
    assert PAYLOAD.startswith(b"".join(found))
    assert len(site.requests) <= 5
