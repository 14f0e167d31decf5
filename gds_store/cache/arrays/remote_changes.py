"""The puts and deletions that a remote tier may not have yet, so that no older array is served."""

from __future__ import annotations

import time
import zlib
from collections import OrderedDict
from collections.abc import Iterable

MOST_NAMES = 1 << 17
_SLOTS = 1 << 18
_MOST_CONFIRMED = 1 << 16


class Changes:
    """Each change is known by its time, which its object bears too. Use it under the lock.

    A forked child and a pickled copy begin with the same knowledge. Memory is bounded: of the
    oldest names only a slot is kept, in which all earlier objects count as outdated.

    Attributes:
        cleared: Every object from before this time is outdated.
    """

    def __init__(self) -> None:
        self.cleared = self._confirmed_clear = self._latest = 0
        self._unconfirmed: OrderedDict[str, int] = OrderedDict()
        # An upload that was given up may still land, on top of a later change.
        self._confirmed: OrderedDict[str, int] = OrderedDict()
        self._slots: dict[int, int] = {}

    def now(self) -> int:
        """A time that no other change has."""
        self._latest = max(time.time_ns(), self._latest + 1)
        return self._latest

    def begin(self, names: Iterable[str]) -> int:
        now = self.now()
        self._unconfirmed.update(dict.fromkeys(names, now))
        while len(self._unconfirmed) > MOST_NAMES:
            self._slots[_slot(self._unconfirmed.popitem(last=False)[0])] = now
        return now

    def is_latest(self, name: str, time: int) -> bool:
        return self._unconfirmed.get(name) == time and time > self.cleared

    def confirm(self, name: str, time: int) -> None:
        """The storage has taken this change."""
        if self._unconfirmed.get(name) == time:
            self._confirmed[name] = self._unconfirmed.pop(name)
            self._confirmed.move_to_end(name)
            if len(self._confirmed) > _MOST_CONFIRMED:
                self._confirmed.popitem(last=False)

    def confirm_clear(self, time: int) -> None:
        """The storage holds nothing from before this time."""
        for name in [name for name, began in self._unconfirmed.items() if began < time]:
            del self._unconfirmed[name]
        self._slots = {slot: began for slot, began in self._slots.items() if began > time}
        self._confirmed_clear = max(self._confirmed_clear, time)

    def current(self, names: Iterable[str]) -> dict[str, range]:
        """For each, the times of the objects that may be served.

        Ask before the request: a change may be confirmed while the older object is on its way.
        """
        return {name: self._current(name) for name in names}

    def _current(self, name: str) -> range:
        own = self._unconfirmed.get(name) or self._confirmed.get(name, 0)
        if name in self._unconfirmed or self._confirmed_clear < self.cleared:
            # No comparison of clocks, as another machine's may be ahead.
            return range(own, own + (own > self.cleared))
        return range(max(own, self.cleared, self._slots.get(_slot(name), 0)), 1 << 64)


def _slot(name: str) -> int:
    return zlib.crc32(name.encode()) % _SLOTS
