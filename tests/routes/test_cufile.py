import errno
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import gds_store as gs
from gds_store.routes import cufile
from tests.support import MIB, drop_from_cache, noise, open_descriptors, python

PAYLOAD = noise(9 * MIB + 1)


@pytest.fixture
def blob(tmp_path, working_cufile):
    (tmp_path / "blob").write_bytes(PAYLOAD)
    return tmp_path / "blob"


def read(folder, cupy, **options):
    out = cupy.empty(len(PAYLOAD), "u1")
    transfer = gs.Store(folder, **options).read_into("blob", out)
    assert out.tobytes() == PAYLOAD
    return transfer


def test_auto_takes_cufile_only_for_what_is_large_and_cold(simgpu, blob, cupy):
    before = simgpu.count("cuFileRead")
    assert read(blob.parent, cupy).route == "bounce"
    drop_from_cache(blob)
    assert read(blob.parent, cupy, page_cache="use").route == "bounce"
    drop_from_cache(blob)
    assert gs.Store(blob.parent).explain("blob").route == "cufile"
    assert simgpu.count("cuFileRead") == before
    assert read(blob.parent, cupy).route == "cufile"
    assert simgpu.count("cuFileRead") > before


def test_require_calls_cufile_even_for_one_byte(simgpu, blob):
    store = gs.Store(blob.parent, gds="require")
    before = [simgpu.count(name) for name in ("cuFileRead", "cuFileWrite")]
    store.write("byte", store.read("blob", size=1))
    assert [simgpu.count(name) - 1 for name in ("cuFileRead", "cuFileWrite")] == before


@pytest.mark.parametrize("code", [5027, 5030])
def test_a_refused_registration_warns_once_or_raises(simgpu, blob, cupy, code):
    simgpu.fail("cuFileHandleRegister", code, times=-1)
    store, out = gs.Store(blob.parent, page_cache="bypass"), cupy.empty(len(PAYLOAD), "u1")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        transfers = [store.explain("blob"), store.read_into("blob", out), store.write("copy", out)]
    assert [(t.route, str(code) in t.reason) for t in transfers] == [("bounce", True)] * 3
    assert [str(code) in str(warning.message) for warning in caught] == [True]
    assert (blob.parent / "copy").read_bytes() == PAYLOAD
    with pytest.raises(gs.GdsUnavailable, match=f"read 'blob'.*{code}.*doctor"):
        gs.Store(blob.parent, gds="require").read("blob")

    simgpu.reset()
    assert store.read_into("blob", out).route == "cufile"


def test_a_refusal_that_begins_with_kvikios_registration_is_not_hidden(simgpu, blob):
    simgpu.fail("cuFileHandleRegister", 5030, skip=1, times=-1)
    with pytest.raises(gs.GdsUnavailable, match="5030"):
        gs.Store(blob.parent, gds="require").read("blob")


def test_short_counts_are_continued(simgpu, blob):
    simgpu.short_counts(100_003)
    store = gs.Store(blob.parent, gds="require")
    store.write("copy", store.read("blob"))
    assert (blob.parent / "copy").read_bytes() == PAYLOAD


@pytest.mark.parametrize(("code", "cause"), [(errno.EIO, "Input/output error"), (5030, "nternal")])
def test_an_error_halfway_is_raised_with_its_cause(simgpu, blob, cupy, code, cause):
    store = gs.Store(blob.parent, gds="require")
    for function, call in [
        ("cuFileRead", lambda: store.read("blob")),
        ("cuFileWrite", lambda: store.write("blob", cupy.empty(9 * MIB, "u1"))),
    ]:
        simgpu.fail(function, code, skip=2)
        with pytest.raises(gs.GdsUnavailable, match=cause) as caught:
            call()
        assert "not permitted" not in str(caught.value)
    assert [path.read_bytes() for path in blob.parent.iterdir()] == [PAYLOAD]


def test_a_full_disk_is_the_same_error_as_on_any_route(simgpu, blob, cupy):
    simgpu.fail("cuFileWrite", errno.ENOSPC)
    with pytest.raises(OSError, match="No space left"):
        gs.Store(blob.parent, gds="require").write("blob", cupy.empty(9, "u1"))


def test_under_auto_an_error_halfway_is_mended_by_bounce(simgpu, blob, cupy):
    simgpu.fail("cuFileRead", errno.EIO, skip=2)
    with pytest.warns(RuntimeWarning, match="Input/output error"):
        transfer = read(blob.parent, cupy, page_cache="bypass")
    assert (transfer.route, "Input/output error" in transfer.reason) == ("bounce", True)


def test_compatibility_mode_is_not_passed_off_as_cufile(blob):
    kvikio = cufile.load()
    with (
        kvikio.defaults.set("compat_mode", kvikio.CompatMode.ON),
        pytest.raises(gs.GdsUnavailable, match="KVIKIO_COMPAT_MODE"),
    ):
        gs.Store(blob.parent, gds="require").read("blob")


def test_no_setting_of_kvikio_changes(blob, cupy):
    names = ("compat_mode", "num_threads", "task_size", "gds_threshold", "bounce_buffer_size")
    before = [cufile.load().defaults.get(name) for name in names]
    read(blob.parent, cupy, gds="require", threads=3)
    assert [cufile.load().defaults.get(name) for name in names] == before


def test_cupy_alone_is_enough(simgpu, blob):
    if not simgpu.gds_enabled():
        pytest.skip("needs the machine of tests/simgpu/run --gds")
    code = """
        import sys, gds_store
        sys.modules["kvikio"] = None
        gds_store.Store(sys.argv[1], page_cache="bypass", on_transfer=print).read("blob")
    """
    assert "route='bounce', reason='no GDS: KvikIO is not installed" in python(code, blob.parent)


def test_require_refuses_what_is_not_a_local_file(cupy):
    with pytest.raises(gs.GdsUnavailable, match="local file"):
        gs.Store("memory://", gds="require").write("f", cupy.empty(1, "u1"))


def test_a_version_that_lost_its_name_is_left_to_bounce(blob):
    auto, strict = (
        gs.Store(blob.parent, gds=gds, page_cache="bypass") for gds in ("auto", "require")
    )
    with auto.open("blob") as file, strict.open("blob") as strict_file:
        auto.write("blob", b"new")
        assert file.read_array().tobytes() == PAYLOAD
        with pytest.raises(gs.Changed, match="replaced or deleted") as caught:
            strict_file.read_array()
    assert isinstance(caught.value, gs.GdsUnavailable)


def test_a_fault_of_cuda_on_a_new_thread_is_ours_and_leaves_no_file_open(simgpu, blob):
    store = gs.Store(blob.parent, gds="require")
    faults = [("cuDeviceGetCount", 0), *(("cuCtxSetCurrent", skip) for skip in range(8))]
    before, errors = open_descriptors(), []
    for function, skip in faults:
        simgpu.fail(function, 999, skip=skip)
        with ThreadPoolExecutor(1) as thread:
            errors.append(thread.submit(store.read, "blob", size=1).exception())
        simgpu.reset()
    assert {type(error) for error in errors if error} == {gs.DeviceError}
    assert open_descriptors() == before


def test_long_runs_go_by_cufile_and_the_short_ones_between_them_do_not(simgpu, blob, cupy):
    sizes = [100, 4 * MIB, 4096, 7, 3 * MIB, 50_000]
    outs, before = [cupy.empty(size, "u1") for size in sizes], simgpu.count("cuMemcpyAsync")
    transfer = gs.Store(blob.parent, page_cache="bypass").read_into("blob", outs)
    assert simgpu.count("cuMemcpyAsync") - before <= 4
    assert b"".join(out.tobytes() for out in outs) == PAYLOAD[: sum(sizes)]
    assert transfer.route == "cufile"
    assert f"{sum(sizes) - 7 * MIB} bytes by bounce" in transfer.reason
