"""The read-ahead of a file: how much is fetched for a short read, and how much is kept."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gds_store.memory import host
from gds_store.ranges import Span

_GROWTH = 16
_MOST_WINDOWS = 64
_NO_WINDOW = 0, host.empty(0)


class ReadAhead:
    """Windows of a file. They grow while reads move on, either way, and shrink when they jump.

    Those used last are kept, up to twice `most_bytes`, because readers step back: from an
    archive's directory to its member, or from a chunk to its index.

    Args:
        reach_bytes: A read this far past the last window's start counts as forward, as does one
            within twice that window.

    Attributes:
        latest: The offset and the bytes of the window that was used last.
    """

    def __init__(
        self, least_bytes: int = 1 << 20, most_bytes: int = 32 << 20, reach_bytes: int = 0
    ) -> None:
        self._least_bytes, self.most_bytes = least_bytes, most_bytes
        self._reach_bytes = reach_bytes
        self._last: Span | None = None
        self.latest = _NO_WINDOW
        # Latest first. It is only ever replaced, so another thread or a signal finds it whole.
        self._held: list[tuple[int, host.Bytes]] = []

    def read(
        self, offset: int, nbytes: int, file_bytes: int, fetch: Callable[[int, int], host.Bytes]
    ) -> host.Bytes | None:
        """The bytes, which may be a view of a window. `fetch` takes an offset and a size.

        None leaves the read to the caller: it is empty, passes the end, or lacks a whole window.
        """
        if not 0 < nbytes <= file_bytes - offset:
            return None
        parts = []
        while nbytes:
            if (rest := self._find(offset)) is None:
                if not (window := self._next_window(offset, nbytes, file_bytes)):
                    return None
                self._make_room(window.nbytes)
                data = fetch(*window)
                self.latest = window.offset, data
                self._held = [self.latest, *self._held]
                rest = data[offset - window.offset :]
            parts.append(part := rest[:nbytes])
            offset, nbytes = offset + len(part), nbytes - len(part)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def clear(self) -> None:
        self._held, self.latest = [], _NO_WINDOW

    def _find(self, offset: int) -> host.Bytes | None:
        """What one window holds from `offset` on."""
        held = self._held
        for age, (start, data) in enumerate(held):
            if 0 <= offset - start < len(data):
                if age:
                    self.latest = held[age]
                    self._held = [held[age], *held[:age], *held[age + 1 :]]
                return data[offset - start :]
        return None

    def _make_room(self, nbytes: int) -> None:
        held = self._held[: _MOST_WINDOWS - 1]
        while nbytes + sum(len(data) for _, data in held) > 2 * self.most_bytes:
            held.pop()
        self._held, self.latest = held, held[0] if held else _NO_WINDOW

    def _next_window(self, offset: int, nbytes: int, file_bytes: int) -> Span | None:
        size, last = self._least_bytes, self._last
        if last and file_bytes <= self.most_bytes:
            size = file_bytes
        elif last and -size <= offset - last.offset < max(2 * last.nbytes, self._reach_bytes):
            size = min(_GROWTH * last.nbytes, self.most_bytes)
        if nbytes >= (size := min(size, file_bytes)):
            self._last = Span(offset, nbytes)
            return None
        held = self._held
        floor = max((at + len(data) for at, data in held if at + len(data) <= offset), default=0)
        ceiling = min((at for at, _ in held if at > offset), default=file_bytes)
        # It leaves no sliver behind it, and reaches back from the ceiling, as to read a footer.
        is_near = offset - floor <= size // _GROWTH
        start = floor if is_near else max(floor, min(offset, ceiling - size))
        self._last = Span(start, size)  # A window that is cut short still counts as grown.
        return Span(start, min(size, ceiling - start))
