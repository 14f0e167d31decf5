"""Answers that are lost, refusals that pass, and successes that are none."""

import asyncio
import os
import signal
import threading
import traceback
from dataclasses import replace

import pytest

import gds_store as gs
from gds_store.services import retry
from tests.servers import Response
from tests.services.s3.mock import error, kind, query, xml
from tests.support import MIB, noise

SMALL, LARGE = b"small", noise(20 * MIB)
sizes = pytest.mark.parametrize("data", [SMALL, LARGE], ids=["small", "large"])


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """Those between botocore's calls."""
    monkeypatch.setattr(retry, "_sleep", (pauses := []).append)
    return pauses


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
def test_a_write_whose_answer_is_lost_has_won(mock, data, if_not_exists):
    mock.fail("PUT" if data is SMALL else "complete", lose_the_answer)
    mock.store().write("k", data, if_not_exists=if_not_exists)
    assert (mock.objects, mock.uploads) == ({"k": data}, {})


@sizes
def test_a_rival_with_the_same_bytes_is_still_a_rival(mock, data):
    def lose_to_a_rival(request, answer):
        mock.objects["k"] = data

    mock.fail("PUT" if data is SMALL else "complete", lose_to_a_rival)
    with pytest.raises(gs.AlreadyExists):
        mock.store().write("k", data, if_not_exists=True)
    assert not mock.uploads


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


def test_an_error_shows_no_token(mock):
    quoting = Response(400, {}, xml("Error", Code="Odd", Message="dummy-token?").encode())
    mock.fault = lambda request, answer: quoting
    store = mock.store(session_token="dummy-" + "token")
    for verb in (store.read, store.list, lambda path: store.write(path, b"")):
        with pytest.raises(gs.StoreError, match="Odd") as caught:
            verb("k")
        assert "dummy-token" not in "".join(traceback.format_exception(caught.value))
