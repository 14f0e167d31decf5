"""Chunks of HDF5 that h5py would crash on or misread, and rare forms that are no damage."""

import struct

import numpy as np
import pytest

import gds_store as gs
from tests.formats.samples import assert_same
from tests.support import optional

h5py, hdf5plugin = optional("h5py"), optional("hdf5plugin")

VALUES = np.random.default_rng(0).integers(1, 50, 60_003, "i4")
FILTERS = {
    "gzip": {"compression": "gzip"},
    "shuffle": {"shuffle": True},
    "fletcher32": {"fletcher32": True},
    "lz4": hdf5plugin.LZ4(nbytes=1 << 16),
    "bitshuffle": hdf5plugin.Bitshuffle(),
    "blosc": hdf5plugin.Blosc(),
    "zstd": hdf5plugin.Zstd(),
}


def stored(path, options, values=VALUES):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("t", data=values, chunks=values.shape, **options)
        return dataset.id.read_direct_chunk((0,))[1]


def with_chunk(path, options, data, like=VALUES):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("t", like.shape, like.dtype, chunks=like.shape, **options)
        dataset.id.write_direct_chunk((0,), data)
    return gs.open_array(path, device="cpu")


@pytest.mark.parametrize("name", FILTERS)
def test_a_chunk_that_is_short_long_or_cut(tmp_path, name):
    path, options = tmp_path / "a.h5", FILTERS[name]
    whole = stored(path, options)
    others = [stored(path, options, values) for values in (VALUES[:1000], np.tile(VALUES, 2))]
    for data in *others, whole[: len(whole) // 2], whole[:-1], whole[:3]:
        lazy = with_chunk(path, options, data)
        for index in np.s_[:], 0:
            with pytest.raises(gs.FormatError, match=r"a\.h5.*a chunk is (damaged|truncated)"):
                lazy[index]


@pytest.mark.parametrize(
    ("name", "places"),
    [("lz4", (5, 8, 11, 12, 13)), ("bitshuffle", (5, 8, 11, 12, 13)), ("blosc", (5, 11, 14, 19))],
)
def test_a_header_that_lies(tmp_path, name, places):
    whole = stored(path := tmp_path / "a.h5", FILTERS[name])
    for place in places:
        lazy = with_chunk(path, FILTERS[name], whole[:place] + b"\x7f" + whole[place + 1 :])
        with pytest.raises(gs.FormatError, match=r"a chunk is (damaged|truncated)"):
            lazy[:]


def assert_as_h5py(path):
    with h5py.File(path) as file:
        assert_same(gs.open_array(path, device="cpu")[:], file["t"][:])


def test_a_block_of_bitshuffle_that_compresses_to_its_own_size(tmp_path):
    # Four literals, a match of five, and so many literals that their count takes a byte.
    block = b"\x41abcd\x02\x00" + bytes([0xF0, 55 - 15, *range(55)])
    data = struct.pack(">QII", 64, 64, len(block)) + block
    assert len(block) == 64
    with_chunk(path := tmp_path / "a.h5", FILTERS["bitshuffle"], data, VALUES[:16])
    assert_as_h5py(path)


def test_rare_forms_that_h5py_reads(tmp_path):
    for name, change in [
        ("bitshuffle", lambda data: data[:8] + bytes(4) + data[12:]),  # blocks of the default size
        ("bitshuffle", lambda data: data + bytes(5)),
        ("fletcher32", lambda data: data[:-4] + bytes(data[i] for i in (-3, -4, -1, -2))),
    ]:
        path, options = tmp_path / "a.h5", FILTERS[name]
        assert_same(with_chunk(path, options, change(stored(path, options)))[:], VALUES)
        assert_as_h5py(path)
    stored(path, hdf5plugin.Blosc("snappy"))
    assert_as_h5py(path)
    stored(path, hdf5plugin.Bitshuffle(), np.arange(64).astype("S300"))
    assert_as_h5py(path)
