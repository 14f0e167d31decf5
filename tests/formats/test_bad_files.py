"""A damaged or hostile file gives the right result or a `FormatError`, and nothing else."""

import io
import json
import pickle
import random
import struct
import tracemalloc
import zipfile
from contextlib import suppress

import numpy as np
import pytest

import gds_store as gs
from gds_store.formats.headers import safetensors, zips
from gds_store.formats.headers.detection import format_of
from tests import support
from tests.formats import samples
from tests.formats.samples import assert_same, framed, in_memory, npy_bytes, numbers, one_tensor

GOOD = one_tensor("F32", [3], bytes(12))
ARRAYS = {"a": numbers(2, 3), "b": numbers(5, dtype="u1"), "c": numbers(0, dtype="i8")}


def spans(*offsets):
    entries = ({"dtype": "U8", "shape": [b - a], "data_offsets": [a, b]} for a, b in offsets)
    return dict(zip("ab", entries, strict=False))


def npy_with(descr="'<f4'", shape="(1,)", data=bytes(4)):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\2\0" + struct.pack("<I", len(header)) + header + data


def zipped(payload, name="x.npy", method=zipfile.ZIP_STORED, twice=False, **claims):
    """An archive whose directory makes these claims about its member."""
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr(name, payload)
        for field, value in claims.items():
            setattr(archive.filelist[0], field, value)
        archive.filelist *= 1 + twice
    return file.getvalue()


def deflated(payload, **claims):
    return zipped(payload, method=zipfile.ZIP_DEFLATED, **claims)


BAD = [
    ("is empty", b""),
    ("Git LFS pointer", b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 9\n"),
    ("HTML", b"\n<!DOCTYPE html><html>Sign in</html>"),
    ("pickle", pickle.dumps({"a": 1})),
    ("loader refuses its pickle", zipped(b"", "archive/data.pkl")),
    ("not safetensors, .npy or .npz", b"just some words"),
    ("truncated", GOOD[:5]),
    ("truncated: its header", GOOD[:20]),
    ("truncated: its data", GOOD[:-1]),
    ("truncated: its data", framed(spans((0, 10**11)))),
    ("claims 100000000000 bytes, past the limit", struct.pack("<Q", 10**11) + GOOD[8:]),
    ("'a' and 'b' overlap", framed(spans((0, 4), (3, 6)), bytes(6))),
    ("1 bytes before 'b'", framed(spans((0, 2), (3, 6)), bytes(6))),
    ("last 1 bytes", GOOD + b"x"),
    ("no range of bytes", framed(spans((-1, 2)), bytes(2))),
    (r"'x'.*disagrees with F32\[4\]", one_tensor("F32", [4], bytes(12))),
    ("disagrees with F4", one_tensor("F4", [3], bytes(2))),
    ("'F128' is unknown", one_tensor("F128", [0], b"")),
    ("unknown", one_tensor(["U8"], [0], b"")),
    *(("shape", one_tensor("U8", s, b"")) for s in ([-1, 0], [0.0], [False], 0, [0, 2**62, 2])),
    ("shape", one_tensor("U8", [1] * 65, b"x")),
    ("needs a dtype", framed({"x": None})),
    ("__metadata__", framed({"__metadata__": 1})),
    ("not valid JSON", framed(b'{"\xff": 1}')),
    ("not valid JSON", framed(b'{"x": ' + b"9" * 5000 + b"}")),
    ("nested deeper", framed(b'{"x\\\\": ' + b"[" * 50_000)),
    ("nested deeper", b'{"weight_map": ' + b"[" * 50_000),
    ("no index", b'{"model_type": "gpt2"}'),
    ("no index", b'{"weight_map": {"a": 1}}'),
    ("nothing is ever unpickled", npy_bytes(np.array([{}]))),
    ("nothing is ever unpickled", npy_with("[('a', '<i4'), ('b', '|O')]")),
    ("member 'x'.*unpickled", deflated(npy_bytes(np.array([{}])))),
    ("truncated: its data", npy_with(shape="(100000000000,)")),
    ("truncated: its header", npy_with()[:30]),
    ("past the limit", b"\x93NUMPY\2\0\xff\xff\xff\xff{"),
    ("version 9.0", b"\x93NUMPY\x09\0" + bytes(9)),
    ("shape", npy_with(shape="(-1,)")),
    ("dtype", npy_with("'(1,)f4'")),
    ("cannot be parsed", npy_with("print('run')")),
    ("cannot be parsed", npy_with("[" * 50_000)),
    ("cannot be parsed", npy_with(shape="-" * 20_000 + "1")),
    ("truncated or damaged", zipped(npy_with())[:-30]),
    ("holds no .npy file", zipped(b"some notes", "notes.txt")),
    ("truncated: its data", zipped(npy_with(shape="(2,)"))),
    ("encrypted", zipped(npy_with(), flag_bits=1)),
    ("not by deflate", zipped(npy_with(), method=zipfile.ZIP_BZIP2)),
    ("overlap", deflated(npy_with(), twice=True)),
    ("past the limit of 1100 times", deflated(npy_with(shape="(999999999,)"), file_size=10**10)),
    ("truncated", deflated(npy_with(shape="(9,)"), file_size=1000)),
    ("damaged.*CRC", deflated(npy_with(data=bytes(9000)), CRC=1)),
]


@pytest.mark.parametrize(("cause", "payload"), BAD, ids=[cause for cause, _ in BAD])
def test_the_cause_is_named_and_nothing_large_is_allocated(cause, payload):
    location, load = in_memory(payload), gs.load  # Importing it would count.
    if "loader" in cause:
        support.optional("torch")  # Its import would count.
    tracemalloc.start()
    try:
        with pytest.raises(gs.FormatError, match=cause) as raised:
            load(location)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert (raised.value.operation, raised.value.path) == ("load", "file")


def test_the_limits_of_indexes_and_directories(monkeypatch):
    monkeypatch.setattr(safetensors, "MAX_HEADER_BYTES", 30)
    monkeypatch.setattr(zips, "MAX_DIRECTORY_BYTES", 100)
    for payload in (samples.index_bytes({"a": "b"}), samples.npz_bytes(ARRAYS)):
        with pytest.raises(gs.FormatError, match="past the limit"):
            gs.load(in_memory(payload))


def test_real_files_lie_within_the_limits():
    zeros = {"x": np.zeros(16 << 20, "u1")}
    assert_same(gs.load(in_memory(samples.npz_bytes(zeros, np.savez_compressed))), zeros)
    wide = np.zeros(1, [(f"column {n}", "f4") for n in range(2000)])
    assert gs.load(in_memory(npy_bytes(wide))).dtype == wide.dtype
    assert gs.load(in_memory(framed({"__metadata__": {"text": '\\"' + "[" * 999}}))) == {}


def test_a_bad_member_does_not_spoil_the_others():
    location = in_memory(samples.npz_bytes({"a": numbers(2), "objects": np.array([{}])}))
    assert_same(gs.load(location, select="a"), {"a": numbers(2)})


def test_a_failure_of_the_storage_is_not_blamed_on_the_archive():
    def fail_after_the_head(moved):
        if moved:
            raise PermissionError("no more")

    payload = samples.npz_bytes({"x": numbers(999)})
    with pytest.raises(gs.PermissionDenied):
        gs.load(in_memory(payload, layers=support.watched(fail_after_the_head)))


@pytest.mark.parametrize("header_bytes", [ord("{"), ord("<"), 0x0280, 0x8B1F])
def test_a_length_that_looks_like_a_signature(header_bytes):
    payload = framed(b"{}".ljust(header_bytes))
    assert format_of(payload[:16]) == "safetensors"
    assert gs.load(in_memory(payload)) == {}


SPLINTERS = [b"-1", b"0", b"1e9", b"9" * 20, b"null", b"True", b"[]", b"{}", b"()", b"\xff" * 4]
SPLINTERS += [bytes([mark]) for mark in b"\0\\\"',:[]{}()<>OUV"]


def mutants(payload, count):
    rng = random.Random(count)
    for _ in range(count):
        mutant = bytearray(payload)
        for _ in range(rng.choice([1, 1, 2, 4])):
            at = rng.randrange(len(mutant) or 1)
            piece = rng.choice([rng.choice(SPLINTERS), rng.randbytes(1), b"%d" % rng.randrange(9)])
            mutant[at : at + rng.choice([len(piece)] * 8 + [0, 3, len(mutant)])] = piece
        yield bytes(mutant)


def accepted(payloads):
    """What loads, with the result. Both outcomes must be common, or the fuzz proves little."""
    loaded = []
    for payload in (payloads := list(payloads)):
        with suppress(gs.FormatError):
            loaded.append((payload, gs.load(in_memory(payload))))
    assert 10 < len(loaded) < len(payloads) - 10
    return loaded


def test_fuzz_of_safetensors():
    deserialize = support.optional("safetensors").deserialize
    payload = samples.safetensors_bytes(ARRAYS)
    header = payload[8 : 8 + payload[0]]
    reframed = (framed(text, payload[8 + len(header) :]) for text in mutants(header, 2000))
    for mutant, loaded in accepted([*mutants(payload, 1000), *reframed]):
        found = {name: (list(array.shape), array.tobytes()) for name, array in loaded.items()}
        assert found == {name: (t["shape"], t["data"]) for name, t in deserialize(mutant)}


def test_fuzz_of_an_index():
    tree = support.Tree()
    tree.put("shard", samples.safetensors_bytes(ARRAYS))
    store, outcomes = gs.Store(tree.url, device="cpu"), set()
    for mutant in mutants(samples.index_bytes(dict.fromkeys(ARRAYS, "shard")), 1000):
        tree.put("index", mutant)
        try:
            loaded = gs.load((store, "index"))
        except (gs.FormatError, gs.NotFound) as error:
            outcomes.add(type(error))
        else:
            outcomes.add(dict)
            assert sorted(loaded) == sorted(ARRAYS if json.loads(mutant)["weight_map"] else ())
            assert_same(loaded, {name: ARRAYS[name] for name in loaded})
    assert outcomes == {dict, gs.FormatError, gs.NotFound}


@pytest.mark.filterwarnings("ignore")  # Python's and NumPy's, about the spelling of the header
def test_fuzz_of_npy():
    payload = npy_with("[('a', '<i2'), ('b', '|S2', (2,))]", "(2, 1)", support.noise(40))
    for mutant, loaded in accepted(mutants(payload, 2000)):
        assert_same(loaded, np.load(io.BytesIO(mutant)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_fuzz_of_npz(save):
    compared = 0
    for mutant, loaded in accepted(mutants(samples.npz_bytes(ARRAYS, save), 1500)):
        try:
            expected = dict(np.load(io.BytesIO(mutant)))
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            # We read stored members by range, and so pass by their checksums and second names.
            assert save is np.savez
        else:
            compared += 1
            assert_same(loaded, expected)
    assert compared > 10


@pytest.mark.parametrize("marks_at_once", [1, 7, 1 << 20])
def test_nesting_is_counted_across_pieces(monkeypatch, marks_at_once):
    monkeypatch.setattr("gds_store.formats.headers._MARKS_AT_ONCE", marks_at_once)

    def nested(depth):
        value = b"[" * (depth - 2) + b'"' + b"[" * 99 + b'"' + b"]" * (depth - 2)
        return in_memory(framed(b'{"__metadata__":{"a":%b,"b":%b}}' % (value, value)))

    assert gs.load(nested(64)) == {}
    with pytest.raises(gs.FormatError, match="nested deeper"):
        gs.load(nested(65))


def test_text_before_a_brace_is_not_taken_for_a_length():
    with pytest.raises(gs.FormatError, match="it begins with b'```json"):
        gs.load(in_memory(b'```json\n{"weight_map": {}}\n```'))
