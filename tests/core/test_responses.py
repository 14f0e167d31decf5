from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from gds_store import core
from gds_store.services.http import curl
from tests.servers import Response, Server
from tests.support import MIB, noise

PAYLOAD = noise(2 * MIB + 1)


@pytest.mark.parametrize("step", [1000, 300_000, len(PAYLOAD)])
def test_a_body_is_taken_in_steps_of_any_size_on_many_threads(step):
    def fetch(_):
        out = memoryview(bytearray(len(PAYLOAD)))
        with closing(curl.get(site.url, {"Accept": "a/b"}, 30)) as response:
            for at in range(0, len(out), step):
                response.read(out[at : at + step])
            return response.status, b"ETag: 7\r\n" in response.header_lines, out == PAYLOAD

    with Server(lambda _: Response(206, {"ETag": 7}, PAYLOAD)) as site, ThreadPoolExecutor(4) as p:
        assert set(p.map(fetch, range(8))) == {(206, True, True)}
    assert {request.headers["accept"] for request in site.requests} == {"a/b"}


@pytest.mark.parametrize("cut_at", [1, MIB])
def test_a_body_that_ends_early_is_an_error_and_stays_one(cut_at):
    with Server(lambda _: Response(200, {}, PAYLOAD, cut_at)) as site:
        response = curl.get(site.url, {}, 30)
        for nbytes in (len(PAYLOAD) + 1, 1):
            with pytest.raises(core.CurlError):
                response.read(memoryview(bytearray(nbytes)))


def test_a_short_count_is_the_true_end():
    with Server(lambda _: Response(200, {}, b"here")) as site:
        response, out = curl.get(site.url, {}, 30), memoryview(bytearray(9))
        assert (response.read(out), response.read(out[4:]), out[:4]) == (4, 0, b"here")
