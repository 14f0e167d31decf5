"""OpenDAL's layers. The real ones hide their settings, which "gds" and "fs" need to know."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import opendal.layers as _real

import gds_store as gs
from gds_store.raw.clients import per_process

__all__ = [
    "CapabilityOverrideLayer",
    "ConcurrentLimitLayer",
    "Layer",
    "MimeGuessLayer",
    "RetryLayer",
    "TimeoutLayer",
]

_T = TypeVar("_T")


class Layer:
    """The base of the layers here. For your own, give a `gds_store.layers.Layer` to a `Store`."""

    def __init__(self, real: Callable[..., _real.Layer], *settings: object) -> None:
        self.real = real(*settings)  # which checks them
        self.local: gs.layers.Layer | None = None  # what it does for a local directory
        self._settings = settings

    def __reduce__(self) -> Any:
        return type(self), self._settings


class RetryLayer(Layer):
    """A layer that repeats what fails for a transient reason, up to `max_times` times."""

    def __init__(
        self,
        max_times: int | None = None,
        factor: float | None = None,
        jitter: bool = False,
        max_delay: float | None = None,
        min_delay: float | None = None,
    ) -> None:
        super().__init__(_real.RetryLayer, max_times, factor, jitter, max_delay, min_delay)
        self.local = gs.layers.Retry(attempts=1 + (3 if max_times is None else max_times))


class TimeoutLayer(Layer):
    """A layer that limits the seconds that a request may take."""

    def __init__(self, timeout: float | None = None, io_timeout: float | None = None) -> None:
        super().__init__(_real.TimeoutLayer, timeout, io_timeout)


class ConcurrentLimitLayer(Layer):
    """A layer that limits the requests under way at once, across the operators that share it."""

    def __init__(self, limit: int) -> None:
        super().__init__(_real.ConcurrentLimitLayer, limit)
        self.local = _Limit(limit)


class MimeGuessLayer(Layer):
    """A layer that fills in a missing content type from the path's extension."""

    def __init__(self) -> None:
        super().__init__(_real.MimeGuessLayer)


class CapabilityOverrideLayer(Layer):
    """A layer that changes what `capability()` reports, as in "copy=false,presign=true"."""

    def __init__(self, overrides: str) -> None:
        super().__init__(_real.CapabilityOverrideLayer, overrides)
        pairs = (entry.split("=", 1) for entry in overrides.split(",") if entry.strip())
        self.overrides = {name.strip(): _parse(value.strip().lower()) for name, value in pairs}


def _parse(value: str) -> bool | int | None:
    return int(value) if value.isdigit() else {"true": True, "false": False}.get(value)


class _Limit(gs.layers.Layer):
    def __init__(self, limit: int) -> None:
        if limit < 1:
            raise ValueError("limit must be at least 1, or no request could ever start")
        self._slots = per_process(partial(threading.Semaphore, limit))

    def around(self, call: object, proceed: Callable[[], _T]) -> _T:
        with self._slots():
            return proceed()
