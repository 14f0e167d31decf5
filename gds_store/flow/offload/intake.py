"""Draws a flow's items on one thread, and makes batches of them, when full or when due."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from gds_store.flow.contract import Item, Run
from gds_store.flow.offload.batch import Batch
from gds_store.flow.offload.forms import Form, key_of
from gds_store.flow.offload.sizing import Sizer
from gds_store.flow.offload.stations import Ticket
from gds_store.flow.stage import blame
from gds_store.runtime.workers import Cancelled


class Intake:
    """The batch that is being filled.

    An item is appended without the lock, which would cost more than all else that is done for it.
    That is safe because the timer only ever removes items from the front, and then sets an alarm
    at which the next item takes the lock.

    Args:
        submit: Takes a batch. It is called with the lock held.
        await_room: Returns once another batch is wanted. It is called with the lock held.
    """

    def __init__(
        self,
        name: str,
        run: Run,
        sizer: Sizer,
        lock: threading.Lock,
        submit: Callable[[Ticket, Batch], None],
        await_room: Callable[[], None],
    ) -> None:
        self._name, self._run, self._sizer = name, run, sizer
        self._lock, self._submit, self._await_room = lock, submit, await_room
        self._timer = threading.Condition(lock)
        self._values: list[Any] = []
        self._numbers: list[int] = []
        self._form: Form
        self._size = 0  # of the open batch; 0 if none is open
        self._alarm = 1  # the length at which the drawing thread must look up
        self._opened: float | None = None
        self._owes_wait = self._timer_idle = self._stopped = False

    def draw(self, items: Iterator[Item]) -> None:
        """Until the items end or fail. Those before a failure still become a batch."""
        values, numbers = self._values, self._numbers
        key, foreign = None, False
        try:
            for value, number in items:
                try:
                    if (found := key_of(value)) != key:
                        key, foreign = found, self._reform(value).foreign
                    if foreign:
                        value = self._form.adopt(value)
                except Exception as error:
                    raise blame(self._name, self._run.source_of(number), error) from error
                numbers.append(number)
                values.append(value)
                if len(values) >= self._alarm:
                    self._look_up()
        finally:
            with self._lock:
                self._seal()

    def keep_time(self, seconds: float) -> None:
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
        """Call it with the lock held."""
        self._stopped, self._alarm = True, 0
        self._values.clear()
        # As a cycle, these would keep the source alive until the collector comes.
        self._submit = self._await_room = _refuse
        self._timer.notify()

    def _reform(self, value: Any) -> Form:
        with self._lock:
            self._seal()
        self._form = Form(value, self._run.device, self._run.framework)
        return self._form

    def _look_up(self) -> None:
        with self._lock:
            if self._stopped:
                raise Cancelled
            if self._owes_wait:
                self._wait()
            if self._values and not self._size:
                self._size = self._alarm = self._sizer.items(self._form.item_bytes)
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
        batch = self._form.batch(self._values[:count])
        ticket = Ticket(batch, self._numbers[:count], self._form, self._opened or now, now)
        del self._values[:count], self._numbers[:count]
        self._size, self._alarm, self._owes_wait = 0, 1, True
        # An item may have come meanwhile, and seen the old alarm.
        self._opened = now if self._values else None
        self._submit(ticket, batch)


def _refuse(*arguments: object) -> None:
    raise Cancelled
