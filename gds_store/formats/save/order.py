"""Runs this process's saves to one target in the order of their calls."""

from __future__ import annotations

import importlib
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress

from gds_store.errors import Changed
from gds_store.formats.save.permissions import bare_service, local_path
from gds_store.runtime.workers import Cancelled, Scope, and_finally
from gds_store.services.memory import MemoryService
from gds_store.store import Store

log = logging.getLogger("gds_store")

_THREAD_NAME = "gds-store-save"

_lock = threading.RLock()
# For each target with saves under way, their turns. The first is set, and the others wait.
_lines: dict[Hashable, deque[threading.Event]] = {}
# The saves whose callers wait for them.
_waiting: list[Turn] = []


class Turn:
    """One save's place in the line for its target."""

    def __init__(self, store: Store, key: str) -> None:
        self.target = _target(store, key)
        self._key = key
        self.come = threading.Event()
        self.thread = threading.get_ident()
        self.scope = Scope()

    def run(self, save: Callable[[], None]) -> None:
        """Save on this thread, once the earlier saves are over."""

        def in_turn() -> None:
            _waiting.append(self)
            self._join()
            self.come.wait()
            try:
                self.scope.run(save)
            except (Cancelled, Changed):
                if not self.scope.cancelled:
                    raise

        if interrupted := self._interrupted():
            return self._overtake(interrupted, save)
        return and_finally(in_turn, self._leave)

    def _interrupted(self) -> list[Turn]:
        """This thread's own saves to the target, if a signal handler is calling from within one."""
        here = self.thread, self.target
        return [turn for turn in tuple(_waiting) if (turn.thread, turn.target) == here]

    def _overtake(self, interrupted: list[Turn], save: Callable[[], None]) -> None:
        """They cannot go on until this returns. Take their turn, and then have them give up."""
        while interrupted[0].come in tuple(_lines.get(self.target, ()))[1:]:
            time.sleep(0.005)
        save()
        for turn in interrupted:
            turn.scope.cancelled = True

    def start(self, save: Callable[[], None]) -> Future[None]:
        """Save on a new thread, which the interpreter waits for before it exits."""
        future: Future[None] = Future()
        thread = threading.Thread(
            target=self._serve, args=(save, future), name=_THREAD_NAME, daemon=False
        )
        try:
            self._join()
            if not _started(thread):
                self._serve(save, future)
        except BaseException:
            if future.cancel():
                self._leave()
            raise
        return future

    def _serve(self, save: Callable[[], None], future: Future[None]) -> None:
        def in_turn() -> None:
            self.come.wait()
            if future.set_running_or_notify_cancel():
                save()

        # The line is left first, since a callback of the future may save to this target again.
        try:
            and_finally(in_turn, self._leave)
        except BaseException as error:
            log.error("saving %r in the background failed: %s", self._key, error)
            future.set_exception(error)
        else:
            if not future.cancelled():
                future.set_result(None)

    def _join(self) -> None:
        with _lock:
            line = _lines.setdefault(self.target, deque())
            line.append(self.come)
            line[0].set()

    def _leave(self) -> None:
        with _lock:
            if self in _waiting:
                _waiting.remove(self)
            line = _lines.get(self.target, deque())
            if self.come in line:
                line.remove(self.come)
            if line:
                line[0].set()
            else:
                _lines.pop(self.target, None)
        self.come.set()


def _started(thread: threading.Thread) -> bool:
    """Not once the interpreter is exiting, when it would wait for no new thread."""
    if not threading.current_thread().is_alive():  # the main thread, in an `atexit` handler
        return False
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


def _target(store: Store, key: str) -> Hashable:
    """The same for every spelling of an object. Where places cannot be told apart, its name."""
    service = bare_service(store)
    if path := local_path(store, key):
        folder, name = os.path.split(path)
        return os.path.realpath(folder), name
    return (service, key) if isinstance(service, MemoryService) else key.rpartition("/")[2]


def _finish_all() -> None:
    while pending := [t for t in threading.enumerate() if t.name == _THREAD_NAME and t.is_alive()]:
        pending[0].join()


def _forget_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _lines.clear()
    _waiting.clear()


os.register_at_fork(after_in_child=_forget_in_child)

# Executors, which remote services need, shut down before the interpreter waits for its threads.
# They do so by this same hook, and what registers later runs earlier.
with suppress(RuntimeError):  # It is exiting already.
    importlib.import_module("concurrent.futures.thread")
    threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
