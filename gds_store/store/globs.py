"""Globs, matched against the files of any store."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from glob import escape

from gds_store.errors import NotADirectory, NotFound
from gds_store.paths import to_readable_key
from gds_store.runtime.workers import for_each, io_depth
from gds_store.services import urls
from gds_store.services.contract import Entry
from gds_store.store import Store
from gds_store.store.locations import Location, locate

_has_wildcard = re.compile(r"[*?[]").search
_ESCAPED = re.compile(r"\[([*?[])]")
_is_literal = re.compile(rf"(?:[^*?[]|{_ESCAPED.pattern})*").fullmatch
_ANY_DEPTH = "**"


def locate_pattern(pattern: Location) -> tuple[Store, str, str]:
    """A store, the pattern within it, and what to put before a path there to name it."""
    if not isinstance(pattern, str | os.PathLike):
        return *locate(pattern), ""
    scheme, local = urls.parse(text := os.fspath(pattern))
    if scheme is not None:
        store, path = locate(text)
        root = urls.redact(urls.split(text)[0])
        if scheme in ("http", "https"):  # There is nothing to list, so every name is literal.
            path = escape(path)
        return store, path, f"{root.removesuffix('/')}/" if path else root
    # The root is all that comes before a wildcard, so the system resolves any ".." in it.
    wildcard = _has_wildcard(local)
    cut = local.rfind("/", 0, wildcard.start() if wildcard else None) + 1
    return Store(local[:cut] or "."), re.sub("/+", "/", local[cut:]), local[:cut]


def literal(pattern: str) -> str | None:
    """The one path that it can match, if it has no wildcard."""
    return _unescaped(pattern) if _is_literal(pattern) else None


def find(store: Store, pattern: str) -> list[Entry]:
    """The files that match, sorted by path. Only directories that could hold one are listed.

    As in a shell, a wildcard does not match the dot at the start of a name.
    """
    names = to_readable_key(pattern).split("/")
    folders = [""]
    for position, name in enumerate(names):
        if name == _ANY_DEPTH:
            found = _in_each(store, folders, names[position:])
            break
        if not _is_literal(name) or position == len(names) - 1:
            found = _in_each(store, folders, [name])
            folders = [f"{entry.path}/" for entry in found if entry.metadata.is_dir]
        else:
            folders = [f"{folder}{_unescaped(name)}/" for folder in folders]
    return sorted((entry for entry in found if not entry.metadata.is_dir), key=lambda e: e.path)


def _in_each(store: Store, folders: list[str], names: list[str]) -> list[Entry]:
    found: list[Entry] = []

    def search(folder: str) -> None:
        found.extend(list(_search(store, folder, names)))

    for_each(search, folders, min(len(folders), io_depth()) if store.remote else 1)
    return found


def _search(store: Store, folder: str, names: list[str]) -> Iterator[Entry]:
    entries: Iterator[Entry] = iter(())
    # A folder need not exist, but a listing that breaks off halfway must not pass for complete.
    with suppress(NotFound, NotADirectory):
        if not _is_literal(names[0]):
            entries = store.list(folder, recursive=names[0] == _ANY_DEPTH)
        else:
            yield Entry(path := folder + _unescaped(names[0]), store.stat(path))
    for entry in entries:
        if _matches(entry.path[len(folder) :].split("/"), names):
            yield entry


def _unescaped(name: str) -> str:
    return _ESCAPED.sub(r"\1", name)


def _matches(path: Sequence[str], names: Sequence[str]) -> bool:
    """Follows every way of matching at once, so that several "**" take no longer than one."""
    if len(path) == len(names) == 1 and names[0] != _ANY_DEPTH:
        return _fits(path[0], names[0])
    reached = {0}
    for name in names:
        if name != _ANY_DEPTH:
            reached = {at + 1 for at in reached if at < len(path) and _fits(path[at], name)}
            continue
        for at, step in enumerate(path):
            if at in reached and not step.startswith("."):
                reached.add(at + 1)
    return len(path) in reached


def _fits(name: str, pattern: str) -> bool:
    return (pattern.startswith(".") or not name.startswith(".")) and fnmatchcase(name, pattern)
