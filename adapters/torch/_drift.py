"""A check that the ranks of a training job are in the same epoch of each dataset.

Each rank counts its own loops, so one that runs an extra loop would shuffle differently from then
on. A loop cannot ask the others: it may run in a worker, or on one rank alone. An optimizer's step
is taken by all, in their own processes, so there they compare counts, and nobody waits.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from ._epochs import Epochs


@dataclass
class _Watched:
    """A dataset's process group, or None for the default, and its `Epochs.latest` at last step."""

    group: Any
    seen: tuple[int, int]


class _Watcher:
    """A hook that posts the counts that have moved, and a step later reads the next rank's."""

    def __init__(self) -> None:
        self.watched: WeakKeyDictionary[Epochs, _Watched] = WeakKeyDictionary()
        self._step = 0
        self._posted: dict[Any, list[int]] = {}
        register_optimizer_step_post_hook(self._after_step)

    def _after_step(self, *_: object) -> None:
        if torch.compiler.is_compiling() or not (dist.is_available() and dist.is_initialized()):
            return
        self._step += 1
        earlier, self._posted = self._posted, self._moved()
        for group, counts in self._posted.items():
            _store_of(group).set(_key(group.rank()), json.dumps([self._step, counts]))
        for group in earlier.keys() - self._posted.keys():
            _compare(group, self._step - 1, earlier[group])

    def _moved(self) -> dict[Any, list[int]]:
        moved: dict[Any, list[int]] = {}
        for epochs, watched in list(self.watched.items()):
            group = watched.group or dist.group.WORLD
            if group.size() > 1 and dist.get_backend(group) != "fake":  # as in a dry run
                before, watched.seen = watched.seen, epochs.latest()
                # After `set_epoch` a count tells nothing, as the next call may put it right.
                if before[0] == watched.seen[0] and before != watched.seen:
                    moved.setdefault(group, []).append(watched.seen[1])
        return {group: sorted(counts) for group, counts in moved.items()}


_watcher = cache(_Watcher)


def watch(epochs: Epochs, group: Any) -> None:
    """From now on an optimizer's step raises `RuntimeError` if the ranks' counts differ."""
    _watcher().watched[epochs] = _Watched(group, epochs.latest())


def _compare(group: Any, step: int, ours: list[int]) -> None:
    store, other = _store_of(group), (group.rank() + 1) % group.size()
    if not store.check([_key(other)]):
        return
    their_step, theirs = json.loads(store.get(_key(other)))
    if their_step == step and len(theirs) == len(ours) and theirs != ours:
        raise RuntimeError(
            f"ranks {group.rank()} and {other} have run different numbers of loops over a "
            "FlowDataset, so they are in different epochs, and items would be lost and repeated. "
            "Call its set_epoch before each epoch, or give one rank's own loops another dataset."
        )


def _store_of(group: Any) -> Any:
    return dist.distributed_c10d._get_process_group_store(group)  # noqa: SLF001


def _key(rank: int) -> str:
    return f"gds_store/epochs/{rank}"
