"""What `save` writes, as the reference libraries read it; and what it refuses."""

import io
import itertools
import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import gds_store as gs
from gds_store.formats.headers import safetensors as our_format
from gds_store.formats.save import parts
from tests.support import MIB, Tree, optional

safetensors = optional("safetensors")

CODES = {
    "?": "BOOL",
    "u1": "U8",
    "i1": "I8",
    "u2": "U16",
    "i2": "I16",
    "u4": "U32",
    "i4": "I32",
    "u8": "U64",
    "i8": "I64",
    "f2": "F16",
    "f4": "F32",
    "f8": "F64",
    "c8": "C64",
    ml_dtypes.bfloat16: "BF16",
    ml_dtypes.float8_e4m3fn: "F8_E4M3",
    ml_dtypes.float8_e5m2: "F8_E5M2",
    ml_dtypes.float8_e8m0fnu: "F8_E8M0",
    ml_dtypes.float8_e4m3fnuz: "F8_E4M3FNUZ",
    ml_dtypes.float8_e5m2fnuz: "F8_E5M2FNUZ",
}
CODE_OF = {np.dtype(dtype): code for dtype, code in CODES.items()}
SWAPPED = [np.dtype(f">{name}") for name in ("u2", "i4", "f2", "f8", "c8")]
ONE = np.ones(1, "f4")


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(parts, "SLAB_BYTES", 24)


@st.composite
def views(draw, dtypes):
    """Arrays of any bytes, transposed and sliced."""
    dtype, shape = draw(dtypes), draw(hnp.array_shapes(min_dims=0, min_side=0, max_dims=3))
    nbytes = int(np.prod(shape)) * dtype.itemsize
    raw = np.random.default_rng(nbytes).integers(0, 2 if dtype.kind == "b" else 256, nbytes, "u1")
    array = np.frombuffer(raw.tobytes(), dtype).reshape(shape)
    array = array.transpose(draw(st.permutations(range(len(shape)))))
    return array[(*(slice(None, None, draw(st.sampled_from([1, 1, -1, 2]))) for _ in shape), ...)]


def saved(name, tensors, **options):
    tree = Tree()
    if future := gs.save((gs.Store(tree.url), name), tensors, **options):
        future.result()
    return tree.contents()


def parsed(file):
    tensors = safetensors.deserialize(file)
    return {name: (t["dtype"], tuple(t["shape"]), bytes(t["data"])) for name, t in tensors}


def described(array):
    little = array.astype(array.dtype.newbyteorder("<")) if array.dtype in SWAPPED else array
    return CODE_OF[little.dtype], little.shape, little.tobytes()


def header_of(file):
    start = 8 + int.from_bytes(file[:8], "little")
    return json.loads(file[8:start]), start


@given(
    st.dictionaries(
        st.text(), views(st.sampled_from([*CODE_OF, *SWAPPED])), min_size=1, max_size=6
    ),
    st.dictionaries(st.text(), st.text(), max_size=2),
    st.none() | st.integers(1, 200),
    st.booleans(),
)
def test_safetensors_reads_what_is_saved(small_slabs, tensors, metadata, shard_bytes, wait):
    files = saved("m", tensors, metadata=metadata, shard_bytes=shard_bytes, wait=wait)
    total = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": dict.fromkeys(tensors, "m")}
    if shard_bytes and total > shard_bytes:
        index = json.loads(files.pop("m.index.json"))
    assert index["metadata"] == {"total_size": total}
    assert set(files) == (set(index["weight_map"].values()) or {"m"})
    found = {name: parsed(files[shard])[name] for name, shard in index["weight_map"].items()}
    assert found == {name: described(tensor) for name, tensor in tensors.items()}

    for file in files.values():
        header, start = header_of(file)
        assert header.pop("__metadata__", {}) == metadata
        sizes = [tensors[name].nbytes for name in header if tensors[name].nbytes]
        assert len(sizes) == 1 or sum(sizes) <= (shard_bytes or total)
        for name, entry in header.items():
            assert (start + entry["data_offsets"][0]) % tensors[name].itemsize == 0


@given(
    views(hnp.scalar_dtypes() | hnp.unicode_string_dtypes(min_len=1) | hnp.array_dtypes()),
    st.booleans(),
)
def test_numpy_reads_what_is_saved(small_slabs, array, wait):
    found = np.load(io.BytesIO(saved("a.npy", array, wait=wait)["a.npy"]))
    assert (found.dtype, found.shape) == (array.dtype, array.shape)
    assert found.tobytes() == array.tobytes()


def test_a_long_npy_header_takes_the_second_version():
    array = np.ones(2, [(f"größe {n} ✓", "u1") for n in range(3000)])
    file = saved("a.npy", array)["a.npy"]
    assert file[6] == 2
    assert np.array_equal(np.load(io.BytesIO(file), max_header_size=MIB), array)


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize(
    ("service", "route"),
    [("fs", "cufile"), *itertools.product(["fs", "memory", "s3"], ["host", "bounce"])],
)
def test_every_route_saves_a_mix_of_host_and_device(make_setup, service, route, wait):
    setup, transfers = make_setup(service, route), []
    put = np.array if route == "host" else setup.memory.cupy.asarray
    grid = np.arange(600 * 500, dtype="f4").reshape(600, 500)
    host = {"grid": grid, "odd": np.arange(3, dtype="u1"), "scalar": np.array(2.5), "t": grid.T}
    tensors = {name: put(host[name]) for name in ("grid", "odd", "scalar")}
    tensors |= {"t": tensors["grid"].T, "host": ONE}
    store = setup.open_store(on_transfer=transfers.append)
    if future := gs.save((store, "m.safetensors"), tensors, wait=wait):
        future.result()
    expected = {name: described(array) for name, array in (host | {"host": ONE}).items()}
    assert parsed(setup.backend.contents()["m.safetensors"]) == expected
    assert {transfer.route for transfer in transfers} == {route if wait else "host"}


@pytest.mark.parametrize("wait", [True, False])
def test_work_queued_on_the_callers_stream_is_waited_for(cupy, simgpu, small_slabs, wait):
    grid = cupy.zeros((4, 5), "f4")
    simgpu.delay(20_000)
    with cupy.cuda.Stream(non_blocking=True):
        grid += 3
        file = saved("m", {"grid": grid, "t": grid.T}, wait=wait)["m"]
    assert {data for _, _, data in parsed(file).values()} == {np.full(20, 3, "f4").tobytes()}


def test_big_endian_device_memory_is_swapped(cupy):
    array = cupy.asarray(np.frombuffer(np.array([1, 2], ">i4").tobytes(), "u1")).view(">i4")
    assert parsed(saved("m", {"a": array})["m"])["a"] == described(np.array([1, 2], "i4"))


def test_scalars_and_buffers_are_arrays():
    found = parsed(saved("m", {"s": np.float32(2), "b": b"ab", "v": memoryview(b"a-b-")[::2]})["m"])
    assert found["s"] == described(np.array(2, "f4"))
    assert found["b"] == found["v"] == ("U8", (2,), b"ab")


def test_large_data_begins_on_a_page():
    array = np.ones(MIB, "u1")
    assert len(saved("a", array)["a"]) == len(saved("m", {"a": array})["m"]) == 4096 + MIB


def test_rearranging_takes_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "SLAB_BYTES", MIB)
    wide = np.arange(2 * MIB, dtype="i4").reshape(2, -1)
    tensors = {"reversed": wide[:, ::-1], "swapped": wide.astype(">i4")}
    gs.save(tmp_path / "m", {"imports": ONE})
    tracemalloc.start()
    try:
        gs.save(tmp_path / "m", tensors)
        assert tracemalloc.get_traced_memory()[1] < 3 * MIB
    finally:
        tracemalloc.stop()
    assert parsed((tmp_path / "m").read_bytes()) == {n: described(t) for n, t in tensors.items()}


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize(
    ("name", "tensors", "options", "error", "words"),
    [
        ("m", {1: ONE}, {}, TypeError, "name of a tensor must be a str"),
        ("m", {"__metadata__": ONE}, {}, ValueError, "keeps the name"),
        ("m", {"\ud800": ONE}, {}, ValueError, "not valid Unicode"),
        ("m", {"a": ONE, "step": 3}, {}, TypeError, "'step': int is not an array"),
        ("m", {"state": {"a": ONE}}, {}, TypeError, "'state': dict is not an array"),
        ("m", {"a": np.array([None])}, {}, TypeError, "'a'.*objects"),
        ("m", {"a": np.ones(1, "c16")}, {}, TypeError, "'a'.*complex128"),
        ("m", {"a": np.ma.array([1], mask=[1])}, {}, TypeError, "'a'.*mask"),
        (
            "m",
            {"a": ONE},
            {"metadata": {"step": 3}},
            TypeError,
            r"metadata\['step'\] must be a str",
        ),
        ("m", {"a": ONE}, {"metadata": ["x"]}, TypeError, "must be a mapping"),
        ("m", {"a": ONE}, {"metadata": {"k": "x" * 2000}}, ValueError, "header would have"),
        ("m", {"a": ONE}, {"shard_bytes": 0}, ValueError, "at least 1"),
        ("m", {"a": ONE}, {"shard_bytes": "5GB"}, TypeError, "shard_bytes"),
        ("m", {"a": ONE}, {"format": "pickle"}, ValueError, "'pickle'"),
        ("m.npz", {"a": ONE}, {}, ValueError, "'npz'"),
        ("m.npy", {"a": ONE}, {}, TypeError, "one array"),
        ("m.safetensors", ONE, {}, TypeError, "mapping"),
        ("m.npy", ONE, {"shard_bytes": 1}, ValueError, "neither"),
        ("m.npy", ONE, {"metadata": {"a": "b"}}, ValueError, "neither"),
        ("m.npy", np.array([None, None, None])[::2], {}, TypeError, "objects"),
        ("m.npy", np.ones(1, ml_dtypes.bfloat16), {}, TypeError, "bfloat16"),
        ("m.npy", np.zeros(1, [("a", ml_dtypes.bfloat16)]), {}, TypeError, "no dtype"),
        ("m.safetensors.index.json", {"a": ONE}, {}, gs.InvalidPath, "names an index"),
        ("folder/", {"a": ONE}, {}, gs.IsADirectory, "directory"),
    ],
)
def test_bad_input_is_refused_at_the_call(monkeypatch, name, tensors, options, error, words, wait):
    monkeypatch.setattr(our_format, "MAX_HEADER_BYTES", 2000)
    tree = Tree()
    with pytest.raises(error, match=words):
        gs.save((gs.Store(tree.url), name), tensors, wait=wait, **options)
    assert tree.contents() == {}


def test_the_format_option_outranks_the_suffix():
    assert "a" in parsed(saved("m.npy", {"a": ONE}, format="safetensors")["m.npy"])
