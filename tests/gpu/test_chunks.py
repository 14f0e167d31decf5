"""Chunks that are decoded on the GPU, against the values of Zarr, h5py and xarray."""

import gc
import itertools
import threading

import numpy as np
import pytest

import gds_store as gs
from gds_store.errors import DeviceFull
from gds_store.formats.arrays import swapped
from gds_store.formats.chunks import choice
from gds_store.formats.chunks import encoding as e
from gds_store.formats.chunks.gpu import decoder, lane, nvcomp, trial
from gds_store.memory import cuda
from gds_store.routes import choice as routes
from tests.gpu.chunks import check_hdf5, check_netcdf, check_zarr, read
from tests.support import drop_from_cache, noise, optional

pytestmark = pytest.mark.gpu
zarr = optional("zarr")

VALUES = (np.arange(12 * 200) // 3).astype("f4").reshape(12, 200)
ZSTD = {"name": "zstd", "configuration": {"level": 1, "checksum": False}}
CRC = {"name": "crc32c"}


@pytest.fixture
def gpu(cupy):
    if not nvcomp.library():
        pytest.skip("needs nvCOMP")
    return cuda.load().gpu()


@pytest.fixture
def any_size_pays(monkeypatch):
    monkeypatch.setattr(choice, "WORTHWHILE_BYTES", 0)
    monkeypatch.setattr(choice, "WORTHWHILE_STREAMS", 0)


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr(trial, "_failure", trial._failure.__wrapped__)


def written(folder, *compressors, **options):
    path = folder / "a.zarr"
    zarr.create_array(path, data=VALUES, chunks=(1, 200), compressors=compressors, **options)
    return path


def on_host(transfers):
    return [t.reason for t in transfers if t.route != "host" and "decod" in t.reason]


@pytest.mark.parametrize("check", [check_zarr, check_hdf5, check_netcdf])
def test_values_are_the_owners(gpu, tmp_path, check):
    for seed in range(5):
        check(tmp_path / f"{seed}", np.random.default_rng(seed))


@pytest.mark.parametrize(
    ("steps", "chunk_bytes", "count", "auto"),
    [
        ([], 1 << 20, 4, None),
        ([e.Shuffle(1)], 1 << 20, 3, "too small"),
        ([e.Blosc("lz4")], 1 << 20, 8, None),
        ([e.BitshuffleLz4(1)], 1 << 20, 7, "too few"),
        ([e.Lz4("hdf5")], 1 << 20, 127, "too few"),
        ([e.Zstd(), e.Crc32c()], 1 << 20, 128, None),
        ([e.Shuffle(1), e.Deflate("zlib"), e.Fletcher32()], 1 << 20, 128, None),
        ([e.Zstd(), e.Crc32c()], 16 << 20, 1000, "too large"),
        ([e.Blosc("lz4")], 64 << 20, 1000, None),
        ([e.Zstd(checksum=True)], 1 << 20, 128, "damage in Zstandard"),
        ([e.Blosc("zstd")], 1 << 20, 128, "damage in Zstandard"),
        ([e.Blosc("zlib")], 1 << 20, 128, "damage in Deflate"),
        ([e.Fletcher32(), e.Deflate("zlib")], 1 << 20, 128, "damage in Deflate"),
        ([e.Blosc("blosclz"), e.Crc32c()], 1 << 20, 128, "no GPU decoder"),
        ([], 2 << 30, 1, "no chunk of over"),
    ],
)
def test_the_choice(steps, chunk_bytes, count, auto):
    encoding = e.Encoding((*steps,), np.dtype("u1"), (chunk_bytes,), (0,), b"\0")
    why = choice.why_host(encoding, count, "auto")
    assert auto in why if auto else why is None
    assert choice.why_host(encoding, count, "host") == 'decode="host"'
    has_none, is_unsafe = (bool(auto) and word in auto for word in ("no ", "damage"))
    assert choice.why_host(encoding, count, "gpu") == (why if has_none else None)
    assert choice.why_host(encoding, count, "auto", True) == (
        why if has_none or is_unsafe else None
    )


@pytest.mark.parametrize(
    "compressors", [[ZSTD], [ZSTD, CRC], [{"name": "gzip", "configuration": {"level": 1}}]]
)
def test_auto_raises_for_damage_and_never_shows_it_to_nvcomp(
    gpu, simgpu, any_size_pays, tmp_path, compressors
):
    path = written(tmp_path, *compressors)
    found, transfers = read(path)
    assert found.tobytes() == VALUES.tobytes()
    assert bool(on_host(transfers)) == (CRC not in compressors)
    stored = (chunk := path / "c/5/0").read_bytes()
    chunk.write_bytes(stored[:12] + b"\xff" * (len(stored) - 12))
    before = simgpu.undefined_chunks()
    with pytest.raises(gs.FormatError):
        read(path)
    if CRC in compressors and simgpu.gds_enabled():
        with pytest.raises(gs.FormatError):
            read(path, gds="require")
    assert simgpu.undefined_chunks() == before


def test_a_chunk_that_skipped_its_checksum_is_not_trusted(gpu, simgpu, any_size_pays, tmp_path):
    with optional("h5py").File(path := tmp_path / "a.h5", "w") as file:
        options = {"chunks": (1, 200), "compression": "gzip", "fletcher32": True}
        dataset = file.create_dataset("a", data=VALUES, **options)
        dataset.id.write_direct_chunk((3, 0), b"\x78\x9c" + b"\xff" * 30, filter_mask=2)
    before = simgpu.undefined_chunks()
    with pytest.raises(gs.FormatError):
        read(path)
    assert simgpu.undefined_chunks() == before


def test_a_chunk_that_claims_too_much_is_refused(gpu, tmp_path):
    path = written(tmp_path, ZSTD)
    (path / "c/5/0").write_bytes(optional("numcodecs").Zstd().encode(bytes(1 << 20)))
    with pytest.raises(gs.FormatError, match="claims 1048576 bytes"):
        read(path, decode="gpu")


def test_the_host_decodes_a_chunk_of_an_unusual_form(gpu, tmp_path):
    path, encode = written(tmp_path, ZSTD), optional("numcodecs").Zstd().encode
    (path / "c/5/0").write_bytes(encode(VALUES[5, :50]) + encode(VALUES[5, 50:]))
    found, transfers = read(path, decode="gpu")
    assert found.tobytes() == VALUES.tobytes()
    assert on_host(transfers)


@pytest.mark.parametrize("words", ["wrong values from known chunks", "status 11", "not installed"])
def test_a_codec_that_does_not_work_is_not_used(
    gpu, simgpu, any_size_pays, untried, tmp_path, monkeypatch, words
):
    simgpu.miscompute("wrong" in words)
    if "status" in words:
        simgpu.fail("nvcompBatchedZstdDecompressAsync", 11, times=-1)
    if "installed" in words:
        monkeypatch.setattr(nvcomp, "library", lambda: None)
    found, transfers = read(path := written(tmp_path, ZSTD, CRC))
    assert found.tobytes() == VALUES.tobytes()
    assert any(words in transfer.reason for transfer in transfers)
    with pytest.raises(gs.Unsupported, match=words):
        read(path, decode="gpu")


def test_a_shard_goes_by_cufile_and_its_values_never_cross_the_link(
    gpu, simgpu, working_cufile, tmp_path
):
    values = np.zeros((4, 8192), "f4") + np.arange(1, 5, dtype="f4")[:, None]
    options = {"chunks": (1, 8192), "shards": values.shape, "compressors": [ZSTD, CRC]}
    zarr.create_array(path := tmp_path / "a.zarr", data=values, **options)
    read(path, gds="require")
    before = simgpu.link_bytes()
    found, transfers = read(path, gds="require")
    assert simgpu.link_bytes() - before - found.nbytes < values.nbytes / 20
    assert found.tobytes() == values.tobytes()
    assert {transfer.route for transfer in transfers} == {"host", "cufile"}


def test_cold_chunk_files_are_routed_as_one_transfer(gpu, working_cufile, tmp_path, monkeypatch):
    """Each alone is too small for cuFile, and for a look at the page cache."""
    monkeypatch.setattr(routes, "WORTHWHILE_BYTES", 1_100_000)
    values = np.frombuffer(noise(4 * 280_000), "u8").reshape(4, -1)
    path = tmp_path / "a.zarr"
    zarr.create_array(path, data=values, chunks=(1, values.shape[1]), compressors=None)

    def routes_of(index):
        found, transfers = read(path, index, decode="gpu")
        assert found.tobytes() == values[index].tobytes()
        return [transfer.route for transfer in transfers if transfer.route != "host"]

    (probe := tmp_path / "probe").write_bytes(bytes(2 << 20))
    drop_from_cache(probe)
    if "not cached" not in gs.Store(tmp_path, device="cpu").explain("probe").reason:
        pytest.skip("files in the temporary directory cannot be made cold")
    assert routes_of(...) == ["bounce"] * 4
    for index, expected in (..., ["cufile"] * 4), (slice(3), ["bounce"] * 3):
        for file in path.glob("c/*/0"):
            drop_from_cache(file)
        assert routes_of(index) == expected


@pytest.mark.parametrize("compressors", [[], [ZSTD, CRC]])
def test_auto_leaves_a_little_of_a_chunk_to_the_host(gpu, tmp_path, monkeypatch, compressors):
    """It keeps the chunk for the next read, or fetches only that little."""
    monkeypatch.setattr(choice, "WORTHWHILE_STREAMS", 0)
    values, transfers = np.zeros((1024, 1024), "f4"), []
    values[:, 0] = range(1024)
    zarr.create_array(tmp_path / "a", data=values, chunks=values.shape, compressors=compressors)
    array = gs.open_array((gs.Store(tmp_path, on_transfer=transfers.append), "a"), device="cuda")
    assert array[1].get().tobytes() == values[1].tobytes()
    assert all("too little" in reason for reason in on_host(transfers))
    transfers.clear()
    assert array[2].get().tobytes() == values[2].tobytes()
    assert sum(transfer.nbytes for transfer in transfers) == (0 if compressors else 4096)


def test_a_remote_chunk_takes_one_request(gpu, site, tmp_path):
    values = np.frombuffer(noise(280_000), "u8")
    zarr.create_array(tmp_path / "a.zarr", data=values, chunks=values.shape, compressors=None)
    array = gs.open_array(f"{site.url}/a.zarr", device="cuda", decode="gpu")
    assert array[:9].get().tobytes() == values[:9].tobytes()
    assert [r.method for r in site.requests if r.target.endswith("c/0")] == ["GET"]


@pytest.mark.parametrize("dtype", [">i2", ">f4", ">u8", ">c8", ">c16"])
def test_plain_arrays_are_swapped_on_the_gpu(cupy, working_cufile, tmp_path, dtype):
    values = np.frombuffer(noise(6 * 40 * np.dtype(dtype).itemsize), dtype).reshape(6, 40)
    expected = values.byteswap().view(values.dtype.newbyteorder())
    np.save(tmp_path / "a.npy", values)
    np.savez(tmp_path / "a.npz", a=values, b=values)
    with optional("h5py").File(tmp_path / "a.h5", "w") as file:
        file["a"] = values
    store = gs.Store(tmp_path, device="cuda", gds="require")
    both = gs.open_array([(store, "a.npy"), (store, "a.h5")])
    for index in ..., np.s_[4:9, 3:30], [7, 0, 8, 1, 7]:
        assert both[index].get().tobytes() == np.concatenate([expected] * 2)[index].tobytes()
    tied = cupy.empty(expected.shape, expected.dtype)
    gs.load((store, "a.npz"), into={"a": tied, "b": tied})
    assert tied.get().tobytes() == expected.tobytes()


def test_the_host_swaps_where_cupy_has_no_compiler(cupy, tmp_path, monkeypatch):
    def missing(gpu, kernel):
        raise lane.Unusable("no NVRTC")

    monkeypatch.setattr(lane, "_function", missing)
    monkeypatch.setattr(swapped, "compiles", lane.compiles.__wrapped__)
    np.save(path := tmp_path / "a.npy", VALUES.astype(">f4"))
    found, transfers = read(path)
    assert found.tobytes() == VALUES.tobytes()
    assert transfers[-1].reason.startswith("the byte order is converted on the host")


def test_cupys_pool_keeps_no_large_scratch_from_pytorch(gpu, cupy, tmp_path, monkeypatch):
    array = gs.open_array(written(tmp_path, ZSTD, shards=VALUES.shape), device="cuda", decode="gpu")
    out, pool = array[...], cupy.get_default_memory_pool()
    monkeypatch.setattr(decoder, "is_instance", lambda *_: True)  # PyTorch may lack CUDA here.
    for kept_bytes in 1 << 20, VALUES.nbytes:
        monkeypatch.setattr(decoder, "KEPT_BESIDE_PYTORCH_BYTES", kept_bytes)
        pool.free_all_blocks()
        before = pool.total_bytes()
        array.source.read_into(..., out)
        assert (pool.total_bytes() > before) == (kept_bytes > VALUES.nbytes)


def test_parts_are_bounded_and_one_is_read_while_another_is_decoded(gpu, tmp_path, monkeypatch):
    path = written(tmp_path, ZSTD, shards=VALUES.shape)
    monkeypatch.setattr(decoder, "MAX_SCRATCH_BYTES", decoder.LANES * 7 * 2 * VALUES[0].nbytes)
    sizes, reads, fetch, undo = [], itertools.count(), decoder.fetch, decoder.undo
    is_decoding, was_read = threading.Event(), threading.Event()

    def reading(lane, batch, chunks):
        if is_later := next(reads):
            assert is_decoding.wait(60)
        found = fetch(lane, batch, chunks)
        if is_later:
            was_read.set()
        return found

    def undoing(lane, steps, chunks, nbytes):
        sizes.append(len(chunks))
        is_decoding.set()
        assert was_read.wait(60)
        return undo(lane, steps, chunks, nbytes)

    monkeypatch.setattr(decoder, "fetch", reading)
    monkeypatch.setattr(decoder, "undo", undoing)
    assert read(path, decode="gpu")[0].tobytes() == VALUES.tobytes()
    assert sizes == [2] * 6


def test_auto_takes_the_host_where_the_gpu_has_no_room(gpu, any_size_pays, tmp_path, monkeypatch):
    def full(*_):
        raise DeviceFull("no room")

    monkeypatch.setattr(decoder, "undo", full)
    path = written(tmp_path, ZSTD, CRC)
    assert read(path)[0].tobytes() == VALUES.tobytes()
    with pytest.raises(DeviceFull):
        read(path, decode="gpu")


@pytest.mark.parametrize("index", [0, 1])
def test_a_read_is_ordered_with_the_callers_stream(gpu, cupy, simgpu, tmp_path, index):
    path = written(tmp_path, ZSTD, shards=VALUES.shape)
    with cuda.load().gpu(index).current(), cupy.cuda.Stream(non_blocking=True) as stream:
        array = gs.open_array(path, device=f"cuda:{index}", decode="gpu")
        array[0]
        out = cupy.empty_like(VALUES)
        simgpu.delay(300_000)
        out.data.memset_async(1, out.nbytes, stream)
        simgpu.delay(1000)
        array.source.read_into(..., out)
        at_return = simgpu.peek(out.data.ptr, out.nbytes)
        assert at_return == out.get().tobytes() == VALUES.tobytes()


@pytest.mark.parametrize("shards", [None, (6, 200)])
def test_remote_chunks_come_by_bounce(gpu, site, tmp_path, shards):
    written(tmp_path, ZSTD, shards=shards)
    (tmp_path / "a.zarr/c/1/0").unlink()
    transfers = []
    store = gs.Store(site.url, on_transfer=transfers.append)
    found = gs.open_array((store, "a.zarr"), device="cuda", decode="gpu")[...]
    assert found.get().tobytes() == zarr.open_array(tmp_path / "a.zarr")[...].tobytes()
    assert {transfer.route for transfer in transfers} == {"host", "bounce"}
    assert not on_host(transfers)


@pytest.mark.parametrize("call", ["cuLaunchKernel", "nvcompBatchedZstdDecompressAsync"])
def test_a_failed_launch_raises_and_leaks_nothing(gpu, cupy, simgpu, tmp_path, call):
    path = written(tmp_path, ZSTD, CRC, shards=VALUES.shape)
    read(path, decode="gpu")
    pool, before = cupy.get_default_memory_pool(), simgpu.count(call)
    read(path, decode="gpu")
    gc.collect()
    used_bytes = pool.used_bytes()
    for skip in range(simgpu.count(call) - before):
        simgpu.fail(call, 1000 if "nvcomp" in call else 719, skip)
        with pytest.raises(gs.DeviceError):
            read(path, decode="gpu")
    assert read(path, decode="gpu")[0].tobytes() == VALUES.tobytes()
    gc.collect()
    assert pool.used_bytes() == used_bytes


def test_pytorchs_tensors(gpu, device, any_size_pays, tmp_path):
    path = written(tmp_path, ZSTD, CRC)
    array = gs.open_array(path, device=device, framework="torch", decode="auto")
    assert array[2:9].cpu().numpy().tobytes() == VALUES[2:9].tobytes()
