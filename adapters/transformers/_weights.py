"""Files of weights in a store, with the interfaces of safetensors' open file and its slices."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Self, TypeAlias

import torch
from transformers import modeling_utils

from gds_store.raw import Handle
from gds_store.raw.pytorch import Weights, safetensors_dtype, tensors_in, torch_dtype

# For a caller that takes tensors one by one, and may not want them all in memory at once.
AHEAD_BYTES = 128 << 20

Watch: TypeAlias = Callable[[], AbstractContextManager[object]]


class WeightFile:
    """A file of weights.

    Args:
        watch: Every read happens within one.
        mappable: Its local path, if the page cache holds it all and it may be mapped.
    """

    def __init__(self, file: Handle, watch: Watch, mappable: str | None = None) -> None:
        self.tensors, self.watch, self.mappable = tensors_in(file), watch, mappable

    @cached_property
    def mapped(self) -> dict[str, Any]:
        return dict(modeling_utils.load_state_dict(str(self.mappable)))

    def announce(
        self, weights: Weights, name: str, device: Any, dtype: Any, ahead_bytes: float = math.inf
    ) -> Callable[[], Any]:
        """A function that gives a whole tensor on this device, in this dtype."""
        entry = self.tensors.entries[name]
        device = torch.device("cpu" if device is None else device)
        if self.mappable and device.type == "cpu" and dtype in (None, torch_dtype(entry)):
            return lambda: self.mapped[name]
        take = weights.announce(name, entry, device, dtype, ahead_bytes)

        def tensor() -> Any:
            with self.watch():
                found = take()
            return found.to(device=device, dtype=dtype)

        return tensor


class Slice:
    """A tensor that is read when it is indexed, as safetensors' `get_slice` gives."""

    def __init__(self, file: WeightFile, name: str, weights: Weights, device: Any = None) -> None:
        self.file, self.name, self.weights, self.device = file, name, weights, device
        self._entry = file.tensors.entries[name]

    def get_shape(self) -> list[int]:
        stored = self._entry.stored
        shape = list(stored.shape)
        return [*shape[:-1], 2 * shape[-1]] if stored.packed == "F4" else shape

    def get_dtype(self) -> str:
        return safetensors_dtype(self._entry)

    def __getitem__(self, index: Any) -> Any:
        with self.file.watch():
            return self.file.tensors[self.name][index].to(device=self.device)


class OpenFile:
    """What `safetensors.safe_open` gives."""

    def __init__(self, file: WeightFile, framework: str, device: Any = "cpu", **_: Any) -> None:
        if framework not in ("pt", "torch", "pytorch"):
            raise ValueError(f"weights in a store are read for PyTorch, and not for {framework!r}")
        self._file, self._device, self._weights = file, device, Weights()
        self._coming: dict[str, Callable[[], Any]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._coming, self._weights = None, Weights()

    def keys(self) -> list[str]:
        return sorted(self._file.tensors)

    def offset_keys(self) -> list[str]:
        entries = self._file.tensors.entries
        return sorted(entries, key=lambda name: entries[name].stored.offset)

    def metadata(self) -> dict[str, str] | None:
        return self._file.tensors.metadata or None

    def get_slice(self, name: str) -> Slice:
        return Slice(self._file, name, self._weights, self._device)

    def get_tensor(self, name: str) -> Any:
        """A caller that asks for a second tensor is taken to want them all."""
        if self._coming is None:
            self._coming = {}
        elif not self._coming:
            self._coming = self._announced(self._weights, AHEAD_BYTES)
        take = self._coming.get(name) or self._file.announce(Weights(), name, self._device, None)
        return take()

    def get_tensors(self) -> dict[str, Any]:
        return {name: take() for name, take in self._announced(Weights(), math.inf).items()}

    def _announced(self, weights: Weights, ahead_bytes: float) -> dict[str, Callable[[], Any]]:
        return {
            name: self._file.announce(weights, name, self._device, None, ahead_bytes)
            for name in self.offset_keys()
        }
