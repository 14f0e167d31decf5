"""Rows of lazy arrays as samples, fetched a batch at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.utils.data import Dataset, get_worker_info

from gds_store.raw.pytorch import LazyArray


class ArrayDataset(Dataset):  # type: ignore[misc]
    """A dataset whose sample `i` is row `i` of a lazy array, or a tuple of the rows of several.

    Tensors are on their array's device. In a worker process, whose results are sent through
    shared memory, they are on the host.

    Raises:
        ValueError: The arrays have different lengths.
    """

    def __init__(self, *arrays: LazyArray) -> None:
        if not arrays or not all(isinstance(array, LazyArray) for array in arrays):
            raise TypeError("ArrayDataset takes one or more arrays from gds_store.open_array")
        lengths = [len(array) for array in arrays]
        if len(set(lengths)) > 1:
            raise ValueError(f"the arrays must have one length, not {lengths}")
        self._arrays = [array.source.on(array.source.device, "torch") for array in arrays]
        self._on_host = [array.source.on("cpu", "torch") for array in arrays]

    def __len__(self) -> int:
        return len(self._arrays[0])

    def __getitem__(self, index: Any) -> Any:
        """A sample; or for a list of rows or a slice, the batch, which needs no collating."""
        tensors = self._read(index)
        return tensors if len(tensors) > 1 else tensors[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """The samples of a batch, from one read of each array. `DataLoader` calls this."""
        if type(self).__getitem__ is not ArrayDataset.__getitem__:  # A subclass has the last word.
            return [self[index] for index in indices]
        columns = [tensor.unbind() for tensor in self._read(list(indices))]
        return list(zip(*columns, strict=True) if len(columns) > 1 else columns[0])

    def _read(self, index: Any) -> tuple[Any, ...]:
        arrays = self._arrays if get_worker_info() is None else self._on_host
        return tuple(array[index] for array in arrays)
