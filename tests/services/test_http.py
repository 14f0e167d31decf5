import pickle
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

import gds_store as gs
from gds_store.services import urls
from gds_store.services.http.reader import OPENING_BYTES
from tests import servers
from tests.servers import Response
from tests.support import MIB, noise, python

PAYLOAD = noise(9 * MIB)


@pytest.fixture
def store(site, tmp_path):
    (tmp_path / "blob").write_bytes(PAYLOAD)
    return gs.Store(site.url, device="cpu", layers=[gs.layers.Retry(attempts=1)])


def test_stat_needs_no_head(store, site):
    metadata = store.stat("blob")
    assert metadata[:3] == (len(PAYLOAD), False, datetime(2026, 1, 1, tzinfo=UTC))
    assert not store.exists("gone")
    assert {request.method for request in site.requests} == {"GET"}


@pytest.mark.parametrize("name", ["a=b+c", "%20", "#?", " a b ", "é"])
def test_names_and_the_query_arrive_intact(site, tmp_path, name):
    (tmp_path / name).write_bytes(b"x")
    query = "X-Signature=a%2Fb%2B%3D&list=1,2;3&empty"
    assert gs.Store(f"{site.url}?{query}").read(name).tobytes() == b"x"
    assert {request.target.partition("?")[2] for request in site.requests} == {query}


@pytest.mark.parametrize("name", ["d/plain.bin", "a b+c=é"])
def test_a_presigned_url_of_a_real_server(s3, name):
    s3.put(name, PAYLOAD)
    url = s3.presign(name)
    root, path = urls.split(url)
    assert gs.Store(root).read(path).tobytes() == gs.Store(url).read("").tobytes() == PAYLOAD
    assert gs.Store(url).stat("").size == len(PAYLOAD)
    assert "Signature" not in repr(gs.Store(url))


def test_a_server_without_ranges_is_read_in_one_stream(store, site):
    site.fault = lambda request, answer: answer(replace(request, headers={}))
    out = bytearray(len(PAYLOAD) - 5)
    assert "ignores ranges" in store.read_into("blob", out, offset=5).reason
    assert (out, len(site.requests)) == (PAYLOAD[5:], 1)
    assert store.read_ranges("blob", [8 * MIB, 0], 1).tobytes() == PAYLOAD[8 * MIB :: -8 * MIB]


def test_a_redirect_is_followed_without_the_credentials(store, site):
    with servers.Server(lambda request: Response(302, {"Location": f"{site.url}/blob"})) as front:
        redirected = gs.Store(front.url, options={"token": "hush"})
        assert redirected.read("any").tobytes() == PAYLOAD
    assert {request.headers["authorization"] for request in front.requests} == {"Bearer hush"}
    assert not any("authorization" in request.headers for request in site.requests)


def test_a_password_in_the_url_is_sent_but_never_shown(store, site):
    secured = gs.Store(site.url.replace("//", "//me:p%40ss@"))
    assert pickle.loads(pickle.dumps(secured)).exists("blob")
    assert site.requests[0].headers["authorization"] == "Basic bWU6cEBzcw=="
    assert "ss" not in repr(secured)


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (Response(302, {"Location": "/blob"}), "redirects too often"),
        (Response(206, {"Content-Range": "bytes 5-4/9"}, b"x"), "senseless range"),
        (Response(206, {"Content-Range": "bytes 0-3/9"}, b"x"), "senseless range"),
        (Response(206, {"Content-Range": "bytes 5-5/9"}, b"x"), "another range"),
        (Response(200, {"Content-Length": None}, b"x", cut_at=1), "no length"),
        (Response(418), "418"),
        (Response(302, {"Location": "http://[oops"}), "invalid URL|failed"),
    ],
)
def test_a_senseless_answer_is_an_error(store, site, response, message):
    site.fault = lambda request, answer: response
    with pytest.raises(gs.StoreError, match=message):
        store.read("blob")


def test_no_signature_reaches_the_log(store, site, caplog, capfd):
    caplog.set_level("DEBUG")
    moved = Response(302, {"Location": f"{site.url}/blob?sig=hush"})
    with servers.Server(lambda request: moved) as front:
        assert gs.Store(f"{front.url}?sig=hush").read("any", size=1).tobytes() == PAYLOAD[:1]
    assert "hush" not in caplog.text + "".join(capfd.readouterr())


def test_a_refused_range_is_not_taken_for_an_empty_object(store, site):
    site.fault = lambda request, answer: Response(416) if request.range else answer(request)
    assert store.stat("blob").size == len(PAYLOAD)
    assert store.read("blob").tobytes() == PAYLOAD


def test_times_are_in_utc(store, site):
    headers = {"Last-Modified": "Thu, 01 Jan 2026 05:00:00 +0500"}
    site.fault = lambda request, answer: Response(200, headers)
    assert store.stat("blob").modified.isoformat() == "2026-01-01T00:00:00+00:00"


def test_it_is_read_only(store):
    for call in (store.list, store.delete, store.create_dir, lambda path: store.write(path, b"")):
        with pytest.raises(gs.Unsupported):
            call("blob")


def test_the_environments_proxy_is_used(store, site, tmp_path):
    def relay(request):
        return site.answer(replace(request, target=request.target.removeprefix(site.url)))

    with servers.Server(relay) as proxy:
        code = "import sys, gds_store; print(gds_store.Store(sys.argv[1]).stat('blob').size)"
        assert int(python(code, site.url, http_proxy=proxy.url, no_proxy="")) == len(PAYLOAD)
    assert (len(proxy.requests), len(site.requests)) == (1, 0)


def test_it_works_in_a_forked_child(store, site):
    code = """
        import os, sys, gds_store
        store = gds_store.Store(sys.argv[1], device="cpu")
        first = store.read("blob").tobytes()
        child = os.fork()
        same = all(store.read("blob").tobytes() == first for _ in range(3))
        print(same, os.wait()[1]) if child else sys.exit(not same)
    """
    assert python(code, site.url) == "True 0"


def test_a_slice_of_columns_reports_what_it_fetched(site, tmp_path):
    table, transfers = np.arange(1 << 20, dtype="f4").reshape(-1, 1024), []
    np.save(tmp_path / "a.npy", table)
    array = gs.open_array((gs.Store(site.url, device="cpu", on_transfer=transfers.append), "a.npy"))
    site.requests.clear()
    transfers.clear()
    assert np.array_equal(array[:, :128], table[:, :128])
    fetched = sum(end - start for start, end in (request.range for request in site.requests))
    reported = sum(transfer.nbytes for transfer in transfers)
    assert fetched - OPENING_BYTES - 1 <= reported <= min(fetched, table.nbytes)
