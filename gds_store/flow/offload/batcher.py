"""The batcher, which collects a flow's items and sends off each batch when it is full or due."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from gds_store.flow.contract import Item, Run, item_error
from gds_store.flow.offload.batch import Batch
from gds_store.flow.offload.batch_sizers import BatchSizer
from gds_store.flow.offload.item_spec import ItemSpec, key_of
from gds_store.flow.offload.jobs import PendingBatch
from gds_store.runtime.workers import Cancelled


class Batcher:
    """The batch that is being filled, on the thread that draws the items.

    An item is appended without the lock, which would cost more than all else that is done for it.
    That is safe because the timer only ever removes items from the front, and then sets `_check_at`
    so that the next item takes the lock.

    Args:
        submit: Takes a batch. It is called with the lock held.
        await_room: Returns once another batch is wanted. It is called with the lock held.
    """

    def __init__(
        self,
        name: str,
        run: Run,
        sizer: BatchSizer,
        lock: threading.Lock,
        submit: Callable[[PendingBatch, Batch], None],
        await_room: Callable[[], None],
    ) -> None:
        self._name, self._run, self._sizer = name, run, sizer
        self._lock, self._submit, self._await_room = lock, submit, await_room
        self._timer = threading.Condition(lock)
        self._values: list[Any] = []
        self._numbers: list[int] = []
        self._spec: ItemSpec
        self._size = 0  # of the open batch; 0 if none is open
        self._check_at = 1  # the length at which the drawing thread must take the lock
        self._opened: float | None = None
        self._owes_wait = self._timer_idle = self._stopped = False

    def draw(self, items: Iterator[Item]) -> None:
        """Batch the items until they end or fail. Those before a failure still become a batch."""
        values, numbers = self._values, self._numbers
        key, foreign = None, False
        try:
            for value, number in items:
                try:
                    if (found := key_of(value)) != key:
                        key, foreign = found, self._change_spec(value).foreign
                    if foreign:
                        value = self._spec.adopt(value)
                except Exception as error:
                    raise item_error(self._name, self._run.source_of(number), error) from error
                numbers.append(number)
                values.append(value)
                if len(values) >= self._check_at:
                    self._check_batch()
        finally:
            with self._lock:
                self._seal()

    def run_timer(self, seconds: float) -> None:
        """Until `stop`, send off each batch that has been open for so long."""
        with self._lock:
            while not self._stopped:
                self._timer_idle = self._opened is None
                if self._opened is None:
                    self._timer.wait()
                elif (left := self._opened + seconds - perf_counter()) > 0:
                    self._timer.wait(min(left, threading.TIMEOUT_MAX))
                else:
                    self._seal()

    def stop(self) -> None:
        """Drop the open batch, and end the timer. Call it with the lock held."""
        self._stopped, self._check_at = True, 0
        self._values.clear()
        # As a cycle, these would keep the source alive until the collector comes.
        self._submit = self._await_room = _refuse
        self._timer.notify()

    def _change_spec(self, value: Any) -> ItemSpec:
        with self._lock:
            self._seal()
        self._spec = ItemSpec(value, self._run.device, self._run.framework)
        return self._spec

    def _check_batch(self) -> None:
        with self._lock:
            if self._stopped:
                raise Cancelled
            if self._owes_wait:
                self._wait()
            if self._values and not self._size:
                self._size = self._check_at = self._sizer.items(self._spec.item_bytes)
                self._opened = self._opened or perf_counter()
            if self._size and len(self._values) >= self._size:
                self._seal()
                self._wait()
            elif self._timer_idle:
                self._timer.notify()

    def _wait(self) -> None:
        self._owes_wait = False
        self._await_room()

    def _seal(self) -> None:
        if self._stopped or not (count := len(self._values)):
            return
        now = perf_counter()
        batch = self._spec.batch(self._values[:count])
        pending = PendingBatch(batch, self._numbers[:count], self._spec, self._opened or now, now)
        del self._values[:count], self._numbers[:count]
        self._size, self._check_at, self._owes_wait = 0, 1, True
        # An item may have come meanwhile, and seen the old `_check_at`.
        self._opened = now if self._values else None
        self._submit(pending, batch)


def _refuse(*arguments: object) -> None:
    raise Cancelled
