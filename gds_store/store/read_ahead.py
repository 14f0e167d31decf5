"""How much of a remote file is fetched for a short read."""

from __future__ import annotations

from gds_store.memory import host
from gds_store.ranges import Span

_GROWTH = 16


class ReadAhead:
    """A window of the file. It grows while reads move forward, and shrinks when they jump.

    Args:
        reach_bytes: A read this far past the window's start counts as forward, as does one
            within twice the window.
    """

    def __init__(
        self, least_bytes: int = 1 << 20, most_bytes: int = 32 << 20, reach_bytes: int = 0
    ) -> None:
        self._least_bytes, self._most_bytes = least_bytes, most_bytes
        self._reach_bytes = reach_bytes
        self._last: Span | None = None
        self._held = 0, host.empty(0)

    def find(self, offset: int, nbytes: int) -> host.Bytes | None:
        start, data = self._held
        found = data[offset - start :][:nbytes]
        return found if start <= offset and len(found) == nbytes else None

    def hold(self, offset: int, data: host.Bytes) -> None:
        self._held = offset, data

    def drop(self) -> None:
        self.hold(0, host.empty(0))

    def next_window(self, offset: int, nbytes: int, file_bytes: int) -> Span | None:
        """What to fetch for a read that `find` lacks. None if it is long enough by itself."""
        size, last = self._least_bytes, self._last
        if last and file_bytes <= self._most_bytes:
            size = file_bytes
        elif last and 0 <= offset - last.offset < max(2 * last.nbytes, self._reach_bytes):
            size = min(_GROWTH * last.nbytes, self._most_bytes)
        if nbytes >= min(size, file_bytes):
            self._last = Span(offset, nbytes)
            return None
        # At the end it reaches back, as archives and tables are read from their footers.
        self._last = Span(max(min(offset, file_bytes - size), 0), min(size, file_bytes))
        return self._last
