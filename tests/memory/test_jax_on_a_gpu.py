"""The hand-over to JAX. Its GPU side is a stand-in, as XLA does not run on the simulated GPU."""

import numpy as np
import pytest

import gds_store as gs
from gds_store.memory import allocators
from tests.support import noise, optional

jax = optional("jax")


@pytest.fixture
def xla(simgpu, cupy, monkeypatch):
    """The dtypes that came by DLPack. Each operation is only queued, and drops its operand."""
    from simgpu.consumer import Consumer

    consumer, handed = Consumer(), []

    class Array:
        def __init__(self, buffer):
            self.buffer = buffer

        def view(self, dtype):
            return Array(consumer.copy(self.buffer).view(dtype))

        def block_until_ready(self):
            consumer.finish()
            return self

    def from_dlpack(array):
        array.__dlpack__()
        handed.append(array.dtype.name)
        return Array(array)

    def device_put(array, may_alias=None):
        return array.view(array.buffer.dtype) if may_alias is False else array

    monkeypatch.setattr(allocators, "_sees_gpus", lambda framework: True)
    monkeypatch.setattr("jax.dlpack.from_dlpack", from_dlpack)
    monkeypatch.setattr("jax.device_put", device_put)
    yield handed
    consumer.finish()


def read(payload, dtype):
    (store := gs.Store("memory://", framework="jax", device="cuda")).write("blob", payload)
    with store.open("blob") as file:
        return file.read_array(dtype=dtype)


@pytest.mark.parametrize(
    ("dtype", "crosses_as"),
    [("float32", "float32"), ("bfloat16", "bfloat16"), ("float8_e4m3fn", "uint8")],
)
def test_the_next_read_does_not_overwrite_what_jax_has_yet_to_use(xla, dtype, crosses_as):
    payloads = [noise(4096, seed) for seed in range(3)]
    results = [read(payload, dtype).view("u1") for payload in payloads]
    assert [result.block_until_ready().buffer.tobytes() for result in results] == payloads
    assert xla == [crosses_as] * 3


def test_the_real_jax_copies_when_it_is_asked_as_we_ask():
    handed = jax.dlpack.from_dlpack(jax.numpy.arange(1024, dtype=np.uint8))
    for own in (jax.device_put(handed, may_alias=False), handed.view("float8_e5m2")):
        assert own.block_until_ready().unsafe_buffer_pointer() != handed.unsafe_buffer_pointer()
