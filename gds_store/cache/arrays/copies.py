"""Copies of whole arrays, which are queued on a GPU together and waited for once."""

from __future__ import annotations

from collections.abc import Callable

from gds_store.memory import host
from gds_store.memory.copies import copy
from gds_store.memory.regions import HostRegion, Memory


class Copies:
    """A batch of copies, which are made in no order. Nothing is in flight outside `finish`.

    Attributes:
        nbytes: How much is still to be copied.
    """

    __slots__ = ("_after", "_pairs", "nbytes")

    def __init__(self) -> None:
        self._pairs: list[tuple[Memory, Memory]] = []
        self._after: list[Callable[[], object]] = []
        self.nbytes = 0

    def add(self, source: Memory, target: Memory) -> None:
        """Within the host the copy is made at once."""
        origin, goal = source.regions[0], target.regions[0]
        are_one = is_one(source) and is_one(target)
        if isinstance(origin, HostRegion) and isinstance(goal, HostRegion) and are_one:
            host.copy(goal.views[0], origin.views[0])
        else:
            self._pairs.append((source, target))
            self.nbytes += source.nbytes

    def then(self, work: Callable[[], object]) -> None:
        """Call `work` once all the copies so far have been made."""
        if self._pairs:
            self._after.append(work)
        else:
            work()

    def finish(self) -> None:
        if pairs := self._pairs:
            after, self._pairs, self._after, self.nbytes = self._after, [], [], 0
            sources, targets = zip(*pairs, strict=True)
            copy(_joined(sources), _joined(targets))
            for work in after:
                work()


def is_one(memory: Memory) -> bool:
    return len(memory.regions) == len(memory.regions[0].views) == 1 and not memory.fences


def _joined(memories: tuple[Memory, ...]) -> Memory:
    """Each keeps its regions, so that `copy` can tell the small from the pinned."""
    fences = {fence[:2]: fence for memory in memories for fence in memory.fences}
    return Memory([region for memory in memories for region in memory.regions], [*fences.values()])
