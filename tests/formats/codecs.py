"""Each step of an encoding, taken and undone by the library that owns it."""

import io

import numpy as np

from gds_store.formats.chunks import encoding as e
from tests.support import optional

h5py = optional("h5py")
numcodecs = optional("numcodecs")


def _codec(step, *, item_bytes=1, shuffle=1, block_bytes=0, level=5):
    match step:
        case e.Zstd(checksum):
            return numcodecs.Zstd(level, checksum)
        case e.Deflate(framing):
            return (numcodecs.Zlib if framing == "zlib" else numcodecs.GZip)(level)
        case e.Lz4("numcodecs"):
            return numcodecs.LZ4()
        case e.Blosc(compressor):
            return numcodecs.Blosc(compressor, level, shuffle, block_bytes, item_bytes)
        case e.Crc32c():
            return numcodecs.CRC32C(location="end")
        case e.Fletcher32():
            return numcodecs.Fletcher32()
    return None


def _dataset(file, step, nbytes, *, block_bytes=0, **_):
    """One chunk with a filter of HDF5's."""
    width = getattr(step, "item_bytes", 1)
    match step:
        case e.Shuffle():
            options = {"shuffle": True}
        case e.BitshuffleLz4():
            options = optional("hdf5plugin").Bitshuffle(block_bytes // width // 8 * 8, "lz4")
        case _:
            options = optional("hdf5plugin").LZ4(block_bytes)
    shape = (nbytes // width,)
    return file.create_dataset("a", shape, f"V{width}", chunks=shape, **options)


def encode(step, data, **options):
    if codec := _codec(step, **options):
        return bytes(codec.encode(np.frombuffer(data, "u1")))
    with h5py.File(io.BytesIO(), "w") as file:
        dataset = _dataset(file, step, len(data), **options)
        dataset[...] = np.frombuffer(data, dataset.dtype)
        skipped, stored = dataset.id.read_direct_chunk((0,))
    assert not skipped
    return stored


def decode(step, stored):
    """None for HDF5's filters, some of which crash on damage."""
    codec = _codec(step)
    return codec and bytes(codec.decode(stored))
