"""What the nodes of bench/pool.py import: a modelled processor, and the peer of the cache."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any

import gds_store as gs

_processor = threading.Lock()
transfers: list[gs.Transfer] = []


def occupy(seconds: float, batch: Any) -> Any:
    """A processor that takes one batch at a time, and so long for each. It uses no core."""
    with _processor:
        time.sleep(seconds)
    return batch


def record(transfer: gs.Transfer) -> None:
    transfers.append(transfer)


class Dictionary:
    """A cache as a bare Dask actor."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}

    def put(self, key: str, value: Any) -> None:
        self._values[key] = value

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def put_many(self, mapping: Mapping[str, Any]) -> None:
        self._values.update(mapping)

    def get_many(self, keys: Iterable[str]) -> list[Any]:
        return [*map(self._values.get, keys)]
