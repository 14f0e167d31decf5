"""Weights that stay in storage until a model says where each is to go, and in which dtype."""

from __future__ import annotations

import threading
from collections import deque
from functools import cache, partial
from typing import Any

from gds_store.formats.arrays.catalog import ArrayEntry
from gds_store.formats.arrays.destinations import ArrayFactory, may_cast
from gds_store.formats.arrays.into import fill, read_into
from gds_store.formats.tensors import Tensors, batches, natural_key
from gds_store.formats.tensors.allocate import read_tensors
from gds_store.memory.caller import Caller
from gds_store.memory.dtypes import numpy_dtype
from gds_store.runtime.ahead import Ahead

# A model asks for few weights at a time, in the order of their names. To keep the storage busy,
# neighbours are read together, and some batches ahead.
_BATCH_BYTES = 32 << 20
_BATCHES_AHEAD = 3
# What it has passed by this far it probably does not want, such as the decoder of an encoder.
_BATCHES_BEHIND = 1


class Weights:
    """A model's tensors, read ahead in the order of their names. Close it once the model is filled.

    Args:
        device: Where all go, wherever they are asked for. None leaves that to each `get`.
    """

    def __init__(self, tensors: Tensors, device: Any) -> None:
        self.tensors, self.device = tensors, device
        in_order = dict.fromkeys(sorted(tensors, key=natural_key), ...)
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

    def get(self, name: str, device: Any, dtype: Any) -> Any:
        """A whole tensor, on the host unless the device is a GPU, and in `dtype` if we can cast."""
        entry = self.tensors.entries[name]
        stored, device = entry.stored, device if str(device).startswith("cuda") else "cpu"
        is_cast = dtype not in (None, torch_dtype(entry)) and not stored.packed
        if not (is_cast and may_cast(stored.dtype, numpy_dtype(dtype))):
            return self._take(name, device)
        tensor = self._empty(stored.shape, dtype, device)
        if stored.nbytes > _BATCH_BYTES:
            fill([read_into(entry, ..., tensor, cast=True)])
            return tensor
        return tensor.copy_(self._take(name, device))

    def _take(self, name: str, device: Any) -> Any:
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

    def _empty(self, shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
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


def torch_dtype(entry: ArrayEntry) -> Any:
    """The dtype that a stored array has in PyTorch."""
    return _host_factory().kind(entry.stored).own


_host_factory = cache(partial(ArrayFactory, "cpu", "torch"))
