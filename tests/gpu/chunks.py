"""Random chunked arrays and selections, decoded on the GPU and by their owners."""

from contextlib import suppress

import numpy as np

import gds_store as gs
from tests.support import optional

NUMBERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16", "?"]


def read(path, index=..., *, gds="auto", **options):
    """The values, on the host, and the transfers."""
    transfers = []
    store = gs.Store(path.parent, gds=gds, on_transfer=transfers.append)
    array = gs.open_array((store, path.name), device="cuda", **options)
    return array[index].get(), transfers


def _one(random, *choices):
    return choices[random.integers(len(choices))]


def _array(random, dtypes=NUMBERS):
    """Values, the shape of their chunks, and the part of them that is written."""
    shape = [int(random.integers(1, n)) for n in _one(random, [3000], [30, 200], [6, 20, 40])]
    chunks = tuple(int(random.integers(-(-n // 3), n + 1)) for n in shape)
    dtype = np.dtype(_one(random, *dtypes)).newbyteorder(_one(random, "<", ">"))
    values = random.integers(0, _one(random, 2, 100), shape).cumsum(-1) % 120
    values = values + 1j * values[::-1] if dtype.kind == "c" else values
    part = _one(random, ..., slice(shape[0] // 2 + 1))
    return values.astype(dtype), chunks, part


def _index(random, shape):
    def term(length):
        low, high = sorted(random.integers(0, length, 2).tolist())
        steps = slice(low, high + 1, _one(random, 1, 2, 5)), slice(high, None, -2)
        return _one(random, slice(None), low, *steps, random.integers(-length, length, 4))

    return tuple(map(term, shape))


def _compare(path, expected, random, **options):
    expected = expected.astype(expected.dtype.newbyteorder("="))
    for index in ..., _index(random, expected.shape):
        found, transfers = read(path, index, decode="gpu", **options)
        wanted = np.asarray(expected[index])
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), (path, index)
        assert found.tobytes() == wanted.tobytes(), (path, index)
        assert [t.reason for t in transfers if "decod" in t.reason] == [], (path, index)


def check_zarr(path, random):
    values, chunks, part = _array(random)
    level, name = int(random.integers(1, 10)), _one(random, "lz4", "lz4hc", "zlib", "zstd")
    blosc = {"cname": name, "clevel": level - 1, "blocksize": _one(random, 0, 256)}
    zstd = {"level": level, "checksum": _one(random, False, True)}
    if random.integers(2):
        codecs = [("zstd", zstd), ("gzip", {"level": level}), ("zlib", {"level": level})]
        codecs += [("lz4", {}), ("blosc", blosc | {"shuffle": int(random.integers(-1, 3))})]
        options = {
            "zarr_format": 2,
            "order": _one(random, "C", "F"),
            "compressors": _one(random, None, *({"id": id, **rest} for id, rest in codecs)),
            "filters": _one(random, None, [optional("numcodecs").Shuffle(values.itemsize)]),
        }
    else:
        blosc |= {"shuffle": _one(random, "noshuffle", "shuffle", "bitshuffle")}
        codecs = [("zstd", zstd), ("gzip", {"level": level}), ("blosc", blosc)]
        order = {"order": random.permutation(values.ndim).tolist()}
        options = {
            "filters": _one(random, [], [{"name": "transpose", "configuration": order}]),
            "serializer": {
                "name": "bytes",
                "configuration": {"endian": _one(random, "little", "big")},
            },
            "compressors": _one(random, [], *([{"name": n, "configuration": c}] for n, c in codecs))
            + _one(random, [], [{"name": "crc32c"}]),
            "shards": _one(random, None, tuple(2 * n for n in chunks)),
        }
        values = values.astype(values.dtype.newbyteorder("="))
    fill = values.dtype.type(_one(random, 0, 7))
    zarr = optional("zarr")
    zarr.create_array(
        path, shape=values.shape, dtype=values.dtype, chunks=chunks, fill_value=fill, **options
    )[part] = values[part]
    _compare(path, zarr.open_array(path)[...], random)


def check_hdf5(path, random):
    values, chunks, part = _array(random, NUMBERS[:-3])
    h5py = optional("h5py")
    filters = [{}, {"compression": "gzip"}]
    with suppress(ImportError):
        import hdf5plugin

        name, shuffle = _one(random, "lz4", "zlib", "zstd"), int(random.integers(3))
        filters += [hdf5plugin.LZ4(_one(random, 0, 512)), hdf5plugin.Zstd()]
        filters += [hdf5plugin.Bitshuffle(_one(random, 0, 64)), hdf5plugin.Blosc(name, 5, shuffle)]
    options = {**_one(random, *filters), "fillvalue": _one(random, None, 7)}
    options |= {"shuffle": _one(random, False, True), "fletcher32": _one(random, False, True)}
    if options.get("compression") == 32008:  # It takes whole items alone.
        options["shuffle"] = False
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("a", values.shape, values.dtype, chunks=chunks, **options)
        dataset[part] = values[part]
    with h5py.File(path) as file:
        _compare(path, file["a"][...], random)


def check_netcdf(path, random):
    values, chunks, part = _array(random, ["i1", "i2", "u2", "i4", "f4", "f8"])
    values, real = (
        values.astype(values.dtype.newbyteorder("=")),
        _one(random, np.float32, np.float64),
    )
    with optional("netCDF4").Dataset(path, "w") as file:
        axes = [file.createDimension(f"d{i}", n) for i, n in enumerate(values.shape)]
        options = {name: _one(random, False, True) for name in ("zlib", "shuffle", "fletcher32")}
        variable = file.createVariable(
            "a", values.dtype, axes, chunksizes=chunks, fill_value=7, **options
        )
        variable[part] = values[part]
        for name in _one(random, [], ["scale_factor"], ["scale_factor", "add_offset"]):
            variable.setncattr(name, real(random.normal()))
    with optional("xarray").open_dataset(path, engine="netcdf4") as dataset:
        _compare(path, expected := dataset["a"].values, random, name="a")
    # The host then decompresses, and the same kernel scales.
    assert read(path, name="a", decode="host")[0].tobytes() == expected.tobytes()
