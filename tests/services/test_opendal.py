import itertools
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import opendal
import pytest

import gds_store as gs
from gds_store.services import urls
from gds_store.services.opendal import settings
from tests import servers
from tests.servers import Response
from tests.support import MIB, noise, python

PAYLOAD = noise(25 * MIB + 1)


@pytest.fixture
def s3(s3):
    """With an option that botocore has no word for, which selects OpenDAL's service."""
    s3.options = s3.options | {"disable_list_objects_v2": "false"}
    return s3


@pytest.fixture
def proxy(s3):
    with servers.Server(servers.forward(s3.server.endpoint)) as server:
        yield server


def through(proxy, s3, **more):
    return gs.Store(s3.url, options=s3.options | {"endpoint": proxy.url}, **more)


def parts(proxy):
    return [r.target.partition("?")[2] for r in proxy.requests if "partNumber" in r.target]


@pytest.mark.parametrize("kind", [opendal.Operator, opendal.AsyncOperator])
@pytest.mark.parametrize("scheme", ["memory", "fs"])
def test_an_operator_is_a_service(tmp_path, kind, scheme):
    store = gs.Store(kind(scheme, root=str(tmp_path)))
    store.write("d/e/f", PAYLOAD)
    store.write("d/empty", b"")
    assert store.read("d/e/f", offset=1).tobytes() == PAYLOAD[1:]
    listed = {entry.path: entry.metadata[:2] for entry in store.list(recursive=True)}
    assert listed == {
        "d": (0, True),
        "d/e": (0, True),
        "d/e/f": (len(PAYLOAD), False),
        "d/empty": (0, False),
    }
    store.delete("d", recursive=True)
    assert not store.exists("d")


def test_a_long_listing_may_change_threads_or_be_abandoned():
    operator = opendal.Operator("memory")
    for n in range(2500):
        operator.write(f"d/{n}", b"x")
    store = gs.Store(operator)
    entries, abandoned = store.list("d"), [store.list("d")]
    with ThreadPoolExecutor(1) as pool:
        assert len(pool.submit(set, entries).result()) == 2500
        pool.submit(abandoned.clear).result()


def test_a_listing_lets_other_threads_run(proxy, s3):
    """The proxy is such a thread."""
    s3.put("d/f", b"")
    store = through(proxy, s3, layers=[gs.layers.Retry(attempts=1, timeout_seconds=2)])
    assert ([entry.path for entry in store.list("d")], store.exists("gone")) == (["d/f"], False)


def test_a_name_that_is_both_an_object_and_a_prefix_is_deleted_whole():
    operator = opendal.Operator("memory")
    for path in ("d", "d/x", "dd"):
        operator.write(path, b"x")
    gs.Store(operator).delete("d", recursive=True)
    assert [entry.path for entry in operator.scan("/") if entry.path != "/"] == ["dd"]


def test_without_etags_a_change_is_found_afterwards(tmp_path):
    (tmp_path / "f").write_bytes(b"old")
    with gs.Store(opendal.Operator("fs", root=str(tmp_path))).open("f") as file:
        (tmp_path / "f").write_bytes(b"newer")
        with pytest.raises(gs.Changed):
            file.read()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_large_write_goes_in_parts_and_a_failed_part_goes_again(proxy, s3, request, device):
    data = PAYLOAD
    if device == "cuda":
        data = request.getfixturevalue("cupy").frombuffer(PAYLOAD, "u1")
    failures = itertools.count()
    proxy.fault = lambda request, answer: (
        Response(503)
        if "partNumber=2" in request.target and next(failures) < 2
        else answer(request)
    )
    through(proxy, s3).write("blob", data)
    assert s3.contents() == {"blob": PAYLOAD}
    assert len(parts(proxy)) == len(set(parts(proxy))) + 2 > 4


@pytest.mark.parametrize("fault", ["403", "503", "stall"])
def test_a_failed_upload_leaves_the_old_object(proxy, s3, fault):
    s3.put("blob", b"old")
    limit = (
        gs.layers.Retry(attempts=1, timeout_seconds=0.5)
        if fault == "stall"
        else gs.layers.Retry(attempts=2)
    )
    with pytest.raises(proxy.fail_second_part(fault)):
        through(proxy, s3, layers=[limit]).write("blob", PAYLOAD)
    assert s3.contents() == {"blob": b"old"}
    assert not [r for r in proxy.requests if r.method == "POST" and "uploadId" in r.target]


@pytest.mark.parametrize("nbytes", [5 * MIB, len(PAYLOAD)])
def test_uploads_and_copies_get_time_for_their_bytes(s3, monkeypatch, nbytes):
    """OpenDAL limits a whole wait, and cannot see the progress within it."""
    limits, layer = [], opendal.layers.TimeoutLayer
    monkeypatch.setattr(
        opendal.layers, "TimeoutLayer", lambda *given: limits.append(given) or layer(*given)
    )
    store = gs.Store(s3.url, options=s3.options, layers=[gs.layers.Retry(timeout_seconds=100)])
    store.write("blob", PAYLOAD[:nbytes])
    assert limits[-1] == (100, 800 if nbytes <= 5 * MIB else 1600)
    store.copy("blob", "copy")
    assert limits[-1] == pytest.approx((seconds := 100 + nbytes / MIB, 8 * seconds))
    assert s3.contents()["copy"] == PAYLOAD[:nbytes]


def test_any_service_that_can_sign_a_url_is_read_by_it(proxy, s3):
    s3.put("a b+é", PAYLOAD)
    assert through(proxy, s3, device="cpu").read("a b+é").tobytes() == PAYLOAD
    assert {"Signature" in request.target for request in proxy.requests if request.range} == {True}


def test_a_large_read_notices_another_range(proxy, s3):
    def from_the_start(request, answer):
        return answer(replace(request, headers={**request.headers, "range": "bytes=0-99"}))

    s3.put("blob", PAYLOAD)
    proxy.fault = lambda r, answer: from_the_start(r, answer) if r.range else answer(r)
    with pytest.raises(gs.StoreError, match="another range"):
        through(proxy, s3).read("blob", offset=1000)


def test_of_two_large_exclusive_uploads_one_wins(s3):
    store = gs.Store(s3.url, options=s3.options)
    first, second = store.open("blob", "xb"), store.open("blob", "xb")
    second.write(PAYLOAD)
    first.write(b"first")
    first.close()
    with pytest.raises(gs.AlreadyExists):
        second.close()
    assert s3.contents() == {"blob": b"first"}


def test_memory_stays_bounded_for_a_large_object(s3):
    code = """
        import json, sys, numpy, gds_store
        def peak():
            return next(int(x.split()[1]) >> 10 for x in open("/proc/self/status") if "VmHWM" in x)
        store = gds_store.Store(sys.argv[1], options=json.loads(sys.argv[2]), threads=4)
        block = numpy.ones(16 << 20, "u1")
        store.write("small", block)
        before = peak()
        store.write("large", [block] * 32)
        print(store.read_into("large", [block] * 32).nbytes >> 20, peak() - before)
    """
    size, growth = map(int, python(code, s3.url, str(s3.options).replace("'", '"')).split())
    assert size == 512
    assert growth < 256


def test_a_wrong_key_is_named_and_not_shown(s3):
    if s3.server.kind == "moto":
        pytest.skip("moto's server checks no credentials")
    store = gs.Store(s3.url, options=s3.options | {"secret_access_key": "wrong-secret"})
    for call in (store.exists, store.read, store.list, lambda path: store.write(path, b"")):
        with pytest.raises(gs.PermissionDenied, match="Check the credentials") as caught:
            call("blob")
        assert "wrong-" + "secret" not in "".join(traceback.format_exception(caught.value)) + repr(
            store
        )


def test_a_missing_bucket_is_named(s3):
    store = gs.Store("s3://no-such-bucket/prefix", options=s3.options)
    for call in (store.exists, store.read, store.list):
        with pytest.raises(gs.StoreError, match="NoSuchBucket") as caught:
            call("blob")
        assert not isinstance(caught.value, ConnectionError)


@pytest.mark.parametrize(
    ("url", "options", "target"),
    [
        (
            "gs://bucket/a b",
            {"token": "t", "disable_vm_metadata": True, "disable_config_load": True},
            "/b/bucket/o/a%20b%2Ff",
        ),
        ("az://box/a", {"account_name": "me", "account_key": "a2V5"}, "/box/a/f"),
        ("hf://org/model@v1/a", {"token": "t"}, "/models/org/model/"),
    ],
)
def test_other_clouds_are_asked_for_the_right_object(url, options, target):
    with servers.Server(lambda request: Response(403)) as server:
        store = gs.Store(url, options=options | {"endpoint": server.url})
        with pytest.raises(gs.PermissionDenied):
            store.stat("f")
    assert (
        target in server.requests[0].target
        or "org/model/resolve/v1/a/f" in server.requests[0].target
    )


def test_a_hugging_face_folder_becomes_the_root():
    resolved = settings.resolve("hf", "datasets/org/set@main/a/b", {})
    assert (resolved[1]["repo_id"], resolved[1]["root"]) == ("org/set", "a/b")


@pytest.mark.parametrize(
    ("url", "options", "error", "message"),
    [
        ("s3://bucket", {"acess_key_id": "x"}, ValueError, "no option 'acess_key_id'"),
        ("s3://me:123/hush@bucket", {}, gs.InvalidPath, "^open 's3://bucket'.*as options"),
        ("s3://bucket/a//b", {}, gs.InvalidPath, "alter"),
        ("s3://bucket/a", {"root": "b"}, ValueError, "twice"),
        ("s3://bucket", {"region": ["x"]}, TypeError, "must be text"),
        ("s3://", {"disable_ec2_metadata": True}, gs.StoreError, "bucket"),
        ("https://:9", {}, gs.InvalidPath, "host"),
    ],
)
def test_bad_settings_are_named(url, options, error, message):
    with pytest.raises(error, match=message):
        gs.Store(url, options=options)


@pytest.mark.parametrize(
    ("url", "root", "path"),
    [
        ("a/b", "a", "b"),
        ("b", ".", "b"),
        ("s3://bucket/a/#?%20", "s3://bucket", "a/#?%20"),
        ("hf://org/model@v1/a/b", "hf://org/model@v1", "a/b"),
        ("https://host/a/b%20c?q=/x", "https://host/a/?q=/x", "b c"),
        ("https://host/a%2Fb", "https://host/a%2Fb", ""),
    ],
)
def test_split(url, root, path):
    assert urls.split(url) == (root, path)


@pytest.mark.parametrize("login", ["me:pw@", "me:p/w?@", "token@", ""])
def test_redact(login):
    assert urls.redact("http://[::1]:1x/a?u=a@b&sig=x") == "http://[::1]:1x/a"
    assert urls.redact(f"https://{login}host:80/a?sig=x") == "https://host:80/a"


# On one core, and without preemption, its threads have not begun to run by the time of the fork.
AT_ONCE = (
    "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    'os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0)); opendal.Operator("memory")'
)


@pytest.mark.parametrize(
    "first_use", ["store = gds_store.Store(URL)", 'opendal.Operator("memory")', AT_ONCE, "pass"]
)
def test_a_forked_child_works_or_raises_at_once(first_use):
    code = f"""
        import os, sys, opendal, gds_store
        URL = "dashmap:///"
        {first_use}
        if not os.fork():
            try:
                print(gds_store.Store(URL).exists("f"))
            except gds_store.Unsupported as error:
                print("spawn" if '"spawn"' in str(error) else error)
            sys.exit()
        print(os.wait()[1])
    """
    assert python(code).split() == ["False" if first_use == "pass" else "spawn", "0"]


def test_a_bucket_is_listed_from_an_exit_handler(s3):
    s3.put("a", b"x")
    code = """
        import ast, atexit, sys, gds_store
        store = gds_store.Store(sys.argv[1], options=ast.literal_eval(sys.argv[2]))
        atexit.register(lambda: print([entry.path for entry in store.list()]))
    """
    assert python(code, s3.url, s3.options) == "['a']"
