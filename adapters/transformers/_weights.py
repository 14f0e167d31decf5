"""The tensors of the state dict that transformers is given, which are read when it moves them."""

from __future__ import annotations

from typing import Any

import torch

from gds_store.raw.pytorch import Weights, torch_dtype


def state_dict(weights: Weights) -> dict[str, _Weight]:
    return {name: _Weight(name, weights) for name in weights.tensors}


class _Weight:
    """As much of a tensor, and of safetensors' slice, as transformers uses."""

    def __init__(self, name: str, weights: Weights) -> None:
        self._name, self._weights = name, weights
        entry = weights.tensors.entries[name]
        self.dtype, self.shape = torch_dtype(entry), torch.Size(entry.stored.shape)

    def is_floating_point(self) -> bool:
        return bool(self.dtype.is_floating_point)

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Any:
        return self if index is ... else self._weights.part(self._name, index)

    def to(self, device: Any = None, dtype: torch.dtype | None = None, **options: Any) -> Any:
        device = self._weights.device or ("cpu" if device is None else device)
        tensor = self._weights.get(self._name, torch.device(device), dtype)
        return tensor.to(device=device, dtype=dtype, **options)
