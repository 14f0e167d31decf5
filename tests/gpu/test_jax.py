"""JAX's arrays in and out, also while its stream still works on them."""

import ml_dtypes
import numpy as np
import pytest

import gds_store as gs
from tests.support import optional

pytestmark = pytest.mark.gpu

DTYPES = [np.float32, np.int8, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]


@pytest.fixture
def jax():
    return optional("jax")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.param


@pytest.fixture
def place(request, jax, device):
    """JAX's own name for the device."""
    if device == "cuda":
        request.getfixturevalue("cupy")
    try:
        return jax.local_devices(backend=device)[0]
    except RuntimeError:
        pytest.skip("needs a JAX that can use the GPU")


def values(dtype, seed=0):
    return np.random.default_rng(seed).uniform(0, 100, (700, 1000)).astype(dtype)


def assert_same(array, expected, place):
    assert (array.devices(), array.dtype, array.shape) == ({place}, expected.dtype, expected.shape)
    assert np.asarray(array).tobytes() == expected.tobytes()


def slowly(jax, place):
    """A function that gives back its argument, which it reads only after a long computation."""
    side, rounds = (64, 2) if place.platform == "cpu" else (4096, 100)

    @jax.jit
    def late(array, square):
        spent = jax.lax.fori_loop(0, rounds, lambda _, x: jax.numpy.tanh(x @ x), square)
        return jax.numpy.where(jax.numpy.isnan(spent[0, 0]), 0, array)

    square = jax.device_put(np.ones((side, side), np.float32), place)
    return lambda array: late(array, square)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_round_trip(tmp_path, jax, device, place, dtype):
    store, expected = gs.Store(tmp_path, device=device, framework="jax"), values(dtype)
    store.write("array", jax.device_put(expected, place))
    assert (tmp_path / "array").read_bytes() == expected.tobytes()
    assert_same(store.read("array"), expected.view("u1").reshape(-1), place)


@pytest.mark.parametrize("dtype", DTYPES)
def test_save_and_load(tmp_path, jax, device, place, dtype):
    path, expected = tmp_path / "model.safetensors", values(dtype)
    gs.save(path, {"weight": jax.device_put(expected, place)}, wait=False).result()
    assert_same(gs.load(path, device=device, framework="jax")["weight"], expected, place)


def test_a_write_waits_for_the_computation(tmp_path, jax, place):
    late = slowly(jax, place)
    for seed in range(2):  # The first compiles.
        gs.Store(tmp_path).write("array", late(jax.device_put(values("f4", seed), place)))
        assert (tmp_path / "array").read_bytes() == values("f4", seed).tobytes()


def test_a_dropped_array_is_not_overwritten_while_jax_reads_it(tmp_path, jax, device, place):
    late, paths = slowly(jax, place), [tmp_path / f"{seed}.npy" for seed in range(6)]
    for seed, path in enumerate(paths):
        np.save(path, values("f4", seed))
    results = [late(gs.load(path, device=device, framework="jax")) for path in paths]
    for seed, result in enumerate(results):
        assert_same(result, values("f4", seed), place)


def test_a_loaded_array_can_be_donated(tmp_path, jax, device, place):
    np.save(path := tmp_path / "a.npy", values("f4"))
    double = jax.jit(lambda array: array + array, donate_argnums=0)
    assert_same(double(gs.load(path, device=device, framework="jax")), 2 * values("f4"), place)
