"""The adapter's additions, its deliberate differences, and how operators are made."""

import asyncio
import contextlib
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import opendal as real
import pytest
from gds_store.adapters import opendal
from gds_store.adapters.opendal import exceptions, layers

import gds_store as gs
from gds_store.services.fs.service import FsService
from tests.support import MIB, noise, python

SIZES = [0, 1000, 17 * MIB + 5]


@pytest.fixture
def local(tmp_path):
    return opendal.Operator("gds", root=str(tmp_path))


@pytest.fixture
def remote(s3):
    return opendal.Operator("s3", bucket=s3.server.bucket, root=s3.prefix, **s3.options)


@pytest.fixture(params=["local", "remote", "memory"])
def op(request):
    if request.param == "memory":
        return opendal.Operator("memory")
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["host", "device"])
def xp(request):
    return np if request.param == "host" else request.getfixturevalue("cupy")


def array_of(xp, payload):
    return xp.asarray(np.frombuffer(payload, np.uint8).copy())


@pytest.mark.parametrize("size", SIZES)
def test_arrays_round_trip(op, xp, size):
    payload = noise(size)
    op.write("/d//f", array_of(xp, payload))
    assert op.read("d/f") == payload
    array = op.read_array("/d/f", device="cpu" if xp is np else "cuda")
    assert isinstance(array, xp.ndarray)
    assert array.tobytes() == payload
    out = xp.zeros(size // 8, np.uint32)
    assert op.read_into("d/f", out, offset=size // 2).nbytes == out.nbytes
    assert out.tobytes() == payload[size // 2 :][: out.nbytes]


@pytest.mark.parametrize("size", SIZES)
def test_arrays_round_trip_in_asyncio(op, xp, size):
    payload, out = noise(size), xp.zeros(size, np.uint8)

    async def main(op):
        await op.write("f", array_of(xp, payload))
        async with await op.open("g", "wb") as file:
            counts = await asyncio.gather(file.write(array_of(xp, payload)), file.write(b"end"))
        await op.read_into("f", out)
        return counts, await op.read_array("g")

    counts, array = asyncio.run(main(op.to_async_operator()))
    assert counts == [size, 3]
    assert out.tobytes() == payload
    assert array.tobytes() == payload + b"end"


def test_files_take_arrays(op, xp):
    payload = noise(9 * MIB)
    with op.open("f", "wb") as file:
        assert file.write([b"ab", array_of(xp, payload)]) == len(payload) + 2
    out = xp.zeros(len(payload) // 4 + 1, np.float32)
    with op.open("f", "rb", offset=2) as file:
        assert file.readinto(out) == file.tell() == len(payload)
    assert out.tobytes() == payload + bytes(4)


def test_an_array_is_written_as_its_bytes(op):
    op.write("f", np.array([1, 2], "<i4"))
    assert op.read("f") == b"\1\0\0\0\2\0\0\0"
    for bad in ([1, 2], "text"):
        with pytest.raises(TypeError, match="not a buffer"):
            op.write("f", bad)


@pytest.mark.parametrize("size", SIZES[1:])
def test_the_options_of_an_array_write_take_effect(remote, xp, size):
    array = array_of(xp, noise(size))
    remote.write("f", array, content_type="a/b", user_metadata={"k": "v"}, append=None)
    found = remote.stat("f")
    assert (found.content_type, found.user_metadata) == ("a/b", {"k": "v"})
    assert remote.read("f") == noise(size)
    with pytest.raises(TypeError, match="colour"):
        remote.write("f", array, colour="red")


@pytest.mark.parametrize("size", SIZES[1:])
def test_if_not_exists_holds_for_arrays(op, xp, size):
    op.write("f", b"old")
    with pytest.raises(real.exceptions.ConditionNotMatch):
        op.write("f", array_of(xp, noise(size)), if_not_exists=True)
    assert op.read("f") == b"old"


def test_an_async_call_uses_the_gpu_that_was_current_when_it_was_made(op, cupy, two_gpus):
    op.write("f", b"abc")

    async def main():
        with cupy.cuda.Device(1):
            reading = op.to_async_operator().read_array("f")
        return await reading

    assert asyncio.run(main()).device.id == 1


def test_errors_of_arrays_belong_to_both_libraries(op):
    op.write("f", b"abc")
    with pytest.raises(real.exceptions.NotFound, match="missing") as caught:
        op.read_array("missing")
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, gs.NotFound)
        assert isinstance(error, real.exceptions.NotFound)
        assert (error.path, error.errno) == ("missing", 2)
    with pytest.raises(real.exceptions.RangeNotSatisfied):
        op.read_into("f", bytearray(4))


def test_an_exception_leaves_the_old_object(op):
    op.write("f", b"old")
    file = op.open("f", "wb")
    file.write(noise(6 * MIB))
    with pytest.raises(ZeroDivisionError), file:
        raise ZeroDivisionError
    assert file.closed
    assert op.read("f") == b"old"


def test_an_exception_or_a_cancelled_write_leaves_the_old_object_in_asyncio(op):
    op.write("f", b"old")

    async def fail(op):
        async with await op.open("f", "wb") as file:
            await file.write(b"new")
            raise ZeroDivisionError

    async def cancel(op):
        async with await op.open("f", "wb") as file:
            await file.write(b"new")
            file.write(b"more").cancel()

    with pytest.raises(ZeroDivisionError):
        asyncio.run(fail(op.to_async_operator()))
    with pytest.raises(OSError, match="cancelled"):
        asyncio.run(cancel(op.to_async_operator()))
    assert op.read("f") == b"old"


def test_a_file_ends_as_a_stores_does(op):
    op.write("f", b"old")
    op.open("f", "wb")
    op.open("dropped", "wb").write(b"kept")
    with pytest.raises(ZeroDivisionError), contextlib.closing(op.open("f", "wb")) as file:
        file.write(b"half") / 0
    found = [op.read(name) for name in ("dropped", "f", "f.partial")]
    assert found == [b"kept", b"old", b"half"]


def test_a_file_ends_as_a_stores_does_in_asyncio(op):
    op.write("f", b"old")

    async def main(op):
        file = await op.open("f", "wb")
        try:
            await file.write(b"half") / 0
        except ZeroDivisionError:
            await file.close()
            report = await op.open("report", "wb")
            await report.write(b"it failed")
            await report.close()

    op.write("report", b"none")
    asyncio.run(main(op.to_async_operator()))
    found = [op.read(name) for name in ("f", "f.partial", "report")]
    assert found == [b"old", b"half", b"it failed"]


@pytest.mark.parametrize("verb", ["list", "scan"])
def test_the_next_entry_is_a_future_whose_cancellation_loses_nothing(op, verb):
    for name in "abc":
        op.write(f"d/{name}", b"x")

    async def main(op):
        lister = await getattr(op, verb)("d/")
        first = anext(lister)
        assert asyncio.isfuture(first)
        await asyncio.sleep(0)
        found = [] if first.cancel() else [first.result()]
        return {entry.path for entry in found + [entry async for entry in lister]}

    assert asyncio.run(main(op.to_async_operator())) >= {"d/a", "d/b", "d/c"}


def test_a_file_whose_write_failed_is_not_published(op, cupy, simgpu):
    op.write("f", b"old")
    file, array = op.open("f", "wb"), cupy.zeros(MIB, np.uint8)
    file.write(b"new")
    simgpu.fail("cuMemcpyBatchAsync", 700)
    with pytest.raises(gs.DeviceError):
        file.write(array)
    with pytest.raises(OSError, match="earlier write"):
        file.close()
    assert op.read("f") == b"old"


def test_a_store_opens_an_operator(op):
    op.write("f", b"abc")
    for either in (op, op.to_async_operator()):
        assert gs.Store(either, device="cpu").read("f").tobytes() == b"abc"


def test_presigning(remote, local):
    async def sign(op):
        return await op.to_async_operator().presign_read("f", 60)

    assert "X-Amz-Signature" in asyncio.run(sign(remote)).url
    with pytest.raises(exceptions.Unsupported):
        asyncio.run(sign(local))


@pytest.mark.parametrize("kind", [opendal.Operator, opendal.AsyncOperator])
def test_every_way_to_name_a_directory(tmp_path, kind, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = tmp_path / "a b"
    made = [
        kind(opendal.services.Scheme.Fs, root="a b", atomic_write_dir="unused"),
        kind(" FS ", root=str(root)),
        kind.from_uri(f"file://{tmp_path}/a%20b"),
        kind.from_uri(f"fs:///other?root={root}"),
        kind.from_uri("fs", root=str(root)),
        kind.from_config(opendal.config.FsConfig(scheme="fs", root=root)),
    ]
    assert {repr(op) for op in made} == {f'{kind.__name__}("fs", root="{root}")'}
    assert list(tmp_path.iterdir()) == [root]
    assert repr(kind.from_uri(f"gds://{tmp_path}")) == f'{kind.__name__}("gds", root="{tmp_path}")'


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: opendal.Operator("gds"), exceptions.ConfigInvalid),
        (lambda: opendal.Operator("gds", root=1), TypeError),
        (lambda: opendal.Operator.from_uri("gds://"), exceptions.ConfigInvalid),
        (lambda: opendal.Operator.from_uri("gds://data/x"), exceptions.ConfigInvalid),
        (lambda: opendal.Operator.from_config({}), exceptions.Unsupported),
        (lambda: opendal.Operator("nothing"), exceptions.Unsupported),
        (lambda: layers.RetryLayer(factor=0.5), exceptions.ConfigInvalid),
        (lambda: layers.ConcurrentLimitLayer(0), ValueError),
    ],
)
def test_bad_settings(make, error):
    with pytest.raises(error):
        make()


@pytest.mark.parametrize("where", ["local", "remote"])
def test_pickling_keeps_the_layers(request, where):
    op = request.getfixturevalue(where)
    for layer in (
        layers.RetryLayer(max_times=1),
        layers.TimeoutLayer(30, 30),
        layers.ConcurrentLimitLayer(1),
        layers.MimeGuessLayer(),
        layers.CapabilityOverrideLayer("copy=false"),
    ):
        op = op.layer(layer)
    again = pickle.loads(pickle.dumps(op.to_async_operator())).to_operator()
    again.write("f.json", np.frombuffer(noise(9 * MIB), np.uint8), user_metadata={"k": "v"})
    assert op.read_array("f.json").tobytes() == noise(9 * MIB)
    assert again.stat("f.json").content_type == "application/json"
    assert again.stat("f.json").user_metadata == {"k": "v"}
    assert not again.capability().copy
    assert "secret" not in repr(again)


def test_other_schemes_by_uri_and_config_and_with_real_layers(s3):
    s3.put("f", b"abc")
    config = {"scheme": "s3", "bucket": s3.server.bucket, "root": s3.prefix, **s3.options}
    for op in opendal.Operator.from_uri(s3.url, **s3.options), opendal.Operator.from_config(config):
        assert pickle.loads(pickle.dumps(op.layer(real.layers.RetryLayer()))).read("f") == b"abc"


def test_errors_of_other_schemes_show_no_secret(s3):
    # The real package quotes the path, so this stands for any secret that it repeats.
    secret = s3.options["secret_access_key"]
    op = opendal.Operator.from_uri(s3.url, **s3.options)

    async def stat():
        await op.to_async_operator().stat(secret)

    for call in (lambda: op.read(secret), op.open(secret, "rb").read, lambda: asyncio.run(stat())):
        with pytest.raises((exceptions.NotFound, OSError), match=r"\*\*\*") as caught:
            call()
        assert secret not in f"{caught.value} {caught.value!r}"


def test_the_engine_refuses_a_real_layer(local):
    with pytest.raises(TypeError, match=r"adapters\.opendal\.layers"):
        local.layer(real.layers.RetryLayer())


def test_operators_share_a_concurrent_limit(local, monkeypatch):
    inside, counts = [], []

    def slow(self, key):
        inside.append(key)
        counts.append(len(inside))
        time.sleep(0.02)
        inside.pop()

    monkeypatch.setattr(FsService, "create_dir", slow)
    limit = layers.ConcurrentLimitLayer(2)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: local.layer(limit).create_dir("d/"), range(16)))
    assert max(counts) == 2


def test_the_retry_layer_repeats_transient_faults(local, monkeypatch):
    calls = []

    def flaky(self, key):
        calls.append(key)
        raise TimeoutError(110, "timed out")

    monkeypatch.setattr(FsService, "create_dir", flaky)
    with pytest.raises(exceptions.Unexpected, match="timed out"):
        local.layer(layers.RetryLayer(max_times=1)).create_dir("d/")
    assert calls == ["d", "d"]


def test_one_racing_writer_wins_with_its_own_metadata(local):
    start = threading.Barrier(6)

    def race(name):
        start.wait()
        try:
            local.write("f", name.encode(), if_not_exists=True, user_metadata={"by": name})
        except exceptions.ConditionNotMatch:
            return None
        return name

    with ThreadPoolExecutor(6) as pool:
        (winner,) = filter(None, pool.map(race, "abcdef"))
    assert (local.read("f").decode(), local.stat("f").user_metadata) == (winner, {"by": winner})


def test_bad_metadata_leaves_the_old_object(local):
    local.write("f", b"old")
    with pytest.raises(exceptions.Unexpected):
        local.write("f", b"new", user_metadata={"k" * 300: "v"})
    assert local.read("f") == b"old"


def test_names_are_kept_and_confined(local, tmp_path):
    local.write(" f ", b"abc")
    assert (tmp_path / " f ").read_bytes() == b"abc"
    with pytest.raises(exceptions.IsSameFile):
        local.copy(" f ", "./ f ")
    with pytest.raises(exceptions.NotFound, match="climb"):
        local.write("../f", b"")
    assert not local.exists("../f")


def test_what_passes_through_a_file_is_missing(local):
    local.write("f", b"abc")
    local.remove_all("f/")
    local.delete("f/x")
    assert not local.exists("f/x")
    assert local.read("f") == b"abc"


def test_the_root_is_emptied_but_kept(local, tmp_path):
    local.write("d/f", b""), local.write("g", b"")
    with pytest.raises(exceptions.Unexpected):
        local.delete("/")
    local.remove_all("/")
    assert list(tmp_path.iterdir()) == []


def test_a_scan_can_be_deleted_in_order(local, tmp_path):
    local.write("d/e/f/g", b""), local.write("d/h", b"")
    for entry in list(local.scan("d/")):
        local.delete(entry.path)
    assert list(tmp_path.iterdir()) == []


def test_a_link_is_listed_as_its_target(local, tmp_path):
    local.write("f", b"abc")
    (tmp_path / "link").symlink_to("f")
    assert [entry.metadata.content_length for entry in local.list("link")] == [3]


def test_faults_show_at_once(local):
    local.write("f", b"abc")
    with pytest.raises(exceptions.NotFound):
        local.open("missing", "rb")
    with pytest.raises(exceptions.NotFound):
        local.read("missing", size=0)
    with pytest.raises(exceptions.RangeNotSatisfied):
        local.open("f", "rb", size=4)
    with pytest.raises(exceptions.ConditionNotMatch):
        local.open("f", "wb", if_not_exists=True)
    with pytest.raises(OSError, match="before the start"):
        local.open("f", "rb", offset=1).seek(-1, 1)


def test_numpy_reads_and_writes_through_files(op):
    with op.open("x.npy", "wb") as file:
        np.save(file, np.arange(5))
    with op.open("x.npy", "rb") as file:
        assert np.load(file).tolist() == [0, 1, 2, 3, 4]


def test_a_forked_child_keeps_the_engine_and_is_refused_the_rest(tmp_path):
    code = """
        import asyncio, os, pickle, signal, sys
        from gds_store.adapters import opendal
        local, other = opendal.Operator("fs", root=sys.argv[1]), opendal.Operator("memory")
        other.write("f", b"abc")
        file, second = other.open("g", "wb"), other.open("h", "wb")
        pickled = pickle.dumps(other)

        async def read(op):
            return await op.to_async_operator().read("f")

        if os.fork():
            sys.exit(os.wait()[1] != 0)
        signal.alarm(20)
        local.layer(opendal.layers.ConcurrentLimitLayer(1)).write("f", b"abc")
        assert asyncio.run(read(opendal.Operator("gds", root=sys.argv[1]))) == b"abc"
        for call in [
            lambda: other.read("f"),
            lambda: other.read_array("f", device="cpu"),
            lambda: asyncio.run(read(other)),
            lambda: opendal.Operator("memory"),
            lambda: pickle.loads(pickled),
        ]:
            try:
                call()
            except opendal.exceptions.Unsupported as error:
                print("spawn" in str(error), end=" ")
        try:
            file.write(b"x")
        except ValueError as error:
            print("another process" in str(error))
        second.close()
    """
    assert python(code, tmp_path).split() == ["True"] * 6
