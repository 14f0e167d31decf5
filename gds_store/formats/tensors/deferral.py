"""A run of `load_state_dict` in which no tensor is read until something looks at its values.

The state dict holds tensors whose pages have never been touched. A copy from one of them into the
module is only noted, and `commit` then reads all of those straight into place. Any other use of a
tensor first gives it its values, and keeps the module's old ones for `undo`. Tensors are told apart
by their storage, so this holds for their views too. The mode sees only PyTorch's functions on one
thread; `look_at` is for code that may use tensors in other ways.
"""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from gds_store.errors import StoreError
from gds_store.formats.tensors import tied_weights
from gds_store.formats.tensors.dtensors import is_dtensor, local_index, local_part
from gds_store.formats.tensors.into import fill_from, holds
from gds_store.formats.tensors.module_memory import has_storage, key_of
from gds_store.formats.tensors.ranks import ALONE, Ranks
from gds_store.formats.tensors.saved_state import Computed, Source
from gds_store.formats.tensors.weights import torch_dtype

_WITHOUT_VALUES = {
    *("shape", "dtype", "device", "layout", "ndim", "itemsize", "nbytes", "requires_grad"),
    *("is_meta", "is_cpu", "is_cuda", "is_sparse", "is_quantized", "is_leaf", "grad", "grad_fn"),
    *("size", "dim", "numel", "element_size", "is_floating_point", "is_complex", "is_contiguous"),
    *("stride", "requires_grad_", "__len__", "__hash__", "_set_grad_enabled"),
}
_ALIASES = {"data", "detach"}
_WRITING = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}


class _Unread(NamedTuple):
    name: str
    source: Source
    form: tuple[Any, ...]


class _Copy(NamedTuple):
    name: str
    source: Source
    target: Any


class Deferral(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """The mode for one run.

    Args:
        tensors: The module's.
        blank: The storages of those that have no values yet.

    Attributes:
        copied: The module's tensors, or views of them, that have been copied to.
        written: Those of the blank storages that were changed in another way.
        overwritten: The names whose values are lost, as a later one shares their memory.
        failure: The first error of a read. `load_state_dict` would keep only its text.
    """

    def __init__(self, tensors: Iterable[Any], blank: Collection[Any]) -> None:
        super().__init__()
        self._own = {key_of(local): local for local in map(local_part, tensors)}
        self._blank = blank
        self._unread: weakref.WeakKeyDictionary[Any, _Unread] = weakref.WeakKeyDictionary()
        self._pending: dict[Hashable, list[_Copy]] = defaultdict(list)
        self._kept: dict[Hashable, tuple[Any, Any] | None] = {}
        self.copied: list[Any] = []
        self.written: set[Hashable] = set()
        self.overwritten: list[str] = []
        self.failure: Exception | None = None

    def unread(self, name: str, source: Source) -> Any:
        """A tensor for the state dict."""
        if isinstance(source, Computed):
            shape, dtype = source.shape, source.dtype
        else:
            shape, dtype = source.stored.shape, torch_dtype(source)
        # `torch.empty` would fill it where algorithms are to be deterministic.
        storage = torch.UntypedStorage(math.prod(shape) * dtype.itemsize, device="cpu")
        tensor = _over(storage, dtype, shape)
        self._unread[storage] = _Unread(name, source, _form(tensor))
        return tensor

    def look_at(self, *values: Any) -> None:
        """Give their values to the tensors in these, and to all that have been copied to."""
        if torch.overrides.has_torch_function((self,)):  # Else it is called on another thread.
            targets = [copies[0].target for copies in self._pending.values()]
            torch.overrides.handle_torch_function(_look, (), values, targets)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (name := getattr(function, "__name__", "")) == "__get__":
            name = getattr(function.__self__, "__name__", "")
        if name in _WITHOUT_VALUES or (name in _ALIASES and has_storage(local_part(args[0]))):
            return function(*args, **kwargs)
        try:
            is_copy = name in ("copy_", "module_load") and not kwargs.get("assign")
            if is_copy and len(args) > 1 and self._copy(*args[:2]):
                return args[0] if name == "copy_" else args[0].detach()
            self._settle(_tensors_in([args, kwargs]))
        except (StoreError, ValueError) as error:
            self.failure = self.failure or error
            raise
        if name in _WRITING or (name.endswith("_") and not name.endswith("__")):
            self.written.update(map(key_of, _tensors_in([args[:1] or kwargs])))
        self.written.update(map(key_of, _tensors_in([kwargs.get("out")])))
        return function(*args, **kwargs)

    def _copy(self, target: Any, value: Any) -> bool:
        """Whether it has been seen to."""
        if not isinstance(value, torch.Tensor) or (key := key_of(target)) not in self._own:
            return False
        if key == (origin := key_of(value)) or value.shape != target.shape:
            return False
        self.copied.append(target)
        unread = self._unread.get(origin) if has_storage(value) else None
        if unread and unread.form == _form(value) and _takes_bytes(local_part(target), value.dtype):
            self._pending[key].append(_Copy(unread.name, unread.source, target))
            return True
        if is_dtensor(target) and not is_dtensor(value):
            self._settle([value, target])
            _put(target, value)
            return True
        return False

    def _settle(self, tensors: Iterable[Any]) -> None:
        """Give them the values that they would have had by now."""
        groups = []
        for key in map(key_of, tensors):
            if key in self._own:
                self._keep(key)
                if key in self._pending:
                    groups.append(self._pending.pop(key))
            elif isinstance(key, torch.UntypedStorage) and key in self._unread:
                groups.append([self._reading(key)])
        if groups:
            self._carry_out(groups, ALONE)

    def _carry_out(self, groups: Iterable[list[_Copy]], ranks: Ranks) -> None:
        """Each group has the copies to one storage, in their order."""
        together, in_turn, doubtful = [], [], []
        for copies in groups:
            if len(copies) > 1:  # Of the copies to the same items the last one stays.
                places = [tied_weights.identity(local_part(copy.target)) for copy in copies]
                lasts = dict(zip(places, copies, strict=True))
                doubtful += [
                    copy
                    for at, copy in zip(places, copies, strict=True)
                    if lasts[at].source != copy.source
                ]
                copies = [
                    copy for at, copy in zip(places, copies, strict=True) if lasts[at] is copy
                ]
                if _overlap(copies):
                    in_turn += copies
                    continue
            together += copies
        _fill(together, ranks)
        for copy in in_turn:
            _fill([copy], ALONE)
        self.overwritten += [copy.name for copy in (*doubtful, *in_turn) if _is_lost(copy)]

    def _reading(self, storage: Any) -> _Copy:
        name, source, (dtype, shape, *_) = self._unread.pop(storage)
        return _Copy(name, source, _over(storage, dtype, shape))

    def _keep(self, key: Any) -> None:
        if key in self._kept:
            return
        items = self._own[key]
        if isinstance(key, torch.UntypedStorage):
            items = _over(key, torch.uint8, (key.nbytes(),))
        if key in self._blank:  # A hook that reads it finds zeros, and not what the pages held.
            self._kept[key] = None
            items.detach().zero_()
        elif not torch.nn.parameter.is_lazy(items):
            self._kept[key] = items, items.detach().to("cpu", copy=True)

    def commit(self, ranks: Ranks) -> None:
        """Carry out the copies, and fill what anything has kept of the state dict."""
        kept = [[self._reading(storage)] for storage in list(self._unread)]
        self._carry_out([*self._pending.values(), *kept], ranks)

    def undo(self) -> None:
        with torch.no_grad():
            for items, old in filter(None, self._kept.values()):
                items.copy_(old)


def _look(*values: Any) -> None:
    """A function that the mode takes for one that needs its arguments' values."""


def _over(storage: Any, dtype: Any, shape: Any) -> Any:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, shape)


def _form(tensor: Any) -> tuple[Any, ...]:
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), is_lazy


def _tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple | dict):
            yield from _tensors_in(value.values() if isinstance(value, dict) else value)


def _takes_bytes(target: Any, dtype: Any) -> bool:
    """Whether a read into it does just what `copy_` would."""
    kind = type(target)
    if kind is not torch.Tensor and not (
        kind.__torch_function__ is torch.nn.Parameter.__torch_function__
        and kind.copy_ is torch.Tensor.copy_
        and kind.module_load is torch.Tensor.module_load
    ):
        return False
    return bool(
        has_storage(target)
        and (target.is_cpu or target.is_cuda)
        and not (target.is_conj() or target.is_neg())
        and (target.dtype == dtype or (target.is_floating_point() and dtype.is_floating_point))
    )


def _is_lost(copy: _Copy) -> bool:
    _, source, target = copy
    index = local_index(target) if is_dtensor(target) else ...
    return not (isinstance(source, Computed) or holds(local_part(target).detach(), source, index))


def _overlap(copies: list[_Copy]) -> bool:
    targets = {str(number): local_part(copy.target) for number, copy in enumerate(copies)}
    return bool(tied_weights.overlapping(targets))


def _fill(copies: list[_Copy], ranks: Ranks) -> None:
    entries, targets = [], dict[str, Any]()
    for name, source, target in copies:
        if not isinstance(source, Computed):
            while name in targets:  # A hook has given one tensor to several parameters.
                name += " again"
            entries.append(source)
            targets[name] = target
    fill_from(entries, dict.fromkeys(targets, ...), targets, True, ranks)
    for _, source, target in copies:
        if isinstance(source, Computed):
            _put(target, source.make())


def _put(target: Any, whole: Any) -> None:
    with torch.no_grad():
        local_part(target).copy_(whole[local_index(target)] if is_dtensor(target) else whole)
