import importlib

import numpy as np
import pytest

import gds_store as gs
from gds_store.memory import allocators, host
from tests.support import MIB, noise, optional


def store_with(payload, **options):
    if framework := options.get("framework"):
        optional(framework)
    store = gs.Store("memory://", **options)
    store.write("blob", payload)
    return store


@pytest.fixture(params=["torch-cpu", "jax-cpu", "torch-cuda", "jax-cuda"])
def options(request):
    framework, device = request.param.split("-")
    optional(framework)
    if device == "cuda":
        request.getfixturevalue("cupy")
        if not allocators._sees_gpus(framework):
            pytest.skip(f"needs a CUDA build of {framework}")
    return {"framework": framework, "device": device}


@pytest.mark.parametrize("size", [0, 5, MIB])
def test_results_are_the_frameworks_own(options, size):
    payload = noise(size)
    store, module = store_with(payload, **options), importlib.import_module(options["framework"])
    for array in (
        store.read("blob"),
        *store.read_many(["blob"] * 2),
        store.read_ranges("blob", [0], size),
    ):
        assert isinstance(array, module.Tensor if module.__name__ == "torch" else module.Array)
        assert options["device"] in str(array.device).lower()
        assert bytes(array.tolist()) == payload


def test_read_array_takes_the_frameworks_dtypes(options):
    with store_with(bytes.fromhex("803f00c0"), **options).open("blob") as file:
        assert file.read_array(0, dtype="float32").shape == (0,)
        with pytest.raises(ValueError, match="byte order"):
            file.read_array(dtype=">i2")
        array = file.read_array(dtype="bfloat16")
    assert (array.tolist(), "bfloat16" in str(array.dtype)) == ([1, -2], True)


@pytest.mark.parametrize("size", [64, MIB])
def test_the_framework_gets_the_very_memory_that_was_filled(options, size):
    target = allocators.allocator(options["device"], options["framework"])
    if target.gpu and options["framework"] == "jax":
        pytest.skip("on a GPU, JAX is safe only with a copy")
    array, memory = target.empty(size)
    [view], result = memory.regions[0].views, target.finish(array)
    address = host.address_of(view) if options["device"] == "cpu" else view.address
    assert address == (getattr(result, "data_ptr", None) or result.unsafe_buffer_pointer)()


def test_jax_does_not_narrow_in_silence():
    with store_with(bytes(8), framework="jax", device="cpu").open("blob") as file:  # noqa: SIM117
        with pytest.raises(ValueError, match="jax_enable_x64"):
            file.read_array(dtype="float64")


def test_jax_is_asked_only_for_the_devices_of_this_process(monkeypatch):
    """`jax.devices` begins with those of the first process, which the others cannot address."""
    store = store_with(b"ab", framework="jax", device="cpu")
    monkeypatch.setattr("jax.devices", None)
    assert store.read("blob").tolist() == list(b"ab")
    monkeypatch.setattr("jax.local_devices", lambda backend: [backend])
    assert allocators._sees_gpus("jax")


def test_a_framework_without_cuda_is_named(cupy, monkeypatch):
    store = store_with(b"x", framework="torch")
    if allocators._sees_gpus("torch"):
        pytest.skip("needs a CPU build of PyTorch")
    monkeypatch.setattr(allocators.devices, "_warned", set())
    with pytest.raises(gs.DeviceError, match="CUDA build of torch"):
        store.read("blob", device="cuda")
    with pytest.warns(RuntimeWarning, match="torch cannot use the GPU"):
        assert store.read("blob").device.type == "cpu"


def test_only_numpy_takes_a_foreign_byte_order(cupy):
    with store_with(b"\0\1").open("blob") as file:
        with pytest.raises(ValueError, match="byte order"):
            file.read_array(dtype=">i2")
        with pytest.raises(TypeError, match="plain bytes"):
            file.read_array(dtype=object, device="cpu")
        assert file.read_array(dtype=">i2", device="cpu").tolist() == [1]


@pytest.mark.parametrize(("size", "alignment"), [(MIB, 4096), (33 * MIB + 1, 2 * MIB)])
def test_large_host_arrays_are_aligned(size, alignment):
    array = host.empty(size)
    assert (array.ctypes.data % alignment, array.shape, array.dtype) == (0, (size,), np.uint8)
