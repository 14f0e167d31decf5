"""The state dict that a file holds for a module, with its tensors still unread."""

from __future__ import annotations

from collections import Counter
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
        unavailable: Names that are left out, as their shards are missing or damaged.
    """

    tensors: dict[str, Source]
    values: dict[str, Any]
    versions: Any
    optional: set[str]
    unavailable: list[str]


def saved_state(
    catalog: Catalog,
    own: Mapping[str, Any],
    prefix: str | None,
    rename: Rename | None,
    needed: Callable[[list[str]], list[str]],
) -> SavedState:
    """`prefix` and `rename` are `load_model`'s.

    Args:
        own: The module's state dict.
        needed: Picks from some of the new names those that the load cannot do without.
    """
    catalog.complete()
    nests, others = catalog.nests(), catalog.metadata if catalog.is_pickle else {}
    if prefix is None:
        prefix = "" if rename is not None else _prefix_of(nests, catalog.names, others, own)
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

    unavailable = {new[name]: name for name in catalog.unopened() if name in new}
    for key in needed([*unavailable]) if unavailable else ():
        del unavailable[key]  # Its entry will say what is wrong.
    for name in unavailable.values():
        del new[name]
    stored = [name for name in (*new, *members) if name in catalog.names]
    entries = dict(zip(stored, catalog.entries(stored), strict=True))
    read = read_whole(
        {
            name: entry
            for name, entry in entries.items()
            if name not in new or new[name].endswith(EXTRA_STATE) or _is_special(entry)
        }
    )
    state = SavedState({}, {}, None, set(), [*unavailable])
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


def _prefix_of(
    nests: Collection[str], tensors: Collection[str], others: Collection[str], own: Collection[str]
) -> str:
    """That of the nest which has the module's names, unless the top has some.

    Raises `ValueError` if any are elsewhere too. The nest with the most need not be the one that is
    meant: a model's may have the "module." of a wrapper, which its average lacks.
    """
    names = [*tensors, *others]
    if len(nests) < 2 or any(name in own for name in names):
        return ""
    places = [(n, at) for n in names for at in _parents(n) if at and n[len(at) + 1 :] in own]
    if not (counts := Counter(f"{at}." for _, at in places if at in nests)):
        return ""
    best = max(counts, key=counts.__getitem__)
    rivals = Counter(f"{at}." for n, at in places if n in tensors and not n.startswith(best))
    rivals.update(
        {prefix: n for prefix, n in counts.items() if n == counts[best] and prefix != best}
    )
    if rivals:
        found = listed([best, *(prefix for prefix, _ in rivals.most_common())])
        raise ValueError(f"the module's names are under each of {found}; choose by prefix")
    return best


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
