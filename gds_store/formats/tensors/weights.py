"""Weights that stay in storage until a model says where each is to go, and in which dtype."""

from __future__ import annotations

import math
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

from gds_store.errors import Operation
from gds_store.formats.arrays.catalog import ArrayEntry, Catalog
from gds_store.formats.arrays.destinations import ArrayFactory, may_cast
from gds_store.formats.headers.safetensors import code_of
from gds_store.formats.tensors import Tensors
from gds_store.formats.tensors.allocate import read_tensors
from gds_store.memory.caller import Caller
from gds_store.memory.dtypes import numpy_dtype
from gds_store.runtime.ahead import Ahead
from gds_store.store.handle import Handle

# Tensors that change their dtype come as they are stored, in so many batches at once.
_CAST_BYTES, _CASTS_AHEAD = 32 << 20, 4


class _Wanted(NamedTuple):
    name: str
    entry: ArrayEntry
    device: str
    dtype: Any


class _Rows(NamedTuple):
    """Some rows of a tensor that is to be cast."""

    key: str
    rows: Any
    nbytes: int


class Weights:
    """Tensors that are first announced and then taken, so that many share a transfer.

    Nothing is read that was not announced.
    """

    def __init__(self) -> None:
        self._unread: dict[str, _Wanted] = {}
        self._arrived: dict[str, Any] = {}
        self._count = 0
        self._lock = threading.Lock()

    def announce(
        self, name: str, entry: ArrayEntry, device: Any, dtype: Any, ahead_bytes: float = math.inf
    ) -> Callable[[], Any]:
        """A function that gives the tensor. With it come up to `ahead_bytes` of those after it.

        The tensor is on the host unless the device is a GPU, and has `dtype` if we can cast.
        """
        stored, place = entry.stored, str(device) if str(device).startswith("cuda") else "cpu"
        is_cast = dtype not in (None, torch_dtype(entry)) and not stored.packed
        is_cast = is_cast and may_cast(stored.dtype, numpy_dtype(dtype))
        wanted = _Wanted(name, entry, place, dtype if is_cast else None)
        with self._lock:
            self._count += 1
            self._unread[key := f"{name} ({self._count})"] = wanted
        return partial(self._take, key, wanted, ahead_bytes)

    def _take(self, key: str, wanted: _Wanted, ahead_bytes: float) -> Any:
        with self._lock:
            if key not in self._arrived:
                batch, nbytes = {key: wanted}, wanted.entry.stored.nbytes
                self._unread.pop(key, None)
                for other, following in self._unread.items():
                    if (nbytes := nbytes + following.entry.stored.nbytes) > ahead_bytes:
                        break
                    batch[other] = following
                for other in batch:
                    self._unread.pop(other, None)
                self._arrived |= _read(batch)
            return self._arrived.pop(key)


def _read(batch: dict[str, _Wanted]) -> dict[str, Any]:
    groups: dict[tuple[str, bool, bool], dict[str, _Wanted]] = defaultdict(dict)
    firsts: dict[object, str] = {}
    twins = {}
    for key, wanted in batch.items():
        # Tied weights are one tensor under two names in PyTorch's files.
        is_plain = wanted.entry.compressed is None and wanted.entry.stored.nbytes
        twins[key] = firsts.setdefault(wanted[1:], key) if is_plain else key
        if twins[key] == key:
            # Experts are stacked and then dropped, so they share no pages with weights that stay.
            groups[wanted.device, wanted.dtype is not None, "expert" in wanted.name][key] = wanted
    tensors: dict[str, Any] = {}
    for (device, is_cast, _), group in groups.items():
        factory = ArrayFactory(device, "torch", together=True)
        if is_cast:
            tensors |= _read_cast(factory, group)
        else:
            entries = [wanted.entry for wanted in group.values()]
            tensors |= read_tensors(factory, dict.fromkeys(group, ...), entries)
    for key, first in twins.items():
        if key != first:  # As after `torch.load` and `to`, only those that stay as they are share.
            is_moved = batch[key].device != "cpu" or batch[key].dtype is not None
            tensors[key] = tensors[first].clone() if is_moved else tensors[first]
    return tensors


def _read_cast(factory: ArrayFactory, group: dict[str, _Wanted]) -> dict[str, Any]:
    def fill(parts: list[_Rows]) -> None:
        """Each reader casts too. On the caller's thread OpenMP would spin on the readers' cores."""
        staging = ArrayFactory(factory.device, "torch", together=True)
        indices = {part.key: part.rows for part in parts}
        found = read_tensors(staging, indices, [group[key].entry for key in indices])
        with sys.modules["torch"].inference_mode():  # The caller may have made the tensors in it.
            for key, rows in indices.items():
                tensors[key][rows].copy_(found.pop(key))

    tensors = {
        k: factory.array(numpy_dtype(w.dtype), w.entry.stored.shape) for k, w in group.items()
    }
    ahead = Ahead(fill, len, Caller(), threads=_CASTS_AHEAD, least=2 * _CASTS_AHEAD)
    deque(ahead.results(_batches(group)), maxlen=0)
    return tensors


def _batches(group: dict[str, _Wanted]) -> Iterator[list[_Rows]]:
    """No batch has two parts of one tensor."""
    batch, total = list[_Rows](), 0
    for key, wanted in group.items():
        for part in _parts(key, wanted.entry):
            if batch and (total + part.nbytes > _CAST_BYTES or batch[-1].key == key):
                yield batch
                batch, total = [], 0
            batch.append(part)
            total += part.nbytes
    yield batch


def _parts(key: str, entry: ArrayEntry) -> list[_Rows]:
    stored = entry.stored
    if stored.nbytes <= _CAST_BYTES or entry.compressed or not stored.shape:
        return [_Rows(key, ..., stored.nbytes)]
    row_bytes = stored.nbytes // (count := stored.shape[0])
    step = max(_CAST_BYTES // row_bytes, 1)
    return [_Rows(key, slice(at, at + step), step * row_bytes) for at in range(0, count, step)]


def tensors_in(file: Handle) -> Tensors:
    """PyTorch's lazy tensors on the host, of a lasting handle on a file of weights."""
    with Operation("open", file.path):
        return Tensors("cpu", "torch", Catalog(file))


def torch_dtype(entry: ArrayEntry) -> Any:
    """The dtype that a stored array has in PyTorch."""
    return _host_factory().kind(entry.stored).own


def safetensors_dtype(entry: ArrayEntry) -> str:
    """The name that safetensors has for the dtype of a stored array."""
    return entry.stored.packed or code_of(entry.stored.dtype)


_host_factory = cache(partial(ArrayFactory, "cpu", "torch"))
