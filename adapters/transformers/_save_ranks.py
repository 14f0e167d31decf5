"""The save of a sharded model. The first rank writes, and calls for one tensor at a time."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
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

    def run(self, save: Callable[[], None]) -> None:
        """Call `save` on the first rank. The others serve it, and end as it does."""
        is_same = _told(self._description) == self._description
        dist.all_gather_object(votes := [None] * dist.get_world_size(), is_same)
        if not all(votes):
            raise ValueError(
                f"rank {votes.index(False)} has other tensors than rank 0; "  # type: ignore[arg-type]
                "each rank must hold a shard of the same model"
            )
        if dist.get_rank():
            while isinstance(word := _told(None), int):
                self._gathered(word)
            if word is not None:
                raise word
            return
        try:
            save()
        except BaseException as error:
            _told(_portable(error))
            raise
        _told(None)

    def gather(self, number: int) -> Any:
        """Within `save`, the whole of one tensor."""
        return self._gathered(_told(number))

    def _gathered(self, number: int) -> Any:
        tensor = self._tensors[number]
        with torch.no_grad():
            # FSDP2 may keep its shards on the host, where NCCL does not reach them.
            return tensor.to(tensor.device_mesh.device_type).full_tensor().contiguous()


def _told(word: Any) -> Any:
    """What the first rank says."""
    dist.broadcast_object_list(words := [word], src=0)
    return words[0]


def _portable(error: BaseException) -> BaseException:
    try:
        portable: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        portable = RuntimeError(f"{type(error).__name__}: {error}")
    portable.add_note("This happened on rank 0, which writes the model.")
    return portable
