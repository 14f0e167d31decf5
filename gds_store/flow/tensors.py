"""A flow's items as PyTorch's tensors."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from gds_store.formats.tables.table import Table
from gds_store.formats.tables.tags import tag_of, untagged
from gds_store.memory.allocators import allocator, brought
from gds_store.memory.arrays import plain
from gds_store.memory.borrow import is_instance


def as_tensors(value: Any) -> Any:
    """The same item, with PyTorch's tensors for its arrays and dicts for its tables."""
    torch = sys.modules["torch"]
    if isinstance(value, Table) and value.valid:
        raise TypeError("a DataLoader would drop a table's masks; map it to what the model needs")
    if (tag := tag_of(value)) and tag.categories is not None and not tag.categories.is_fixed:
        raise TypeError(
            f"the codes of {tag.name!r} follow the order of the data, so other files would give "
            f"other labels. Fix them by from_table(..., categories={{{tag.name!r}: [...]}})"
        )
    if isinstance(value, Mapping | Table):
        return {key: as_tensors(member) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(as_tensors, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(as_tensors, value))
    value = untagged(value)
    if is_instance(value, "cupy", "ndarray"):
        # `record_stream` protects only memory that PyTorch has allocated.
        device = f"cuda:{value.device.id}" if torch.cuda.is_available() else "cpu"
        return brought(allocator(device, "torch"), plain(value))
    if isinstance(value, np.ndarray) and hasattr(torch, value.dtype.name) and value.size:
        data = np.require(plain(value), value.dtype.newbyteorder("="), "W").reshape(-1)
        flat = torch.from_numpy(data.view(np.uint8))
        return flat.view(getattr(torch, data.dtype.name)).view(value.shape)
    is_numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    return torch.from_numpy(value) if is_numbers else value
