"""The end of a writing file: during which exception it came, and after which wrappers."""

from __future__ import annotations

import gc
import io
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

_SEEN = "_gds_store_seen_ns"
_WRAPPER_DEPTH = 4

_deferred: list[Callable[[], None]] = []


class Moment:
    """A point in the calling thread's time, by which the exceptions that came later are told.

    Those that are known now get a mark. A reference would keep their frames alive, and so the
    files in those; an `id` is soon that of another exception.
    """

    def __init__(self) -> None:
        self.thread, self._ns = threading.current_thread(), time.monotonic_ns()
        for error in (sys.exception(), uncaught()):
            chain = set()
            while error is not None and id(error) not in chain:
                chain.add(id(error))
                vars(error).setdefault(_SEEN, self._ns)
                error = error.__context__

    def later(self, error: BaseException | None) -> BaseException | None:
        """The error, if it began after this moment. The end of an iterator is none."""
        if isinstance(error, StopIteration | StopAsyncIteration):
            return None
        is_old = error is None or vars(error).get(_SEEN, self._ns + 1) <= self._ns
        return None if is_old else error


def uncaught() -> BaseException | None:
    """The exception that ended the program, or the last command of an interactive session."""
    return getattr(sys, "last_value", None)


def after_collection(work: Callable[[], None]) -> None:
    """Call `work` once the collector, which is running, has finalized the rest of its garbage."""
    _deferred.append(work)
    if _run_deferred not in gc.callbacks:
        gc.callbacks.append(_run_deferred)


def _run_deferred(phase: str, details: object) -> None:
    gc.callbacks.remove(_run_deferred)
    while _deferred:
        _deferred.pop()()


def close_wrappers(inner: object, depth: int = _WRAPPER_DEPTH) -> None:
    """Close the text files, compressors and archives around a file, from the outside in."""
    holders = gc.get_referrers(inner)
    if attributes := [holder for holder in holders if type(holder) is dict]:
        holders += gc.get_referrers(*attributes)
    zipfile = sys.modules.get("zipfile")
    kinds = (io.IOBase, zipfile.ZipFile) if zipfile else (io.IOBase,)
    for holder in holders:
        if depth and holder is not inner and issubclass(type(holder), kinds):
            close_wrappers(holder, depth - 1)
            with suppress(OSError, ValueError):  # The file remembers a write that failed.
                holder.close()
