"""PyTorch's DTensors: which part of the whole tensor a rank holds."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from gds_store.memory.borrow import is_instance


def is_dtensor(array: object) -> bool:
    """Whether it is a DTensor. It imports nothing."""
    return is_instance(array, "torch.distributed.tensor", "DTensor")


def local_part(tensor: Any) -> Any:
    """The part of a DTensor that this rank holds, or any other array itself."""
    if not is_dtensor(tensor):
        return tensor
    with sys.modules["torch"].no_grad():
        return tensor.to_local()


def local_parts(tensors: Mapping[str, Any]) -> Mapping[str, Any]:
    samples = {type(tensor): tensor for tensor in tensors.values()}
    if not any(map(is_dtensor, samples.values())):
        return tensors
    return {name: local_part(tensor) for name, tensor in tensors.items()}


def local_index(tensor: Any) -> Any:
    """The index of this rank's part. Raises `ValueError` if its values are no part of the whole."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError("it is a partial sum, which no file holds; redistribute it first")
    return _index(tensor.device_mesh, tuple(tensor.placements), tuple(tensor.shape))


@functools.lru_cache(maxsize=256)
def _index(mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
    """PyTorch shares out each axis's positions itself, so that any placement comes out right."""
    torch, dtensor = sys.modules["torch"], sys.modules["torch.distributed.tensor"]
    positions = []
    for axis, length in enumerate(shape):
        along = [p if getattr(p, "dim", None) == axis else dtensor.Replicate() for p in placements]
        whole = torch.arange(length, device="cpu").view([1] * axis + [length])
        mine = dtensor.distribute_tensor(whole, mesh, along, src_data_rank=None).to_local()
        positions.append(mine.cpu().numpy().reshape(-1))
    terms = [_as_slice(some) for some in positions]
    # One array picks whole rows. Several would have to list every item.
    is_simple = sum(not isinstance(term, slice) for term in terms) <= 1
    return tuple(terms) if is_simple else np.ix_(*positions)


def _as_slice(positions: Any) -> Any:
    if not (np.diff(positions) == 1).all():
        return positions
    return slice(positions[0], positions[-1] + 1) if len(positions) else slice(0)
