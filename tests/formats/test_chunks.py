"""Arrays in chunks: what is read and kept, what is refused, and Zarr's folders."""

import gzip
import pickle
import shutil
import struct
import tracemalloc
import zlib

import numpy as np
import pytest

import gds_store as gs
from gds_store.formats.arrays.hdf5 import index
from gds_store.formats.chunks import cache, codecs
from gds_store.formats.chunks.gpu.decoder import GpuDecoder
from tests.formats.samples import assert_same, numbers, replace
from tests.servers import Response
from tests.support import MIB, optional

h5py, zarr, numcodecs = optional("h5py"), optional("zarr"), optional("numcodecs")
hdf5plugin = optional("hdf5plugin")

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

VALUES = np.random.default_rng(0).integers(0, 1000, (48, 40, 20), "i4")
CHUNK = 16, 20, 20
KINDS = ["gzip", "lzf", "zarr", "shards", "delta"]


def write(folder, kind, values=VALUES):
    """Returns the name."""
    if kind in ("gzip", "lzf"):
        with h5py.File(folder / "draft", "w") as file:
            file.create_dataset("t", data=values, chunks=CHUNK, compression=kind)
        return (folder / "draft").replace(folder / "a.h5").name
    options = {
        "shards": {"shards": (48, 20, 20)},
        "delta": {"zarr_format": 2, "filters": numcodecs.Delta("i4")},
    }.get(kind, {})
    zarr.create_array(folder / "a.zarr", data=values, chunks=CHUNK, overwrite=True, **options)
    return "a.zarr"


def watched(folder, name, **options):
    store = gs.Store(folder, device="cpu", on_transfer=(transfers := []).append)
    lazy = gs.open_array((store, name), **options)
    transfers.clear()
    return lazy, transfers


def chunks_read(transfers):
    """As a multiple of what all the values take, which is more than they do compressed."""
    return sum(transfer.nbytes for transfer in transfers) / VALUES.nbytes


@pytest.mark.parametrize("kind", KINDS)
def test_rows_decode_their_chunk_once(tmp_path, kind):
    lazy, transfers = watched(tmp_path, write(tmp_path, kind))
    for row in range(48):
        lazy[row][...] = -1  # A result shares nothing with what is kept.
        assert_same(lazy[row], VALUES[row])
    assert 0.2 < chunks_read(transfers) < 1.1


@pytest.mark.parametrize("kind", KINDS)
def test_a_kept_chunk_is_never_stale(tmp_path, kind):
    lazy, _ = watched(tmp_path, name := write(tmp_path, kind))
    assert_same(lazy[0], VALUES[0])
    if name == "a.h5":
        write(tmp_path, kind, VALUES[::-1])
        with pytest.raises(gs.Changed):
            lazy[1]
        return
    for value in (7, 8, 0):  # Of one size, and then missing.
        zarr.open_array(tmp_path / name)[:16] = value
        assert (lazy[1] == value).all()


def test_the_cache_is_bounded_and_goes_with_its_array(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CACHE_BYTES", 60_000)
    name = write(tmp_path, "gzip")
    arrays = [watched(tmp_path, name)[0] for _ in range(3)]

    def kept_bytes():
        numpy = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(numpy).traces)

    tracemalloc.start()
    try:
        assert all(lazy[row].any() for lazy in arrays for row in (0, 16, 32))
        assert 50_000 < kept_bytes() < 60_000
        assert len(pickle.dumps(arrays[-1])) < 10_000
        arrays.clear()
        assert kept_bytes() < 5000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["gzip", "zarr"])
@pytest.mark.parametrize(("rows", "seed"), [(4, None), (5, None), (20, None), (4, 1)])
def test_a_flow_follows_the_chunks(tmp_path, monkeypatch, kind, rows, seed):
    monkeypatch.setattr(cache, "CACHE_BYTES", 0)
    lazy, transfers = watched(tmp_path, write(tmp_path, kind))
    np.save(tmp_path / "a.npy", VALUES)
    found, expected = (
        gs.Flow.from_rows(array, rows=rows, shuffle_seed=seed).collect()
        for array in (lazy, gs.open_array(tmp_path / "a.npy", device="cpu"))
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours, theirs)
    assert not np.shares_memory(found[0].base, found[1].base)
    assert chunks_read(transfers) < 0.6


def test_dask_follows_the_chunks(tmp_path):
    lazy, _ = watched(tmp_path, write(tmp_path, "zarr"))
    with optional("dask").config.set({"array.chunk-size": "60kB"}):
        chunks = lazy.to_dask().chunks
    assert np.prod([*map(len, chunks)]) > 1
    assert not any(n % step for lengths, step in zip(chunks, CHUNK, strict=True) for n in lengths)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_few_chunks_of_many_are_not_listed(tmp_path, monkeypatch, libver, compression):
    with h5py.File(tmp_path / "a.h5", "w", libver=libver, userblock_size=512) as file:
        layout = {"chunks": (2,), "compression": compression, "fillvalue": 9}
        file.create_dataset("t", (10_000,), "i4", **layout)[:9000] = numbers(9000, dtype="i4")
    listings, grid = [], index.ChunkIndex._grid
    monkeypatch.setattr(index.ChunkIndex, "_grid", lambda *a: listings.append(1) or grid(*a))
    lazy, _ = watched(tmp_path, "a.h5")
    assert lazy[[8999, 4, 5000]].tolist() == [8999, 4, 5000]
    assert not listings
    assert lazy[8999:9001].tolist() == [8999, 9]
    assert lazy[::5000].tolist() == [0, 5000]
    assert listings == [1]


def unsized(frame):
    """A frame of Zstandard for 256 to 65,791 bytes, as a stream's writer leaves it."""
    assert frame[4] == 0x60
    return frame[:4] + b"\x00\x40" + frame[7:]


ZSTD = numcodecs.Zstd()
WRITERS = {
    "zstd": (ZSTD, ZSTD.encode),
    "zstd with no size": (ZSTD, lambda data: unsized(ZSTD.encode(data))),
    "zstd in frames": (ZSTD, lambda data: ZSTD.encode(data[:9]) + ZSTD.encode(data[9:])),
    "gzip in members": (numcodecs.GZip(), lambda d: gzip.compress(d[:9]) + gzip.compress(d[9:])),
    "zlib": (numcodecs.Zlib(), zlib.compress),
    "blosc": (numcodecs.Blosc(), numcodecs.Blosc().encode),
    "lz4": (numcodecs.LZ4(), numcodecs.LZ4().encode),
    "none": (None, bytes),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_chunk_of_another_size_is_refused(tmp_path, writer):
    (codec, encode), values = WRITERS[writer], numbers(1000, dtype="u2")
    layout = {"shape": 500, "chunks": (500,), "dtype": "u2", "compressors": codec}
    zarr.create_array(tmp_path, zarr_format=2, **layout)
    lazy = gs.open_array(tmp_path, device="cpu")
    replace(tmp_path / "0", whole := encode(values[:500].tobytes()))
    assert_same(lazy[:], values[:500])
    replace(tmp_path / "0", encode(values.tobytes()))
    with pytest.raises(gs.FormatError, match=r"/0.*claims more than the 1000 bytes"):
        lazy[:]
    for damaged in encode(values[:400].tobytes()), whole[:-9], whole[:3], b"":
        replace(tmp_path / "0", damaged)
        with pytest.raises(gs.FormatError):
            lazy[:]
    with (tmp_path / "0").open("wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(gs.FormatError, match="stored bytes"):
        lazy[:]


@pytest.mark.parametrize(
    ("options", "data"),
    [
        ({"compression": "gzip"}, zlib.compress(bytes(MIB))),
        (hdf5plugin.LZ4(), struct.pack(">QII", 1 << 40, 1 << 20, 1) + b"x"),
        (hdf5plugin.Bitshuffle(), struct.pack(">QII", 1 << 40, 8192, 1) + b"x"),
        (hdf5plugin.Zstd(), ZSTD.encode(bytes(MIB))),
    ],
    ids=["gzip", "lz4", "bitshuffle", "zstd"],
)
def test_a_chunk_of_hdf5_that_claims_too_much_is_refused(tmp_path, options, data):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("t", data=numbers(16), chunks=(8,), **options)
        dataset.id.write_direct_chunk((8,), data)
    assert_same((lazy := gs.open_array(path, device="cpu"))[:8], numbers(8))
    with pytest.raises(gs.FormatError, match="claims more than the 32 bytes"):
        lazy[:]


@pytest.mark.parametrize("codec", [zarr.codecs.Crc32cCodec(), numcodecs.Fletcher32()])
def test_a_checksum_is_checked(tmp_path, codec):
    version = 2 if isinstance(codec, numcodecs.Fletcher32) else 3
    zarr.create_array(tmp_path, data=numbers(9), compressors=codec, zarr_format=version)
    chunk = tmp_path / ("0" if version == 2 else "c/0")
    replace(chunk, b"\1" + chunk.read_bytes()[1:])
    with pytest.raises(gs.FormatError, match="checksum"):
        gs.open_array(tmp_path, device="cpu")[:]


def test_a_damaged_shard_is_not_read_as_fill_values(tmp_path):
    lazy, _ = watched(tmp_path, write(tmp_path, "shards"))
    whole = (shard := tmp_path / "a.zarr/c/0/0/0").read_bytes()
    for data, words in (whole[:9], "truncated"), (whole[:-1], "checksum"), (whole[9000:], "past"):
        replace(shard, data)
        with pytest.raises(gs.FormatError, match=words):
            lazy[:]


@pytest.mark.parametrize("dtype", ["u1", "i2", ">u4", "f8", "c16"])
@pytest.mark.parametrize(
    "options",
    [
        {"compression": "gzip", "shuffle": True, "fletcher32": True},
        hdf5plugin.Bitshuffle(),
        hdf5plugin.Blosc(),
        hdf5plugin.LZ4(nbytes=2000),
        hdf5plugin.Zstd(),
    ],
    ids=["gzip", "bitshuffle", "blosc", "lz4", "zstd"],
)
def test_the_filters_of_hdf5_are_decoded_without_h5py(tmp_path, dtype, options):
    random = np.random.default_rng(0)
    values = np.append(random.integers(0, 9, 9000), random.integers(0, 1 << 62, 1011)).astype(dtype)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("t", data=values, chunks=(5003,), **options)
    lazy, transfers = watched(tmp_path, "a.h5")
    assert_same(lazy[:], values)
    assert [transfer for transfer in transfers if "h5py" in transfer.reason] == []


@pytest.mark.parametrize("kind", ["gzip", "zarr"])
def test_without_the_codecs_libraries(tmp_path, monkeypatch, kind):
    for library, old in (numcodecs, "0.15.1"), (optional("deflate"), "0.7.0"):
        monkeypatch.setattr(library, "__version__", old)
    monkeypatch.setattr(codecs, "_library", codecs._library.__wrapped__)
    lazy, transfers = watched(tmp_path, write(tmp_path, kind))
    assert_same(lazy[:], VALUES)
    assert {"numcodecs is missing or too old" in t.reason for t in transfers} == {kind == "zarr"}


@pytest.mark.parametrize("kind", KINDS)
def test_chunks_that_the_host_decodes_for_a_gpu_say_so(cupy, tmp_path, kind):
    lazy, transfers = watched(tmp_path, name := write(tmp_path, kind), device="cuda")
    assert_same(lazy[::-1], VALUES[::-1])
    assert {(t.route, "on the host, as" in t.reason) for t in transfers} == {("bounce", True)}
    assert lazy.source.undecoded()[0] == 0
    with pytest.raises(gs.GdsUnavailable, match="on the host"):
        gs.open_array((gs.Store(tmp_path, gds="require"), name))[0]
    if kind in ("lzf", "delta"):
        with pytest.raises(gs.Unsupported, match="reads it on the host"):
            gs.open_array(tmp_path / name, decode="gpu")[0]


def test_what_a_gpu_leaves_is_decoded_on_the_host(cupy, tmp_path, monkeypatch):
    zarr.create_array(tmp_path / "a", data=VALUES[:6, :6, :4], chunks=(3, 4, 4), compressors=None)
    lazy, transfers = watched(tmp_path, "a", device="cuda", decode="gpu")
    lazy[:1]  # The first use tries the decoder out.
    transfers.clear()
    monkeypatch.setattr(GpuDecoder, "decode", lambda self, batch, dest: [*batch.chunks])
    rows, columns = [5, 0, 4, 1], [0, 5, 1]
    assert_same(lazy.oindex[rows, columns, ::-1], VALUES[np.ix_(rows, columns, [3, 2, 1, 0])])
    assert {(t.route, "not as expected" in t.reason) for t in transfers} == {("bounce", True)}


def test_options_that_make_no_sense(tmp_path):
    name = write(tmp_path, "zarr")
    for decode, words in ("cuda", "must be"), ("gpu", 'device is "cpu"'):
        with pytest.raises(ValueError, match=words):
            watched(tmp_path, name, decode=decode)
    lazy, _ = watched(tmp_path, name)
    for bad in np.s_[48], np.s_[[0, -49]], np.s_[0, 0, 0, 0], np.s_[[[0]]], np.s_[None]:
        with pytest.raises(IndexError):
            lazy.oindex[bad]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("is_remote", [False, True])
def test_an_array_may_grow_but_not_become_another(tmp_path, site, version, is_remote):
    def create(**changes):
        options = {"data": numbers(8), "chunks": (4,), "attributes": {"scale_factor": 2.0}}
        return zarr.create_array(tmp_path, zarr_format=version, overwrite=True, **options | changes)

    array = create()
    lazy = gs.open_array((gs.Store(site.url if is_remote else tmp_path), ""), device="cpu")
    array.append(numbers(3))
    array.attrs["note"] = "longer"
    assert lazy[:].tolist() == [*range(0, 16, 2)]
    for changes in [
        {"data": numbers(8, dtype="i4")},
        {"data": numbers(8, dtype="f8")},
        {"data": numbers(7)},
        {"chunks": (2,)},
        {"attributes": {"scale_factor": 3.0}},
    ]:
        create(**changes)
        with pytest.raises(gs.Changed):
            lazy[:]
    shutil.rmtree(tmp_path)
    with pytest.raises(gs.Changed):
        lazy[:]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("folder", ["cube", "cube.zarr"])
def test_arrays_of_a_group(tmp_path, site, version, folder):
    group = zarr.create_group(tmp_path / folder, zarr_format=version)
    group.create_array("a/b", data=numbers(8), chunks=(4,))
    group.create_array("gone", data=numbers(8))
    zarr.consolidate_metadata(tmp_path / folder)
    group.create_array("a/b", data=(values := numbers(9, dtype="u1")), overwrite=True)
    for root in str(tmp_path), site.url:
        assert_same(gs.open_array(f"{root}/{folder}", name="/a/b", device="cpu")[:], values)
        assert_same(gs.open_array(f"{root}/{folder}/a/b", device="cpu")[:], values)
        for name, error in (None, ValueError), ("a", KeyError), ("../a", KeyError):
            with pytest.raises(error, match="has 'a/b', 'gone'"):
                gs.open_array(f"{root}/{folder}", name=name)
        with pytest.raises(gs.NotFound):
            gs.open_array(f"{root}/other-{folder}")
    shutil.rmtree(tmp_path / folder / "gone")
    with pytest.raises(KeyError, match="lacks an array 'gone'"):
        gs.open_array(tmp_path / folder, name="gone")


@pytest.mark.parametrize(("kind", "document"), [("zarr", "zarr.json"), ("delta", ".zarray")])
def test_a_near_miss_of_a_zarr_array_is_told_what_to_open(tmp_path, kind, document):
    folder = tmp_path / write(tmp_path, kind)
    with pytest.raises(gs.FormatError, match=r"Zarr's metadata.*Open the folder"):
        gs.open_array(folder / document)
    with pytest.raises(KeyError, match="is an array itself, so leave out name='t'"):
        gs.open_array(folder, name="t")


@pytest.mark.parametrize("kind", ["gzip", "zarr"])
def test_a_level_of_a_pyramid_is_not_named_by_a_number(tmp_path, kind):
    with pytest.raises(TypeError, match="name must be a string, not 0"):
        gs.open_array(tmp_path / write(tmp_path, kind), name=0)


@pytest.mark.parametrize("kind", ["zarr", "shards", "delta"])
def test_a_read_from_a_server_asks_for_its_chunks_alone(tmp_path, site, kind):
    values = np.where(np.arange(48)[:, None, None] < 32, VALUES, 0)  # The last chunks are missing.
    lazy = gs.open_array(f"{site.url}/{write(tmp_path, kind, values)}", device="cpu")
    site.requests.clear()
    assert_same(lazy[:32, 20:], values[:32, 20:])
    names = {request.target.removeprefix("/a.zarr/") for request in site.requests}
    chunks = {"zarr": {"c/0/1/0", "c/1/1/0"}, "shards": {"c/0/1/0"}, "delta": {"0.1.0", "1.1.0"}}
    assert names - {"zarr.json", ".zarray", ".zattrs"} == chunks[kind]
    assert len(site.requests) <= 4
    for rows in np.s_[:], 31, 30, 47:
        assert_same(lazy[rows], values[rows])
    site.fault = lambda request, answer: (
        answer(request) if "z" in request.target[8:] else Response(403)
    )
    with pytest.raises(gs.PermissionDenied):
        lazy[:]


def test_metadata_that_cannot_be_used(tmp_path):
    zarr.create_array(tmp_path / "a", data=numbers(8), zarr_format=2)
    text = (path := tmp_path / "a/.zarray").read_text()
    for changed, error, words in [
        (text[:-2], gs.FormatError, "not valid JSON"),
        (text.replace("<f4", "what"), gs.FormatError, "cannot read its metadata"),
        (text.replace('"zstd"', '"unheard"'), gs.Unsupported, "unheard"),
        (text.replace('"zstd"', '"pickle"'), gs.Unsupported, "run any code"),
    ]:
        assert changed != text
        path.write_text(changed)
        with pytest.raises(error, match=words):
            gs.open_array(tmp_path / "a")


def test_the_labels_of_hdf5(tmp_path):
    with optional("netCDF4").Dataset(path := tmp_path / "a.nc", "w") as file:
        for name in "tx":
            file.createDimension(name, 2)
        file.createVariable("t", "f4", ("t", "x"))
        variable = file.createGroup("g").createVariable("a", "i2", ("x", "t"), chunksizes=(1, 2))
        variable.setncatts({"units": "°C", "scale_factor": 0.5, "valid_range": [0, 9], "n": 3})
    lazy = pickle.loads(pickle.dumps(gs.open_array(path, name="g/a")))
    np.testing.assert_equal(lazy.attrs, {"units": "°C", "valid_range": [0, 9], "n": 3})
    assert (lazy.dims, lazy.chunks) == (("x", "t"), (1, 2))
    assert gs.open_array(path, name="g/a", mask_and_scale=False).attrs["scale_factor"] == 0.5
    assert ((scale := gs.open_array(path, name="t")).dims, scale.attrs) == (("t", "x"), {})
    plain = gs.open_array(tmp_path / write(tmp_path, "gzip"))
    assert (plain.attrs, plain.dims, plain.chunks) == ({}, None, CHUNK)
