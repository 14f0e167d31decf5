"""A flow as a dataset, which ranks and workers divide among them."""

from __future__ import annotations

import re
import warnings
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from gds_store.flow.flow import Flow
from gds_store.flow.offload.batch import plain
from gds_store.formats.tables.table import Table
from gds_store.memory.borrow import is_instance


class FlowDataset(IterableDataset):  # type: ignore[misc]
    """Each item of a flow goes to one worker of one rank, with its arrays as tensors.

    The flow is divided at its source, so each runs the operators on its own share. In a worker the
    source gives host memory. torchdata's `StatefulDataLoader` resumes it exactly, on as many ranks
    and workers as before.
    """

    def __init__(self, flow: Flow) -> None:
        if not isinstance(flow, Flow):
            raise TypeError(f"FlowDataset takes a gds_store.Flow, not {type(flow).__name__}")
        self._flow, self._rank = flow, _rank()  # A spawned worker cannot ask.
        rank, ranks = self._rank or (0, 1)
        if ranks > 1 and re.search(rf"\| shard\({rank}, {ranks}\b", repr(flow)):
            words = "FlowDataset divides a flow among the ranks, and this one is sharded already"
            warnings.warn(f"{words}; if that is by rank, most items are left out", stacklevel=2)
        self._given = 0
        self._resumed: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rank": _rank() or self._rank}

    def __iter__(self) -> Generator[Any, None, None]:
        state, self._resumed, share = self._resumed, None, self._share()
        if state and state["share"] != share:
            raise ValueError(
                f"the state is that of consumer {state['share'][0]} of {state['share'][1]}, and "
                f"this is {share[0]} of {share[1]}; resume on as many ranks and workers"
            )
        self._given = state["items"] if state else 0
        flow = self._flow.divided(*share, on_host=get_worker_info() is not None)
        return self._counted(flow.skip(self._given))

    def state_dict(self) -> dict[str, Any]:
        return dict(self._resumed or {"items": self._given, "share": self._share()})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next iteration goes on from there."""
        self._resumed = {"items": int(state["items"]), "share": list(state["share"])}

    def _counted(self, flow: Flow) -> Generator[Any, None, None]:
        with closing(flow.iterate()) as items:
            for item in map(_as_tensors, items):
                self._given += 1
                yield item

    def _share(self) -> list[int]:
        """Ranks come first, so that their numbers of items differ by one at most."""
        (rank, ranks), worker = _rank() or self._rank or (0, 1), get_worker_info()
        return [worker.id * ranks + rank, ranks * worker.num_workers] if worker else [rank, ranks]


def _rank() -> tuple[int, int] | None:
    in_group = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if in_group else None


def _as_tensors(value: Any) -> Any:
    if isinstance(value, Table) and (value.valid or value.categories):
        raise TypeError(
            "a DataLoader would drop a table's masks, and each worker has codes of its own for "
            "strings; map the table to a dict of what the model needs"
        )
    if isinstance(value, Mapping):
        return {key: _as_tensors(member) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_as_tensors, value))
    if is_instance(value, "cupy", "ndarray"):
        return torch.from_dlpack(value) if torch.cuda.is_available() else _as_tensors(value.get())
    if isinstance(value, np.ndarray) and hasattr(torch, value.dtype.name) and value.size:
        data = np.require(plain(value), value.dtype.newbyteorder("="), "W").reshape(-1)
        return (
            torch.from_numpy(data.view(np.uint8))
            .view(getattr(torch, data.dtype.name))
            .view(value.shape)
        )
    return (
        torch.from_numpy(value)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
        else value
    )
