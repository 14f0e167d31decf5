"""Whatever NumPy and safetensors write, and however NumPy indexes it, we agree with them."""

import io
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import gds_store as gs
from gds_store.formats.arrays import read
from tests import support
from tests.formats import samples
from tests.formats.samples import assert_same, in_memory, numbers

SHAPES = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)
NAMES = st.text(st.characters(codec="utf-8"), max_size=8)
SAFETENSORS_DTYPES = st.sampled_from(
    ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8"]
)


@st.composite
def arrays(draw, dtypes, orders="C"):
    dtype, shape = np.dtype(draw(dtypes)), draw(SHAPES)
    data = bytearray(support.noise(int(np.prod(shape)) * dtype.itemsize))
    return np.ndarray(shape, dtype, data, order=draw(st.sampled_from(orders)))


NUMPY_ARRAYS = arrays(hnp.scalar_dtypes() | hnp.nested_dtypes(max_leaves=3) | st.just("V0"), "CF")


@given(
    st.dictionaries(NAMES, arrays(SAFETENSORS_DTYPES), max_size=5), st.dictionaries(NAMES, NAMES)
)
def test_safetensors(tensors, metadata):
    reference = support.optional("safetensors.numpy")
    payload = reference.save(tensors, metadata or None)
    assert_same(gs.load(in_memory(payload)), reference.load(payload))


@given(NUMPY_ARRAYS)
def test_npy(array):
    payload = samples.npy_bytes(array)
    loaded, expected = gs.load(in_memory(payload)), np.load(io.BytesIO(payload))
    assert loaded.dtype == expected.dtype
    assert_same(loaded, expected)


@given(st.lists(NUMPY_ARRAYS, max_size=3), st.sampled_from([np.savez, np.savez_compressed]))
def test_npz(members, save):
    payload = samples.npz_bytes({f"é/{n}.npy": array for n, array in enumerate(members)}, save)
    assert_same(gs.load(in_memory(payload)), dict(np.load(io.BytesIO(payload))))


def random_term(rng, lengths):
    """A term for the first of these axes, and how many of them it takes."""
    length = lengths[0] if lengths else 1
    kind = rng.choice(["int", "slice", "array", "mask", "other"], p=[0.15, 0.4, 0.25, 0.08, 0.12])
    if kind == "int":
        return int(rng.integers(-length, length + 1)), 1
    if kind == "slice":
        ends = [None if rng.random() < 0.6 else int(rng.integers(-9, 9)) for _ in range(2)]
        return slice(*ends, rng.choice([None, None, 1, -1, 2, -3])), 1
    if kind == "array":
        shape = [(3,), (3,), (1,), (2, 1), (2, 3), ()][rng.integers(6)]
        return rng.integers(-length, max(length, 1), shape), 1
    if kind == "mask":
        mask = rng.random(lengths[: rng.integers(3)]) < 0.6
        return mask, mask.ndim
    return [None, ...][rng.integers(2)], 0


def strictly(array, index):
    """Before 2.3, NumPy only warns of a bad index into an empty result."""
    with warnings.catch_warnings(action="error", category=DeprecationWarning):
        return array[index]


def random_cases(count):
    rng = np.random.default_rng(count)
    for _ in range(count):
        shape = rng.choice([0, 1, *[2, 3, 5, 7] * 4], rng.integers(5)).tolist()
        array = numbers(*shape, dtype=rng.choice(["<i4", ">i4", "u2"]))
        index, lengths = [], shape
        while rng.random() < (0.85 if lengths else 0.1):
            term, width = random_term(rng, lengths)
            index, lengths = [*index, term], lengths[width:]
        yield array.copy(order=rng.choice(["C", "C", "F"])), tuple(index)


@pytest.fixture(params=["as it is", "sieving", "tiny blocks", "sieving tiny blocks"])
def limits(request, monkeypatch):
    if "sieving" in request.param:
        monkeypatch.setattr(read, "FEW_RUNS", 1)
    if "tiny" in request.param:
        monkeypatch.setattr(read, "BLOCK_BYTES", 96)
        monkeypatch.setattr(read, "MAX_RANGES", 7)


@pytest.mark.parametrize(("device", "count"), [("cpu", 600), ("cuda", 60)])
def test_indexing(request, limits, device, count):
    if device == "cuda":
        request.getfixturevalue("cupy")
    for array, index in random_cases(count):
        lazy = gs.open_array(in_memory(samples.npy_bytes(array)), device=device)
        try:
            expected = strictly(array, index)
        except (IndexError, DeprecationWarning):
            with pytest.raises(IndexError):
                lazy[index]
        else:
            assert_same(lazy[index], expected)


def test_parts_of_compressed_members(limits):
    for array, index in random_cases(80):
        location = in_memory(samples.npz_bytes({"x": array}, np.savez_compressed))
        try:
            expected = strictly(array, index)
        except (IndexError, DeprecationWarning):
            continue
        assert_same(gs.load(location, select={"x": index}), {"x": expected})


@given(st.data(), SHAPES)
def test_slices_into_strided_arrays(data, shape):
    array, index = numbers(*shape), data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    out = np.zeros(array[index].shape[::-1], "f4").T
    gs.load(
        in_memory(samples.safetensors_bytes({"x": array})), select={"x": index}, into={"x": out}
    )
    assert_same(out, array[index])
