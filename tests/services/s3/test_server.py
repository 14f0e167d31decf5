"""Against a real server, which checks signatures. `make test-servers` runs this on two more."""

import traceback
from urllib.parse import urlencode

import numpy as np
import pytest

import gds_store as gs
from gds_store.services.s3 import copies
from tests.servers import Response
from tests.services.s3.mock import kind
from tests.support import MIB, noise, python

PAYLOAD = noise(25 * MIB + 1)


def kinds(proxy):
    found, proxy.requests[:] = [kind(request) for request in proxy.requests], []
    return found


def test_a_small_object_is_one_request(proxy):
    store = proxy.store()
    store.write("d/k", b"small")
    assert (store.read_bytes("d/k"), store.stat("d/k").size) == (b"small", 5)
    assert kinds(proxy) == ["PUT", "GET", "HEAD"]
    assert [data.tobytes() for data in store.read_many(["d/k"] * 3)] == [b"small"] * 3
    assert kinds(proxy) == ["GET"] * 3
    with pytest.raises(gs.IsADirectory):
        store.read("d")


def test_a_directory_among_many_objects_is_no_empty_one(proxy):
    store = proxy.store()
    store.write("d/empty", b"")
    assert [data.tobytes() for data in store.read_many(["d/empty"] * 2)] == [b""] * 2
    with pytest.raises(gs.IsADirectory):
        store.read_many(["d/empty", "d"])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_large_write_goes_in_parts_and_a_failed_part_goes_again(proxy, s3, request, device):
    data, failures = PAYLOAD, [Response(500)]
    if device == "cuda":
        data = request.getfixturevalue("cupy").frombuffer(PAYLOAD, "u1")
    proxy.fault = lambda request, answer: (
        failures.pop() if "partNumber=2" in request.target and failures else answer(request)
    )
    proxy.store().write("blob", data)
    assert s3.contents() == {"blob": PAYLOAD}
    parts = [request for request in proxy.requests if kind(request) == "part"]
    assert len(parts) == len({part.target for part in parts}) + 1 > 3
    assert all("x-amz-checksum-crc32c" in part.headers for part in parts)


def test_many_tensors_take_no_more_requests_than_their_bytes(proxy, s3):
    tensors = {f"t{n}": np.full(100_000, n, "u1") for n in range(250)}
    gs.save((proxy.store(), "model.safetensors"), tensors)
    # The others look for a sharded save under the same name.
    expected = ["HEAD", "list", "begin", "part", "part", "part", "complete", "HEAD"]
    assert sorted(kinds(proxy)) == sorted(expected)
    assert gs.load((proxy.store(), "model.safetensors"))["t249"][-1] == 249


@pytest.mark.parametrize("fault", ["403", "500", "stall"])
def test_a_failed_upload_is_aborted_and_leaves_the_old_object(proxy, s3, fault):
    s3.put("blob", b"old")
    limit = gs.layers.Retry(attempts=1, timeout_seconds=1 if fault == "stall" else 20)
    with pytest.raises(proxy.fail_second_part(fault)):
        proxy.store(layers=[limit]).write("blob", PAYLOAD)
    assert (s3.contents(), s3.uploads()) == ({"blob": b"old"}, [])


def test_a_file_whose_block_raises_is_aborted(s3):
    def write_half():
        with gs.Store(s3.url, options=s3.options).open("blob", "wb") as file:
            file.write(PAYLOAD)
            assert s3.uploads() == ["blob"]
            raise KeyError

    with pytest.raises(KeyError):
        write_half()
    assert (s3.contents(), s3.uploads()) == ({}, [])


@pytest.mark.conditional_writes
def test_of_two_large_exclusive_uploads_one_wins(s3):
    store = gs.Store(s3.url, options=s3.options)
    first, second = store.open("blob", "xb"), store.open("blob", "xb")
    second.write(PAYLOAD)
    first.write(b"first")
    first.close()
    with pytest.raises(gs.AlreadyExists):
        second.close()
    assert (s3.contents(), s3.uploads()) == ({"blob": b"first"}, [])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_failure_halfway_leaves_no_parents(proxy, s3, request, device):
    arrays = request.getfixturevalue("cupy") if device == "cuda" else np
    proxy.fault = lambda r, answer: Response(507) if "partNumber=3" in r.target else answer(r)
    with pytest.raises(gs.StoreError, match="Insufficient Storage"):
        proxy.store().write("new/parents/blob", arrays.frombuffer(PAYLOAD, "u1"))
    assert (list(proxy.store().list(recursive=True)), s3.uploads()) == ([], [])


def test_a_large_copy_goes_in_parts(proxy, s3, monkeypatch):
    monkeypatch.setattr(copies, "_MOST_WHOLE_BYTES", 10 * MIB)
    monkeypatch.setattr(copies, "_PART_BYTES", 10 * MIB)
    where = {"Bucket": s3.server.bucket, "Key": f"{s3.prefix}/a b+é"}
    s3.client.put_object(**where, Body=PAYLOAD, ContentType="x/y", Metadata={"mine": "1"})
    proxy.store().copy("a b+é", "copy")
    assert kinds(proxy) == ["HEAD", "begin", "part", "part", "part", "complete"]
    found = s3.client.get_object(**where | {"Key": f"{s3.prefix}/copy"})
    assert found["Body"].read() == PAYLOAD
    metadata = {name.lower(): value for name, value in found["Metadata"].items()}
    assert (found["ContentType"], metadata["mine"]) == ("x/y", "1")


@pytest.mark.parametrize("folder", ["why?", "why?not"])
def test_a_store_and_a_save_agree_on_a_question_mark(s3, folder):
    gs.save(f"{s3.url}/{folder}/x.npy?{urlencode(s3.options)}", b"x")
    gs.Store(f"{s3.url}/{folder}", options=s3.options).write("y", b"y")
    assert sorted(s3.contents()) == [f"{folder}/x.npy", f"{folder}/y"]


def test_a_wrong_key_is_named_and_not_shown(s3):
    if s3.server.kind == "moto":
        pytest.skip("moto's server checks no credentials")
    store = gs.Store(s3.url, options=s3.options | {"secret_access_key": "wrong-secret"})
    for call in (store.exists, store.read, store.list, lambda path: store.write(path, b"")):
        with pytest.raises(gs.PermissionDenied, match="Check the credentials") as caught:
            call("blob")
        shown = "".join(traceback.format_exception(caught.value)) + repr(store)
        assert "wrong-" + "secret" not in shown


def test_a_missing_bucket_is_named(s3):
    store = gs.Store("s3://no-such-bucket/prefix", options=s3.options)
    for call in (store.exists, store.read, store.list):
        with pytest.raises(gs.StoreError, match=r"no-such-bucket.*NoSuchBucket") as caught:
            call("blob")
        assert not isinstance(caught.value, ConnectionError)


def test_a_forked_child_and_an_exit_handler_use_the_store_and_spare_its_upload(s3):
    code = """
        import ast, atexit, os, sys, gds_store
        store = gds_store.Store(sys.argv[1], options=ast.literal_eval(sys.argv[2]))
        store.write("a", b"parent"), store.read("a"), store.stat("a")
        with store.open("large", "wb") as file:
            file.write(bytes(20 << 20))
            if not os.fork():
                store.write("b", store.read("a")), store.copy("b", "c")
                sys.exit()
            print(os.wait()[1])
        atexit.register(lambda: print(*(entry.path for entry in store.list())))
    """
    assert python(code, s3.url, s3.options).split() == ["0", "a", "b", "c", "large"]
    assert s3.contents()["c"] == b"parent"
