"""Weights that stay in storage until transformers says where each is to go, and in which dtype."""

from __future__ import annotations

import re
import threading
from collections import deque
from typing import Any

import torch

from gds_store.raw.formats import (
    ArrayFactory,
    Tensors,
    batches,
    fill,
    may_cast,
    read_into,
    read_tensors,
)
from gds_store.raw.memory import Caller, numpy_dtype
from gds_store.raw.runtime import Ahead

# transformers asks for few weights at a time, in the order of their names. To keep the storage
# busy, neighbours are read together, and some batches ahead.
_BATCH_BYTES = 32 << 20
_BATCHES_AHEAD = 3
# What it has passed by this far it probably does not want, such as the decoder of an encoder.
_BATCHES_BEHIND = 1


class Weights:
    """Close it once transformers is done.

    Args:
        device: Where all go, wherever they are asked for. None leaves that to a `device_map`.
    """

    def __init__(self, tensors: Tensors, device: torch.device | None) -> None:
        self.tensors, self.device = tensors, device
        in_order = dict.fromkeys(sorted(tensors, key=_naturally), ...)
        self._batches = list(batches(tensors.entries, in_order, _BATCH_BYTES))
        self._numbers = {n: i for i, (names, _) in enumerate(self._batches) for n in names}
        self._coming: deque[int] = deque()
        self._arrived: dict[int, dict[str, Any]] = {}
        self._next, self._reads_ahead = 0, True
        self._lock, self._host = threading.Lock(), ArrayFactory("cpu", "torch", together=True)
        self._taking = threading.Lock()
        self._ahead = Ahead(self._read, len, Caller(), threads=_BATCHES_AHEAD)
        if device is not None:  # The first come while the model is being built.
            self._start(0, device)

    def state_dict(self) -> dict[str, _Weight]:
        kind = self._host.kind
        return {n: _Weight(n, self, kind(self.tensors.entries[n].stored).own) for n in self.tensors}

    def take(self, name: str, device: Any) -> Any:
        number = self._numbers[name]
        with self._taking:
            self._start(number, device)
            while self._coming and self._coming[0] <= number:
                self._arrived[self._coming.popleft()] = self._ahead.take()
            self._arrived = {
                n: b for n, b in self._arrived.items() if n >= number - _BATCHES_BEHIND
            }
            tensor = self._arrived.get(number, {}).pop(name, None)
        return self._read(([name], device))[name] if tensor is None else tensor

    def part(self, name: str, index: Any) -> Any:
        """A rank that wants parts has no use for whole tensors, so none is read ahead from here."""
        self._reads_ahead = False
        return self.tensors[name][index]

    def empty(self, shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
        """On the host it has huge pages, which are several times as quick to touch first."""
        with self._lock:
            factory = self._host if str(device) == "cpu" else ArrayFactory(device, "torch")
            return factory.array(numpy_dtype(dtype), shape)

    def close(self) -> None:
        self._ahead.close()
        self._arrived.clear()

    def _start(self, first: int, device: Any) -> None:
        """A tensor that is larger than a batch waits until its dtype is known."""
        for number in range(len(self._batches))[first:][: _BATCHES_AHEAD + 1]:
            names, nbytes = self._batches[number]
            if self._reads_ahead and number >= self._next and nbytes <= _BATCH_BYTES:
                self._next = number + 1
                self._ahead.put((names, device))
                self._coming.append(number)

    def _read(self, batch: tuple[list[str], Any]) -> dict[str, Any]:
        """Experts are stacked and then dropped, so they share no pages with weights that stay."""
        names, device = batch
        arrays: dict[str, Any] = {}
        for are_experts in (False, True):
            some = {name: ... for name in names if ("expert" in name) == are_experts}
            factory = ArrayFactory(device, "torch", together=True)
            arrays |= read_tensors(factory, some, [self.tensors.entries[n] for n in some])
        return arrays


def _naturally(name: str) -> list[Any]:
    return [int(word) if odd % 2 else word for odd, word in enumerate(re.split(r"(\d+)", name))]


class _Weight:
    """As much of a tensor, and of safetensors' slice, as transformers uses."""

    def __init__(self, name: str, weights: Weights, dtype: torch.dtype) -> None:
        self._name, self._weights = name, weights
        self._entry = weights.tensors.entries[name]
        self.dtype, self.shape = dtype, torch.Size(self._entry.stored.shape)

    def is_floating_point(self) -> bool:
        return bool(self.dtype.is_floating_point)

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Any:
        return self if index is ... else self._weights.part(self._name, index)

    def to(self, device: Any = None, dtype: torch.dtype | None = None, **options: Any) -> Any:
        stored = self._entry.stored
        device = self._weights.device or ("cpu" if device is None else device)
        landing = device if torch.device(device).type == "cuda" else "cpu"
        is_cast = dtype not in (None, self.dtype) and not stored.packed
        if not (is_cast and may_cast(stored.dtype, numpy_dtype(dtype))):
            tensor = self._weights.take(self._name, landing)
        elif stored.nbytes > _BATCH_BYTES:
            tensor = self._weights.empty(stored.shape, dtype, landing)
            fill([read_into(self._entry, ..., tensor, cast=True)])
        else:
            tensor = self._weights.empty(stored.shape, dtype, landing)
            tensor.copy_(self._weights.take(self._name, landing))
        return tensor.to(device=device, dtype=dtype, **options)
