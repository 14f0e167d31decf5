"""Sharded safetensors models in bfloat16, with the shapes of real ones and random weights."""

from __future__ import annotations

import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy

from bench import harness

Shapes = dict[str, tuple[int, ...]]

_SHARDS = 4
# Each tensor starts so many items further into the noise, so that no two are alike.
_STRIDE = 8


def _attention(hidden: int) -> Shapes:
    return {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (hidden // 3, hidden),
        "self_attn.v_proj": (hidden // 3, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
    }


def _mlp(prefix: str, hidden: int, inner: int) -> Shapes:
    return {
        f"{prefix}.gate_proj": (inner, hidden),
        f"{prefix}.up_proj": (inner, hidden),
        f"{prefix}.down_proj": (hidden, inner),
    }


def _stacked(layer: Shapes, count: int, vocabulary: int, hidden: int) -> Shapes:
    layers = {
        f"model.layers.{index}.{name}.weight": shape
        for index in range(count)
        for name, shape in layer.items()
    }
    embedding: Shapes = {"model.embed_tokens.weight": (vocabulary, hidden)}
    return embedding | layers | {"model.norm.weight": (hidden,)}


def dense(shrink: int) -> Shapes:
    """A Llama of four billion parameters: 8 GB in 326 tensors."""
    hidden, inner, vocabulary = (n // math.isqrt(shrink) for n in (3072, 8192, 128_256))
    return _stacked(_attention(hidden) | _mlp("mlp", hidden, inner), 36, vocabulary, hidden)


def experts(shrink: int) -> Shapes:
    """A mixture of 128 small experts in 47 layers: 4 GB in over 18,000 tensors."""
    hidden, inner, vocabulary, count = (
        max(n // math.isqrt(shrink), 1) for n in (768, 128, 151_936, 128)
    )
    layer = _attention(hidden) | {"mlp.gate": (count, hidden)}
    for expert in range(count):
        layer |= _mlp(f"mlp.experts.{expert}", hidden, inner)
    return _stacked(layer, 47, vocabulary, hidden)


class Model:
    """A model in a folder. Each tensor is a slice of `noise`, so a check needs no loader."""

    def __init__(self, folder: Path, shapes: Shapes) -> None:
        self.folder, self.shapes = folder, shapes
        self.slices = {
            name: slice(index * _STRIDE, index * _STRIDE + math.prod(shape))
            for index, (name, shape) in enumerate(shapes.items())
        }
        items = max(part.stop for part in self.slices.values())
        self.noise = harness.noise(2 * items + 8).view(np.int16)
        self.nbytes = 2 * sum(map(math.prod, shapes.values()))
        names = (f"model-{n + 1:05}-of-{_SHARDS:05}.safetensors" for n in range(_SHARDS))
        self.files = [folder / name for name in names]
        self._write()

    def _write(self) -> None:
        file_of, position = {}, 0
        for name, shape in self.shapes.items():
            file_of[name] = self.files[position * _SHARDS // self.nbytes].name
            position += 2 * math.prod(shape)
        for path in self.files:
            tensors = {
                name: self.noise[self.slices[name]].view(ml_dtypes.bfloat16).reshape(shape)
                for name, shape in self.shapes.items()
                if file_of[name] == path.name
            }
            safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
            harness.sync(path)
        index = {"metadata": {"total_size": self.nbytes}, "weight_map": file_of}
        (self.folder / "model.safetensors.index.json").write_text(json.dumps(index))
