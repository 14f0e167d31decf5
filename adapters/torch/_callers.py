"""The loaders and trainers above a dataset, which it finds on the call stack.

It is read from the call stack, which a forked worker inherits. tests/campaign/test_training.py
holds each of these to the real library.
"""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

_FIT_LOOPS = "lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop"


class Batching(NamedTuple):
    """A DataLoader's batch settings. Each worker ends with a short batch of its own."""

    workers: int = 1
    size: int = 1
    drops_last: bool = False

    def rounded(self, items: int) -> int:
        """One worker's items, as whole batches."""
        return items - items % self.size if self.drops_last else items + -items % self.size


def batching_of_loader() -> Batching:
    """That of the DataLoader with several workers that is asking for a length, if one is."""
    processes = 1
    for caller in _callers(("torch.utils.data.dataloader", "accelerate.data_loader"), "__len__"):
        if type(caller).__name__ == "IterableDatasetShard":
            processes = caller.num_processes
        elif isinstance(caller, DataLoader) and caller.num_workers > 1:
            size = (caller.batch_size or 1) * processes
            return Batching(caller.num_workers, size, caller.drop_last)
    return Batching()


def batch_of_loader() -> int:
    """The batch size of the DataLoader that is beginning a loop, or else 1."""
    modules = "torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader"
    loaders = (caller for caller in _callers(modules) if isinstance(caller, DataLoader))
    return next((loader.batch_size or 1 for loader in loaders), 1)


def is_prepared_by_accelerate() -> bool:
    return any(True for _ in _callers(("accelerate.data_loader",)))


def epoch_of_lightning() -> int | None:
    """The epoch for which Lightning is setting up its loader. It tells only samplers."""
    loops = _callers(_FIT_LOOPS, "setup_data")
    return next((loop.epoch_progress.current.processed for loop in loops), None)


def is_lightning_within_epoch() -> bool:
    """Whether Lightning is setting up a loader that has a state, to resume within an epoch."""
    loaders = _callers(("torch.utils.data.dataloader",), "__len__")
    if not any(hasattr(loader, "load_state_dict") for loader in loaders):
        return False
    for loop in _callers(_FIT_LOOPS, "setup_data"):
        batches, limit = loop.epoch_loop.batch_progress, loop.trainer.limit_train_batches
        is_over = batches.is_last_batch or (type(limit) is int and batches.current.ready >= limit)
        return bool(loop.restarting and batches.current.ready and not is_over)
    return False


def epoch_of_trainer(dataset: object) -> int | None:
    """The epoch of the latest step of transformers' Trainer, if that trains on this dataset."""
    modules = ("transformers.trainer",)
    if any(True for _ in _callers(modules, "evaluation_loop")):
        return None
    for trainer in _callers(modules, "train"):
        if trainer.train_dataset is dataset and not trainer.args.ignore_data_skip:
            return int(trainer.state.epoch or 0)
    return None


def _callers(modules: tuple[str, ...], method: str | None = None) -> Iterator[Any]:
    """The objects of these modules whose methods are running, the innermost first."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") in modules and method in (None, frame.f_code.co_name):
            yield frame.f_locals.get("self")
