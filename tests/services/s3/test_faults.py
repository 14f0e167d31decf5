"""Answers that are lost, refusals that pass, and successes that are none."""

import asyncio
import os
import signal
import threading
import traceback
from dataclasses import replace

import numpy as np
import pytest

import gds_store as gs
from gds_store.services import retry, urls
from gds_store.services.s3.conditions import PROBE
from tests.servers import Response
from tests.services.s3.mock import LOGIN, error, kind, query, xml
from tests.support import MIB, noise

SMALL, LARGE = b"small", noise(20 * MIB)
sizes = pytest.mark.parametrize("data", [SMALL, LARGE], ids=["small", "large"])


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """Those between botocore's calls."""
    monkeypatch.setattr(retry, "_sleep", (pauses := []).append)
    return pauses


@pytest.fixture
def tried(mock):
    """The trial of the server's conditions is over, so a fault meets the write itself."""
    mock.store().write("first", b"", if_not_exists=True)
    mock.objects.clear()


def lose_the_answer(request, answer):
    answer(request)


@pytest.mark.parametrize(
    ("what", "data"),
    [("PUT", SMALL), ("begin", LARGE), ("part", LARGE), ("complete", LARGE)],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize(
    "response",
    [error(200, "InternalError", {"ETag": '"1"'}), Response(200, {}, b"<html></html>")],
    ids=["error", "page"],
)
def test_a_success_that_is_none_is_tried_again_or_raised(mock, what, data, response):
    mock.fail(what, lambda request, answer: response)
    with pytest.raises(ConnectionError):
        mock.store(attempts=1).write("k", data)
    assert mock.objects == mock.uploads == {}
    mock.fail(what, lambda request, answer: response)
    mock.store().write("k", data)
    assert mock.objects == {"k": data}


@sizes
def test_a_bit_that_flips_on_its_way_is_sent_again(mock, data):
    def flip(request, answer):
        return answer(replace(request, body=bytes([request.body[0] ^ 1]) + request.body[1:]))

    mock.fail("PUT" if data is SMALL else "part", flip)
    mock.store().write("k", data)
    assert mock.objects == {"k": data}


def test_a_server_that_reports_another_checksum_has_failed(mock):
    mock.fault = lambda r, answer: Response(200, {"ETag": "1", "x-amz-checksum-crc32c": "AAAAAA=="})
    with pytest.raises(gs.StoreError, match="other bytes"):
        mock.store(attempts=1).write("k", SMALL)


@sizes
@pytest.mark.parametrize("if_not_exists", [True, False])
def test_a_write_whose_answer_is_lost_has_won(mock, tried, data, if_not_exists):
    mock.fail("PUT" if data is SMALL else "complete", lose_the_answer)
    mock.store().write("k", data, if_not_exists=if_not_exists)
    assert (mock.objects, mock.uploads) == ({"k": data}, {})


@sizes
def test_a_rival_with_the_same_bytes_is_still_a_rival(mock, tried, data):
    def lose_to_a_rival(request, answer):
        mock.objects["k"] = data

    mock.fail("PUT" if data is SMALL else "complete", lose_to_a_rival)
    with pytest.raises(gs.AlreadyExists):
        mock.store().write("k", data, if_not_exists=True)
    assert not mock.uploads


def test_an_upload_that_ends_in_a_conflict_has_lost_to_its_rival(mock):
    def conflict(request, answer):
        mock.objects["k"] = SMALL
        mock.uploads.clear()
        return error(409, "ConditionalRequestConflict")

    mock.fail("complete", conflict)
    with pytest.raises(gs.AlreadyExists):
        mock.store().write("k", LARGE, if_not_exists=True)


def test_a_server_that_ignores_conditions_is_found_out_before_it_loses_an_object(mock):
    def ignore(request, answer):
        request.headers.pop("if-none-match", None)
        return answer(request)

    mock.fault = ignore
    for _ in range(2):
        mock.requests.clear()
        with pytest.raises(gs.Unsupported, match="ignores the condition"):
            mock.store().write("d/k", SMALL, if_not_exists=True)
    assert (mock.objects, mock.kinds()) == ({}, ["HEAD"])


def test_conditions_are_tried_once_and_never_at_aws(mock):
    for key in ("a", "b"):
        mock.requests.clear()
        mock.store().write(key, SMALL, if_not_exists=True)
    assert (list(mock.objects), mock.kinds()) == (["a", "b"], ["HEAD", "PUT"])
    assert urls.open_service("s3://bucket", LOGIN)._bucket.honours_conditions


@pytest.mark.parametrize("lacking", ["other names", "deleting"])
def test_narrow_rights_do_for_an_exclusive_write(mock, lacking):
    def refuse(request, answer):
        is_denied = (
            PROBE in request.target if lacking == "other names" else request.method == "DELETE"
        )
        return error(403, "AccessDenied") if is_denied else answer(request)

    mock.fault = refuse
    for attempts in (1, 2):  # Each has a client of its own, as another process would.
        mock.store(attempts=attempts).write(f"k{attempts}", SMALL, if_not_exists=True)
    assert mock.objects.keys() - {PROBE} == {"k1", "k2"}


def test_a_folder_is_found_under_a_policy_for_what_it_holds(mock):
    mock.objects["d/k"] = SMALL
    mock.fault = lambda r, answer: Response(403) if r.method == "HEAD" else answer(r)
    assert mock.store().stat("d").is_dir
    with pytest.raises(gs.PermissionDenied, match=r"'bucket' at 127\.0\.0\.1"):
        mock.store().stat("other")


def test_a_server_that_takes_no_checksum_is_told_of_the_setting(mock):
    told = xml("Error", Code="NotImplemented", Message="Header 'x-amz-checksum-crc32c' is unknown")
    mock.fault = lambda request, answer: Response(501, {}, told.encode())
    with pytest.raises(gs.StoreError, match="when_required"):
        mock.store().write("k", SMALL)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, gs.PermissionDenied])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_no_byte_arrives_after_a_read_has_raised(mock, request, failure, device):
    arrays = request.getfixturevalue("cupy") if device == "cuda" else np
    out, first = arrays.zeros(len(LARGE), "u1"), iter([True])
    arrived, raised = threading.Event(), threading.Event()

    def answer_late(request, answer):
        if request.range[0] == 0:
            return answer(request)
        if next(first, False):
            arrived.wait(5)
            if failure is gs.PermissionDenied:
                return error(403, "AccessDenied")
            os.kill(os.getpid(), signal.SIGINT)
        arrived.set()
        raised.wait(5)
        return answer(request)

    mock.objects["k"], mock.fault = LARGE, answer_late
    with pytest.raises(failure):
        mock.store().read_into("k", out)
    out[:] = 0
    raised.set()
    assert mock.store().read_bytes("k") == LARGE  # The engine has gone on meanwhile.
    assert arrived.is_set()
    assert not out.any()


def test_ctrl_c_does_not_wait_for_a_control_call(mock):
    def interrupt(request, answer):
        os.kill(os.getpid(), signal.SIGINT)
        answered.append(raised.wait(5))
        return answer(request)

    raised, answered = threading.Event(), []
    mock.fail("HEAD", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mock.store().stat("k")
    assert not answered
    raised.set()


def test_an_upload_that_someone_aborted_is_no_success(mock):
    mock.objects["k"] = b"old"
    mock.fail("complete", lambda request, answer: mock.uploads.clear() or answer(request))
    with pytest.raises(gs.StoreError, match="NoSuchUpload"):
        mock.store().write("k", LARGE)


@pytest.mark.parametrize("during", ["begin", "part"])
def test_ctrl_c_aborts_an_upload(mock, during):
    interrupted = threading.Event()

    def interrupt(request, answer):
        os.kill(os.getpid(), signal.SIGINT)
        interrupted.wait(0.2)
        return answer(request)

    mock.fail(during, interrupt)
    with pytest.raises(KeyboardInterrupt):
        mock.store().write("k", LARGE)
    interrupted.set()
    assert "abort" in mock.kinds()
    assert mock.objects == mock.uploads == {}


def test_a_cancelled_write_is_aborted(mock):
    async def cancel_at_a_part():
        task, loop = asyncio.current_task(), asyncio.get_running_loop()

        def cancel(request, answer):
            loop.call_soon_threadsafe(task.cancel)
            mock.stall(request, answer)

        mock.fail("part", cancel)
        await mock.store().aio.write("k", LARGE)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel_at_a_part())
    assert mock.objects == mock.uploads == {}


def test_an_abort_that_fails_is_logged_and_hides_no_error(mock, caplog):
    mock.fault = lambda r, answer: answer(r) if kind(r) == "begin" else error(403, "AccessDenied")
    with pytest.raises(gs.PermissionDenied):
        mock.store().write("k", LARGE)
    assert "the parts of 'k' stay in the bucket" in caplog.text


def test_an_object_that_shrinks_has_changed_even_if_no_size_is_told(mock):
    mock.objects["k"] = LARGE
    with mock.store().open("k") as file:
        mock.fault = lambda request, answer: error(416, "InvalidRange")
        with pytest.raises(gs.Changed):
            file.read_ranges([10 * MIB], 5)


def test_a_listing_outlasts_some_seconds_of_slow_down(mock, pauses):
    mock.objects["k"] = SMALL
    mock.fault = lambda r, answer: error(503, "SlowDown") if sum(pauses) < 6 else answer(r)
    assert [entry.path for entry in mock.store().list()] == ["k"]


def test_a_later_page_of_a_listing_is_tried_again(mock):
    def page(key, **more):
        fields = {"Name": "b", "Contents": f"<Key>{key}</Key><Size>1</Size>"} | more
        return Response(200, {}, xml("ListBucketResult", **fields).encode())

    first = page("a", IsTruncated="true", NextContinuationToken="next")
    answers = [first, error(200, "InternalError"), page("b"), first, first]
    mock.fault = lambda request, answer: answers.pop(0)
    assert [entry.path for entry in mock.store().list()] == ["a", "b"]
    assert query(mock.requests[-1])["continuation-token"] == "next"
    with pytest.raises(gs.StoreError, match="no way to go on"):
        list(mock.store().list())


@pytest.mark.parametrize(("code", "kept"), [("AccessDenied", True), ("InternalError", False)])
def test_each_key_of_a_deleted_batch_is_checked(mock, code, kept):
    mock.objects["d/a"] = SMALL
    body = f"<DeleteResult>{xml('Error', Key='d/a', Code=code)}</DeleteResult>".encode()
    mock.fail("delete", lambda request, answer: Response(200, {}, body))
    if kept:
        with pytest.raises(gs.PermissionDenied, match="d/a"):
            mock.store().delete("d", recursive=True)
    else:
        mock.store().delete("d", recursive=True)
    assert bool(mock.objects) == kept


def test_a_large_folder_is_deleted_in_batches(mock):
    mock.objects |= dict.fromkeys(["d", "dd", "d/", *(f"d/{n}" for n in range(1500))], b"")
    mock.store().delete("d", recursive=True)
    assert list(mock.objects) == ["dd"]
    assert len(mock.requests) <= 6
    sums = {
        name for r in mock.requests for name in r.headers if "checksum" in name or "md5" in name
    }
    assert sums == {"content-md5"}


def test_a_chunk_that_zarr_misses_costs_no_listing(mock):
    from gds_store.adapters.zarr import GdsStore

    zarr_store = GdsStore(store := mock.store())
    assert (asyncio.run(zarr_store.get("c/0")), mock.kinds()) == (None, ["GET"])
    mock.objects["c/0"] = SMALL
    with pytest.raises(gs.IsADirectory):
        store.read("c")


def test_an_error_shows_no_token(mock):
    quoting = Response(400, {}, xml("Error", Code="Odd", Message="dummy-token?").encode())
    mock.fault = lambda request, answer: quoting
    store = mock.store(session_token="dummy-" + "token")
    for verb in (store.read, store.list, lambda path: store.write(path, b"")):
        with pytest.raises(gs.StoreError, match="Odd") as caught:
            verb("k")
        assert "dummy-token" not in "".join(traceback.format_exception(caught.value))
