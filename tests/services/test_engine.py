"""What a store gets from the remote engine: which requests, and how they are sent."""

import itertools
import os
import random
import signal
import socket
import string
import threading
import time
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from urllib.parse import quote, urlsplit

import pytest

import gds_store as gs
from gds_store.services import retry
from gds_store.services.http import curl, sigv4
from gds_store.services.http.exchange import request as request_once
from gds_store.services.http.link import Link
from gds_store.services.http.reader import FIRST_BYTES, HttpReader, open_reader
from gds_store.services.http.resource import Keys, Limits, Resource, Target
from gds_store.services.http.responses import Validators, refusal
from gds_store.services.http.service import HttpService
from tests import servers
from tests.servers import Response
from tests.support import MIB, noise, optional, python

PAYLOAD = noise(7 * MIB)


@pytest.fixture
def store(site, tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_PAUSE_SECONDS", 0.001)
    (tmp_path / "blob").write_bytes(PAYLOAD)
    return gs.Store(site.url, device="cpu")


def asked(site):
    return sorted(request.range for request in site.requests)


@pytest.mark.parametrize("size", [1, 4096, MIB, FIRST_BYTES - 1])
def test_a_small_object_or_range_is_one_request(store, site, tmp_path, size):
    (tmp_path / "small").write_bytes(PAYLOAD[:size])
    assert store.read("small").tobytes() == PAYLOAD[:size]
    assert store.read("blob", offset=9, size=size).tobytes() == PAYLOAD[9:][:size]
    store.read_into("blob", tail := bytearray(size), offset=len(PAYLOAD) - size)
    assert (tail, len(site.requests)) == (PAYLOAD[-size:], 3)


@pytest.mark.parametrize(("offset", "size"), [(7 * MIB, 1), (7 * MIB + 1, None), (5, 7 * MIB)])
def test_a_range_past_the_end_is_no_fault_of_the_servers(store, offset, size):
    with pytest.raises(gs.OutOfRange):
        store.read("blob", offset=offset, size=size)


def test_each_byte_is_fetched_once_and_the_layers_see_them_all(site, store):
    metrics = gs.layers.Metrics()
    assert gs.Store(site.url, device="cpu", layers=[metrics]).read("blob").tobytes() == PAYLOAD
    assert asked(site) == list(itertools.pairwise([0, 2 * MIB, 4 * MIB, 6 * MIB, 7 * MIB]))
    assert metrics.snapshot()["read"][:3] == (1, 0, len(PAYLOAD))


def test_the_others_start_before_the_first_body_has_come(store, site):
    def hold_back(request, answer):
        response = answer(request)
        if request.range[0] or len(site.requests) > 1:
            return response
        told = response.headers | {"Content-Length": len(response.body)}
        return replace(response, headers=told, body=b"")

    site.fault = hold_back
    patient = gs.Store(site.url, device="cpu", layers=[gs.layers.Retry(timeout_seconds=0.3)])
    assert patient.read("blob").tobytes() == PAYLOAD
    assert [request.range[0] == 0 for request in site.requests] == [True, False, False, False, True]


@pytest.fixture
def known_store(store, site, tmp_path):
    """Its requests have shown the server's usual wait, and have earned second requests."""
    (tmp_path / "small").write_bytes(b"x")
    site.fault = lambda request, answer: (time.sleep(0.025), answer(request))[1]
    store.read_many(["small"] * 40)
    site.requests.clear()
    return store


def stalled(response):
    told = response.headers | {"Content-Length": len(response.body)}
    return replace(response, headers=told, body=response.body[:999])


def test_a_first_body_that_stalls_is_completed_by_a_second_request(known_store, site):
    site.fault = lambda request, answer: (
        answer(request) if request.range[0] else stalled(answer(request))
    )
    assert known_store.read("blob", size=MIB).tobytes() == PAYLOAD[:MIB]
    assert site.requests[-1].range == (999, MIB + 1)


def test_it_is_not_completed_from_another_version(known_store, site):
    def replaced_after_the_first(request, answer):
        response = answer(request)
        if request is site.requests[0]:
            return stalled(response)
        return replace(response, headers=response.headers | {"ETag": '"new"'})

    site.fault = replaced_after_the_first
    impatient = gs.Store(site.url, device="cpu", layers=[gs.layers.Retry(timeout_seconds=0.8)])
    with pytest.raises(gs.Changed):
        impatient.read("blob", size=MIB)


def test_an_answer_that_came_while_the_process_was_stopped_is_in_time(store, site):
    def stop_the_client(request, answer):
        pid = int(request.target.partition("?")[2])
        os.kill(pid, signal.SIGSTOP)
        threading.Timer(1.1, os.kill, (pid, signal.SIGCONT)).start()
        return answer(request)

    code = """
        import os, sys, gds_store
        once = gds_store.layers.Retry(attempts=1, timeout_seconds=1)
        store = gds_store.Store(f"{sys.argv[1]}?{os.getpid()}", device="cpu", layers=[once])
        print(len(store.read("blob", size=9)))
    """
    site.fault = stop_the_client
    assert python(code, site.url) == "9"


def test_a_stream_that_has_grown_does_not_pass_for_the_old_one(store, site):
    site.fault = lambda request, answer: Response(200, {}, b"old" * 9)
    with closing(open_reader(Link(f"{site.url}/blob", {}, Limits()))) as reader:
        reader.read(0, out := memoryview(bytearray(27)))
        site.fault = lambda request, answer: servers.chunked(Response(200, {}, b"new" * 10))
        with pytest.raises(gs.StoreError, match="more bytes"):
            reader.read(0, out)


def test_a_header_comes_with_the_opening(store, site):
    with closing(open_reader(Link(f"{site.url}/blob", {}, Limits()))) as reader:
        reader.read(8, out := memoryview(bytearray(4000)))
    assert (out, len(site.requests)) == (PAYLOAD[8:4008], 1)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_many_objects_are_a_request_each_and_all_at_once(store, site, tmp_path, request, device):
    if device == "cuda":
        request.getfixturevalue("cupy")
    together, sizes = threading.Barrier(70), range(0, 7000, 100)
    for size in sizes:
        (tmp_path / str(size)).write_bytes(PAYLOAD[:size])
    site.fault = lambda request, answer: (together.wait(20), answer(request))[1]
    arrays = store.read_many(map(str, sizes), device=device)
    assert [array.tobytes() for array in arrays] == [PAYLOAD[:size] for size in sizes]
    assert len(site.requests) == len(sizes)


def test_one_missing_object_among_many_is_named(store):
    with pytest.raises(gs.NotFound, match="'gone'"):
        store.read_many(["blob", "gone", "blob"])


def test_a_server_that_said_it_has_too_many_gets_fewer(site):
    store = gs.Store(site.url, device="cpu", layers=[gs.layers.Retry(attempts=1)])
    site.fault = lambda request, answer: Response(503)
    for _ in range(8):
        with pytest.raises(ConnectionError, match="503"):
            store.stat("a")
        time.sleep(0.06)  # Refusals that come together count as one.
    inside, most = [], []

    def count(request, answer):
        inside.append(1)
        time.sleep(0.03)
        most.append(len(inside))
        inside.pop()
        return Response(200, {}, b"x")

    site.fault = count
    store.read_many(["a"] * 40)
    assert 1 < max(most) <= 16


def test_the_default_attempts_outlast_seconds_of_overload():
    def patience(fault):
        return sum(retry.pause_after(fault, failures, 5) for failures in range(1, 5))

    assert patience(refusal(500, {})) < 3.1 < 7 < patience(refusal(503, {}))
    assert 55 < retry.pause_after(refusal(429, {"ratelimit": '"api";r=0;t=55'}), 1, 5) < 56
    assert retry.pause_after(refusal(503, {}), 5, 5) is None


def test_only_a_server_that_was_up_gets_the_time_to_restart(monkeypatch):
    def note_pause(*arguments):
        pauses.append(seconds := pause_after(*arguments))
        return seconds and 0

    pauses, pause_after = [], retry.pause_after
    monkeypatch.setattr(retry, "pause_after", note_pause)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        link = Link(f"http://127.0.0.1:{deaf.getsockname()[1]}", {}, Limits(attempts=5))
        with pytest.raises(ConnectionError):
            open_reader(link)
        with pytest.raises(ConnectionError):
            HttpReader(link, Validators(9, '"1"')).read(0, memoryview(bytearray(9)))
    assert sum(pauses[:4]) < 3.1 < 7 < sum(pauses[5:9])


def test_https_to_a_server_without_tls_says_what_to_do():
    def answer_in_plain_text():
        with listener.accept()[0] as connection:
            connection.recv(1 << 16)
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer_in_plain_text, daemon=True).start()
        with pytest.raises(ConnectionError, match="write http://"):
            open_reader(Link(f"https://127.0.0.1:{listener.getsockname()[1]}", {}, Limits()))


def test_a_body_that_breaks_often_but_gets_on_is_read(store, site):
    site.fault = lambda request, answer: replace(answer(request), cut_at=300_000)
    assert store.read("blob", size=5 * MIB).tobytes() == PAYLOAD[: 5 * MIB]


class Ticketed(Resource):
    def __init__(self, site, **more):
        self.url, self.more, self.tickets = f"{site.url}/blob", more, itertools.count()

    def target(self):
        return Target(f"{self.url}?{next(self.tickets)}", **self.more)


def test_a_target_is_renewed_amid_a_transfer(store, site, monkeypatch):
    monkeypatch.setattr(curl, "_LEAST_GOOD_SECONDS", 0)
    site.fault = lambda request, answer: (time.sleep(0.11), answer(request))[1]
    resource = Ticketed(site, good_for_seconds=0.1)
    monkeypatch.setattr(store.engine.service.inner, "resource", lambda key: resource)
    one_by_one = store.variant(tuning=store.settings.tuning._replace(threads=1))
    assert one_by_one.read("blob").tobytes() == PAYLOAD
    assert len({request.target for request in site.requests}) == len(site.requests) == 4


def test_without_an_etag_the_first_answer_fixes_it(store, site, tmp_path):
    reader, out = HttpReader(Ticketed(site), Validators(len(PAYLOAD), None)), bytearray(9)
    reader.read(MIB, memoryview(out))
    assert out == PAYLOAD[MIB:][:9]
    (tmp_path / "blob").write_bytes(PAYLOAD[::-1])
    with pytest.raises(gs.Changed):
        reader.read(MIB, memoryview(out))


def test_a_header_stays_one_header(site):
    with pytest.raises(ValueError, match="characters"):
        request_once(Ticketed(site, headers={"a": "b\r\nc: d"}))
    assert not site.requests


def test_a_redirect_can_be_had_unfollowed(site):
    site.fault = lambda request, answer: Response(302, {"Location": "/x", "Content-Length": 9})
    response = request_once(Link(site.url, {}, Limits()), redirects=False)
    assert (response.status, response.headers["location"]) == (302, "/x")
    assert [request.method for request in site.requests] == ["HEAD"]


def test_connections_spread_over_a_names_addresses(monkeypatch):
    class Second(servers.Server):
        def server_bind(self):
            self.server_address = "127.0.0.2", first.server_port
            super().server_bind()

    def meet(request):
        together.wait(20)
        return Response(200, {}, b"x")

    together, found = threading.Barrier(8), [(0, 0, 0, "", (f"127.0.0.{n}", 0)) for n in (1, 2)]
    monkeypatch.setattr(socket, "getfqdn", str)
    with servers.Server(meet) as first, Second(meet) as second:
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(curl, "_needs_no_lookup", lambda name: False)
        monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **options: found)
        gs.Store(f"http://two.localhost:{first.server_port}", device="cpu").read_many(["a"] * 8)
    assert len(first.requests) == len(second.requests) == 4


def test_few_descriptors_are_enough_and_an_exit_amid_a_body_is_clean(store, site):
    code = """
        import resource, sys, gds_store
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        once = gds_store.layers.Retry(attempts=1)
        store = gds_store.Store(sys.argv[1], device="cpu", layers=[once])
        print(len(store.read_ranges("blob", range(0, 7 << 20, 140_000), 1)))
        coming = store.engine.service.open_or_read("blob", 0, None, 0)
    """
    site.fault = lambda request, answer: (time.sleep(0.02), answer(request))[1]
    assert python(code, site.url) == "53"


def test_a_program_that_has_used_most_of_its_descriptors_still_reads(store, site):
    code = """
        import os, resource, sys, gds_store
        store = gds_store.Store(sys.argv[1], device="cpu")
        store.read_many(["blob"]), store.read_ranges("blob", [0, 1 << 20], 1)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        while os.dup(0) < 1000:
            pass
        print(len(store.read_ranges("blob", [*range(0, 7 << 20, 140_000)], 1)))
    """
    site.fault = lambda request, answer: (time.sleep(0.05), answer(request))[1]
    assert python(code, site.url) == "53"


def test_signatures_are_botocores():
    auth, requests = optional("botocore.auth"), optional("botocore.awsrequest")
    credentials = optional("botocore.credentials")
    rng, now = random.Random(0), datetime(2026, 3, 4, 5, 6, 7, tzinfo=UTC)

    def text(letters=string.punctuation + "aZ0 é"):
        return "".join(rng.choices(letters, k=rng.randrange(6)))

    for _ in range(200):
        query = "&".join(
            f"{n}={quote(text(), safe='')}" for n in rng.sample("ba_A", rng.randrange(3))
        )
        host = rng.choice(["https://b.example", "https://b.example:444", "http://[::1]:9000"])
        url = f"{host}/{quote(text())}{'?' * bool(query)}{query}"
        headers = {"x-amz-meta-a": text("a  b"), "if-none-match": "*"} if rng.random() < 0.5 else {}
        keys = Keys(
            "id", text() + "s", rng.choice([None, "token"]), "eu-1", rng.choice(["s3", "x"])
        )
        method, (_, netloc, path, _, _) = rng.choice(["GET", "PUT"]), urlsplit(url)
        headers["host"] = netloc
        ours = sigv4.sign(method, path, query, headers, keys, now.timestamp())

        sent = {
            name: value for name, value in ours.items() if name not in ("authorization", "host")
        }
        theirs = requests.AWSRequest(method, url, sent)
        theirs.context["timestamp"] = ours["x-amz-date"]
        signer = auth.S3SigV4Auth(credentials.Credentials(*keys[:3]), keys.service, keys.region)
        to_sign = signer.string_to_sign(theirs, signer.canonical_request(theirs))
        assert ours["authorization"].endswith(f"Signature={signer.signature(to_sign, theirs)}"), url
        assert ours["x-amz-date"] == "20260304T050607Z"


@pytest.fixture
def bucket(site, tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "blob").write_bytes(PAYLOAD)
    login = {"access_key_id": "id", "secret_access_key": "dummy", "region": "eu-1"}
    return gs.Store("s3://b", options={"endpoint": site.url, **login}, device="cpu")


def test_a_read_into_from_a_bucket_starts_all_its_requests_at_once(bucket, site):
    together = threading.Barrier(3)
    site.fault = lambda request, answer: (together.wait(20), answer(request))[1]
    bucket.read_into("blob", out := bytearray(5 * MIB), offset=MIB)
    assert (out, len(site.requests)) == (PAYLOAD[MIB : 6 * MIB], 3)


def test_such_a_read_leaves_its_memory_alone_if_the_object_is_too_short(bucket):
    with pytest.raises(gs.OutOfRange):
        bucket.read_into("blob", out := bytearray(12 * MIB))
    assert not any(out)


def test_such_a_read_never_mixes_versions(bucket, site):
    turns = itertools.count()

    def old_at_first(request, answer):
        response = answer(request)
        old = {"headers": response.headers | {"ETag": '"old"'}, "body": bytes(len(response.body))}
        return response if next(turns) else replace(response, **old)

    site.fault = old_at_first
    bucket.read_into("blob", out := bytearray(len(PAYLOAD)))
    assert out == PAYLOAD


def test_many_objects_for_a_gpu_wait_on_the_host_within_staging_bytes(site, tmp_path, cupy):
    (tmp_path / "f").write_bytes(PAYLOAD[:MIB])
    held = []

    class Watched(HttpService):
        def read_short(self, *arguments):
            found = super().read_short(*arguments)
            held.append(sum(len(data) for data in found if data is not None))
            return found

    store = gs.Store(Watched(site.url, {}), device="cuda", staging_bytes=8 * MIB)
    assert {array.tobytes() for array in store.read_many(["f"] * 12)} == {PAYLOAD[:MIB]}
    assert max(held) <= 8 * MIB
