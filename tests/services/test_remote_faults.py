"""Reads from HTTP and from S3, through a server that misbehaves."""

import itertools
import threading
import traceback
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import gds_store as gs
from gds_store.services import retry
from gds_store.services.http import reader
from tests import servers
from tests.servers import Response
from tests.support import MIB, noise, packed

PAYLOAD = noise(300_000)


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_PAUSE_SECONDS", 0.001)


@pytest.fixture(autouse=True)
def _open_by_one_byte(monkeypatch):
    """So that the faults strike the ranges. test_engine.py has those of the first answer."""
    monkeypatch.setattr(reader, "FIRST_BYTES", 1)


@pytest.fixture
def five_pieces(set_piece_bytes):
    set_piece_bytes(16 * 4096)


@pytest.fixture(params=["http", "s3"])
def remote(request, make_setup):
    backend = make_setup(request.param, "host").backend
    backend.put("blob", PAYLOAD)
    origin = backend.url if request.param == "http" else backend.server.endpoint
    with servers.Server(servers.forward(origin)) as proxy:
        if request.param == "http":
            url, options = f"{proxy.url}/?signature=dummy-secret", {}
        else:
            url, options = backend.url, backend.options | {"endpoint": proxy.url}

        def store(**more):
            return gs.Store(url, options=options, **{"device": "cpu"} | more)

        yield SimpleNamespace(proxy=proxy, backend=backend, store=store, kind=request.param)


def on_data(fault, times=None):
    """Applies a fault to the requests for data, or to the first few."""
    seen = itertools.count()

    def choose(request, answer):
        is_data = request.method == "GET" and request.range != (0, 1)
        return (
            fault(request, answer)
            if is_data and (not times or next(seen) < times)
            else answer(request)
        )

    return choose


def data_ranges(proxy):
    return [r.range for r in proxy.requests if r.range and r.range != (0, 1)]


def with_range(request, text):
    return replace(request, headers={**request.headers, "range": text})


def shortened(request, answer):
    start, end = request.range
    return answer(with_range(request, f"bytes={start}-{min(end, start + 9000) - 1}"))


def without_range(request, answer):
    return answer(
        replace(request, headers={k: v for k, v in request.headers.items() if k != "range"})
    )


PASSING = {
    "503": lambda request, answer: Response(503),
    "hang-up": lambda request, answer: None,
    "cut": lambda request, answer: replace(answer(request), cut_at=1000),
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("fault", PASSING)
def test_a_passing_fault_costs_only_its_own_range(remote, five_pieces, request, fault, device):
    if device == "cuda":
        request.getfixturevalue("cupy")
    remote.proxy.fault = on_data(PASSING[fault], times=2)
    assert remote.store(device=device).read("blob").tobytes() == PAYLOAD
    ends = [end for _, end in data_ranges(remote.proxy)]
    assert (len(set(ends)), len(ends)) == (5, 7)


@pytest.mark.parametrize("fault", PASSING)
def test_a_lasting_fault_is_one_error_after_the_attempts(remote, fault):
    remote.proxy.fault = on_data(PASSING[fault])
    with pytest.raises(gs.StoreError) as caught:
        remote.store(layers=[gs.layers.Retry(attempts=3)]).read("blob", size=5000)
    assert isinstance(caught.value, ConnectionError)
    # libcurl takes a hang-up on a kept connection for one that was stale, and connects anew.
    expected = 3 + (fault == "hang-up")
    assert len(data_ranges(remote.proxy)) == expected
    assert "dummy-secret" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("remote", ["s3"], indirect=True)
@pytest.mark.parametrize("verb", ["write", "copy"])
def test_a_write_or_a_copy_pauses_as_the_server_asks(remote, monkeypatch, verb):
    pauses, pause_after = [], retry.pause_after
    monkeypatch.setattr(retry, "pause_after", lambda *told: pauses.append(pause_after(*told)) or 0)
    remote.proxy.fault = lambda request, answer: (
        Response(503, {"Retry-After": "7"})
        if request.method == "PUT" and len(pauses) < 2
        else answer(request)
    )
    store = remote.store()
    store.write("new", PAYLOAD) if verb == "write" else store.copy("blob", "new")
    assert [int(pause) for pause in pauses] == [7, 7]
    assert store.read_bytes("new") == PAYLOAD


@pytest.mark.parametrize("verb", ["read", "read_array"])
def test_a_failed_read_leaves_the_position_where_it_was(remote, verb):
    remote.backend.put("big", payload := noise(3 * MIB))
    with remote.store().open("big") as file:
        file.read(100)
        remote.proxy.fault = lambda request, answer: Response(403)
        with pytest.raises(gs.PermissionDenied):
            getattr(file, verb)(2 * MIB)
        remote.proxy.fault = lambda request, answer: answer(request)
        assert file.read(2 * MIB) == payload[100:][: 2 * MIB]


def test_a_refusal_is_not_retried(remote):
    remote.proxy.fault = lambda request, answer: Response(403)
    for call in (remote.store().read, remote.store().exists):
        with pytest.raises(gs.PermissionDenied, match="credentials"):
            call("blob")
    # S3 also lists the path, as a policy may deny a folder's name and allow its contents.
    assert len(remote.proxy.requests) == (3 if remote.kind == "s3" else 2)


@pytest.mark.parametrize("when", ["at once", "at the data"])
def test_a_stalled_server_cannot_hang_a_call(remote, when):
    stall = remote.proxy.stall
    remote.proxy.fault = stall if when == "at once" else on_data(stall)
    store = remote.store(
        layers=[gs.layers.Metrics(), gs.layers.Retry(attempts=2, timeout_seconds=0.5)]
    )
    with pytest.raises(TimeoutError, match="did not answer in time"):
        store.read("blob")


@pytest.mark.parametrize("fault", [shortened, without_range])
def test_a_server_that_takes_liberties_with_ranges(remote, five_pieces, fault):
    remote.proxy.fault = on_data(fault)
    try:
        assert remote.store().read("blob", offset=7).tobytes() == PAYLOAD[7:]
    except gs.StoreError:
        assert remote.kind == "s3"


def test_the_object_is_replaced_between_two_chunks(remote, five_pieces):
    def replace_after(request, answer):
        response = answer(request)
        remote.backend.put("blob", noise(len(PAYLOAD), seed=1))
        return response

    remote.proxy.fault = on_data(replace_after, times=1)
    with pytest.raises(gs.Changed):
        remote.store(threads=1).read("blob")


def test_nearby_ranges_are_merged_and_retried_one_request_at_a_time(remote):
    remote.backend.put("big", payload := noise(4 * MIB))
    offsets = np.random.default_rng(0).permutation(
        [m * MIB + n * 300 for m in range(4) for n in range(50)]
    )
    remote.proxy.fault = on_data(PASSING["503"], times=1)
    assert remote.store().read_ranges("big", offsets, 9).tobytes() == packed(payload, offsets, 9)
    asked = data_ranges(remote.proxy)
    assert (len(set(asked)), len(asked)) == (4, 5)


def test_requests_are_concurrent(remote, five_pieces):
    together = threading.Barrier(5)
    remote.proxy.fault = on_data(lambda request, answer: (together.wait(20), answer(request))[1])
    assert remote.store().read("blob").tobytes() == PAYLOAD


def test_a_dead_endpoint_is_an_error_even_to_exists(remote):
    remote.proxy.__exit__()
    with pytest.raises(ConnectionError, match="refused") as caught:
        remote.store().exists("blob")
    assert "dummy-secret" not in "".join(traceback.format_exception(caught.value))
    assert "Backtrace" not in str(caught.value)
    assert "dummy-secret" not in repr(remote.store())
