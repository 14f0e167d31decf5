"""A flow as a dataset, which ranks and workers divide among them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import asdict
from typing import Any

import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from gds_store import Flow
from gds_store.raw.pytorch import Consumer, EpochPlan, Even, Position, Process, as_tensors, checks

from . import _callers, _drift
from ._epochs import Epochs

_STATEFUL = "a DataLoader's workers each have a place of their own: use the state of torchdata's "
_STATEFUL += "StatefulDataLoader, and not the dataset's"
_READ_AHEAD = (
    "Lightning reads a batch ahead in a dataset that has no length, so this checkpoint from within "
    "an epoch would lose that batch. Resume from one of an epoch's end. A job that has steps= from "
    "its start resumes anywhere."
)
_NO_EPOCH = (
    "Trainer finds a checkpoint's epoch by the dataset's length, and this flow has none, so it "
    "would train on earlier epochs again. Give FlowDataset steps=, the number of all samples; or "
    "give Trainer ignore_data_skip=True to begin the data anew."
)


class FlowDataset(IterableDataset):  # type: ignore[misc]
    """A flow as a dataset. Each item goes to one worker of one rank, with tensors for arrays.

    The flow is divided at its source, so each runs the operators on its own share. In a worker the
    source gives host memory. Each loop over the dataset is an epoch, in which a source with a
    `shuffle_seed` has a new order. So all ranks must run the same loops, or call `set_epoch`;
    otherwise the optimizer's step raises `RuntimeError`. torchdata's `StatefulDataLoader` resumes
    it exactly, on as many ranks and workers as before.

    Args:
        flow: A flow, or a function that makes one from the epoch's number.
        ranks: The process group that divides the items, or None to leave that to someone else.
            "auto" is the default group, if there is one.
        even: How the ranks get equally many items. "repeat" gives some of the epoch's first items
            again, as `DistributedSampler` does. "drop" leaves out the last. None does neither.
        steps: How many items each rank gives in an epoch. A longer share is cut. A shorter one is
            filled by "repeat", and is otherwise an error.

    Raises:
        ValueError: accelerate, or a `shard` in the flow, would divide the items a second time. Or
            several ranks are to be even, without `steps`, and the items cannot be counted ahead.
    """

    def __init__(
        self,
        flow: Flow | Callable[[int], Flow],
        *,
        ranks: Any = "auto",
        even: Even = "repeat",
        steps: int | None = None,
    ) -> None:
        if not (isinstance(flow, Flow) or callable(flow)):
            kind = type(flow).__name__
            raise TypeError(f"FlowDataset takes a gds_store.Flow or a function, not {kind}")
        if even not in ("repeat", "drop", None):
            raise ValueError(f'even must be "repeat", "drop" or None, not {even!r}')
        self._flow, self._even = flow, even
        self._steps = None if steps is None else checks.positive("steps", steps)
        self._is_auto = isinstance(ranks, str) and ranks == "auto"
        self._rank = (0, 1) if self._is_auto or ranks is None else _rank_in(ranks)
        self._is_accelerated = False
        self._epochs, self._is_epoch_set = Epochs(), False
        self._total: tuple[int, int | None] | None = None  # an epoch, and its source's items
        self._loop: tuple[int, Consumer, Position] | None = None
        self._resumed: tuple[dict[str, Any], Process] | None = None  # and who loaded it
        consumer = self._consumer()
        if isinstance(flow, Flow):
            self._division(0, consumer)
        if ranks is not None:
            self._watch(None if self._is_auto else ranks)

    def __getstate__(self) -> dict[str, Any]:
        self._consumer()  # A spawned worker can neither ask for the rank, nor see accelerate.
        return dict(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self._is_auto:
            self._watch(None)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """This rank's items in an epoch. Raises `TypeError` if they cannot be counted ahead."""
        if not self._is_epoch_set and (first := _callers.epoch_of_lightning()) is not None:
            self.set_epoch(first)  # Lightning asks for a length before it begins a loop.
        division = self._division(epoch := self._epochs.upcoming(), consumer := self._consumer())
        if self._steps is None and (self._total is None or self._total[0] != epoch):
            self._total = epoch, division.total()
        total = self._total[1] if self._total else None
        # A DataLoader divides this by its batch size, and trainers stop at the quotient. They
        # would leave out the short batches with which its workers end.
        batching, length = _callers.batching_of_loader(), 0
        for worker in range(workers := batching.workers):
            items = division.length(consumer._replace(worker=worker, workers=workers), total)
            if items is None:
                if _callers.is_lightning_within_epoch():
                    raise ValueError(_READ_AHEAD)
                raise TypeError("the items of this flow cannot be counted ahead; give steps=")
            length += batching.rounded(items)
        return length

    def set_epoch(self, epoch: int) -> None:
        """The next loop is this epoch, and those after it count on."""
        epoch = checks.natural("epoch", epoch)
        is_behind = self._steps is None and (_callers.epoch_of_trainer(self) or 0) > epoch
        if is_behind and not self._division(epoch, self._consumer()).is_counted:
            raise ValueError(_NO_EPOCH)
        self._epochs.set(epoch)
        self._is_epoch_set = True
        if self._resumed and self._resumed[0].get("epoch", epoch) < epoch:
            self._resumed = None

    def __iter__(self) -> Generator[Any, None, None]:
        resumed, self._resumed, consumer = self._resumed, None, self._consumer()
        if resumed:
            if get_worker_info() and not resumed[1].is_current:
                raise ValueError(_STATEFUL)
            epoch, position = self._restored(resumed[0], consumer)
            self._epochs.begin(epoch)
        else:
            epoch = self._epochs.begin() if get_worker_info() else self._epochs.peek()
            position = Position()
        division = self._division(epoch, consumer)
        self._loop = epoch, consumer, position
        return self._items(division.items(consumer, position), epoch, _callers.batch_of_loader())

    def state_dict(self) -> dict[str, Any]:
        """The place in the latest loop. Unless `even` is None, one rank's serves for all."""
        if self._resumed:
            return dict(self._resumed[0])
        if self._epochs.is_in_workers():
            raise ValueError(_STATEFUL)
        epoch, consumer, position = self._loop or (
            self._epochs.upcoming(),
            self._consumer(),
            Position(),
        )
        in_step = self._even is not None or self._steps is not None
        place = {"epoch": epoch, "share": [*consumer.share], "ranks": consumer.ranks}
        return place | {"in_step": in_step} | asdict(position)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next loop goes on from there, and raises `ValueError` if the data is not the same."""
        if not {"items", "share"} <= state.keys():
            raise ValueError(f"this is no state of a FlowDataset: it has the keys {[*state]}")
        if state["items"] or "epoch" not in state or get_worker_info():
            self._resumed = dict(state), Process()
        else:
            self._resumed = None
            self._epochs.set(int(state["epoch"]))
        self._loop = None

    def _restored(self, state: dict[str, Any], consumer: Consumer) -> tuple[int, Position]:
        (index, count), ranks = state["share"], consumer.ranks
        is_twin = state.get("in_step") and state["ranks"] == ranks
        if count != consumer.share[1] or (
            index // ranks != consumer.worker if is_twin else index != consumer.share[0]
        ):
            raise ValueError(
                f"the state is that of consumer {index} of {count}, and this is "
                "{} of {}; resume on as many ranks and workers".format(*consumer.share)
            )
        if "epoch" in state:
            return int(state["epoch"]), Position(int(state["items"]), state["fingerprint"])
        # A state of release 0.2 is a place in the seed's own order.
        epoch = self._epochs.upcoming() if callable(self._flow) else 0
        if state["items"] and (source := self._division(epoch, consumer).source).order > 1:
            raise ValueError(
                f"this state is of release 0.2, and the order of this {source.name} has changed "
                "since. Finish the epoch with that release, or begin one without the state."
            )
        return epoch, Position(int(state["items"]))

    def _items(
        self, items: Generator[Any, None, None], epoch: int, batch: int
    ) -> Generator[Any, None, None]:
        with closing(items):
            for number, item in enumerate(items):
                if number == batch:  # A look at the first batch, as one rank may take, is no epoch.
                    self._epochs.passed(epoch)
                yield as_tensors(item)
        self._epochs.passed(epoch)

    def _division(self, epoch: int, consumer: Consumer) -> EpochPlan:
        flow = self._flow(epoch) if callable(self._flow) else self._flow
        if not isinstance(flow, Flow):
            raise TypeError(f"the function must return a gds_store.Flow, not {type(flow).__name__}")
        source = flow.source if callable(self._flow) else flow.source.in_epoch(epoch)
        source = source.on_host() if get_worker_info() else source
        division = EpochPlan(source, flow.operators, self._even, self._steps)
        division.check(consumer.ranks)
        return division

    def _consumer(self) -> Consumer:
        self._find_rank()
        if self._is_accelerated or (self._rank[1] > 1 and _callers.is_prepared_by_accelerate()):
            raise ValueError(
                "accelerate, which transformers' Trainer uses, divides a dataset among the ranks, "
                "and so does FlowDataset: most items would be left out. Give ranks=None to leave "
                "it to accelerate; or give ranks=torch.distributed.group.WORLD, and do not let "
                "accelerate prepare the loader."
            )
        worker = get_worker_info()
        return Consumer(*self._rank, *((worker.id, worker.num_workers) if worker else ()))

    def _watch(self, group: Any) -> None:
        """Ranks with unequal counts begin their epochs at different steps, and are let be."""
        has_epochs = callable(self._flow) or self._flow.source.seed is not None
        if has_epochs and (self._even or self._steps):
            _drift.watch(self._epochs, group)

    def _find_rank(self) -> None:
        """The default group may be made after the dataset."""
        if self._is_auto and dist.is_available() and dist.is_initialized():
            self._rank = dist.get_rank(), dist.get_world_size()
            accelerate = sys.modules.get("accelerate.state")
            if accelerate and self._rank[1] > 1 and accelerate.is_initialized():
                self._is_accelerated = True


def _rank_in(group: Any) -> tuple[int, int]:
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        words = 'ranks must be "auto", None, or a process group that this rank is in'
        raise TypeError(f"{words}, not {group!r}")
    return dist.get_rank(group), dist.get_world_size(group)
