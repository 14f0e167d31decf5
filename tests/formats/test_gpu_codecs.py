"""The GPU's steps and kernels against the libraries that own them."""

import json
import re
import struct
from importlib import resources

import ml_dtypes
import numpy as np
import pytest

from gds_store.formats.arrays.cf import decoding_of
from gds_store.formats.arrays.selection import Axis
from gds_store.formats.chunks import encoding as e
from gds_store.formats.chunks.gpu import items, lane, nvcomp, trial
from gds_store.formats.chunks.gpu.steps import undo, unguarded
from gds_store.formats.chunks.gpu.streams import Oversized
from gds_store.memory import cuda
from tests.formats import codecs

COMPRESSIONS = [
    *(e.Zstd(), e.Zstd(True), e.Deflate("zlib"), e.Deflate("gzip")),
    *(e.Lz4("hdf5"), e.Lz4("numcodecs"), e.BitshuffleLz4(2), e.BitshuffleLz4(3)),
    *map(e.Blosc, ("lz4", "lz4hc", "zlib", "zstd")),
]
STEPS = [*COMPRESSIONS, e.Shuffle(2), e.Shuffle(3), e.Crc32c(), e.Fletcher32()]


@pytest.fixture
def gpu(cupy):
    if not nvcomp.library():
        pytest.skip("needs nvCOMP")
    return cuda.load().gpu()


def undone(gpu, steps, chunks, nbytes):
    """Each chunk's bytes, or None if it was left."""

    def work(lane_):
        sizes = np.array([*map(len, chunks)])
        (address,), _ = lane_.upload(np.frombuffer(b"".join(chunks), "u1"))
        stored = lane.Spans(np.arange(len(chunks)), address + sizes.cumsum() - sizes, sizes)
        spans = undo(lane_, steps, stored, nbytes)
        found = dict(
            zip(spans.owners.tolist(), lane_.peek(spans.starts, f"V{nbytes}"), strict=True)
        )
        return [found[i].tobytes() if i in found else None for i in range(len(chunks))]

    return lane.on_lane(gpu, work)


def samples(random, nbytes):
    noise = random.integers(0, 256, nbytes, "u1")
    smooth = (np.arange(nbytes) // 7 % 50).astype("u1")
    mixed = np.where(np.arange(nbytes) % 2, noise, smooth)
    halves = np.where(np.arange(nbytes) < nbytes // 2, noise, smooth)
    return [a.tobytes() for a in (noise, smooth, mixed, halves, 0 * noise, 0 * noise + 255)]


@pytest.mark.parametrize("step", STEPS, ids=repr)
def test_a_step_is_undone_as_its_owner_took_it(gpu, step):
    random = np.random.default_rng(STEPS.index(step))
    # Blosc has several blocks of split streams only above 64 KiB.
    for nbytes in (6, 4098, 6 * random.integers(100, 3000), *[135_000] * (step == e.Blosc("lz4"))):
        datas = samples(random, nbytes) * (3 if isinstance(step, e.Blosc) and nbytes < 1e5 else 1)
        chunks = [
            codecs.encode(
                step,
                data,
                item_bytes=random.choice([1, 2, 3, 4, 8, 17]),
                shuffle=random.integers(3),
                block_bytes=int(random.choice([0, 256, 1000, 4096])),
                level=random.choice([0, 1, 5, 5, 9]),
            )
            for data in datas
        ]
        assert undone(gpu, (step,), chunks, int(nbytes)) == datas


@pytest.mark.parametrize("step", [s for s in STEPS if not isinstance(s, e.Shuffle)], ids=repr)
def test_a_damaged_chunk_is_left_or_has_its_owners_values(gpu, step, request):
    if unguarded((step,)):
        request.getfixturevalue("simgpu")  # A real GPU may do anything.
    data = samples(np.random.default_rng(0), 1206)[1]
    whole = codecs.encode(step, data, item_bytes=2, block_bytes=512)
    # The simulator's nvCOMP makes up values, so without a checksum only the frame can tell.
    head = 6 if step == e.Zstd() else 16 if step == e.Blosc("zstd") else None
    places = sorted({*range(32), *range(0, len(whole), 9), *range(len(whole) - 9, len(whole))})
    chunks = [whole[:end] for end in places if end < len(whole)]
    for at in (at for at in places[:head] if at < len(whole)):
        chunks += [whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :] for bit in (1, 128)]

    def each(some):
        try:
            return undone(gpu, (step,), some, len(data))
        except Oversized:
            half = len(some) // 2
            return each(some[:half]) + each(some[half:]) if half else [None]

    *results, last = each([*chunks, whole])
    assert last == data
    for chunk, found in zip(chunks, results, strict=True):
        if len(chunk) < len(whole):
            assert found is None
        # Releases of libzstd differ on whether they mind bits that change no value.
        elif found and (found != data or unguarded((step,)) != "Zstandard"):
            assert codecs.decode(step, chunk) in (found, None)


@pytest.mark.parametrize("checksum", [e.Crc32c(), e.Fletcher32()], ids=repr)
@pytest.mark.parametrize("step", [e.Zstd(), e.Deflate("zlib"), e.Blosc("zstd")], ids=repr)
def test_a_checksum_keeps_damage_from_nvcomp(gpu, simgpu, step, checksum):
    data = samples(np.random.default_rng(0), 600)[1]
    whole = codecs.encode(checksum, codecs.encode(step, data))
    chunks = [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in range(len(whole))]
    before = simgpu.undefined_chunks()
    assert undone(gpu, (step, checksum), [*chunks, whole], 600) == [*[None] * len(chunks), data]
    assert simgpu.undefined_chunks() == before


@pytest.mark.parametrize(
    "step", [s for s in COMPRESSIONS if not isinstance(s, e.Deflate)], ids=repr
)
def test_a_chunk_that_claims_too_much_is_refused(gpu, step):
    with pytest.raises(Oversized, match="1200"):
        undone(gpu, (step,), [codecs.encode(step, bytes(1200))], 600)


def test_a_zstd_frame_need_not_state_its_size_but_must_be_alone(gpu):
    data = bytes(range(200))
    frame = struct.pack("<IBB", 0xFD2FB528, 0, 0) + (200 << 3 | 1).to_bytes(3, "little") + data
    assert codecs.decode(e.Zstd(), frame) == data
    halves = codecs.encode(e.Zstd(), data[:100]) + codecs.encode(e.Zstd(), data[100:])
    assert undone(gpu, (e.Zstd(),), [frame, halves, frame + frame], 200) == [data, None, None]


def test_every_step_passes_its_trial(gpu):
    assert [trial.failure(gpu, steps) for steps in [(), STEPS]] == [None, None]
    known = json.loads(resources.files(trial.__package__).joinpath("known.json").read_text())
    assert set(known) == {repr(trial._tried(s)) for s in STEPS if not isinstance(s, e.Shuffle)}


def placed(gpu, stored, how):
    def work(lane_):
        (source,), _ = lane_.upload(stored)
        target, memory = lane_.empty(stored.size * how.target.itemsize)
        of, to = ([Axis(stored.size, dtype.itemsize)] for dtype in (stored.dtype, how.target))
        items.place(lane_, how, [items.Move(source, of, target, to)])
        return lane_.download(memory, how.target)

    return lane.on_lane(gpu, work)


def numbers(dtype, random):
    """Any bits, small numbers, and those at which floats round, vanish and overflow."""
    dtype = np.dtype(dtype)
    found = random.integers(0, 256, 500 * dtype.itemsize, "u1").view(dtype)
    if dtype.kind in "iu":
        ties = np.array([2**60 + 2**36 + 1, 2**24 + 1, 2**24 + 2**16 + 1, 2049, 65520, -1])
        return np.concatenate(
            [found, np.arange(100).astype(dtype), ties.astype(dtype)], dtype=dtype
        )
    ties = 1 + np.add.outer([2.0**-8, 2.0**-11, 2.0**-24], [0, 2.0**-40, -(2.0**-40)])
    edges = np.outer(2.0 ** np.r_[-152:-124, -27:-12, 0, 15, 16, 127], [1, 1.5, -1.9999999999])
    extra = np.r_[ties.ravel(), edges.ravel(), random.normal(size=200), 0, -0.0, np.inf, np.nan]
    return np.concatenate([found, extra.astype(dtype)], dtype=dtype)


def assert_same_bits(found, expected, case):
    """But for which NaN."""
    is_number = expected == expected
    assert (found[~is_number] != found[~is_number]).all(), case
    assert found[is_number].tobytes() == expected[is_number].tobytes(), case


@pytest.mark.parametrize(
    "stored", ["?", ">u2", ">f4", "i8", ">c8", ">c16", "V6", ml_dtypes.bfloat16]
)
def test_items_keep_their_bits_in_this_machines_order(gpu, stored):
    stored = np.dtype(stored)
    values = np.random.default_rng(0).integers(0, 256, 99 * stored.itemsize, "u1").view(stored)
    expected = values if stored.isnative else values.byteswap()
    assert placed(gpu, values, items.conversion(stored)).tobytes() == expected.tobytes()


def test_bytes_may_stand_for_booleans_and_for_unsigned_numbers(gpu):
    values = np.arange(-128, 128, dtype="i1")
    for attributes, dtype in ({"dtype": "bool"}, bool), ({"_Unsigned": "true"}, "u1"):
        how = items.conversion(values.dtype, decoding_of(values.dtype, attributes))
        assert placed(gpu, values, how).tobytes() == values.astype(dtype).tobytes()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("stored", ["i1", ">i2", "u2", "i4", ">i8", "u8", "f2", ">f4", "f8"])
def test_scaling_is_the_hosts_bit_for_bit(gpu, stored):
    random = np.random.default_rng(1)
    values = numbers(stored, random)
    f2, f4, f8 = np.float16, np.float32, np.float64
    for scale, offset in [
        *((f4(0.1), f4(273.15)), (f8(0.1), f8(1 / 3)), (f4(1e-42), None), (f2(0.3), None)),
        *((None, f4(-7.7)), (f4(0.7), f8(0.1)), (np.int32(3), f4(0.1)), (None, None)),
    ]:
        attributes = {"scale_factor": scale, "add_offset": offset, "_FillValue": values[505]}
        attributes |= {"missing_value": values[:2], "_Unsigned": random.choice(["true", "no"])}
        scaling = decoding_of(values.dtype, {k: v for k, v in attributes.items() if v is not None})
        expected = values.astype(values.dtype.newbyteorder("=")).view(scaling.packed)
        expected = expected.astype(scaling.dtype)
        scaling.apply(np, expected)
        found = placed(gpu, values, items.conversion(values.dtype, scaling))
        assert_same_bits(found, expected, attributes)
        assert found[505].tobytes() == expected[505].tobytes()


def test_the_gpus_compiler_neither_fuses_nor_works_in_single_precision(cupy):
    """The simulator rounds as a CPU does, so only the code for a real GPU can show this."""
    nvrtc = cupy.cuda.nvrtc
    program = nvrtc.createProgram(lane.source_of("items"), "items.cu", [], [])
    nvrtc.compileProgram(program, [*lane.OPTIONS, "-ftz=true"])
    code = nvrtc.getPTX(program).decode()
    nvrtc.destroyProgram(program)
    arithmetic = set(re.findall(r"\b(?:fma|mad|mul|add|sub)\.[\w.]*f(?:32|64)", code))
    assert arithmetic == {"mul.rn.f64", "add.rn.f64"}
