"""`load_model`, which is `load_state_dict` with the bytes read straight into the module."""

from __future__ import annotations

import sys
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gds_store.formats.arrays.catalog import Catalog, Rename, with_catalog
from gds_store.formats.headers import listed
from gds_store.formats.tensors import tied_weights
from gds_store.formats.tensors.conversions import converted, used_names
from gds_store.formats.tensors.dtensors import local_part
from gds_store.formats.tensors.load_hooks import Hook, hooks_of, intercepted
from gds_store.formats.tensors.module_memory import (
    ModuleMemory,
    Snapshot,
    has_storage,
    key_of,
    loose,
    slots,
)
from gds_store.formats.tensors.ranks import Ranks
from gds_store.formats.tensors.saved_state import SavedState, saved_state
from gds_store.memory.borrow import is_instance
from gds_store.store.locations import Location, locate, naming

if TYPE_CHECKING:
    from gds_store.formats.tensors.deferral import Deferral


def load_model(
    module: Any,
    url: Location,
    *,
    prefix: str | None = None,
    rename: Rename | None = None,
    strict: bool = True,
    device: Any = None,
    group: Any = None,
) -> tuple[list[str], list[str]]:
    """Do what `module.load_state_dict` would with a checkpoint, without loading that first.

    Hooks and overrides run once, and get the saved versions. A tensor whose values none of them
    can look at is read straight into its parameter, and a DTensor reads just its rank's part.
    Of tied weights the file needs only one; if it has several that differ, the last stays, with
    a warning. A model of transformers gets that library's conversions.
    Meta parameters are replaced, so make the optimizer afterwards. `url`, `rename` and `group`
    are as for `gds_store.load`.

    Args:
        prefix: Take only the names that begin so, such as "ema.", and drop that beginning. By
            default, and without `rename`, it is that of the nested dict with the module's names.
        strict: Raise unless the file's names are the module's.
        device: Where the module is to be. By default it stays where it is; meta tensors join its
            real parameters, or else go to the store's device.

    Returns:
        The module's names that the file lacks, and the file's that the module lacks.

    Raises:
        ValueError: A name or a shape does not fit, several nested dicts have the module's names,
            or a meta tensor would be left without values. The module is then as it was, as it is
            after a hook's error.
    """
    with Ranks(group) as ranks:
        if not is_instance(module, "torch.nn", "Module"):
            raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
        if not isinstance(prefix, str | None):
            raise TypeError(f"prefix must be a string, not {type(prefix).__name__}")
        store, path = locate(url)
        # This comes first, as it makes FSDP put its shards in the place of gathered parameters.
        own = module.state_dict(keep_vars=True)
        memory = ModuleMemory(module, device, store.settings.device)

        hooks = hooks_of(module)

        def needed(names: list[str]) -> list[str]:
            if strict or any(hook.may_want_any_name for hook in hooks):
                return names
            return used_names(names, module, own)

        def load(catalog: Catalog) -> tuple[list[str], list[str], list[str]]:
            state = converted(saved_state(catalog, own, prefix, rename, needed), module, own)
            return _load(module, own, memory, hooks, state, strict, ranks)

        with naming(url):
            found = with_catalog("load_model", store, path, load, lasting=not ranks.is_alone)
    missing, unexpected, overwritten = found
    if overwritten:
        warnings.warn(
            f"{listed(overwritten)} differ in the file from later tensors with which the module "
            "ties them, and only those have been kept; if the saved model had no ties, untie them",
            stacklevel=2,
        )
    return missing, unexpected


def _load(
    module: Any,
    own: Mapping[str, Any],
    memory: ModuleMemory,
    hooks: list[Hook],
    state: SavedState,
    strict: bool,
    ranks: Ranks,
) -> tuple[list[str], list[str], list[str]]:
    """The names that are missing, unexpected and overwritten."""
    from gds_store.formats.tensors.deferral import Deferral  # It imports PyTorch.

    memory.install()
    tensors = [tensor for *_, tensor in slots(module)]
    snapshot, deferral = Snapshot(module, tensors, own), Deferral(tensors, memory.blank)
    try:
        with intercepted(hooks, deferral.look_at) as postponed:
            missing, unexpected = _run(module, state, deferral)
        lacking = {name: memory.targets.get(id(own.get(name))) for name in missing}
        missing = _not_among(deferral.copied, lacking)
        unexpected = [name for name in unexpected if name not in state.optional]
        if strict and (missing or unexpected):
            raise _misfit(missing, unexpected)
        if empty := _without_values(module, memory, deferral):
            raise ValueError(
                f"{listed(empty)} are meta tensors for which the file has no values; create them "
                "on a real device, or for a model of transformers use "
                "adapters.transformers.from_pretrained"
            )
        deferral.commit(ranks)
    except BaseException:
        if state.values:
            snapshot.restore_extra_state()
        deferral.undo()
        snapshot.restore()
        memory.uninstall()
        raise
    for hook in postponed:
        hook()
    return missing, unexpected + state.unavailable, deferral.overwritten


def _run(module: Any, state: SavedState, deferral: Deferral) -> tuple[list[str], list[str]]:
    """The missing and the unexpected names, as the hooks leave them."""
    given: Any = OrderedDict({n: deferral.unread(n, source) for n, source in state.tensors.items()})
    given.update(state.values)
    if state.versions is not None:
        vars(given)["_metadata"] = state.versions
    seen: list[Any] = [([], [])]  # An override of `load_state_dict` may return nothing.
    # A scripted module refuses its own method, but runs the hook.
    register = sys.modules["torch"].nn.Module.register_load_state_dict_post_hook
    try:
        with register(module, lambda _, names: seen.append(names)), deferral:
            result = module.load_state_dict(given, strict=False)
    except RuntimeError as error:
        if deferral.failure is None:
            if str(error).startswith("Error(s) in loading state_dict"):
                raise ValueError(str(error)) from None
            raise
    if deferral.failure is not None:
        raise deferral.failure
    missing, unexpected = result if isinstance(result, tuple) and len(result) == 2 else seen[-1]
    return list(missing), list(unexpected)


def _not_among(copied: list[Any], tensors: Mapping[str, Any]) -> list[str]:
    """The names of the tensors whose items are not all within one of those that were copied to."""
    if not tensors:
        return []
    ids = set(map(id, copied))
    others = {name: local_part(t) for name, t in tensors.items() if id(t) not in ids}
    views = {name: t for name, t in others.items() if t is not None and has_storage(t)}
    filled = {f"#{n}": t for n, t in enumerate(map(local_part, copied)) if views and has_storage(t)}
    tied = tied_weights.stand_ins(views | filled, filled)
    return [name for name in others if name not in tied]


def _without_values(module: Any, memory: ModuleMemory, deferral: Deferral) -> list[str]:
    blank, meta, unwritten = {}, [], memory.blank - deferral.written
    for path, *_, tensor in slots(module):
        if tensor.is_meta and tensor.numel():
            meta.append(path)
        elif unwritten and key_of(tensor) in unwritten and local_part(tensor).numel():
            blank[path] = tensor
    return [*_not_among(deferral.copied, blank), *meta, *loose(module)]


def _misfit(missing: list[str], unexpected: list[str]) -> ValueError:
    ends = (name for name in unexpected if missing and name.endswith(f".{missing[0]}"))
    hint = next((f"try prefix={name.removesuffix(missing[0])!r}" for name in ends), None)
    return ValueError(
        f"the file lacks {listed(missing)} of the module's names, and the module lacks "
        f"{listed(unexpected)} of the file's; {hint or 'see prefix, rename and strict'}"
    )
