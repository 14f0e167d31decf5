"""What other libraries' users write for a device or a framework."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import gds_store as gs
from gds_store.memory import allocators
from tests.support import optional


@pytest.fixture
def path(tmp_path):
    gs.save(tmp_path / "a.npy", np.arange(3, dtype="f4"))
    return tmp_path / "a.npy"


def everywhere(path, **options):
    store = gs.Store(path.parent, **options)
    return [store.read(path.name), gs.load(path, **options), gs.open_array(path, **options)[:]]


@pytest.mark.parametrize("number", [0, 1])
def test_a_gpus_number(two_gpus, cupy, path, number):
    (cache := gs.TensorCache(host_bytes=1 << 20)).put("k", np.ones(1))
    for device in (number, np.int64(number), cupy.cuda.Device(number)):
        arrays = [*everywhere(path, device=device), cache.get("k", device=device)]
        assert {array.device.id for array in arrays} == {number}


def test_safetensors_names(path):
    torch = optional("torch")
    arrays = everywhere(path, device=torch.device("cpu", 0), framework="pt")
    assert {type(array) for array in arrays} == {torch.Tensor}
    assert {type(array) for array in everywhere(path, framework="np")} == {np.ndarray}
    spelt = [allocators.normalize("auto", name) for name in ("pytorch", "flax", "numpy")]
    assert spelt == [("auto", "torch"), ("auto", "jax"), ("cpu", None)]


@pytest.mark.parametrize("device", [-1, True, 1.0, "cuda:", "cpu:x"])
def test_what_is_no_device(device):
    with pytest.raises(ValueError, match="device must be"):
        gs.Store("memory://", device=device)


def test_jax_gets_8_bit_floats_from_a_gpu(cupy, tmp_path):
    optional("jax")
    if not allocators._sees_gpus("jax"):
        pytest.skip("needs a CUDA build of jax")
    gs.save(tmp_path / "m.safetensors", {"a": (a := np.array([1, -2], ml_dtypes.float8_e4m3fn))})
    found = gs.load(tmp_path, device="cuda", framework="jax")["a"]
    assert (found.dtype, found.tolist()) == (a.dtype, [1, -2])


def test_a_reading_file_is_pickled_with_its_position_and_version(tmp_path):
    store = gs.Store(tmp_path, device="cpu")
    store.write("f", b"0123")
    with store.open("f") as file:
        file.read(1)
        pickled = pickle.dumps(file)
    with pickle.loads(pickled) as copy:
        assert copy.read() == b"123"
    store.write("f", b"abcd")
    with pytest.raises(gs.Changed):
        pickle.loads(pickled)
