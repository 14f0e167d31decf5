"""Whatever NumPy saves, `gs.load` gives what `numpy.load` gives, and notices the same damage."""

import io
import random
import zipfile

import numpy as np
import pytest

import gds_store as gs
from tests.formats.samples import in_memory, npy_bytes, npz_bytes, numbers, to_numpy

pytestmark = pytest.mark.filterwarnings("ignore")

CODES = [*np.typecodes["All"].translate(dict.fromkeys(b"OSUVMm")), "S3", "U2", "V5", "S0", "V0"]
CODES += ["M8[ns]", "M8[3D]", "m8[us]", "M8"]
NAMES = ["a", "é", "名", "it's", 'q"', "a b", "a\\b", "x/y", "\n", "f0", "😀", "b.npz", ".c"]


def dtype_of(rng, depth=0):
    if rng.random() < 0.02:
        return np.dtype(object)
    if rng.random() < (0.7, 0.8, 1)[depth]:
        return np.dtype(rng.choice(CODES)).newbyteorder(rng.choice("<<>"))
    fields = [
        ((f"title {name}", name) if rng.random() < 0.1 else name, dtype_of(rng, depth + 1))
        for name in rng.sample(NAMES, rng.randrange(4))
    ]
    fields = [
        (*f, (2, rng.randrange(3))) if f[1].itemsize and rng.random() < 0.2 else f for f in fields
    ]
    record = np.dtype(fields, align=rng.random() < 0.4)
    return record[list(record.names[::2])] if fields and rng.random() < 0.2 else record


def array_of(rng):
    dtype = dtype_of(rng)
    shape = [rng.choice([0, 1, 300, *[2, 3, 5] * 5]) for _ in range(rng.randrange(4))]
    shape = [min(length, 5) if axis else length for axis, length in enumerate(shape)]
    if dtype.hasobject:
        return np.zeros(shape, dtype)
    data = bytearray(rng.randbytes(int(np.prod(shape)) * dtype.itemsize))
    array = np.ndarray(shape, dtype, data, order=rng.choice("CF"))
    return array[::-2] if shape and rng.random() < 0.2 else array


def file_of(rng):
    if rng.random() < 0.4:
        versions = [None, None, (2, 0), (3, 0)]
        return b"".join(
            npy_bytes(array_of(rng), rng.choice(versions)) for _ in range(rng.randint(1, 2))
        )
    arrays = {name: array_of(rng) for name in rng.sample(NAMES, rng.randrange(4))}
    payload = npz_bytes(arrays, rng.choice([np.savez, np.savez_compressed]))
    if rng.random() < 0.7:
        return payload
    with (
        zipfile.ZipFile(io.BytesIO(payload)) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w") as new,
    ):
        new.comment = rng.choice([b"", b"packed again"])
        for name in old.namelist():
            method = rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
            new.writestr(name, old.read(name) + rng.choice([b"", b"", b"more"]), method)
    return file.getvalue()


def described(found):
    if isinstance(found, dict):
        return [(name, described(array)) for name, array in found.items()]
    names = found.dtype.names
    values = found.tobytes() if names is None else [described(found[name]) for name in names]
    return found.dtype, found.shape, values


def test_files_of_numpy(long, seed, tally):
    for number in range(10_000 if long else 400):
        try:
            payload = file_of(random.Random(f"{seed} {number}"))
        except (ValueError, TypeError):
            continue  # NumPy cannot save it.
        try:
            expected = np.load(io.BytesIO(payload))
            expected = expected if isinstance(expected, np.ndarray) else dict(expected)
        except ValueError:
            with pytest.raises(gs.FormatError):
                gs.load(in_memory(payload))
            tally("files of NumPy: refused by both")
        else:
            assert described(gs.load(in_memory(payload))) == described(expected), number
            tally("files of NumPy: read")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_checksum_of_a_large_member_is_verified(request, device):
    if device == "cuda":
        request.getfixturevalue("cupy")
    for dtype in "<i4", ">i4":
        each = bytearray(npz_bytes({"x": (saved := numbers(2_500_001, dtype=dtype))}))
        assert np.array_equal(to_numpy(gs.load(in_memory(bytes(each)), device=device)["x"]), saved)
        each[-500] ^= 1
        with pytest.raises(gs.FormatError, match="CRC"):
            gs.load(in_memory(bytes(each)), device=device)


WAYS = {
    "new": lambda where, saved: gs.load(where),
    "on a GPU": lambda where, saved: gs.load(where, device="cuda"),
    "lazily": lambda where, saved: {"x": gs.open_tensors(where)["x"][...]},
    "cast": lambda where, saved: gs.load(where, into={"x": np.empty(saved.shape)}, cast=True),
    "strided": lambda where, saved: gs.load(where, into={"x": np.empty_like(saved, order="F")}),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_flipped_bit_in_a_member_never_gives_other_values(request, long, seed, tally, save, way):
    if way == "on a GPU":
        request.getfixturevalue("cupy")
    rng = random.Random(seed)
    for saved in numbers(4, 6, dtype="i4"), numbers(6, 4, dtype=">f4").T:
        payload = npz_bytes({"x": saved}, save)
        bits = range(8 * payload.index(b"x.npy") + 40, 8 * payload.rindex(b"PK\x01\x02"))
        for bit in bits if long else rng.sample(bits, 60):
            damaged = bytearray(payload)
            damaged[bit // 8] ^= 1 << bit % 8
            try:
                found = to_numpy(WAYS[way](in_memory(bytes(damaged)), saved)["x"])
            except (gs.FormatError, TypeError, ValueError):
                tally("flipped bits in .npz: refused")
            else:
                assert np.array_equal(found, saved), bit
