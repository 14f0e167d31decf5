"""A published checkpoint of transformers, under the names and in the layouts of its model.

transformers' own rules say what is renamed, fused or split, and its own operations run. Where they
only stack and join tensors, as for experts, the result is a map of where the stored ones belong.
"""

from __future__ import annotations

import copy
import functools
import importlib
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from gds_store import extras
from gds_store.formats.arrays.entry import ArrayEntry, Point, Tiles, tiled
from gds_store.formats.arrays.selection import strides_in
from gds_store.formats.tensors.saved_state import Computed, SavedState, Source, read_whole
from gds_store.formats.tensors.weights import torch_dtype
from gds_store.memory.borrow import is_instance

# Old checkpoints have these buffers, which transformers passes over by name.
_OLD_BUFFERS = [r"rotary_emb\.inv_freq", r"(^|\.)position_ids$"]


def converted(state: SavedState, model: Any, own: Mapping[str, Any]) -> SavedState:
    """The same, unless the model is one of transformers' and the tensors are not its own."""
    entries = {name: s for name, s in state.tensors.items() if isinstance(s, ArrayEntry)}
    if not _is_pretrained(model) or all(
        getattr(own.get(name), "shape", None) == entry.stored.shape
        for name, entry in entries.items()
    ):
        return state
    loading, renamings, converters = _rules_of(model)
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}

    tensors: dict[str, Source] = {}
    inputs: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(entries, key=loading.dot_natural_key):
        base = model.base_model_prefix
        target, pattern = loading.rename_source_key(name, renamings, converters, base, own)
        if target in own and pattern is not None:
            inputs[target][name] = pattern
        else:
            tensors[target if target in own and target not in tensors else name] = entries[name]
    last = functools.lru_cache(1)(lambda compute: compute())  # One run may give several tensors.
    for target, patterns in inputs.items():
        run = partial(_run, by_pattern[[*patterns.values()][-1]], model, target, patterns)
        tensors |= _outputs(run, {name: entries[name] for name in patterns}, last, target)

    ignored = [*(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()), *_OLD_BUFFERS]
    optional = {n for n in tensors if n not in own and any(re.search(p, n) for p in ignored)}
    return state._replace(tensors=tensors, optional=state.optional | optional)


def used_names(names: list[str], model: Any, own: Mapping[str, Any]) -> list[str]:
    """Those that are the model's own, or that `converted` would make one of its tensors from."""
    if not _is_pretrained(model):
        return [name for name in names if name in own]
    loading, *rules = _rules_of(model)
    base = model.base_model_prefix
    targets = {name: loading.rename_source_key(name, *rules, base, own)[0] for name in names}
    return [name for name, target in targets.items() if name in own or target in own]


def _is_pretrained(model: Any) -> bool:
    return is_instance(model, "transformers.modeling_utils", "PreTrainedModel")


def _rules_of(model: Any) -> tuple[Any, list[Any], list[Any]]:
    """transformers' module for loading, the model's renamings, and its converters."""
    extras.check_release(sys.modules["transformers"], "converting a checkpoint")
    loading = importlib.import_module("transformers.core_model_loading")
    with _without_fsdp(model):
        mapping = importlib.import_module("transformers.conversion_mapping")
        rules = mapping.get_model_conversion_mapping(model, None, vars(model).get("hf_quantizer"))
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    return loading, renamings, [rule for rule in rules if isinstance(rule, loading.WeightConverter)]


@contextmanager
def _without_fsdp(model: Any) -> Iterator[None]:
    """FSDP2 gives a module a class of its own, which transformers would take for custom code."""
    sharded = [
        (module, type(module))
        for module in model.modules()
        if type(module).__module__.startswith("torch.distributed.") and _is_pretrained(module)
    ]
    try:
        for module, kind in sharded:
            module.__class__ = next(c for c in kind.__mro__ if "torch.dist" not in c.__module__)
        yield
    finally:
        for module, kind in sharded:
            module.__class__ = kind


def _run(
    rule: Any, model: Any, target: str, patterns: Mapping[str, str], tensors: dict[str, Any]
) -> dict[str, Any]:
    rule = copy.deepcopy(rule)
    for name, pattern in patterns.items():
        rule.add_tensor(target, name, pattern, partial(tensors.pop, name))
    made = rule.convert(target, model=model, config=model.config)
    made = made[0] if isinstance(made, tuple) else made  # Early releases add their errors.
    return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


def _outputs(
    run: Callable[[dict[str, Any]], dict[str, Any]],
    entries: dict[str, ArrayEntry],
    last: Callable[[Any], dict[str, Any]],
    target: str,
) -> Mapping[str, Source]:
    with suppress(Exception):  # The operations do more than a layout can, or the inputs misfit.
        layouts = run({name: _Layout.of(entry) for name, entry in entries.items()})
        return {name: tiled(layout.shape, layout.parts) for name, layout in layouts.items()}

    def compute() -> dict[str, Any]:
        tensors = read_whole(entries)
        try:
            return run(tensors)
        except Exception as error:
            raise ValueError(f"transformers cannot make {target!r} of the file: {error}") from error

    def make(name: str) -> Any:
        return last(compute)[name]

    empty = partial(sys.modules["torch"].empty, device="meta")
    try:
        made = run({n: empty(e.stored.shape, dtype=torch_dtype(e)) for n, e in entries.items()})
    except Exception:  # It may need the values.
        made = last(compute)
    return {n: Computed(tuple(t.shape), t.dtype, partial(make, n)) for n, t in made.items()}


class _Layout:
    """A tensor for `torch.stack` and `torch.cat`, which says where the stored ones lie in it."""

    def __init__(self, shape: Point, parts: list[tuple[Point, ArrayEntry]]) -> None:
        self.shape, self.parts = shape, parts

    @staticmethod
    def of(entry: ArrayEntry) -> _Layout:
        if isinstance(entry.compressed, Tiles):
            return _Layout(entry.stored.shape, entry.compressed.parts)
        return _Layout(entry.stored.shape, [((0,) * len(entry.stored.shape), entry)])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        torch = sys.modules["torch"]
        if not (join := {torch.stack: _stack, torch.cat: _cat}.get(function)):
            return NotImplemented
        return join(*args, **kwargs or {})


def _stack(tensors: list[_Layout], dim: int = 0) -> _Layout:
    axis = range(len(tensors[0].shape) + 1)[dim]

    def widened(values: Point, value: int) -> Point:
        return (*values[:axis], value, *values[axis:])

    def tile_of(tile: ArrayEntry) -> ArrayEntry:
        stored = tile.stored
        strides = widened(strides_in(stored), 0) if stored.strides else None
        return tile._replace(
            stored=stored._replace(shape=widened(stored.shape, 1), strides=strides)
        )

    slices = [
        _Layout(widened(t.shape, 1), [(widened(at, 0), tile_of(tile)) for at, tile in t.parts])
        for t in tensors
    ]
    return _cat(slices, axis)


def _cat(tensors: list[_Layout], dim: int = 0) -> _Layout:
    shape, parts, length = tensors[0].shape, [], 0
    axis = range(len(shape))[dim]
    for tensor in tensors:
        for at, tile in tensor.parts:
            parts.append(((*at[:axis], at[axis] + length, *at[axis + 1 :]), tile))
        length += tensor.shape[axis]
    return _Layout((*shape[:axis], length, *shape[axis + 1 :]), parts)
