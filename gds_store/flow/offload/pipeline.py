"""The threads of one run of `map_gpu`: one draws items, one keeps time, and one runs each batch."""

from __future__ import annotations

import atexit
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from gds_store.flow.contract import PATIENCE_SECONDS, Item, Run
from gds_store.flow.offload import faults
from gds_store.flow.offload.batch import Batch, members
from gds_store.flow.offload.board import Board
from gds_store.flow.offload.intake import Intake
from gds_store.flow.offload.processor import ProcessorLost, Timings
from gds_store.flow.offload.stations import Job, Station, Ticket
from gds_store.flow.offload.tally import Tally
from gds_store.flow.threads import Threads
from gds_store.runtime.workers import Scope, and_finally


class Pipeline:
    """Used once."""

    def __init__(self, name: str, run: Run, board: Board, tally: Tally) -> None:
        self._name, self._run = name, run
        self._board, self._tally = board, tally
        self._processors = [s.processor for s in board.stations]
        self._scope = Scope()
        self._lock = threading.Lock()
        self._room = threading.Condition(self._lock)
        self._intake = Intake(name, run, board.sizer, self._lock, self._submit, self._await_room)
        # Tickets in order, and then None for the end, or what ended the items.
        self._ready: SimpleQueue[Ticket | BaseException | None] = SimpleQueue()
        self._last_word: list[BaseException | None] = []
        self._drawer, self._threads = Threads(), Threads()

    def results(self, items: Iterator[Item]) -> Generator[Item, None, None]:
        ticket = None
        try:
            # A daemon that is inside CUDA when the interpreter ends can abort the process.
            atexit.register(self._close)
            self._drawer.start(partial(self._guarded, partial(self._draw, items)))
            while ticket := self._next():
                yield from zip(_in_order(ticket), ticket.numbers, strict=True)
                ticket.pieces.clear()
        finally:
            ticket = None
            and_finally(self._cancel, self._close)

    def _next(self) -> Ticket | None:
        self._threads.check()
        ticket = self._ready.get()
        try:
            if isinstance(ticket, BaseException):
                raise ticket
            if ticket and ticket.error:
                raise ticket.error
            if ticket:
                with self._lock:
                    self._board.taken(ticket)
                    self._offer_room()
            return ticket
        finally:
            ticket = None

    def _draw(self, items: Iterator[Item]) -> None:
        last_word = None
        try:
            try:
                if (seconds := self._board.sizer.seconds) is not None:
                    with self._lock:
                        self._hire(partial(self._intake.keep_time, seconds))
                self._scope.run(partial(self._intake.draw, items))
            finally:
                getattr(items, "close", lambda: None)()
        except BaseException as error:
            last_word = error
        with self._lock:
            self._board.ending = True
            if not self._scope.cancelled:
                self._last_word.append(last_word)
                self._advance()
        del last_word

    def _submit(self, ticket: Ticket, batch: Batch) -> None:
        if not self._board.ending:
            self._board.add(ticket, batch)
            self._advance()

    def _await_room(self) -> None:
        while not (self._scope.cancelled or self._board.wants_more()):
            self._room.wait()
        self._scope.check()

    def _offer_room(self) -> None:
        if self._board.wants_more():
            self._room.notify()

    def _advance(self) -> None:
        """After any change: start what can start, and hand on what is done."""
        for job, station in self._board.place(perf_counter()):
            self._hire(partial(self._attempt, job, station))
        for ticket in self._board.deliverable():
            self._ready.put(ticket)
        if self._last_word and self._board.is_empty:
            self._ready.put(self._last_word.pop())
        self._offer_room()

    def _attempt(self, job: Job, station: Station) -> None:
        settle: Callable[[float], None]
        try:
            settle = self._scope.run(partial(self._work, job, station))
        except BaseException as error:
            settle = partial(self._fail, job, station, error)
        with self._lock:
            if not self._scope.cancelled:
                settle(perf_counter())
                self._advance()
        del settle

    def _work(self, job: Job, station: Station) -> Callable[[float], None]:
        """Run a job, and return what is to be recorded of it, under the lock."""
        try:
            results, timings = station.processor.run(job.batch)
            began = perf_counter()
            results = job.ticket.form.bring_home(results)
        except (ProcessorLost, MemoryError) as error:
            return partial(self._retry, job, station, faults.unburdened(error))
        except Exception as error:
            if station.processor.on_trial and not faults.is_the_sources(job, error):
                return partial(self._give_up, job, station, faults.unburdened(error))
            faults.raise_for(self._name, self._run, job, station.processor, error)
        copying = timings.copying_seconds + perf_counter() - began
        return partial(
            self._finish, job, station, results, timings._replace(copying_seconds=copying)
        )

    def _finish(
        self, job: Job, station: Station, results: Any, timings: Timings, now: float
    ) -> None:
        ticket, nbytes = job.ticket, sum(result.nbytes for result in members(results))
        self._board.finish(job, station, now, timings, results, nbytes)
        if not job.overtaken:
            latency = now - ticket.opened
            self._tally.add(station.name, len(job.batch), timings, latency, now - ticket.sealed)
        for processor in station.processor.recruits():
            self._processors.append(processor)
            self._board.join(processor)

    def _retry(self, job: Job, station: Station, error: Exception, now: float) -> None:
        if job.overtaken:  # It is slow, and has no memory either.
            self._board.finish(job, station, now, Timings(), None, 0)
        elif isinstance(error, ProcessorLost):
            self._tally.notes[f"{station.name} was lost, and others took its work"] = None
            self._board.lose(job, station, now)
        else:
            self._tally.notes[f"{station.name} ran out of memory, and got less at a time"] = None
            self._board.shrink(job, station, now)
        if stranded := self._board.stranded():
            failure = faults.stranded(self._name, self._run, stranded, error)
            self._board.fail(stranded.ticket, failure)

    def _give_up(self, job: Job, station: Station, error: Exception, now: float) -> None:
        words = f"{type(error).__name__}: {error}".splitlines()[0]
        self._tally.notes[f"{station.name} was left out, as the function fails there ({words})"] = (
            None
        )
        self._board.lose(job, station, now)
        if stranded := self._board.stranded():
            failure = faults.stranded(self._name, self._run, stranded, error)
            self._board.fail(stranded.ticket, failure)

    def _fail(self, job: Job, station: Station, error: BaseException, now: float) -> None:
        station.stop(job, now)
        if job.overtaken:  # Its ticket, and so every earlier one, has had its turn.
            self._ready.put(faults.unburdened(error))
        else:
            self._board.fail(job.ticket, faults.unburdened(error))

    def _hire(self, work: Callable[[], None]) -> None:
        if not self._scope.cancelled:
            # The process may have no more threads.
            self._guarded(partial(self._threads.start, partial(self._guarded, work)))

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:  # Otherwise the consumer would wait for ever.
            self._ready.put(error)

    def _cancel(self) -> None:
        self._scope.cancelled = True

    def _close(self) -> None:
        self._cancel()
        if sys.is_finalizing() or self._threads.left_behind:
            return
        if self._drawer.include_this_one or self._threads.include_this_one or _within(self._scope):
            # The collector has closed a dropped flow on a thread that this would wait for.
            threading.Thread(target=self._close, name="gds-flow", daemon=True).start()
            return
        with self._lock:
            self._intake.stop()
            self._board.clear()
            self._room.notify()
        self._threads.close()
        self._drawer.close(None if self._run.device else PATIENCE_SECONDS)
        self._ready = SimpleQueue()
        for station in self._board.stations:
            station.running.clear()
        for processor in self._processors:
            processor.close()
        atexit.unregister(self._close)


def _within(scope: Scope) -> bool:
    """Whether what this thread is doing is part of a scope's work."""
    outer = Scope()._parent
    while outer and outer is not scope:
        outer = outer._parent
    return outer is scope


def _in_order(ticket: Ticket) -> Iterable[Any]:
    if len(ticket.pieces) == 1:
        return ticket.form.items(ticket.pieces[0][1])  # type: ignore[no-any-return]
    values = [None] * len(ticket.numbers)
    for positions, results in ticket.pieces:
        for position, value in zip(positions, ticket.form.items(results), strict=True):
            values[position] = value
    return values
