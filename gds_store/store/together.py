"""Calls to a store that do not depend on each other's answers, and so share one round trip."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gds_store.runtime.workers import for_each, io_depth
from gds_store.store.base import StoreBase


def together(store: StoreBase, *calls: Callable[[], Any]) -> list[Any]:
    """Their results. They run on threads if the store is remote, and else one after another.

    A call that fails stops none before it. The error of the first one that fails is raised.
    """
    if not store.remote:
        return [call() for call in calls]
    results: list[Any] = [None] * len(calls)
    errors: dict[int, Exception] = {}

    def make(number: int) -> None:
        try:
            results[number] = calls[number]()
        except Exception as error:
            errors[number] = error

    try:
        for_each(make, range(len(calls)), min(len(calls), io_depth()))
        if errors:
            raise errors[min(errors)]
    finally:
        errors.clear()  # Their tracebacks lead back here.
    return results
