"""A search for the best settings, one setting at a time from the best so far."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Point = dict[str, Any]

# Costs are logarithms, so this is 2%. A smaller gain is taken for noise.
LEAST_GAIN = 0.02
_MOST_PASSES = 3


def descend(
    start: Point,
    choices: Mapping[str, Sequence[Any]],
    cost: Callable[[Point], float],
    has_time: Callable[[], bool],
) -> Iterator[tuple[str, Point]]:
    """Each setting that was swept, with the best point after it. It ends when none changes.

    The best so far is measured again beside each setting's other values, as machines drift.
    """
    best = start
    for _ in range(_MOST_PASSES):
        before = best
        for name, values in choices.items():
            costs = {}
            for value in dict.fromkeys([best[name], *values]):
                if not has_time():
                    return
                costs[value] = cost(best | {name: value})
            winner = min(costs, key=costs.__getitem__)
            if costs[winner] < costs[best[name]] - LEAST_GAIN:
                best = best | {name: winner}
            yield name, best
        if best == before:
            return
