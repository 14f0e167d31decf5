"""The order of this process's writes: each follows the earlier ones that touch its places.

A place is a path, as a tuple of names. It touches itself, the folders above it and all below it.
A write waits only for the latest at each such place, which has waited for those before.
A place that begins with None is a guess: two writes that share one may be to different objects.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import TypeAlias, TypeVar

from gds_store.errors import Changed
from gds_store.runtime.pool import Latch, ThreadPool
from gds_store.runtime.process import after_fork, fork_safe_lock, per_process
from gds_store.runtime.workers import MAX_THREADS, Cancelled, Scope, and_finally, current_scopes

T = TypeVar("T")
Place: TypeAlias = tuple[Hashable, ...]

# The latest unfinished turn at each place. While it is empty, a write has nothing to look up.
pending: dict[Place, Turn] = {}
_below: dict[Place, set[Turn]] = {}
_lock, _numbers = fork_safe_lock(), itertools.count()
after_fork(pending.clear)
after_fork(_below.clear)
# The threads for local turns and for remote ones. A layer or a callback on one may write, and wait.
pools = per_process(lambda: [ThreadPool("gds-background", MAX_THREADS) for _ in range(2)])


class Turn(Scope):
    """One call's position in the order, and the scope in which its work runs.

    Attributes:
        earlier: What has to be done before the work may begin.
    """

    def __init__(self, places: Iterable[Place]) -> None:
        super().__init__()
        self.places, self.number = frozenset(places), 0
        self.earlier: list[Latch] = []
        self.done = Latch()

    def interrupts(self) -> bool:
        """Whether the main thread is within a turn at these places, as a signal handler may be."""
        is_main = threading.get_ident() == threading.main_thread().ident
        return is_main and any(own.places & self.places for own in _held())

    def join(self) -> None:
        with _lock:
            self.number = next(_numbers)
            self.earlier = [turn.done for turn in _touching(self.places)]
            for place in self.places:
                pending[place] = self
                _below.pop(place, None)  # Whoever would follow those now follows this.
                for folder in _folders(place):
                    _below.setdefault(folder, set()).add(self)

    def leave(self) -> None:
        """It bears repeating. A turn that gives up early still keeps later ones behind earlier."""
        when_all(self.earlier, self._finish)

    def _finish(self) -> None:
        self.done.set()
        with _lock:
            for place in self.places:
                if pending.get(place) is self:
                    del pending[place]
                for folder in _folders(place):
                    _below.get(folder, set()).discard(self)
                    if not _below.get(folder):
                        _below.pop(folder, None)


def wait(places: Iterable[Place]) -> None:
    """Wait for the pending writes that touch these places. Their failures are their callers'.

    Work within a turn, such as a save's own writes, passes that turn and all later ones.
    """
    if not pending:
        return
    with _lock:
        turns = _touching(places)
    held = _held()
    own_pools = (pool.wait_for_own for pool in pools() if pool.owns_this_thread)
    wait_for: Callable[[Latch], object] = next(own_pools, Latch.wait)
    for turn in turns:
        if all(turn.number < own.number for own in held):
            wait_for(turn.done)
    for own in held if turns else ():
        for latch in own.earlier:
            latch.wait()


def run(places: Iterable[Place], work: Callable[[], T]) -> T | None:
    """Do the work on this thread, after the earlier writes and before the later ones.

    A signal handler may call it from within such work, which cannot go on until the handler
    returns. So the handler's work goes first, and the interrupted one gives up and returns None.
    """
    turn = Turn(places)
    if held := _held():
        wait(turn.places)
        result = work()
        for own in held:
            own.cancelled |= any(place[0] is not None for place in own.places & turn.places)
        return result

    def in_turn() -> T:
        turn.join()
        for latch in turn.earlier:
            latch.wait()
        turn.check()
        return work()

    try:
        return turn.run(partial(and_finally, in_turn, turn.leave))
    except (Cancelled, Changed):
        if not turn.cancelled:
            raise
        return None


def when_all(latches: Sequence[Latch], callback: Callable[[], object], first: int = 0) -> None:
    """Call it once all are set. It takes no thread meanwhile, and may be called twice."""
    for index in range(first, len(latches)):
        if not latches[index].is_set:
            latches[index].then(partial(when_all, latches, callback, index + 1))
            return
    callback()


def _held() -> list[Turn]:
    return [scope for scope in current_scopes() if isinstance(scope, Turn) and scope.places]


def _touching(places: Iterable[Place]) -> set[Turn]:
    turns: set[Turn] = set()
    for place in places:
        turns.update(filter(None, map(pending.get, [*_folders(place), place])))
        turns.update(_below.get(place, ()))
    return turns


def _folders(place: Place) -> list[Place]:
    return [place[:length] for length in range(1, len(place))]
