"""Offloads the attention state of idle conversations, and brings it back when they go on.

python examples/attention_offload.py [FOLDER]
"""

import sys
import tempfile

import ml_dtypes
import numpy as np

import gds_store as gs

MIB = 1 << 20
LAYERS = 4
SHAPE = (2, 256, 8, 128)  # keys and values, tokens, heads, channels: 1 MiB in bfloat16


def prefill(conversation: int) -> np.typing.NDArray[np.generic]:
    """Stands in for the model's pass over a prompt, which the cache is there to spare."""
    random = np.random.default_rng(conversation)
    return random.standard_normal((LAYERS, *SHAPE), np.float32).astype(ml_dtypes.bfloat16)


def keys(conversation: int) -> list[str]:
    return [f"conversation {conversation}/layer {layer}" for layer in range(LAYERS)]


with (
    tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as folder,
    gs.TensorCache(host_bytes=8 * MIB, disk=folder, disk_bytes=64 * MIB) as cache,
):
    for conversation in range(4):
        cache.put_many(dict(zip(keys(conversation), prefill(conversation), strict=True)))

    # In a server this is the GPU's own buffer, of CuPy or PyTorch, and device_bytes adds a tier.
    state = np.empty((LAYERS, *SHAPE), ml_dtypes.bfloat16)
    for conversation in reversed(range(4)):
        if any(layer is None for layer in cache.get_many(keys(conversation), out=state)):
            state[:] = prefill(conversation)
        assert np.array_equal(state, prefill(conversation))

    stats = cache.stats()
    print(f"{stats.host.hits} layers from memory, {stats.disk.hits} from disk, {stats.misses} lost")
