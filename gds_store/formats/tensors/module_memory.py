"""A module's tensors: memory for those on the meta device, and the way back to how it all was."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from gds_store.formats.arrays.destinations import ArrayFactory
from gds_store.formats.headers.nested import EXTRA_STATE
from gds_store.formats.tensors.dtensors import is_dtensor, local_part

_BYTE = np.dtype(np.uint8)
_CONTAINERS = (dict, list, set)
_REGISTERS = (
    *("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)


def has_storage(tensor: Any) -> bool:
    """Whether its values are just the items of its storage."""
    torch = sys.modules["torch"]
    return bool(
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not torch.nn.parameter.is_lazy(tensor)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
    )


def key_of(tensor: Any) -> Hashable:
    """What it has in common with its views: its storage, if it has one."""
    local = local_part(tensor)
    key: Hashable = local.untyped_storage() if has_storage(local) else id(local)
    return key


class ModuleMemory:
    """The tensors to fill: the module's own, or new ones that share their memory as those do.

    Attributes:
        targets: By the `id` of the module's tensor.
        blank: The `key_of` each target that stands for a meta tensor.
    """

    def __init__(self, module: Any, device: Any, default: str) -> None:
        self._torch = sys.modules["torch"]
        self._slots = list(slots(module))
        self._undoing: list[Callable[[], object]] = []
        self.blank: set[Any] = set()
        self._storages: dict[Any, Any] = {}
        self._factories: dict[Any, ArrayFactory] = {}
        tensors = {id(tensor): tensor for *_, tensor in self._slots}
        self._device = self._real = None
        if device is None and any(tensor.is_meta for tensor in tensors.values()):
            real = {p.device for p in module.parameters() if not p.is_meta}
            device = min(real, key=str) if real else default
            self._real = real
        if device is not None:
            self._device = ArrayFactory(device, "torch").array(_BYTE, (0,)).device
        self.targets = {key: self._target(tensor) for key, tensor in tensors.items()}

    def install(self) -> None:
        installed: dict[int, Any] = {}
        for _, owner, name, old in self._slots:
            if (new := self.targets[id(old)]) is old:
                continue
            self._undoing.append(partial(setattr, owner, name, old))
            if not isinstance(old, self._torch.nn.Parameter):
                setattr(owner, name, new)
            elif not (old.is_meta or is_dtensor(old)):
                self._undoing.append(partial(setattr, old, "data", old.data))
                old.data = new  # An optimizer may hold it.
            else:
                if id(old) not in installed:
                    installed[id(old)] = self._torch.nn.Parameter(new, old.requires_grad)
                    installed[id(old)].__class__ = type(old)
                    vars(installed[id(old)]).update(vars(old))
                setattr(owner, name, installed[id(old)])

    def uninstall(self) -> None:
        while self._undoing:
            self._undoing.pop()()

    def _target(self, tensor: Any) -> Any:
        if self._torch.nn.parameter.is_lazy(tensor):
            if tensor.is_meta or self._device not in (None, tensor.device):
                raise ValueError("a lazy module must be made on the device where it is to be")
            return tensor
        if not tensor.is_meta and (self._real or self._device in (None, tensor.device)):
            return tensor
        if not is_dtensor(tensor):
            return self._like(tensor, self._device)
        mesh = tensor.device_mesh
        local = self._like(local_part(tensor), mesh.device_type)
        layout = {"shape": tensor.shape, "stride": tensor.stride()}
        return type(tensor).from_local(local, mesh, tensor.placements, **layout)

    def _like(self, tensor: Any, device: Any) -> Any:
        if not has_storage(tensor):
            if not tensor.is_meta:
                return tensor.detach().to(device)
            self.blank.add(id(new := self._torch.empty_like(tensor.detach(), device=device)))
            return new
        if (old := tensor.untyped_storage()) not in self._storages:
            factory = self._factories.get(device) or self._factories.setdefault(
                device, ArrayFactory(device, "torch", together=True)
            )
            self._storages[old] = new = factory.array(_BYTE, (old.nbytes(),)).untyped_storage()
            if tensor.is_meta:
                self.blank.add(new)
            else:  # The file may lack it.
                new.copy_(old)
        new = self._storages[old]
        view = self._torch.empty(0, dtype=tensor.dtype, device=new.device)
        return view.set_(new, tensor.storage_offset(), tensor.shape, tensor.stride())


class Snapshot:
    """A module's attributes, and which items its tensors view. It holds none of their values.

    Args:
        tensors: Its parameters and buffers.
        state: Its state dict, for its extra state.
    """

    def __init__(self, module: Any, tensors: list[Any], state: Mapping[str, Any]) -> None:
        self._extra: dict[str, tuple[Any, Any]] = {}
        self._containers: list[Any] = []
        self._contents: list[Any] = []
        for path, owner in module.named_modules():
            own = vars(owner)
            found = [own, *map(own.get, _REGISTERS), *(v for v in own.values() if type(v) is list)]
            found = [container for container in found if isinstance(container, _CONTAINERS)]
            self._containers += found
            self._contents += [container.copy() if container else () for container in found]
            if (name := f"{path}.{EXTRA_STATE}".lstrip(".")) in state:
                self._extra[name] = owner, state[name]
                with suppress(Exception):  # What cannot be copied is given back itself.
                    self._extra[name] = owner, copy.deepcopy(state[name])
        is_lazy = sys.modules["torch"].nn.parameter.is_lazy
        self._views = [(t, type(t), t.data) for t in tensors if has_storage(t) or is_lazy(t)]

    def restore_extra_state(self) -> None:
        for owner, value in self._extra.values():
            with suppress(Exception):  # The reason for the refusal matters more.
                owner.set_extra_state(value)

    def restore(self) -> None:
        for container, old in zip(self._containers, self._contents, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(old)
        for tensor, kind, data in self._views:
            tensor.__class__, tensor.data = kind, data


def slots(module: Any) -> Iterator[tuple[str, Any, str, Any]]:
    """Every place that holds a parameter or a buffer: its path, its owner and its name there."""
    for prefix, owner in module.named_modules():
        for name, tensor in (*owner._parameters.items(), *owner._buffers.items()):  # noqa: SLF001
            if tensor is not None:
                yield f"{prefix}.{name}" if prefix else name, owner, name, tensor


def loose(module: Any) -> Iterator[str]:
    """The paths of meta tensors that are plain attributes, and so are in no checkpoint."""
    tensor = sys.modules["torch"].Tensor
    for prefix, owner in module.named_modules():
        for name, value in vars(owner).items():
            if issubclass(type(value), tensor) and value.is_meta and value.numel():
                # Pruning and the norms of weights derive theirs anew at each call.
                is_derived = hasattr(owner, f"{name}_orig") or hasattr(owner, f"{name}_v")
                if not is_derived:
                    yield f"{prefix}.{name}" if prefix else name
