"""The shards of a JAX array that lies on several devices."""

from __future__ import annotations

import sys
from typing import Any


def is_sharded(array: Any) -> bool:
    """Whether it is JAX's and on several devices, be it in parts or in replicas."""
    is_jax = isinstance(array, getattr(sys.modules.get("jax"), "Array", ()))
    return is_jax and len(array.sharding.device_set) > 1


def shards_of(array: Any) -> list[Any]:
    """One replica of each of its shards, in the order of their first items.

    Raises:
        ValueError: Only other processes hold some of it.
    """

    def start(index: tuple[slice, ...]) -> tuple[int, ...]:
        return tuple(axis.start or 0 for axis in index)

    shards = {start(shard.index): shard for shard in reversed(array.addressable_shards)}
    if any(
        start(i) not in shards for i in array.sharding.devices_indices_map(array.shape).values()
    ):
        raise ValueError(
            "parts of the array lie in other processes; gather it first, as by "
            "jax.experimental.multihost_utils.process_allgather"
        )
    return [shards[place] for place in sorted(shards)]


def rows_of(array: Any) -> list[Any] | None:
    """Arrays of one device each that follow one another in it, unless a later axis is divided."""
    parts = [shard.data for shard in shards_of(array)]
    return parts if all(part.shape[1:] == array.shape[1:] for part in parts) else None
