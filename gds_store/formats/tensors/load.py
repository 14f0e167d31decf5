"""`load`, which reads the arrays of a file or of a model."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal, TypeAlias

from gds_store.formats.arrays.catalog import Catalog, Rename, with_catalog
from gds_store.formats.arrays.destinations import ArrayFactory
from gds_store.formats.headers import NAMELESS, listed
from gds_store.formats.headers.nested import EXTRA_STATE
from gds_store.formats.tensors.allocate import read_tensors
from gds_store.formats.tensors.into import fences_of, fill_tensors
from gds_store.formats.tensors.ranks import Ranks
from gds_store.formats.tensors.shared_storage import read_tied_tensors
from gds_store.memory.allocators import Array
from gds_store.memory.borrow import settled
from gds_store.memory.caller import Caller
from gds_store.runtime.futures import submit
from gds_store.store import Store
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
    rename: Rename | None = None,
    cast: bool = False,
    group: Any = None,
    wait: bool = True,
) -> Any:
    """Read one version of .npy as an array, or of safetensors, .pt or .npz as a dict of them.

    Args:
        url: A file, the index of a sharded checkpoint, a model's folder or that of a
            distributed checkpoint; as a path, a URL or a `(store, path)` pair.
            The format is told from the content.
        device, framework: As for `Store`, and by default the store's.
        select: Names; a predicate on names; or a mapping from names to NumPy indices, for parts.
        into: Arrays by name, such as a `state_dict()`, to fill in place and return; for .npy,
            one array. Every name, shape and dtype is checked before any is written.
            A DTensor gets the part that its rank holds.
        rename: A mapping or function from the file's names to yours, which `select` and `into` use.
        cast: Convert to the dtypes of `into`, a block at a time.
        group: A `torch.distributed` group whose ranks all make this call. They read the storage
            once between them. If one fails, all raise.
        wait: If false, return a future at once. The load then follows the work that the current
            streams hold now, and owns `into` until the future is done.

    Raises:
        FormatError: The file is damaged, is past a limit, or has none of the formats.
        NotFound: It is missing, or one of its shards is.
        KeyError: `select` names a tensor that it lacks.
        ValueError: `into` does not fit it.
        TypeError: The array library lacks one of its dtypes.
    """
    if group is not None and not wait:
        raise ValueError(
            "with a group the call must wait, or its collectives would race with yours"
        )
    with Ranks(group) as ranks:
        store, path = locate(url)
        choice = choice_of(select)
        if into is None:
            if cast:
                raise ValueError("cast converts to the dtypes of into, which is not given")
            settings = store.settings
            factory = ArrayFactory(
                settings.device if device is None else device, framework or settings.framework
            )
            work, fences = partial(_load_new, choice, factory, ranks), factory.fences
        elif device is not None or framework is not None:
            raise ValueError("into has a device and a framework of its own; give neither with it")
        else:
            into = dict(into) if isinstance(into, Mapping) and not wait else into
            work, fences = partial(_load_into, choice, into, cast, ranks), ()
            if not wait:
                fences = fences_of(into.values() if isinstance(into, dict) else [into])

        def renamed(catalog: Catalog) -> tuple[Any, list[str]]:
            if into is None and not isinstance(choice, dict):
                catalog.complete()
            catalog.rename(rename)
            return work(catalog)

        def run(store: Store) -> Any:
            with naming(url):
                lasting = group is not None
                result, messages = with_catalog("load", store, path, renamed, lasting=lasting)
            for message in messages:
                warnings.warn(message, stacklevel=3)
            return result

        if wait:
            return run(store)
    # The caller may close its own store while the load is pending.
    own, caller = store.variant(), Caller(hand_over=False)

    def run_later() -> Any:
        with caller.adopted(), nullcontext() if into is None else settled():
            return run(own)

    return submit(run_later, remote=store.remote, fences=[fence.marked() for fence in fences])


def choice_of(select: Select | None) -> _Choice:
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


def indices_of(catalog: Catalog, choice: _Choice, names: Iterable[str]) -> dict[str, Any]:
    """The chosen names, each with its NumPy index, which is `...` for a whole tensor."""
    if catalog.is_array and choice is not None:
        raise TypeError("a .npy file has no names to select; for a part of it use open_array")
    if isinstance(choice, dict):
        return choice
    return dict.fromkeys(filter(choice, names) if choice else names, ...)


def _load_new(
    choice: _Choice, factory: ArrayFactory, ranks: Ranks, catalog: Catalog
) -> tuple[Any, list[str]]:
    """New arrays, and the warnings."""
    indices = indices_of(catalog, choice, catalog.names)
    catalog.require(indices)
    entries = catalog.entries(list(indices))
    arrays = (read_tied_tensors if catalog.may_share else read_tensors)(
        factory, indices, entries, ranks
    )
    messages = []
    if catalog.is_pickle and catalog.metadata and choice is None:
        others = listed(list(catalog.metadata))
        messages.append(f"{others} are no tensors, and stay out; open_tensors has them as metadata")
    return arrays[NAMELESS] if catalog.is_array else arrays, messages


def _load_into(
    choice: _Choice, into: Any, cast: bool, ranks: Ranks, catalog: Catalog
) -> tuple[Any, list[str]]:
    """The caller's arrays once they are filled, and the warnings."""
    if catalog.is_array == isinstance(into, Mapping):
        needed = "one array" if catalog.is_array else "a mapping from names to arrays"
        raise TypeError(f"for this file into must be {needed}, not {type(into).__name__}")
    wanted = indices_of(catalog, choice, catalog.names)
    if catalog.is_array:
        fill_tensors(catalog, {NAMELESS: ...}, {NAMELESS: into}, cast, ranks)
        return into, []
    indices = indices_of(catalog, choice, into)
    if choice is None and (extra := [name for name in indices if name.endswith(EXTRA_STATE)]):
        raise ValueError(
            f"a state_dict() holds only copies of {listed(extra)}, so their modules would stay "
            "unchanged; use gds_store.adapters.torch.load_model, or else pass select=list(into) "
            "and give the result to load_state_dict"
        )
    fill_tensors(catalog, indices, into, cast, ranks)
    messages = []
    if unused := [name for name in wanted if name not in into]:
        messages.append(
            f"into lacks {listed(unused)}, which stay unread; say so with select=list(into)"
        )
    return {name: into[name] for name in indices}, messages
