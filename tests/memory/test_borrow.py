import array
import ctypes
import mmap

import ml_dtypes
import numpy as np
import pytest

import gds_store as gs
from tests.support import noise, optional

PAYLOAD = noise(48)


class Capsule:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


class OldCapsule(Capsule):
    def __init__(self, inner):
        super().__init__(inner)
        self.__dlpack__ = lambda stream: inner.__dlpack__(stream=stream)


class Interface:
    def __init__(self, inner, **changes):
        self.inner, self.__cuda_array_interface__ = inner, inner.__cuda_array_interface__ | changes


@pytest.fixture
def store():
    store = gs.Store("memory://", device="cpu")
    store.write("blob", PAYLOAD)
    return store


@pytest.fixture
def torch():
    return optional("torch")


def round_trip(store, buffer):
    assert store.read_into("blob", buffer).nbytes == 48
    store.write("copy", buffer)
    return store.read("copy").tobytes()


@pytest.mark.parametrize(
    "dtype",
    [
        "u1",
        ">i4",
        "c16",
        "M8[s]",
        "S6",
        "U3",
        "?",
        [("Obj", "i2"), ("b", "f4")],
        ml_dtypes.bfloat16,
    ],
    ids=str,
)
def test_numpy_arrays_of_any_dtype(store, dtype):
    out = np.zeros(48, "u1").view(dtype).reshape(1, -1)
    assert round_trip(store, out) == out.tobytes() == PAYLOAD


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(48),
        lambda: memoryview(bytearray(48)).cast("i", (3, 4)),
        lambda: array.array("d", [0] * 6),
        lambda: mmap.mmap(-1, 48),
        lambda: (ctypes.c_int16 * 24)(),
        lambda: np.zeros((), "V48"),
        lambda: np.zeros(3, [("Obj", "i8"), ("b", "f8")]).data,
    ],
)
def test_other_host_buffers(store, make):
    out = make()
    assert round_trip(store, out) == bytes(out) == PAYLOAD


@pytest.mark.parametrize("wrapper", [Capsule, OldCapsule])
def test_dlpack_on_the_host(store, wrapper):
    out = np.zeros((7, 2), "f4")
    assert round_trip(store, wrapper(out[1:])) == PAYLOAD
    assert out.tobytes() == bytes(8) + PAYLOAD


@pytest.mark.parametrize("wrapper", [lambda x: x, Capsule, OldCapsule, Interface])
def test_device_arrays(store, cupy, wrapper):
    out = cupy.zeros((7, 2), "f4")
    assert round_trip(store, wrapper(out[1:])) == PAYLOAD
    assert out.tobytes() == bytes(8) + PAYLOAD
    assert store.write("empty", wrapper(cupy.empty((0, 3)))).nbytes == 0


@pytest.mark.parametrize("pool", ["managed", "stream-ordered"])
def test_other_kinds_of_device_memory(store, cupy, pool):
    allocate = cupy.cuda.malloc_managed if pool == "managed" else cupy.cuda.malloc_async
    try:
        out = cupy.ndarray(48, "u1", allocate(48))
    except RuntimeError as error:
        pytest.skip(f"this GPU has no {pool} memory: {error}")
    assert round_trip(store, out) == round_trip(store, Interface(out)) == out.tobytes() == PAYLOAD


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_pytorch_tensors_and_parameters(store, torch, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    out = torch.nn.Parameter(torch.zeros(4, 6, dtype=torch.bfloat16, device=device))
    assert round_trip(store, out) == PAYLOAD
    assert out.detach().cpu().view(torch.uint8).numpy().tobytes() == PAYLOAD


def test_pytorch_tensors_without_plain_bytes_are_refused(store, torch):
    square = torch.zeros(2, 2, dtype=torch.complex64)
    for tensor in (square.T, square.conj(), square.to_sparse(), square.to("meta")):
        with pytest.raises(ValueError, match=r"contiguous|lazy view|no memory"):
            store.write("blob", tensor)


def test_jax_arrays_are_written_but_never_filled(store):
    jnp = optional("jax.numpy")
    values = jnp.asarray(np.array([1, -2], ml_dtypes.bfloat16))
    store.write("copy", values)
    assert store.read("copy").tobytes() == bytes.fromhex("803f00c0")
    with pytest.raises(ValueError, match="read-only"):
        store.read_into("blob", values)


def frozen():
    return np.frombuffer(bytes(4), "u1")


@pytest.mark.parametrize("out", [b"1234", frozen(), Capsule(frozen()), [bytearray(1), b"1"]])
def test_read_only_memory_is_not_overwritten(store, out):
    with pytest.raises(ValueError, match="read-only"):
        store.read_into("blob", out)


@pytest.mark.parametrize(
    ("buffer", "error", "message"),
    [
        (np.zeros((2, 3), order="F"), ValueError, "C-contiguous"),
        (memoryview(bytearray(8))[::2], ValueError, "C-contiguous"),
        (Capsule(np.zeros(4)[::-1]), ValueError, "C-contiguous"),
        (np.array([None]), TypeError, "objects"),
        (np.array([None]).data, TypeError, "objects"),
        ("text", TypeError, "str is not a buffer"),
        ([1, 2], TypeError, "int is not a buffer"),
        (None, TypeError, "NoneType is not a buffer"),
    ],
)
def test_what_is_not_plain_bytes_is_refused(store, buffer, error, message):
    for verb in (store.read_into, store.write):
        with pytest.raises(error, match=message):
            verb("blob", buffer)
    assert store.read("blob").tobytes() == PAYLOAD


def test_unusable_device_arrays_are_refused(store, cupy):
    out, host = cupy.empty((2, 3), "u1"), np.empty(6, "u1")
    for buffer, message in [
        (out.T, "C-contiguous"),
        (Capsule(out.T), "C-contiguous"),
        (Interface(out[:, :2]), "C-contiguous"),
        (Interface(out, data=(out.data.ptr, True)), "read-only"),
        (Interface(out, data=(host.ctypes.data, False)), "CUDA does not know"),
    ]:
        with pytest.raises(ValueError, match=message):
            store.read_into("blob", buffer)
