"""The remote engine, between a loopback server and the memory of the host or of a GPU."""

import itertools
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

import gds_store as gs
from gds_store import core
from gds_store.ranges import Ranges
from gds_store.services.hooks import MISSING
from gds_store.services.http import curl
from gds_store.services.http.body import Body
from gds_store.services.http.exchange import read_short
from gds_store.services.http.link import Link
from gds_store.services.http.resource import Limits, Target
from gds_store.services.http.responses import Validators
from gds_store.transfer.clusters import cluster
from tests import servers
from tests.core import places
from tests.servers import Response
from tests.support import MIB, noise, optional

PAYLOAD = noise(3 * MIB + 1)
STAGING = 16 * MIB


def answer(request):
    if not request.range:
        return Response(200, {"ETag": '"1"'}, PAYLOAD)
    first, end = request.range[0], min(request.range[1], len(PAYLOAD))
    told = {"ETag": '"1"', "Content-Range": f"bytes {first}-{end - 1}/{len(PAYLOAD)}"}
    return Response(206, told, PAYLOAD[first:end])


@pytest.fixture
def site():
    with servers.Server(answer) as server:
        yield server


def new_job(most_in_flight=0):
    return closing(core.Job(curl.library(), 3, most_in_flight, 30))


def target_of(site, method="GET"):
    return curl.prepare(Target(site.url), method, 0, curl.environment(), False)


def start_fetch(job, site, memory, ranges, piece_bytes=MIB // 4, view_count=1):
    """Returns the views that will be filled."""
    wanted = Ranges.of(places.packed_parts(ranges))
    parts, bounds, _ = cluster(wanted, 4096, piece_bytes)
    cuts = [wanted.nbytes * n // view_count for n in range(view_count + 1)]
    views = [memory.empty(end - first, skew=1) for first, end in itertools.pairwise(cuts)]
    version = Validators(len(PAYLOAD), '"1"')
    job.fetch(target_of(site), version, False, views, memory.ring, STAGING, parts, bounds)
    return views


def finish(job, site):
    """Sends again whatever fails, and returns those reports."""
    failed = []
    while job.unfinished:
        for report in job.wait(30, 0):
            failed.append(report)
            job.repeat(report.request, target_of(site))
    return failed


def expected(ranges):
    return b"".join(PAYLOAD[offset:][:nbytes] for offset, nbytes in ranges)


def test_any_ranges_land_in_any_views_from_many_threads(site, memory):
    def fetch(seed):
        rng = random.Random(seed)
        sizes = [rng.choice([1, 100, 5000, 700_000]) for _ in range(12)]
        near = rng.choice([8000, 2 * MIB])  # so that they overlap, or lie apart
        ranges = [(rng.randrange(near), nbytes) for nbytes in sizes]
        with new_job() as job:
            views = start_fetch(job, site, memory, ranges, view_count=rng.choice([1, 7]))
            assert not finish(job, site)
        return memory.to_bytes(views) == expected(ranges)

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(fetch, range(6)))


def once(fault):
    turns = itertools.count()
    return lambda request, answer: answer(request) if next(turns) else fault(answer(request))


def test_a_broken_body_goes_on_where_it_was(site, memory):
    site.fault = once(lambda response: replace(response, cut_at=70_000))
    with new_job() as job:
        views = start_fetch(job, site, memory, [(5, 200_000)])
        (report,) = finish(job, site)
    assert (report.fault, report.progress) == (core.Fault.CURL, 70_000)
    assert [request.range for request in site.requests] == [(5, 200_005), (70_005, 200_005)]
    assert memory.to_bytes(views) == expected([(5, 200_000)])


@pytest.mark.parametrize(
    ("change", "fault"), [(lambda b: b[1:], "TOO_SHORT"), (lambda b: b"!" + b, "TOO_LONG")]
)
def test_chunks_count_only_if_their_sum_is_right(site, memory, change, fault):
    site.fault = once(lambda r: servers.chunked(replace(r, body=change(r.body))))
    with new_job() as job:
        views = start_fetch(job, site, memory, [(5, 200_000)])
        (report,) = finish(job, site)
    assert (report.fault.name, report.progress) == (fault, 0)
    assert memory.to_bytes(views) == expected([(5, 200_000)])


@pytest.mark.parametrize(
    ("headers", "fault"),
    [
        ({"ETag": '"2"'}, "REPLACED"),
        ({"ETag": None}, "REPLACED"),
        ({"Content-Range": "bytes 0-9/99"}, "OTHER_SIZE"),
        ({"Content-Range": f"bytes 1-10/{len(PAYLOAD)}"}, "OTHER_RANGE"),
        ({"Content-Range": "bytes 0-9/"}, "SENSELESS_RANGE"),
        ({"Content-Range": f"bytes 0-{2**64 + 9}/*"}, "SENSELESS_RANGE"),
        ({"Content-Range": None}, "SENSELESS_RANGE"),
    ],
)
def test_no_byte_of_a_wrong_answer_is_written(site, headers, fault):
    site.fault = once(lambda response: replace(response, headers=response.headers | headers))
    with new_job() as job:
        (view,) = start_fetch(job, site, places.Host(), [(0, 10)])
        (report,) = job.wait(30, 0)
    assert (report.fault.name, bytes(view)) == (fault, b"\xee" * 10)


@pytest.mark.parametrize("stalls", ["before the answer", "amid the body"])
def test_a_late_request_gets_a_second_and_the_loser_never_writes(site, memory, stalls):
    turns, release = itertools.count(), threading.Event()

    def far(request, answer):
        response = answer(request)
        if next(turns) != 3:
            time.sleep(0.03)
        elif stalls == "amid the body":  # The server waits for a next request, and sends no more.
            told = response.headers | {"Content-Length": len(response.body)}
            return replace(response, headers=told, body=response.body[:1000])
        else:
            release.wait(20)
            return replace(response, body=bytes(len(response.body)))
        return response

    site.fault = far
    with new_job() as job:
        views = start_fetch(job, site, memory, [(0, 60 * 8192)], piece_bytes=8192)
        assert not finish(job, site)
        assert 61 <= len(site.requests) <= 66
        release.set()
        time.sleep(0.02)
    assert memory.to_bytes(views) == PAYLOAD[: 60 * 8192]


@pytest.mark.parametrize("bound", [2, 0])
def test_requests_are_in_flight_together_up_to_the_bound(site, bound):
    together, inside, most = threading.Barrier(bound or 40), [], []

    def meet(request, answer):
        inside.append(1)
        most.append(len(inside))
        together.wait(20)
        inside.pop()
        return answer(request)

    site.fault = meet
    with new_job(bound) as job:
        start_fetch(job, site, places.Host(), [(0, 40 * 4096)], piece_bytes=4096)
        assert not finish(job, site)
    assert max(most) == (bound or 40)


def test_nothing_is_written_after_close(site, memory):
    for pause in (0, 0.002, 0.01):
        with new_job() as job:
            views = start_fetch(job, site, memory, [(0, len(PAYLOAD))])
            time.sleep(pause)
        then = memory.to_bytes(views)
        time.sleep(0.02)
        assert memory.to_bytes(views) == then


def test_no_request_starts_with_a_target_that_has_expired(site):
    network = core.Network(site.url, "", "", "", "", True, [])
    with new_job() as job:
        job.collect(core.Target(network, site.url, [], -1, 7), 0, 1, 1, False)
        (report,) = job.wait(30, 0)
    assert (report.fault, report.target, site.requests) == (core.Fault.EXPIRED, 7, [])


def test_a_body_is_sent_from_several_views(site, memory):
    site.fault = lambda request, answer: Response(200, {}, str(request.body == PAYLOAD).encode())
    views = [memory.of(PAYLOAD[:77], skew=3), memory.of(PAYLOAD[77:])]
    with new_job() as job:
        for _ in range(3):
            job.send(target_of(site, "PUT"), "PUT", views, memory.ring, STAGING)
        assert [report.answer.body for report in job.wait(30, 0)] == [b"True"] * 3


def test_checksums_are_googles(memory):
    crc32c = optional("google_crc32c").value
    cuts = [(0, 0), (0, 1), (3, 9), (1, 4096), (5, len(PAYLOAD))]
    bodies = [[memory.of(PAYLOAD[:a], skew=1), memory.of(PAYLOAD[a:b], skew=a)] for a, b in cuts]
    assert core.crc32c(bodies, memory.ring, STAGING, 3) == [crc32c(PAYLOAD[:b]) for _, b in cuts]


def link(site, path=""):
    return Link(site.url + path, {}, Limits(1, 30))


@pytest.mark.parametrize("step", [70_001, 3 * len(PAYLOAD)])
def test_a_long_stream_waits_for_its_reader(site, step):
    site.fault = lambda request, answer: Response(200, {}, PAYLOAD * 3)
    out = memoryview(bytearray(3 * len(PAYLOAD)))
    with Body(link(site)) as body:
        time.sleep(0.05)
        for at in range(0, len(out), step):
            body.read(at, out[at : at + step])
    assert out == PAYLOAD * 3


def test_a_stream_that_ends_early_is_an_error_and_stays_one(site):
    site.fault = lambda request, answer: Response(200, {}, PAYLOAD, cut_at=MIB)
    with Body(link(site)) as body:
        for _ in range(2):
            with pytest.raises(ConnectionError, match="broke"):
                body.read(body.position, memoryview(bytearray(2 * MIB)))


def test_short_objects_come_whole_or_not_at_all(site):
    answers = {
        "/short": Response(200, {}, b"abc"),
        "/empty": Response(200),
        "/chunks": servers.chunked(Response(200, {}, b"abcd")),
        "/long": Response(200, {}, b"abcdef"),
        "/long-chunks": servers.chunked(Response(200, {}, b"abcdef")),
        "/part": Response(206, {"Content-Range": "bytes 0-1/3"}, b"ab"),
        "/missing": Response(404),
    }
    site.fault = lambda request, answer: answers[request.target]
    found = read_short([link(site, path) for path in answers], 5, None)
    assert found.pop() is MISSING
    assert [a if a is None else a.tobytes() for a in found] == [b"abc", b"", b"abcd", *[None] * 3]


def test_a_forked_child_leaves_its_parents_requests_alone(site):
    release = threading.Event()
    site.fault = once(lambda response: release.wait(20) and response)
    with new_job() as job:
        (view,) = start_fetch(job, site, places.Host(), [(0, 1000)])
        while not site.requests:
            time.sleep(0.005)
        if not (child := os.fork()):
            try:
                with pytest.raises(gs.Unsupported, match="forked"):
                    job.wait(1, 0)
                job.close()
                os._exit(0 if read_short([link(site)], 4 * MIB, 1)[0].tobytes() == PAYLOAD else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        release.set()
        assert not finish(job, site)
    assert view == PAYLOAD[:1000]
