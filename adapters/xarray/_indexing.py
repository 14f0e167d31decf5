"""xarray's indexers, as indices of a lazy array."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
from xarray.core import indexing

from gds_store.raw import Array
from gds_store.raw.arrays import LazyArray


def read(array: LazyArray, key: Any) -> Array:
    """What a basic, outer or vectorized indexer selects, and no more. It is never a scalar."""
    if isinstance(key, indexing.BasicIndexer):
        return array[*key.tuple, ...]
    if isinstance(key, indexing.OuterIndexer):
        return array.oindex[key.tuple]
    return _read_points(array, key.tuple)


def _read_points(array: LazyArray, terms: tuple[Any, ...]) -> Array:
    """xarray gives an index array for each axis, even to transpose. Most can be slices again."""
    shape = np.broadcast_shapes(*(term.shape for term in terms))
    if 0 in shape:
        return array[(slice(0),) * array.ndim].reshape(shape)
    terms = tuple(term.reshape((1,) * (len(shape) - term.ndim) + term.shape) for term in terms)
    spans = [[axis for axis, n in enumerate(term.shape) if n > 1] for term in terms]
    users = Counter(axis for span in spans for axis in span)
    slices = [
        _as_slice(term.ravel(), length) if sum(users[axis] for axis in span) <= 1 else None
        for term, span, length in zip(terms, spans, array.shape, strict=True)
    ]
    picking = [i for i, found in enumerate(slices) if found is None]
    shared = sorted({axis for i in picking for axis in spans[i]})
    index = [
        found or term.reshape([term.shape[axis] for axis in shared])
        for term, found in zip(terms, slices, strict=True)
    ]
    # NumPy puts the axes of the index arrays in their place if they are adjacent, and else first.
    groups = [span for span, found in zip(spans, slices, strict=True) if found]
    if picking:
        groups.insert(picking[0] if picking[-1] - picking[0] < len(picking) else 0, shared)
    order = [axis for group in groups for axis in group]
    values = array[*index, ...].reshape([shape[axis] for axis in order])
    return values.transpose(np.argsort(order).tolist()).reshape(shape)


def _as_slice(places: np.ndarray[Any, Any], length: int) -> slice | None:
    if places.min() < -length or places.max() >= length:
        raise IndexError(f"an index is out of bounds for an axis with size {length}")
    places = places % length
    first, step = int(places[0]), int(places[1] - places[0]) if len(places) > 1 else 1
    if not step or (np.diff(places) != step).any():
        return None
    stop = first + step * len(places)
    return slice(first, stop if stop >= 0 else None, step)
