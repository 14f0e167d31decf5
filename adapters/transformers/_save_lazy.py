"""Tensors that record what a library does to them, so that it is done later and one at a time.

Before it writes anything, transformers converts all of a model's weights to their published form.
Given these instead, it needs neither the memory for that nor the whole of any sharded tensor.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_COPIES = {torch.ops.aten.clone, torch.ops.aten.contiguous}
_SELECTIONS = {
    getattr(torch.ops.aten, name)
    for name in ("chunk", "select", "slice", "split", "split_with_sizes", "squeeze", "transpose")
}

_serials = itertools.count()


class Mutated(Exception):
    """The library changes a tensor in place, which cannot be put off."""


class Step:
    """A call, whose arguments may be lazy tensors. Its results are numbered as `tree_leaves` does.

    Attributes:
        place: A key by which the steps that stem from one weight sort together.
        only_selects: Its values do not depend on strides, and it need not copy them.
        is_at_hand: It gives a tensor of the model's own.
    """

    is_at_hand = False

    def __init__(self, call: Callable[..., Any], args: Any = (), kwargs: Any = None) -> None:
        self.call, self.arguments = call, (args, kwargs or {})
        self.inputs: list[Step] = [each.step for each in _lazy_among(self.arguments)]
        self.only_selects = getattr(call, "overloadpacket", None) in _COPIES | _SELECTIONS
        serial = next(_serials)
        self.place: tuple[int, int] = min((s.place[0] for s in self.inputs), default=serial), serial


class Evaluator:
    """It keeps what it computed on the way to one tensor only while the next ones need it too."""

    def __init__(self) -> None:
        self._results: dict[tuple[Step, bool], list[Any]] = {}

    def value(self, tensor: Any, *, any_strides: bool = False) -> Any:
        """With `any_strides` it makes no copy whose only use is to be contiguous."""
        needed = set(_ancestors(tensor.step))
        self._results = {key: found for key, found in self._results.items() if key[0] in needed}
        return self._computed(tensor, any_strides)

    def _computed(self, tensor: Any, any_strides: bool) -> Any:
        step = tensor.step
        any_strides &= step.only_selects
        if (step, any_strides) not in self._results:
            computed = partial(self._computed, any_strides=any_strides)
            args, kwargs = tree_map_only(Lazy, computed, step.arguments)
            is_needless = any_strides and step.call.overloadpacket in _COPIES
            results = args[0] if is_needless else step.call(*args, **kwargs)
            self._results[step, any_strides] = tree_leaves(results)
        return self._results[step, any_strides][tensor.number]


def is_view(tensor: Any) -> bool:
    """Whether its value, with any strides, is a view of the model's own memory."""
    return all(step.only_selects or step.is_at_hand for step in _ancestors(tensor.step))


class _Storage(NamedTuple):
    """What the libraries ask of a storage, to find ties and to fill shards."""

    meta: Any

    def data_ptr(self) -> int:
        return int(self.meta._cdata)  # noqa: SLF001  Every meta storage has the address 0.

    def nbytes(self) -> int:
        return int(self.meta.nbytes())


class Lazy(torch.Tensor):  # type: ignore[misc]
    """One result of a step. Its twin on the meta device tells its shape and its storage."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # noqa: SLF001

    def __new__(cls, meta: Any, device: Any, step: Step, number: int = 0) -> Any:
        self = torch.Tensor._make_wrapper_subclass(  # noqa: SLF001
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=device
        )
        self.meta, self.step, self.number = meta, step, number
        return self

    def __repr__(self) -> str:
        return f"Lazy({self.dtype}, {list(self.shape)})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Evaluator().value(self).__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return Evaluator().value(self).tolist()

    def untyped_storage(self) -> _Storage:
        return _Storage(self.meta.untyped_storage())

    def data_ptr(self) -> int:
        return self.untyped_storage().data_ptr() + int(self.storage_offset() * self.itemsize)

    @classmethod
    def __torch_dispatch__(cls, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (schema := call._schema).is_mutable:  # noqa: SLF001
            given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
            written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
            if _lazy_among([given.get(name) for name in written]):
                raise Mutated(str(call))
        elif (results := _on_meta(call, args, kwargs)) is not None:
            step, numbers = Step(call, args, kwargs), itertools.count()
            device = kwargs.get("device") or _lazy_among((args, kwargs))[0].device
            return tree_map_only(
                torch.Tensor, lambda meta: Lazy(meta, device, step, next(numbers)), results
            )
        args, kwargs = tree_map_only(Lazy, Evaluator().value, (args, kwargs))
        return call(*args, **kwargs)


def _on_meta(call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The call's results without their values. None if it needs values, or gives a number."""
    args, kwargs = tree_map_only(
        torch.Tensor, lambda t: t.meta if isinstance(t, Lazy) else t.to("meta"), (args, kwargs)
    )
    try:
        results = call(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    except RuntimeError:
        return None
    are_meta = (isinstance(each, torch.Tensor) and each.is_meta for each in tree_leaves(results))
    return results if all(are_meta) else None


class Sources:
    """Makes the lazy tensors for a model's own. Those that share their memory still seem to."""

    def __init__(self) -> None:
        self._storages: dict[Hashable, Any] = {}

    def of_tensor(self, tensor: Any) -> Any:
        storage = tensor.untyped_storage()
        meta = torch.empty(0, dtype=tensor.dtype, device="meta").set_(
            self._storage((tensor.device, storage.data_ptr(), storage.nbytes()), storage.nbytes()),
            tensor.storage_offset(),
            tensor.shape,
            tensor.stride(),
        )
        step = Step(tensor.detach)
        step.is_at_hand = True
        return Lazy(meta, tensor.device, step)

    def of_sharded(self, tensor: Any, gather: Callable[[], Any]) -> Any:
        """For a DTensor, whose whole value `gather` gives."""
        local = tensor.to_local()
        # Not its address, which all empty shards have in common.
        key = local.untyped_storage()._cdata, local.storage_offset(), tensor.shape  # noqa: SLF001
        storage = self._storage(key, tensor.numel() * tensor.itemsize)
        meta = torch.empty(0, dtype=tensor.dtype, device="meta").set_(storage, 0, tensor.shape)
        return Lazy(meta, torch.device(tensor.device_mesh.device_type), Step(gather))

    def _storage(self, key: Hashable, nbytes: int) -> Any:
        if key not in self._storages:
            self._storages[key] = torch.UntypedStorage(nbytes, device="meta")
        return self._storages[key]


def _lazy_among(tree: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Lazy)]


def _ancestors(step: Step) -> Iterator[Step]:
    yield step
    for each in step.inputs:
        yield from _ancestors(each)
