"""What reaches a GPU undecoded: the manual's table, the doctor's finding and real reads agree."""

import io
import json
import re
import tarfile

import numpy as np
import pytest

import gds_store as gs
from gds_store.cli.doctor import contents
from gds_store.formats.chunks.gpu import nvcomp
from gds_store.formats.undecoded import contents_of
from tests.support import REPOSITORY, optional


def with_numpy(save, dtype="f4"):
    def write(path, values):
        with path.open("wb") as file:
            save(file, values.astype(dtype))

    return write


def with_h5py(filters=lambda plugins: {}, chunked=True):
    def write(path, values):
        options = filters(optional("hdf5plugin"))
        chunks = (2, values.shape[1] // 2) if chunked else None
        with optional("h5py").File(path, "w") as file:
            file.create_dataset("a", data=values, chunks=chunks, **options)

    return write


def with_netcdf(form="NETCDF4", **options):
    def write(path, values):
        with optional("netCDF4").Dataset(path, "w", format=form) as file:
            file.createDimension("t", len(values) if form == "NETCDF4" else None)
            file.createDimension("x", values.shape[1])
            for name in "ab":
                file.createVariable(name, "f4", ["t", "x"], **options)[:] = values

    return write


def with_zarr(version, compressors=lambda zarr: "auto"):
    def write(path, values):
        zarr = optional("zarr")
        chunks = max(len(values) // 4, 1), values.shape[1]
        options = {"zarr_format": version, "compressors": compressors(zarr), "chunks": chunks}
        zarr.create_array(path, name="a", data=values, **options)

    return write


def checked_zstd(path, values):
    zarr = optional("zarr")
    codecs = [zarr.codecs.ZstdCodec(), zarr.codecs.Crc32cCodec()]
    zarr.create_array(path, name="a", data=values, compressors=codecs, chunks=(1, values.shape[1]))


def with_arrow(kind="new_file", text=False, **options):
    def write(path, values):
        pa = optional("pyarrow")
        table = pa.table({"a": ["word"] * 9} if text else {"a": values[0], "b": values[1]})
        settings = pa.ipc.IpcWriteOptions(**options)
        with getattr(pa.ipc, kind)(path, table.schema, options=settings) as writer:
            writer.write(table)

    return write


def parquet(path, values):
    optional("pyarrow.parquet").write_table(optional("pyarrow").table({"a": values[0]}), path)


def tar(path, values):
    with tarfile.open(path, "w") as archive:
        (member := tarfile.TarInfo("0.bin")).size = values[0].nbytes
        archive.addfile(member, io.BytesIO(values[0].tobytes()))


def pytorch(path, values):
    optional("torch").save({"a": optional("torch").from_numpy(values)}, path)


def load(url, decode):
    gs.load(url)


def array(url, decode):
    gs.open_array(url, name="a", decode=decode)[...]


def table(url, decode):
    gs.read_table(url)


def samples(url, decode):
    gs.Flow.from_tar(url).collect()


# For each row of the manual's table: how it is read, and the files that it stands for.
ROWS = {
    "`.npy`": (load, with_numpy(np.save), with_numpy(lambda file, a: np.save(file, a.T))),
    "`.npy`, big-endian": (load, with_numpy(np.save, ">f4")),
    "`.npz`": (load, with_numpy(np.savez)),
    "`.npz`, compressed": (load, with_numpy(np.savez_compressed)),
    "safetensors": (load, lambda path, a: optional("safetensors.numpy").save_file({"a": a}, path)),
    "PyTorch's `.pt`": (load, pytorch),
    "Classic NetCDF": (array, with_netcdf("NETCDF3_64BIT_DATA")),
    "HDF5 or NetCDF-4, contiguous": (array, with_h5py(chunked=False), with_netcdf()),
    "HDF5 or NetCDF-4, in chunks with no filter": (array, with_h5py()),
    "HDF5 with LZ4, or bitshuffle and LZ4": (
        array,
        with_h5py(lambda plugins: plugins.LZ4()),
        with_h5py(lambda plugins: plugins.Bitshuffle()),
    ),
    "HDF5 or NetCDF-4 with zlib": (array, with_netcdf(zlib=True, complevel=1)),
    "HDF5 with zlib and Fletcher-32": (
        array,
        with_h5py(lambda _: {"compression": 1, "fletcher32": True}),
    ),
    "HDF5 with another filter, such as LZF": (array, with_h5py(lambda _: {"compression": "lzf"})),
    "Zarr, uncompressed": (array, with_zarr(3, lambda _: None)),
    "Zarr 2's default: Blosc with LZ4": (array, with_zarr(2, lambda _: {"id": "blosc"})),
    "Zarr 3's default: Zstandard": (array, with_zarr(3)),
    "Zarr 3 with Zstandard and CRC-32C": (array, checked_zstd),
    "Arrow, numbers and times": (table, with_arrow()),
    "Arrow, strings": (table, with_arrow(text=True)),
    "Arrow, compressed or a stream": (
        table,
        with_arrow(compression="lz4"),
        with_arrow("new_stream"),
    ),
    "Parquet": (table, parquet),
    "tar": (samples, tar),
}
MANUAL = {
    row: {"auto": default == "All", "gpu": demanded == "All"}
    for row, default, demanded in re.findall(
        r"^\| (.*?) \| (All|None) \| (All|None) \|",
        (REPOSITORY / "docs/gds.md").read_text(),
        re.MULTILINE,
    )
}
LARGE = 128, 16 << 10  # Enough bytes and chunks for decoding on a GPU to pay.


def test_each_row_of_the_manual_is_tried():
    assert [*MANUAL] == [*ROWS]


@pytest.mark.parametrize("row", ROWS)
def test_the_doctor_says_what_the_manual_does(tmp_path, row):
    for number, write in enumerate(ROWS[row][1:]):
        write(path := tmp_path / str(number), np.ones(LARGE, "f4"))
        for decode, expected in MANUAL[row].items():
            assert contents.find(str(path), {}, decode, has_gpu=False).share == expected


@pytest.mark.parametrize("row", ROWS)
def test_a_read_does_what_the_manual_says(tmp_path, working_cufile, row):
    """Under gds="require" a read raises just if bytes would pass through the host."""
    read, *writers = ROWS[row]
    store = gs.Store(tmp_path, device="cuda", gds="require")
    for number, write in enumerate(writers):
        write(tmp_path / str(number), np.ones((4, 16), "f4"))
        for decode, expected in MANUAL[row].items():
            portions = contents_of(store, str(number), decode).portions
            assert {portion.is_undecoded for portion in portions} == {expected}
            if expected:
                read((store, str(number)), decode)
                continue
            with pytest.raises((gs.GdsUnavailable, gs.Unsupported)) as raised:
                read((store, str(number)), decode)
            assert portions[0].why.rpartition(", as ")[2] in str(raised.value)


def mixed(path):
    with optional("h5py").File(path, "w") as file:
        file["plain"], file["words"] = np.ones(750, "f4"), np.array([b"0123456789"] * 100)


def test_the_command_weighs_arrays_by_their_stored_bytes(tmp_path, site, cli):
    mixed(tmp_path / "a.h5")
    found = json.loads(cli("doctor", "--json", f"{site.url}/a.h5").out)["contents"]
    assert (found["format"], found["share"], found["problem"]) == ("HDF5", 0.75, None)
    assert [(way["undecoded"], way["nbytes"], way["names"]) for way in found["ways"]] == [
        (True, 3000, ["plain"]),
        (False, 1000, ["words"]),
    ]


def test_what_people_read(tmp_path):
    mixed(path := tmp_path / "a.h5")
    assert contents.rows(contents.find(str(path), {}, "auto", False), has_gpu=False)[:3] == [
        ("format", "HDF5"),
        ("undecoded", "75% of 4.0 kB of data would reach a GPU as it is stored"),
        ("", "3.0 kB undecoded (plain): its items are stored as they are"),
    ]


def test_an_absent_nvcomp_counts_only_where_there_is_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(nvcomp, "library", lambda: None)
    with_zarr(3)(tmp_path, np.ones((4, 16), "f4"))
    for has_gpu in (True, False):
        found = contents.find(str(tmp_path / "a"), {}, "gpu", has_gpu)
        assert (found.share, "extra nvcomp" in found.ways[0].why) == (not has_gpu, True)


def test_a_sharded_model_and_a_table_of_both_kinds(tmp_path):
    tensors = {name: np.ones(100, "f4") for name in "ab"}
    gs.save(tmp_path / "model/model.safetensors", tensors, shard_bytes=400)
    (way,) = contents.find(str(tmp_path / "model"), {}, "auto", False).ways
    assert (way.undecoded, way.nbytes, way.names) == (True, 800, ["a", "b"])

    pa, feather = optional("pyarrow"), optional("pyarrow.feather")
    columns = pa.table({"n": np.arange(1000), "s": ["word"] * 1000})
    feather.write_feather(columns, tmp_path / "t", compression="uncompressed", chunksize=300)
    ways = contents.find(str(tmp_path / "t"), {}, "auto", False).ways
    assert [(way.undecoded, way.names) for way in ways] == [(False, ["s"]), (True, ["n"])]
    assert ways[1].nbytes == 8000


def test_other_paths_have_no_finding_and_damage_is_told(tmp_path):
    (tmp_path / "raw").write_bytes(bytes(range(256)))
    (tmp_path / "config.json").write_text('{"a": 1}')
    (tmp_path / "empty").touch()
    for name in ("raw", "config.json", "empty", "absent", "."):
        assert contents.find(str(tmp_path / name), {}, "auto", False) is None
    mixed(path := tmp_path / "a.h5")
    path.write_bytes(path.read_bytes()[:-9])
    found = contents.examine_contents(str(path), {}, "auto", False)
    assert found.share is None
    assert "truncated" in contents.rows(found, False)[0][1]


def test_a_large_zarr_array_is_not_listed_in_full(tmp_path, monkeypatch):
    monkeypatch.setattr("gds_store.formats.undecoded.MOST_LISTED", 3)
    values = np.ones(80, "i1")
    optional("zarr").create_array(tmp_path, data=values, chunks=(8,), compressors=None)
    (tmp_path / "c/9").unlink()  # Only a whole listing would miss it.
    assert contents.find(str(tmp_path), {}, "auto", False).ways[0].nbytes == 80


def test_a_group_without_arrays_is_told(tmp_path):
    optional("zarr").create_group(tmp_path)
    with pytest.raises(gs.Unsupported, match="no array was found"):
        contents.find(str(tmp_path), {}, "auto", False)
