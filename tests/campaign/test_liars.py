"""One answer of a server disagrees with the others. The read is exact, or an error."""

import random
from dataclasses import replace

import pytest

import gds_store as gs
from tests import servers
from tests.support import MIB, noise

SIZE = 5 * MIB
PAYLOAD = noise(SIZE)


def told(response, **headers):
    changes = {name.replace("_", "-"): value for name, value in headers.items()}
    lowered = {name.lower() for name in changes}
    kept = {name: value for name, value in response.headers.items() if name.lower() not in lowered}
    return replace(response, headers=kept | changes)


def with_body(response, body, **headers):
    return replace(told(response, Content_Length=len(body), **headers), body=body)


def ranged(response, first, end, size=SIZE):
    range_ = f"bytes {first}-{end - 1}/{size}"
    return replace(with_body(response, PAYLOAD[first:end], Content_Range=range_), status=206)


# Each gets the true answer, and the range that was asked for.
LIES = [
    lambda r, first, end: replace(r, status=200),
    lambda r, first, end: replace(told(r, Content_Range=None), status=200),
    lambda r, first, end: replace(with_body(r, PAYLOAD, Content_Range=None), status=200),
    lambda r, first, end: ranged(r, first + 1, min(end + 1, SIZE)),
    lambda r, first, end: ranged(r, first // 2, end),
    lambda r, first, end: ranged(r, first, (first + end + 1) // 2),
    lambda r, first, end: ranged(r, first, end, end),
    lambda r, first, end: ranged(r, first, end, SIZE + 1),
    lambda r, first, end: with_body(r, r.body[1:]),
    lambda r, first, end: with_body(r, r.body + b"!"),
    lambda r, first, end: replace(r, cut_at=len(r.body) // 2),
    lambda r, first, end: with_body(r, bytes(len(r.body)), ETag='"other"'),
    lambda r, first, end: servers.chunked(replace(r, body=b"!" + r.body)),
    lambda r, first, end: replace(with_body(r, b"", Content_Range=None), status=204),
    lambda r, first, end: replace(with_body(r, b"", Content_Range="bytes */7"), status=416),
]


@pytest.mark.parametrize("service", ["http", "s3"])
def test_a_lie_never_passes_for_the_object(request, tmp_path, service, long, seed, tally):
    rng, url, options = random.Random(seed), None, None
    if service == "s3":
        (bucket := request.getfixturevalue("s3")).put("blob", PAYLOAD)
        answer = servers.forward(bucket.server.endpoint)
    else:
        (tmp_path / "blob").write_bytes(PAYLOAD)
        answer = servers.files(tmp_path)
    with servers.Server(answer) as server:
        url = server.url
        if service == "s3":
            url, options = bucket.url, bucket.options | {"endpoint": server.url}
        store = gs.Store(url, options=options, device="cpu", layers=[gs.layers.Retry(attempts=1)])
        told_lies = 0
        for lie in LIES * (30 if long else 2):
            turns = [None] * 9 + [lie] + [None] * rng.randrange(3)

            def fault(request, answer, turns=turns):
                nonlocal told_lies
                if not (request.range and (due := turns.pop())):
                    return answer(request)
                told_lies += 1
                return due(answer(request), *request.range)

            server.fault, offset = fault, rng.choice([1, MIB])
            try:
                assert store.read("blob", offset=offset).tobytes() == PAYLOAD[offset:], LIES.index(
                    lie
                )
                tally("lies of a server that did no harm")
            except gs.StoreError:
                tally("lies of a server that ended in an error")
    assert told_lies > len(LIES)
