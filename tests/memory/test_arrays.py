"""Describing and copying the arrays of any library."""

import array

import ml_dtypes
import numpy as np
import pytest

from gds_store.memory import arrays, copies, dtypes
from gds_store.memory.allocators import allocator
from gds_store.memory.borrow import borrow
from tests.support import noise, optional, python

PADDED = np.dtype([("a", "u1"), ("b", ">f8", (2,))], align=True)


@pytest.mark.parametrize(
    "dtype", ["?", ">i4", "<c8", "M8[ms]", "U3", PADDED, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
)
def test_a_dtype_survives_its_spelling(dtype):
    assert dtypes.from_text(dtypes.to_text(np.dtype(dtype))) == np.dtype(dtype)


@pytest.mark.parametrize("dtype", ["O", "T", [("a", ml_dtypes.bfloat16)]])
def test_a_dtype_that_would_not_survive_is_refused(dtype):
    with pytest.raises(TypeError, match="plain bytes"):
        dtypes.to_text(np.dtype(dtype))


def test_bfloat16_is_known_by_name_without_an_import():
    code = "from gds_store.memory.dtypes import numpy_dtype; print(numpy_dtype('bfloat16'))"
    assert python(code) == "bfloat16"


def test_buffers_have_layouts_and_lists_have_none():
    assert arrays.layout_of(b"abc") == (np.uint8, (3,))
    assert arrays.layout_of(array.array("f", [1, 2])).nbytes == 8
    with pytest.raises(TypeError, match="list is not an array"):
        arrays.layout_of([1])


def test_a_tensor_is_described_and_made_contiguous():
    torch = optional("torch")
    tensor = torch.nn.Parameter(torch.arange(6, dtype=torch.bfloat16).reshape(2, 3)).T
    assert arrays.layout_of(tensor) == (ml_dtypes.bfloat16, (3, 2))
    assert (arrays.device_of(tensor), arrays.framework_of(tensor)) == ("cpu", "torch")
    packed = arrays.contiguous(tensor)
    assert packed.is_contiguous()
    assert packed.tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize("framework", [None, "torch", "jax"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_an_allocator_makes_any_shape(framework, shape):
    optional(framework or "numpy")
    make = allocator("cpu", framework)
    layout = arrays.Layout(np.dtype(ml_dtypes.bfloat16), shape)
    made = make.finish(make.empty(layout.nbytes)[0], make.dtype("bfloat16"), shape)
    assert (arrays.layout_of(made), arrays.framework_of(made)) == (layout, framework)


def test_a_copy_crosses_any_mix_of_memories(cupy):
    data = np.frombuffer(noise(1000), "u1")
    source = [cupy.asarray(data[:300]), data[300:300], data[300:700], cupy.asarray(data[700:])]
    target = [np.zeros(100, "u1"), cupy.zeros(400, "u1"), np.zeros(500, "u1")]
    copies.copy(borrow(source, writable=False), borrow(target, writable=True))
    assert b"".join(part.tobytes() for part in target) == data.tobytes()
    assert [arrays.device_of(part) for part in target] == ["cpu", "cuda:0", "cpu"]
