"""`MultipartWriter`, under a service with the least protocol that there can be."""

import base64
import itertools
import random
import threading
import time

import numpy as np
import pytest

import gds_store as gs
from gds_store.services import retry
from gds_store.services.http import upload
from gds_store.services.http.link import Link
from gds_store.services.http.service import HttpService
from tests import servers
from tests.servers import Response
from tests.support import noise, optional

PART = 64 << 10
PAYLOAD = noise(10 * PART + 5)


class Writer(upload.MultipartWriter):
    def __init__(self, service, nbytes):
        super().__init__(nbytes)
        self.service = service

    def whole(self, crc32c):
        return self.part(0, crc32c)

    def part(self, number, crc32c):
        return Link(f"{self.service.url}/{number}", {"crc": crc32c}, self.service.limits)

    def begin(self):
        self.service.calls.append("begin")

    def complete(self, parts):
        self.service.calls.append([(part.number, part.etag) for part in parts])

    def abort(self):
        self.service.calls.append("abort")


class Bucket(HttpService):
    def __init__(self, url):
        super().__init__(url, {})
        self.url, self.calls = url, []

    def writer(self, key, *, if_not_exists, durable, nbytes):
        return Writer(self, nbytes)


@pytest.fixture
def site(monkeypatch):
    crc32c = optional("google_crc32c").value
    monkeypatch.setattr(retry, "_FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(upload, "part_bytes", lambda number, object_bytes: PART)

    def keep(request):
        if base64.b64decode(request.headers["crc"]) != crc32c(request.body).to_bytes(4, "big"):
            return Response(400)
        site.parts[number := int(request.target[1:])] = request.body
        return Response(200, {"ETag": f"e{number}"})

    with servers.Server(keep) as site:
        site.parts, site.bucket = {}, Bucket(site.url)
        yield site


def assert_stored(site, payload):
    numbers = range(1, -(-len(payload) // PART) + 1) if len(payload) > PART else [0]
    assert [site.parts[n] for n in numbers] == [
        payload[max(n - 1, 0) * PART :][:PART] for n in numbers
    ]
    completion = ["begin", [(n, f"e{n}") for n in numbers]]
    assert site.bucket.calls == (completion if len(payload) > PART else [])


@pytest.fixture(params=["numpy", "cupy"])
def array_of(request):
    xp = np if request.param == "numpy" else request.getfixturevalue("cupy")
    return lambda data: xp.array(np.frombuffer(data, "u1"))


@pytest.mark.parametrize("size", [0, 1, PART, PART + 1, 2 * PART, len(PAYLOAD)])
def test_one_write(site, array_of, size):
    cuts = itertools.pairwise([0, size // 3, size // 2, size])
    gs.Store(site.bucket).write("k", [array_of(PAYLOAD[first:end]) for first, end in cuts])
    assert_stored(site, PAYLOAD[:size])


@pytest.mark.parametrize("seed", range(4))
def test_writes_of_any_sizes_whose_memory_is_reused(site, array_of, seed, monkeypatch):
    monkeypatch.setattr(Writer, "_backlog_bytes", lambda self: 3 * PART)
    rng, at = random.Random(seed), 0
    with gs.Store(site.bucket).open("k", "wb") as file:
        while at < len(PAYLOAD):
            file.write(array := array_of(PAYLOAD[at:][: rng.choice([1, PART, 70_001, 4 * PART])]))
            at += len(array)
            array.fill(0)
    assert_stored(site, PAYLOAD)


def test_parts_fly_across_writes_in_bounded_memory(site, monkeypatch):
    monkeypatch.setattr(Writer, "_backlog_bytes", lambda self: 4 * PART)
    release, writer, written = threading.Event(), Writer(site.bucket, None), []
    site.fault = lambda request, answer: release.wait(20) and answer(request)

    def write():
        for at in range(0, len(PAYLOAD), PART):
            written.append(writer.write(memoryview(PAYLOAD[at:][:PART])))
        writer.commit()

    (thread := threading.Thread(target=write)).start()
    while len(site.requests) < 4:
        time.sleep(0.005)
    time.sleep(0.05)
    assert len(written) == len(site.requests) == 4
    release.set()
    thread.join()
    writer.close()
    assert_stored(site, PAYLOAD)


@pytest.mark.parametrize("failure", [Response(503), Response(200), None])
def test_a_part_that_fails_is_sent_again(site, array_of, failure):
    turns = itertools.count()
    site.fault = lambda request, answer: failure if next(turns) in (2, 5) else answer(request)
    gs.Store(site.bucket).write("k", array_of(PAYLOAD))
    assert_stored(site, PAYLOAD)
    assert len(site.requests) == 11 + 2


def test_a_refusal_aborts_without_waiting_for_the_other_parts(site):
    site.fault = lambda request, answer: (
        Response(403) if request.target == "/3" else site.stall(request, answer)
    )
    with pytest.raises(gs.PermissionDenied):
        gs.Store(site.bucket).write("k", PAYLOAD)
    assert site.bucket.calls == ["begin", "abort"]


def test_nothing_is_committed_after_a_failed_write(site):
    site.fault = lambda request, answer: Response(403)
    with pytest.raises(gs.PermissionDenied):
        (writer := Writer(site.bucket, len(PAYLOAD))).write(memoryview(PAYLOAD))
    with pytest.raises(gs.StoreError, match="earlier write"):
        writer.commit()


def test_ten_thousand_parts_hold_the_largest_object():
    unsized = [upload.part_bytes(number, None) for number in range(1, upload.MOST_PARTS + 1)]
    assert len(set(unsized[:5000])) == 1
    assert max(unsized) <= 5 << 30
    assert sum(unsized) >= 5 << 40
    assert upload.part_bytes(1, 5 << 40) * upload.MOST_PARTS >= 5 << 40
    with pytest.raises(gs.Unsupported, match="10000 parts"):
        Writer(None, 1 << 46)
