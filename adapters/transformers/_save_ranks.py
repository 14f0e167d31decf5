"""The save of a sharded model. The first rank writes, and calls for one tensor at a time."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist


def is_sharded(tensor: Any) -> bool:
    """Whether it is a DTensor. That module is slow to import, and is there if one is."""
    return isinstance(tensor, getattr(getattr(dist, "tensor", None), "DTensor", ()))


class Ranks:
    """The default process group, and the DTensors that each rank has of the model, in one order."""

    def __init__(self, named: Sequence[tuple[str, Any]]) -> None:
        self._tensors = [tensor for _, tensor in named]
        self._description = [(name, tuple(t.shape), str(t.dtype)) for name, t in named]
        self._is_in_step = True

    def run(self, save: Callable[[], None]) -> None:
        """Call `save` on the first rank. The others serve it, and end as it does."""
        votes = _of_each(_told(self._description) == self._description)
        if not all(votes):
            raise ValueError(
                f"rank {votes.index(False)} has other tensors than rank 0; "
                "each rank must hold a shard of the same model"
            )
        if dist.get_rank():
            while isinstance(word := _told(None), int):
                with suppress(_NotReadyError):  # The first rank will tell.
                    self._gathered(word)
            if word is not None:
                raise word
            return
        try:
            save()
        except BaseException as error:
            # Within a collective that has failed, the others hear nothing until this process ends.
            if self._is_in_step:
                _told(_portable(error))
            raise
        _told(None)

    def gather(self, number: int) -> Any:
        """Within `save`, the whole of one tensor."""
        return self._gathered(_told(number))

    def _gathered(self, number: int) -> Any:
        """A rank that has no room says so first, or the others would wait for it."""
        tensor, failure = self._tensors[number].detach(), None
        try:
            # FSDP2 may keep its shards on the host, where NCCL does not reach them.
            tensor = tensor.to(device := tensor.device_mesh.device_type)
            torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        self._is_in_step = False
        failures = {rank: text for rank, text in enumerate(_of_each(failure)) if text}
        whole = None if failures else tensor.full_tensor()
        self._is_in_step = True
        if whole is None:
            name, rank = self._description[number][0], min(failures)
            raise _NotReadyError(f"rank {rank} cannot gather {name}: {failures[rank]}")
        return whole.contiguous()


class _NotReadyError(RuntimeError):
    """A rank cannot take part in a gather."""


def _of_each(word: Any) -> list[Any]:
    """What each rank says."""
    dist.all_gather_object(words := [None] * dist.get_world_size(), word)
    return words


def _told(word: Any) -> Any:
    """What the first rank says."""
    dist.broadcast_object_list(words := [word], src=0)
    return words[0]


def _portable(error: BaseException) -> BaseException:
    try:
        portable: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        portable = RuntimeError(f"{type(error).__name__}: {error}")
    portable.add_note("This was raised on rank 0, which writes the model.")
    return portable
