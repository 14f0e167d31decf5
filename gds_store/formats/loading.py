"""Loads the arrays of a file or of a model."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal, TypeAlias

from gds_store.formats import filling, selection
from gds_store.formats.catalog import NAMELESS, Catalog, with_catalog
from gds_store.formats.gathering import Read, carry_out
from gds_store.formats.places import Maker
from gds_store.memory.allocators import Array
from gds_store.memory.borrow import settled
from gds_store.memory.caller import Caller
from gds_store.memory.cuda import Fence
from gds_store.store import Store, background
from gds_store.store.locations import Location, locate, naming

Select: TypeAlias = str | Iterable[str] | Callable[[str], object] | Mapping[str, Any]
# A predicate, or an index for each name.
_Choice: TypeAlias = Callable[[str], object] | dict[str, Any] | None


def load(
    url: Location,
    *,
    device: str | None = None,
    framework: Literal["torch", "jax"] | None = None,
    select: Select | None = None,
    into: Mapping[str, Array] | Array | None = None,
    wait: bool = True,
) -> Any:
    """Read one version of a .npy file as an array, or of .npz or safetensors as a dict of them.

    Args:
        url: A file, the index of a sharded checkpoint, or a model's folder; as a path, a URL or
            a `(store, path)` pair. The format is told from the content.
        device, framework: As for `Store`, and by default the store's.
        select: Names; a predicate on names; or a mapping from names to NumPy indices, for parts.
        into: Arrays by name, such as a `state_dict()`, to fill in place and return; for .npy,
            one array. Every name, shape and dtype is checked before any is written.
        wait: If false, return a future at once. The load then follows the work that the current
            streams hold now, and owns `into` until the future is done.

    Raises:
        FormatError: The file is damaged, is past a limit, or has none of the formats.
        NotFound: It is missing, or one of its shards is.
        KeyError: `select` names a tensor that it lacks.
        ValueError: `into` does not fit it.
        TypeError: The array library lacks one of its dtypes.
    """
    store, path = locate(url)
    choice = _choice(select)
    if into is None:
        settings = store.settings
        maker = Maker(
            settings.device if device is None else device, framework or settings.framework
        )
        work, fences = partial(_load, choice=choice, maker=maker), maker.fences
    elif device is not None or framework is not None:
        raise ValueError("into has a device and a framework of its own; give neither with it")
    else:
        into = dict(into) if isinstance(into, Mapping) and not wait else into
        work = partial(_fill, choice=choice, into=into)
        fences = (
            () if wait else filling.fences_of(into.values() if isinstance(into, dict) else [into])
        )

    def run(store: Store) -> Any:
        with naming(url):
            result, messages = with_catalog("load", store, path, work)
        for message in messages:
            warnings.warn(message, stacklevel=3)
        return result

    # The caller may close its own store while the load is pending.
    return run(store) if wait else _later(partial(run, store.variant()), fences, into is not None)


def _later(load: Callable[[], Any], fences: Sequence[Fence], in_place: bool) -> Future[Any]:
    caller = Caller(hand_over=False)

    def run() -> Any:
        with caller.adopted(), settled() if in_place else nullcontext():
            return load()

    return background.start(run, [fence.marked() for fence in fences])


def _choice(select: Select | None) -> _Choice:
    if select is None or callable(select):
        return select
    names = (
        list(select) if isinstance(select, Iterable) and not isinstance(select, str) else [select]
    )
    if not all(isinstance(name, str) for name in names):
        raise TypeError(
            "select takes names, a predicate on names, or a mapping from names to indices; "
            "for a part of a .npy array use open_array"
        )
    return dict(select) if isinstance(select, Mapping) else dict.fromkeys(map(str, names), ...)


def _indices(catalog: Catalog, choice: _Choice, names: Iterable[str]) -> dict[str, Any]:
    if catalog.is_array and choice is not None:
        raise TypeError("a .npy file has no names to select; for a part of it use open_array")
    if isinstance(choice, dict):
        return choice
    return dict.fromkeys(filter(choice, names) if choice else names, ...)


def _load(catalog: Catalog, choice: _Choice, maker: Maker) -> tuple[Any, list[str]]:
    indices = _indices(catalog, choice, catalog.names)
    catalog.require(indices)
    entries = catalog.entries(list(indices))
    parts, kinds = [], []
    for (name, index), (_, stored, _) in zip(indices.items(), entries, strict=True):
        try:
            parts.append(None if index is ... else selection.select(stored, index))
            kinds.append(maker.kind(stored))
        except (TypeError, ValueError, IndexError) as error:
            raise type(error)(f"{name!r}: {error}" if name else str(error)) from None

    places = [
        maker.empty(kind, part.shape) if part else maker.empty_for(entry.stored, kind)
        for entry, part, kind in zip(entries, parts, kinds, strict=True)
    ]
    carry_out(map(Read, entries, parts, places))
    arrays = {}
    for name, entry, part, kind, place in zip(indices, entries, parts, kinds, places, strict=True):
        if entry.stored.fortran and not part:
            arrays[name] = maker.transposed(maker.finish(place, kind, entry.stored.shape[::-1]))
        else:
            arrays[name] = maker.finish(place, kind, (part or entry.stored).shape)
    return arrays[NAMELESS] if catalog.is_array else arrays, []


def _fill(catalog: Catalog, choice: _Choice, into: Any) -> tuple[Any, list[str]]:
    """What was filled, and the warnings."""
    if catalog.is_array == isinstance(into, Mapping):
        needed = "one array" if catalog.is_array else "a mapping from names to arrays"
        raise TypeError(f"for this file into must be {needed}, not {type(into).__name__}")
    wanted = _indices(catalog, choice, catalog.names)
    if catalog.is_array:
        filling.fill([filling.read_into(catalog.entries([NAMELESS])[0], ..., into)])
        return into, []
    indices = _indices(catalog, choice, into)
    filling.fill_named(catalog, indices, into)
    unused = (name for name in wanted if name not in into)
    messages = filling.warnings_for(unused, indices, choice is not None)
    return {name: into[name] for name in indices}, messages
