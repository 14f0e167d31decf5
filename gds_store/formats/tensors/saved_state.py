"""The state dict that a file holds for a module, with its tensors still unread."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from gds_store.formats.arrays.catalog import Catalog, Rename, new_names
from gds_store.formats.arrays.destinations import ArrayFactory
from gds_store.formats.arrays.entry import ArrayEntry
from gds_store.formats.headers import listed, nested
from gds_store.formats.headers.nested import EXTRA_STATE
from gds_store.formats.headers.torch_load import Special
from gds_store.formats.tensors.shared_storage import read_tied_tensors


class Computed(NamedTuple):
    """A tensor that `make` computes on the host from stored ones."""

    shape: tuple[int, ...]
    dtype: Any
    make: Callable[[], Any]


Source: TypeAlias = ArrayEntry | Computed


class SavedState(NamedTuple):
    """What `load_state_dict` is to be given, by the module's names.

    Attributes:
        tensors: Those that can wait.
        values: All else, which has been read.
        versions: The `_metadata` of the state dict, or None.
        optional: Names that are not unexpected if the module has no use for them.
    """

    tensors: dict[str, Source]
    values: dict[str, Any]
    versions: Any
    optional: set[str]


def saved_state(
    catalog: Catalog, own: Mapping[str, Any], prefix: str | None, rename: Rename | None
) -> SavedState:
    """`own` is the module's state dict. The other arguments are `load_model`'s."""
    catalog.complete()
    nests, others = catalog.nests(), catalog.metadata if catalog.is_pickle else {}
    if prefix is None:
        prefix = "" if rename is not None else _prefix_of(nests, [*catalog.names, *others], own)
    names = [name for name in (*catalog.names, *others) if name.startswith(prefix)]
    if prefix and not names:
        raise ValueError(f"no name begins with {prefix!r}; the file has {listed([*catalog.names])}")

    # Extra state, and the packed weights of a quantized layer, are entries that are nests.
    nests_inside = (name for name in nests if name and name.startswith(prefix))
    wholes = {n for n in nests_inside if n.endswith(EXTRA_STATE) or n[len(prefix) :] in own}
    members = [n for n in names if any(map(wholes.__contains__, _parents(n)))] if wholes else []
    outer = dict.fromkeys([*names, *(n for n in wholes if wholes.isdisjoint(_parents(n)))])
    for name in members:
        del outer[name]
    new = {name: name[len(prefix) :] for name in outer}
    if rename is not None:
        renamed = new_names(rename, new.values())
        new = {name: renamed[short] for name, short in new.items()}

    stored = [name for name in names if name in catalog.names]
    entries = dict(zip(stored, catalog.entries(stored), strict=True))
    read = read_whole(
        {
            name: entry
            for name, entry in entries.items()
            if name not in new or new[name].endswith(EXTRA_STATE) or _is_special(entry)
        }
    )
    state = SavedState({}, {}, None, set())
    for name, key in new.items():
        if name in wholes:
            state.values[key] = nested.rebuilt(nests[name], name, others | read)
        elif name in read:
            state.values[key] = read[name]
        elif name in entries:
            state.tensors[key] = entries[name]
        elif key in own or key.endswith(EXTRA_STATE):
            state.values[key] = nested.value_of(others[name])
        elif not catalog.is_distributed:  # Such as the step. Only a hook could want it.
            state.values[key] = others[name]
            state.optional.add(key)
    if catalog.is_distributed:  # PyTorch loads one into the module's own state dict.
        return state._replace(versions=getattr(own, "_metadata", None))
    return state._replace(versions=_versions(nests, prefix, None if rename is None else new))


def read_whole(entries: Mapping[str, ArrayEntry]) -> dict[str, Any]:
    """As tensors on the host."""
    indices = dict.fromkeys(entries, ...)
    return read_tied_tensors(ArrayFactory("cpu", "torch"), indices, [*entries.values()])


def _is_special(entry: ArrayEntry) -> bool:
    return isinstance(entry.compressed, Special)


def _parents(name: str) -> Iterator[str]:
    """From the nearest to the top, whose name is empty."""
    while name:
        yield (name := name.rpartition(".")[0])


def _prefix_of(nests: Collection[str], names: list[str], own: Collection[str]) -> str:
    """That of the nest which has most of the module's names, unless the top has some."""
    if len(nests) < 2 or any(name in own for name in names):
        return ""
    counts: dict[str, int] = {}
    for name in names:
        for nest in _parents(name):
            if nest and nest in nests and name[len(nest) + 1 :] in own:
                counts[f"{nest}."] = counts.get(f"{nest}.", 0) + 1
    most = max(counts.values(), default=0)
    if len(best := [prefix for prefix, count in counts.items() if count == most]) > 1:
        raise ValueError(f"the module's names are under each of {listed(best)}; choose by prefix")
    return best[0] if best else ""


def _versions(nests: Mapping[str, Any], prefix: str, new: Mapping[str, str] | None) -> Any:
    """The versions of the modules' layouts, by path. They go with tensors that get `new` names."""
    saved = {
        ".".join(filter(None, (name, path))): version
        for name, nest in nests.items()
        for path, version in getattr(nest, "_metadata", {}).items()
    }
    if new is None:
        found = {p[len(prefix) :]: v for p, v in saved.items() if f"{p}.".startswith(prefix)}
    else:
        pairs = (zip(_parents(old), _parents(name), strict=False) for old, name in new.items())
        found = {path: saved[old] for some in pairs for old, path in some if old in saved}
    return found or None
