"""`load_model`, which fills a module from a checkpoint and gives memory to its meta tensors."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from gds_store.formats.arrays.catalog import Catalog, Rename, with_catalog
from gds_store.formats.arrays.destinations import ArrayFactory
from gds_store.formats.headers import listed, nested
from gds_store.formats.tensors import tied_weights
from gds_store.formats.tensors.dtensors import is_dtensor, local_part
from gds_store.formats.tensors.into import fill_tensors
from gds_store.formats.tensors.ranks import Ranks
from gds_store.formats.tensors.shared_storage import read_tied_tensors
from gds_store.memory.borrow import is_instance
from gds_store.store.locations import Location, locate, naming

_BYTE = np.dtype(np.uint8)


def load_model(
    module: Any,
    url: Location,
    *,
    rename: Rename | None = None,
    strict: bool = True,
    device: Any = None,
    group: Any = None,
) -> tuple[list[str], list[str]]:
    """Read a checkpoint straight into a module's parameters and buffers, in their own dtypes.

    Tied weights stay tied, DTensors get their rank's part, extra state is set, and the hooks of
    `load_state_dict` run. Names, shapes and dtypes are checked before the module is changed.
    Meta parameters are replaced, so make the optimizer afterwards. `url`, `rename` and `group`
    are as for `gds_store.load`.

    Args:
        strict: Raise unless the file's names are the module's.
        device: Where the module is to be. By default it stays where it is; meta tensors join its
            real parameters, or else go to the store's device.

    Returns:
        The module's names that the file lacks, and the file's that the module lacks.

    Raises:
        ValueError: A name, shape or dtype does not fit. Also, whatever `strict` is, if a meta
            tensor would be left without values.
    """
    with Ranks(group) as ranks:
        if not is_instance(module, "torch.nn", "Module"):
            raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
        store, path = locate(url)
        # This comes first, as it makes FSDP put its shards in the place of gathered parameters.
        state = module.state_dict(keep_vars=True)
        memory = _Memory(module, device, store.settings.device)
        with naming(url):
            fill = partial(_fill, state, memory, rename, strict, ranks)
            found = with_catalog("load_model", store, path, fill, lasting=not ranks.is_alone)
    missing, unexpected, values = found
    memory.install()
    # What is in place already is not copied. The copy keeps the versions of the modules' layouts.
    (loaded := copy.copy(state)).clear()
    loaded.update(values)
    module.load_state_dict(loaded, strict=False)
    return missing, unexpected


def _fill(
    state: Mapping[str, Any],
    memory: _Memory,
    rename: Rename | None,
    strict: bool,
    ranks: Ranks,
    catalog: Catalog,
) -> tuple[list[str], list[str], dict[str, Any]]:
    """Returns the missing names, the unexpected ones, and the values of all others."""
    catalog.rename(rename)
    targets = memory.targets
    into = {name: targets[id(t)] for name, t in state.items() if id(t) in targets}
    local = {name: local_part(tensor) for name, tensor in into.items()}
    covered = {*catalog.names, *tied_weights.stand_ins(local, catalog.names)}
    objects = {n: v for n, v in catalog.metadata.items() if catalog.is_pickle and n in state}
    inside = tuple(f"{name}." for name in objects)
    missing = [name for name in state if name not in covered and name not in objects]
    unexpected = [
        name for name in catalog.names if name not in state and not name.startswith(inside)
    ]
    if strict and (missing or unexpected):
        raise ValueError(
            f"the file lacks {listed(missing)} of the module's names, and the module lacks "
            f"{listed(unexpected)} of the file's; see rename and strict"
        )
    indices = {name: ... for name in into if name in covered}
    if empty := memory.unfilled({id(state[name]) for name in indices}):
        raise ValueError(
            f"{listed(empty)} are meta tensors for which the file has no values; create them "
            "on a real device, or for a model of transformers use "
            "adapters.transformers.from_pretrained"
        )
    fill_tensors(catalog, indices, into, True, ranks)

    names = [n for n in catalog.names if n not in into and (n in state or n.startswith(inside))]
    read = read_tied_tensors(
        ArrayFactory("cpu", "torch"), dict.fromkeys(names, ...), catalog.entries(names)
    )
    rest = {name: nested.rebuilt(value, name, read.pop) for name, value in objects.items()}
    return missing, unexpected, {name: into[name] for name in indices} | rest | read


class _Memory:
    """The tensors to fill: the module's own, or new ones that share their memory as those do.

    Attributes:
        targets: By the `id` of the module's tensor.
    """

    def __init__(self, module: Any, device: Any, default: str) -> None:
        self._torch = sys.modules["torch"]
        self._slots = list(_slots(module))
        self._loose = list(_loose(module))
        self._storages: dict[Any, Any] = {}
        self._factories: dict[Any, ArrayFactory] = {}
        tensors = {id(tensor): tensor for *_, tensor in self._slots}
        if lazy := [path for path, *_, t in self._slots if self._torch.nn.parameter.is_lazy(t)]:
            raise ValueError(f"{listed(lazy)} have no shape yet; run the module once first")
        self._device = self._real = None
        if device is None and any(tensor.is_meta for tensor in tensors.values()):
            real = {p.device for p in module.parameters() if not p.is_meta}
            device = min(real, key=str) if real else default
            self._real = real
        if device is not None:
            self._device = ArrayFactory(device, "torch").array(_BYTE, (0,)).device
        self.targets = {key: self._target(tensor) for key, tensor in tensors.items()}

    def unfilled(self, filled: set[int]) -> list[str]:
        empty = (s for s in self._slots if s[-1].is_meta and s[-1].numel())
        return [path for path, *_, tensor in empty if id(tensor) not in filled] + self._loose

    def install(self) -> None:
        installed: dict[int, Any] = {}
        for _, owner, name, old in self._slots:
            if (new := self.targets[id(old)]) is old:
                continue
            if not isinstance(old, self._torch.nn.Parameter):
                setattr(owner, name, new)
            elif not (old.is_meta or is_dtensor(old)):
                old.data = new  # An optimizer may hold it.
            else:
                if id(old) not in installed:
                    installed[id(old)] = self._torch.nn.Parameter(new, old.requires_grad)
                    installed[id(old)].__class__ = type(old)
                    vars(installed[id(old)]).update(vars(old))
                setattr(owner, name, installed[id(old)])

    def _target(self, tensor: Any) -> Any:
        if not tensor.is_meta and (self._real or self._device in (None, tensor.device)):
            return tensor
        if not is_dtensor(tensor):
            return self._like(tensor, self._device)
        mesh = tensor.device_mesh
        local = self._like(local_part(tensor), mesh.device_type)
        layout = {"shape": tensor.shape, "stride": tensor.stride()}
        return type(tensor).from_local(local, mesh, tensor.placements, **layout)

    def _like(self, tensor: Any, device: Any) -> Any:
        if (old := tensor.untyped_storage()) not in self._storages:
            factory = self._factories.get(device) or self._factories.setdefault(
                device, ArrayFactory(device, "torch", together=True)
            )
            self._storages[old] = new = factory.array(_BYTE, (old.nbytes(),)).untyped_storage()
            if not tensor.is_meta:  # The file may lack it.
                new.copy_(old)
        new = self._storages[old]
        view = self._torch.empty(0, dtype=tensor.dtype, device=new.device)
        return view.set_(new, tensor.storage_offset(), tensor.shape, tensor.stride())


def _slots(module: Any) -> Iterator[tuple[str, Any, str, Any]]:
    """Every place that holds a parameter or a buffer: its path, its owner and its name there."""
    every = {"recurse": False, "remove_duplicate": False}
    for prefix, owner in module.named_modules():
        for name, tensor in (*owner.named_parameters(**every), *owner.named_buffers(**every)):
            yield f"{prefix}.{name}" if prefix else name, owner, name, tensor


def _loose(module: Any) -> Iterator[str]:
    """The paths of meta tensors that are plain attributes, and so are in no checkpoint."""
    for prefix, owner in module.named_modules():
        for name, value in vars(owner).items():
            if is_instance(value, "torch", "Tensor") and value.is_meta and value.numel():
                # Pruning and the norms of weights derive theirs anew at each call.
                is_derived = hasattr(owner, f"{name}_orig") or hasattr(owner, f"{name}_v")
                if not is_derived:
                    yield f"{prefix}.{name}" if prefix else name
