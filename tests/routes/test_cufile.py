import errno
import gc
import os
import resource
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


def test_one_refused_registration_is_never_passed_off_as_cufile(simgpu, blob, cupy):
    simgpu.fail("cuFileHandleRegister", 5030)
    with pytest.warns(RuntimeWarning, match="5030"):
        assert read(blob.parent, cupy, page_cache="bypass").route == "bounce"


def test_without_a_dma_path_auto_bounces_and_require_raises(simgpu, blob, cupy):
    simgpu.claim_dma(False)
    before, store = simgpu.count("cuFileRead"), gs.Store(blob.parent, page_cache="bypass")
    for told in (store.explain("blob"), read(blob.parent, cupy, page_cache="bypass")):
        assert (told.route, "no DMA path" in told.reason) == ("bounce", True)
    strict = gs.Store(blob.parent, gds="require")
    for call in (lambda: strict.read("blob"), lambda: strict.write("new", cupy.empty(1))):
        with pytest.raises(gs.GdsUnavailable, match=r"no DMA path.*gdscheck"):
            call()
    assert simgpu.count("cuFileRead") == before


def test_no_other_answer_about_dma_is_a_refusal(simgpu, blob, cupy):
    simgpu.claim_dma(False)
    simgpu.fail("cuFileDriverGetProperties", 5030, times=-1)
    assert read(blob.parent, cupy, gds="require").route == "cufile"


RANK = """
    import os, sys, simgpu, gds_store as gs
    store = gs.Store(sys.argv[1], page_cache="bypass", on_transfer=lambda t: print(t.route))
    store.read("blob", size=1, device="cuda:1")
    if "UUIDS" in os.environ:
        os.environ["CUDA_VISIBLE_DEVICES"] = "GPU-51,GPU-52"
    store.read("blob", device="cuda:1")
    print(*simgpu.active_devices(), flush=True)
    store.read("blob", device="cuda:0")
    sys.stdout.flush()
    os.system("echo $CUFILE_VISIBLE_DEVICES.")
"""


@pytest.mark.parametrize(
    ("variables", "is_rank"),
    [
        ("", False),
        ("SLURM_LOCALID=0", False),
        ("LOCAL_RANK=1", True),
        ("LOCAL_RANK=0 CUDA_VISIBLE_DEVICES=1,0", True),
        ("OMPI_COMM_WORLD_LOCAL_RANK=1 UUIDS=1", True),
    ],
)
def test_a_rank_gets_no_context_on_the_others_gpus(simgpu, blob, variables, is_rank):
    if not simgpu.gds_enabled():
        pytest.skip("needs the machine of tests/simgpu/run --gds")
    printed = python(RANK, blob.parent, **dict(pair.split("=") for pair in variables.split()))
    expected = ["cufile", "1", "bounce", "."] if is_rank else ["cufile", "0 1", "cufile", "."]
    assert printed.splitlines()[1:] == expected


def test_an_open_file_and_a_lazy_array_register_once(simgpu, blob, cupy):
    store, rows = gs.Store(blob.parent, gds="require"), cupy.arange(4096).reshape(64, 64)
    gs.save((store, "rows.npy"), rows)
    descriptors, before = open_descriptors(), simgpu.count("cuFileHandleRegister")
    lazy = gs.open_array((store, "rows.npy"))
    with store.open("blob") as file, store.open("copy", "wb") as copy:
        for row in range(5):
            copy.write(file.read_array(1000))
            assert lazy[row].tobytes() == rows[row].tobytes()
    assert simgpu.count("cuFileHandleRegister") - before == 3
    assert (blob.parent / "copy").read_bytes() == PAYLOAD[:5000]
    gs.save((store, "rows.npy"), rows + 1)
    with pytest.raises(gs.Changed):
        lazy[0]
    del lazy
    gc.collect()
    assert open_descriptors() <= descriptors


def test_many_lazy_arrays_hold_few_descriptors(blob, cupy):
    store = gs.Store(blob.parent, gds="require")
    gs.save((store, "a.npy"), cupy.arange(9))
    before, arrays = open_descriptors(), [gs.open_array((store, "a.npy")) for _ in range(100)]
    assert {int(array[3]) for array in arrays} == {3}
    assert open_descriptors() - before <= 100


def test_reused_buffers_are_registered_once_and_released(simgpu, blob):
    counted = ("cuFileBufRegister", "cuFileBufDeregister")
    before = [simgpu.count(name) for name in counted]
    chunks = gs.Flow.from_chunks(
        (gs.Store(blob.parent, gds="require"), "blob"), chunk_bytes=1 << 18
    )
    firsts = chunks.map_gpu(
        lambda x: x[:, :1].copy(), devices=["cuda"], batching=gs.batching.Fixed(1)
    )
    assert b"".join(item.tobytes() for item in firsts) == PAYLOAD[:: 1 << 18]
    gc.collect()
    made, released = (simgpu.count(name) - n for name, n in zip(counted, before, strict=True))
    assert 0 < made == released < len(PAYLOAD) >> 18


def test_a_model_of_middle_sized_tensors_goes_by_cufile(blob, cupy):
    tensors = {f"w{n}": cupy.full(220_000, n, "u1") for n in range(40)}
    gs.save(blob.parent / "model.safetensors", tensors)
    drop_from_cache(blob.parent / "model.safetensors")
    seen = []
    loaded = gs.load((gs.Store(blob.parent, on_transfer=seen.append), "model.safetensors"))
    assert all(loaded[name].tobytes() == tensor.tobytes() for name, tensor in tensors.items())
    assert sum(t.nbytes for t in seen if t.route == "cufile") == 40 * 220_000


def test_a_write_keeps_the_cause_that_cufile_loses(blob, cupy):
    limits, data = resource.getrlimit(resource.RLIMIT_FSIZE), cupy.empty(MIB // 4, "u1")
    with gs.Store(blob.parent, gds="require").open("big", "wb") as file:
        file.write(cupy.empty(64 * MIB, "u1"))
        resource.setrlimit(resource.RLIMIT_FSIZE, (64 * MIB, limits[1]))
        try:
            with pytest.raises(OSError, match="File too large") as caught:
                file.write(data)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            file.abandon()
    assert caught.value.errno == errno.EFBIG


def test_short_counts_are_continued(simgpu, blob):
    simgpu.short_counts(100_003)
    store = gs.Store(blob.parent, gds="require")
    store.write("copy", store.read("blob"))
    assert (blob.parent / "copy").read_bytes() == PAYLOAD


@pytest.mark.parametrize(("code", "cause"), [(errno.EIO, "Input/output error"), (5030, "5030")])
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


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC])
def test_under_auto_an_error_halfway_is_mended_by_bounce(simgpu, blob, cupy, code):
    simgpu.fail("cuFileRead", code, skip=2)
    with pytest.warns(RuntimeWarning, match=os.strerror(code)):
        transfer = read(blob.parent, cupy, page_cache="bypass")
    assert (transfer.route, os.strerror(code) in transfer.reason) == ("bounce", True)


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
    faults = [*(("cuCtxSetCurrent", skip) for skip in range(8))]
    before, errors = open_descriptors(), []
    for function, skip in faults:
        simgpu.fail(function, 999, skip=skip)
        with ThreadPoolExecutor(1) as thread:
            errors.append(thread.submit(store.read, "blob", size=1).exception())
        simgpu.reset()
    assert {type(error) for error in errors if error} == {gs.DeviceError}
    assert open_descriptors() <= before


def test_long_runs_go_by_cufile_and_the_short_ones_between_them_do_not(simgpu, blob, cupy):
    sizes = [100, 4 * MIB, 4096, 7, 3 * MIB, 50_000]
    outs, before = [cupy.empty(size, "u1") for size in sizes], simgpu.link_bytes()
    transfer = gs.Store(blob.parent, page_cache="bypass").read_into("blob", outs)
    # NVIDIA's cuFile has no DMA here, so its own copies count too.
    assert simgpu.link_bytes() - before == sum(sizes) - (0 if simgpu.real_cufile() else 7 * MIB)
    assert b"".join(out.tobytes() for out in outs) == PAYLOAD[: sum(sizes)]
    assert transfer.route == "cufile"
    assert f"{sum(sizes) - 7 * MIB} bytes by bounce" in transfer.reason
