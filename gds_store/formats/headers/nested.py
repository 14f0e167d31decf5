"""Names for the tensors in nested dicts, lists and tuples, whose members may be shared."""

from __future__ import annotations

import copy
import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

from gds_store.errors import FormatError
from gds_store.formats.headers import NAMELESS, quoted
from gds_store.memory.borrow import is_instance

EXTRA_STATE = "_extra_state"

_NESTS = (Mapping, list, tuple)
_ATOMS = {type(None), bool, int, float, complex, str, bytes}
# A shared nest has its names once for each way to it, and the ways can double with every level.
_FREE_CHARACTERS, _CHARACTERS_PER_BYTE, _CHARACTERS_PER_ENTRY = 1 << 20, 32, 32


class Unread:
    """An entry that is no tensor, and stays in its file until `read` is called."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self.read = read


def value_of(entry: Any) -> Any:
    return entry.read() if isinstance(entry, Unread) else entry


def flatten(tree: Any, pickle_bytes: int) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The tensors, the other entries and the nests, by their keys joined with dots.

    A nest without tensors is one entry. A module's extra state is one too, besides its tensors.
    """
    tensors, others, known = dict[str, Any](), dict[str, Any](), dict[int, bool]()
    nests: dict[str, Any] = {}
    left = _FREE_CHARACTERS + _CHARACTERS_PER_BYTE * pickle_bytes

    def walk(value: Any, name: str) -> None:
        nonlocal left
        if (left := left - _CHARACTERS_PER_ENTRY - len(name)) < 0:
            raise FormatError("its nests share their members, past the limit on the names in all")
        opened = isinstance(value, _NESTS) and (value is tree or _has_tensors(value, known))
        if not opened or name.endswith(EXTRA_STATE):
            if name in tensors or name in others:
                raise FormatError(f"two of its entries have the name {quoted(name)}")
            (tensors if _is_tensor(value) else others)[name] = value
        if opened:
            nests[name] = value
            for key, member in _items(value):
                walk(member, str(key) if value is tree else f"{name}.{key}")

    try:
        walk(tree, NAMELESS)
    except RecursionError:
        raise FormatError("it is nested too deeply, or holds itself") from None
    return tensors, others, nests


def unflatten(paths: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
    """The nests that hold entries with these keys, by name. The entries themselves are None."""
    nests: dict[str, Any] = {NAMELESS: {}}
    for path in paths.values():
        nest, name = nests[NAMELESS], NAMELESS
        for depth, key in enumerate(path):
            name, member = f"{name}.{key}" if depth else str(key), None
            if depth + 1 < len(path):
                member = nests.setdefault(name, [] if type(path[depth + 1]) is int else {})
            if isinstance(nest, list):
                if not (type(key) is int and 0 <= key < _FREE_CHARACTERS):
                    raise FormatError(f"no list can have the entry {quoted(name)}")
                nest += [None] * (key + 1 - len(nest))
            nest[key], nest = member, member
    return nests


def rebuilt(nest: Any, name: str, entries: Mapping[str, Any]) -> Any:
    """A copy of the nest of that name, with these entries in the place of its own."""
    members = {}
    for key, member in _items(nest):
        if (inner := f"{name}.{key}") in entries:
            member = value_of(entries[inner])
        elif isinstance(member, _NESTS):
            member = rebuilt(member, inner, entries)
        members[key] = member
    if isinstance(nest, Mapping):
        (twin := copy.copy(cast(Any, nest))).update(members)
        return twin
    return getattr(nest, "_make", type(nest))(members.values())


def hides_tensors(tree: Any) -> bool:
    """Whether it has a tensor or a storage where `flatten` does not look, as in a set."""
    pending, seen, leaves = [tree], set(), []
    while pending:
        if type(value := pending.pop()) in _ATOMS or _is_tensor(value) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Mapping):
            leaves += [key for key in value if type(key) not in _ATOMS]
        if isinstance(value, _NESTS):
            pending += [member for _, member in _items(value)]
        else:
            leaves.append(value)
    try:
        _TensorRefuser(io.BytesIO()).dump(leaves)
    except Exception:  # An object that cannot be searched may hold one too.
        return True
    return False


class _TensorRefuser(pickle.Pickler):
    def persistent_id(self, value: Any) -> None:
        if _is_tensor(value) or type(value).__module__ == "torch.storage":
            raise pickle.PicklingError


def _is_tensor(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor")


def _items(nest: Any) -> Iterable[tuple[Any, Any]]:
    return nest.items() if isinstance(nest, Mapping) else enumerate(nest)


def _has_tensors(value: Any, known: dict[int, bool]) -> bool:
    if not isinstance(value, _NESTS):
        return _is_tensor(value)
    if id(value) not in known:
        known[id(value)] = False  # It may hold itself.
        known[id(value)] = any(_has_tensors(member, known) for _, member in _items(value))
    return known[id(value)]
