"""`open_array` gives what Zarr gives for whatever that can write, and xarray's values with CF."""

import shutil
from random import Random

import numpy as np
import pytest

import gds_store as gs
from gds_store.formats.chunks import array as chunked
from gds_store.formats.chunks import host
from tests.campaign.selections import assert_reads
from tests.support import optional

zarr, numcodecs, xarray = optional("zarr"), optional("numcodecs"), optional("xarray")

pytestmark = pytest.mark.filterwarnings("ignore")  # Zarr warns of all that is in no specification.

NUMBERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16", "?"]
OTHERS = ["M8[s]", "m8[ns]", "S3", "U2", "V3", "T", [("a", "u1"), ("b", "<f4")]]


def any_values(random, shape, dtype):
    numbers = np.asarray(np.random.default_rng(random.getrandbits(32)).integers(0, 90, shape))
    if dtype.kind == "V" and not dtype.names:
        return numbers.astype("S3").view(dtype)
    return (numbers % 2 if dtype.kind == "b" else numbers).astype(dtype)


def any_numcodec(random, dtype):
    """Its name, and its options."""
    blosc = {"cname": random.choice(["lz4", "lz4hc", "zstd", "zlib", "blosclz"])}
    blosc |= {"clevel": random.choice([0, 5]), "shuffle": random.randrange(3)}
    return random.choice(
        [("blosc", blosc), ("zstd", {"level": 1, "checksum": random.random() < 0.5})] * 3
        + [("zlib", {"level": random.choice([0, 4])}), ("gzip", {}), ("lz4", {})] * 2
        + [("shuffle", {"elementsize": random.choice([1, 2, dtype.itemsize])})] * 3
        + [(name, {}) for name in ("fletcher32", "fletcher32", "crc32c", "adler32", "bz2")]
    )


def any_version_2(random, dtype):
    chain = [any_numcodec(random, dtype) for _ in range(random.choice([0, 1, 1, 1, 2, 2, 3]))]
    chain = [numcodecs.get_codec({"id": name, **options}) for name, options in chain]
    if dtype.kind in "iu" and random.random() < 0.1:
        chain.insert(0, numcodecs.Delta(dtype))
    return {
        "order": random.choice("CCF"),
        "filters": "auto" if dtype.kind == "T" else chain[:-1],
        "compressors": chain[-1] if chain else None,
        "chunk_key_encoding": {"name": "v2", "separator": random.choice("./")},
    }


def any_codecs(random, dtype, chunk, depth=0):
    """As version 3's metadata lists them. The chunks may be shards, and those of shards."""
    codecs = []
    for _ in range(random.choice([0, 0, 0, 1, 2]) if chunk else 0):
        order = random.sample(range(len(chunk)), len(chunk))
        codecs.append({"name": "transpose", "configuration": {"order": order}})
        chunk = [chunk[axis] for axis in order]
    little = {"name": "bytes", "configuration": {"endian": "little"}}
    if chunk and random.random() < (0.5, 0.1, 0)[depth]:
        inner = [random.choice([n for n in range(1, 13) if length % n == 0]) for length in chunk]
        shards = {
            "chunk_shape": inner,
            "codecs": any_codecs(random, dtype, inner, depth + 1),
            "index_codecs": [little, *[{"name": "crc32c"}] * (random.random() < 0.7)],
            "index_location": random.choice(["start", "end"]),
        }
        codecs.append({"name": "sharding_indexed", "configuration": shards})
        if random.random() < 0.9:
            return codecs
    elif dtype.kind == "T":
        codecs.append({"name": "vlen-utf8", "configuration": {}})
    else:
        codecs.append(little | random.choice([{}, {}, {"configuration": {"endian": "big"}}]))
    for _ in range(random.choice([0, 1, 1, 1, 2])):
        name, options = any_numcodec(random, dtype)
        if name == "blosc" and random.random() < 0.8:
            options["shuffle"] = ["noshuffle", "shuffle", "bitshuffle"][options["shuffle"]]
        elif name not in ("zstd", "gzip", "crc32c") or random.random() < 0.2:
            name = f"numcodecs.{name}"
        codecs.append({"name": name, "configuration": options})
    return codecs


def any_array(random, folder, name):
    """Raises what Zarr raises if it cannot write that combination."""
    dtype = np.dtype(random.choice(NUMBERS * 3 + OTHERS))
    shape = tuple(random.choice([0, *range(1, 10), 12] * 3) for _ in range(random.randint(0, 3)))
    chunk = tuple(random.randint(1 + length // 3, length + 2) for length in shape)
    options = {"shape": shape, "chunks": chunk, "dtype": dtype}
    if random.random() < 0.6:
        options["fill_value"] = random.choice([None, any_values(random, (), dtype)[()]])
    if random.random() < 0.4:
        if dtype.kind in "iufcU" and random.random() < 0.3:
            options["dtype"] = dtype = dtype.newbyteorder(">")
        options |= any_version_2(random, dtype)
        array = zarr.create_array(folder, name=name, zarr_format=2, **options)
    else:
        keys = random.choice([("default", "/"), ("default", "."), ("v2", "."), ("v2", "/")])
        codecs = any_codecs(random, dtype, chunk)
        array = zarr.create(
            store=folder, path=name, codecs=codecs, chunk_key_encoding=keys, **options
        )
    for is_whole in random.choice([[True], [True], [False], [False, False], []]) * bool(array.size):
        box = [slice(0 if is_whole else random.randrange(length), length) for length in shape]
        array[*box, ...] = any_values(random, shape, dtype)[*box, ...]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_any_array_has_the_values_of_zarr(
    request, tmp_path, monkeypatch, device, seed, long, tally
):
    if device == "cuda":
        request.getfixturevalue("cupy")
    count, compared = {"cpu": (120, 2000), "cuda": (12, 200)}[device][long], 0
    for number in range(count):
        random, folder = Random(f"{seed} {device} {number}"), tmp_path / str(number)
        monkeypatch.setattr(chunked, "SLAB_BYTES", random.choice([64, 1 << 20]))
        monkeypatch.setattr(chunked, "BATCH_CHUNKS", random.choice([3, 4096]))
        monkeypatch.setattr(host, "_LOCAL_ALONE_BYTES", random.choice([1, 1 << 20]))
        monkeypatch.setattr(host, "_LEAST_GROUP_BYTES", random.choice([16, 1 << 20]))
        name = random.choice([None, "a", "a/b"])
        try:
            any_array(random, folder, name)
            theirs = zarr.open_array(folder, path=name or "", mode="r")
            expected = np.asarray(theirs[...], theirs.dtype)
        except Exception:
            tally("Zarr arrays that Zarr cannot write or read")
            continue
        store = gs.Store(tmp_path, on_transfer=(transfers := []).append)
        on = device if expected.dtype.kind in "biufc" else "cpu"
        try:
            lazy = gs.open_array((store, folder.name), name=random.choice([name, None]), device=on)
            assert_reads(random, lazy, expected)
        except BaseException as error:
            error.add_note(f"in {folder}")
            raise
        by_zarr = any("Zarr reads" in transfer.reason for transfer in transfers)
        tally(f"Zarr arrays equal to Zarr's, read by {'Zarr' if by_zarr else 'the fast path'}")
        assert not any("not as expected" in transfer.reason for transfer in transfers), folder
        compared += 1
        shutil.rmtree(folder)
    assert compared > count * 0.6


def any_variable(random):
    """With stored values, so that xarray writes its attributes as they are."""
    dtype = np.dtype(random.choice(NUMBERS[:8] + ["f4", "f8"] * 3))
    shape = tuple(random.randint(1, 6) for _ in range(random.randint(0, 3)))
    values = any_values(random, shape, dtype) % dtype.type(5)
    chances = {
        "scale_factor": (0.5, random.choice([0.01, 273.15, -2.5, 3])),
        "add_offset": (0.4, random.choice([0.1, 273.15, 1])),
        "missing_value": (0.3, random.choice([1, 2.0, 0.1])),
        "_FillValue": (0.5, dtype.type(random.choice([0, 3, np.nan][: 2 + (dtype.kind == "f")]))),
        "_Unsigned": (0.2, random.choice(["true", "false"])),
        "long_name": (0.5, "température"),
    }
    attrs = {name: value for name, (chance, value) in chances.items() if random.random() < chance}
    if random.random() < 0.1:
        values, attrs = values > 1, {}
    encoding = {"chunks": tuple(random.randint(1, length) for length in shape)}
    return xarray.Variable(("t", "y", "x")[: len(shape)], values, attrs, encoding)


def test_any_variable_has_the_values_and_labels_of_xarray(tmp_path, seed, long, tally):
    count, compared = 600 if long else 30, 0
    for number in range(count):
        random, folder = Random(f"{seed} {number}"), tmp_path / f"{number}.zarr"
        dataset = xarray.Dataset({"a": any_variable(random)})
        dataset.to_zarr(folder, zarr_format=random.choice([2, 3]), consolidated=bool(number % 2))
        for decodes in (True, False):
            try:
                expected = xarray.open_zarr(folder, chunks=None, mask_and_scale=decodes)["a"].load()
            except (ValueError, TypeError, OverflowError):
                tally("Zarr variables that xarray cannot decode")
                continue
            lazy = gs.open_array(folder, name="a", mask_and_scale=decodes, device="cpu")
            try:
                assert_reads(random, lazy, expected.values)
                assert (lazy.dims, lazy.chunks) == (expected.dims, expected.encoding["chunks"])
                np.testing.assert_equal(lazy.attrs, expected.attrs)
            except BaseException as error:
                error.add_note(f"in {folder}, with mask_and_scale={decodes}")
                raise
            tally(f"Zarr variables equal to xarray's with mask_and_scale={decodes}")
            compared += 1
        shutil.rmtree(folder)
    assert compared > count
