"""Weights that stay in storage until transformers says where each is to go, and in which dtype."""

from __future__ import annotations

import re
import threading
from typing import Any

import torch

from gds_store.formats import filling
from gds_store.formats.making import make
from gds_store.formats.places import Maker, may_cast
from gds_store.formats.tensors import Tensors
from gds_store.memory.dtypes import numpy_dtype

# transformers asks for few weights at a time. Neighbours come together, to keep the storage busy.
_BATCH_BYTES = 32 << 20


def lazy_weights(tensors: Tensors, device: torch.device | None) -> dict[str, _Weight]:
    """With a `device` they go there, wherever they are asked for."""
    in_order = dict.fromkeys(sorted(tensors, key=_naturally), ...)
    batches = [
        _Batch(tensors, names, device) for names, _ in tensors.batches(in_order, _BATCH_BYTES)
    ]
    by_name = {name: batch for batch in batches for name in batch.names}
    host = Maker("cpu", "torch")
    return {n: _Weight(n, by_name[n], host.kind(tensors.entry(n).stored).own) for n in tensors}


def _naturally(name: str) -> list[Any]:
    return [int(word) if odd % 2 else word for odd, word in enumerate(re.split(r"(\d+)", name))]


class _Batch:
    def __init__(self, tensors: Tensors, names: list[str], device: torch.device | None) -> None:
        self.tensors, self.names, self.device = tensors, names, device
        self._lock = threading.Lock()
        self._read: dict[str, Any] | None = None

    def take(self, name: str, device: Any) -> Any:
        with self._lock:
            if self._read is None or name not in self._read:
                names = self.names if self._read is None else [name]
                entries = [*map(self.tensors.entry, names)]
                read = make(Maker(device, "torch"), dict.fromkeys(names, ...), entries)
                self._read = (self._read or {}) | read
            return self._read.pop(name)


class _Weight:
    """As much of a tensor, and of safetensors' slice, as transformers uses."""

    def __init__(self, name: str, batch: _Batch, dtype: torch.dtype) -> None:
        self._name, self._batch = name, batch
        self._entry = batch.tensors.entry(name)
        self.dtype, self.shape = dtype, torch.Size(self._entry.stored.shape)

    def is_floating_point(self) -> bool:
        return bool(self.dtype.is_floating_point)

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Any:
        return self if index is ... else self._batch.tensors[self._name][index]

    def to(self, device: Any = None, dtype: torch.dtype | None = None, **options: Any) -> Any:
        stored = self._entry.stored
        device = self._batch.device or ("cpu" if device is None else device)
        landing = device if torch.device(device).type == "cuda" else "cpu"
        is_cast = dtype not in (None, self.dtype) and not stored.packed
        if is_cast and stored.nbytes > _BATCH_BYTES and may_cast(stored.dtype, numpy_dtype(dtype)):
            maker, wanted = (
                Maker(landing, "torch"),
                stored._replace(offset=0, dtype=numpy_dtype(dtype)),
            )
            kind = maker.kind(wanted)
            tensor = maker.finish(maker.empty_for(wanted, kind), kind, stored.shape)
            filling.fill([filling.read_into(self._entry, ..., tensor, cast=True)])
        else:
            tensor = self._batch.take(self._name, landing)
        return tensor.to(device=device, dtype=dtype, **options)
