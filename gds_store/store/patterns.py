"""The files that a source is given: paths, globs, brace patterns and lists of them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from gds_store.errors import InvalidPath, NotFound, StoreError
from gds_store.paths import StrPath
from gds_store.runtime.workers import for_each, io_depth
from gds_store.services.contract import Entry
from gds_store.store import Store, globs
from gds_store.store.locations import Location

Locations: TypeAlias = Location | Sequence[Location] | tuple[Store, Sequence[StrPath]]

MOST_EXPANSIONS = 1_000_000
_is_plain_name = re.compile(r"\w[\w.-]*", re.ASCII).fullmatch
_has_braces_in_host = re.compile(r"[\w+.-]+://[^/]*\{").match


class Home(NamedTuple):
    """A store, and what to put before a path in it to name the file."""

    store: Store
    prefix: str


class Match(NamedTuple):
    """A file that was found, and the number of its `Home`."""

    home: int
    entry: Entry


class _Glob(NamedTuple):
    home: int
    pattern: str


class _Pattern(NamedTuple):
    """One of the user's patterns: as it is spelt, and with its braces expanded."""

    spelt: _Glob | None
    expanded: tuple[_Glob, ...]


@dataclass(frozen=True)
class Patterns:
    """Patterns whose stores have been opened. Each run matches them anew."""

    homes: tuple[Home, ...]
    patterns: tuple[_Pattern, ...]
    is_list: bool = False

    @staticmethod
    def of(locations: Locations) -> Patterns:
        locator = _Locator()
        members = list(_each(locations))
        patterns = tuple(map(locator.pattern, members))
        if not patterns:
            raise ValueError("the list of files is empty")
        homes = tuple(locator.homes)
        if len({(h.store.settings.device, h.store.settings.framework) for h in homes}) > 1:
            raise ValueError("the stores of one source must have the same device and framework")
        return Patterns(homes, patterns, is_list=members[0] is not locations)

    def on_host(self) -> Patterns:
        homes = (Home(store.variant(device="cpu"), prefix) for store, prefix in self.homes)
        return replace(self, homes=tuple(homes))

    def only(self) -> tuple[Store, str, str]:
        """The store, the glob and the prefix, for `follow`."""
        (spelt, expanded), *others = self.patterns
        if others or expanded or spelt is None:
            raise ValueError("follow takes one glob, and neither a list nor braces")
        store, prefix = self.homes[spelt.home]
        return store, spelt.pattern, prefix

    @property
    def name(self) -> str:
        spelt, expanded = self.patterns[0]
        home, pattern = spelt or expanded[0]
        return repr(self.homes[home].prefix + pattern) + " and more" * (len(self.patterns) > 1)

    def globs(self) -> list[tuple[Home, str]]:
        """The patterns in order, with their braces expanded."""
        meant = (glob for pattern in self.patterns for glob in self._meant(pattern))
        return [(self.homes[home], pattern) for home, pattern in meant]

    def find(self, verb: str) -> list[Match]:
        """In the order of the list and of the braces, and within one glob sorted by path.

        Raises:
            NotFound: One of them has no file, so that the data would be incomplete.
        """
        wanted = [glob for pattern in self.patterns for glob in self._meant(pattern)]
        found: list[list[Entry]] = [[] for _ in wanted]

        def search(number: int) -> None:
            if not (entries := self._files(glob := wanted[number])):
                store, prefix = self.homes[glob.home]
                fix = 'A directory is no match: write "directory/*" for its files.'
                fix_it = fix if store.exists(glob.pattern) else None
                path = prefix + glob.pattern
                raise NotFound("no file matches", fix=fix_it, operation=verb, path=path)
            found[number] = entries

        is_remote = any(home.store.remote for home in self.homes)
        for_each(search, range(len(wanted)), min(len(wanted), io_depth()) if is_remote else 1)
        return [Match(g.home, e) for g, some in zip(wanted, found, strict=True) for e in some]

    def _meant(self, pattern: _Pattern) -> tuple[_Glob, ...]:
        """Braces are part of the name if there are such files."""
        spelt, expanded = pattern
        with suppress(StoreError):  # A server may refuse such a name in any way.
            if spelt and (not expanded or self._files(spelt)):
                return (spelt,)
        return expanded

    def _files(self, glob: _Glob) -> list[Entry]:
        """A path that exists is no pattern."""
        store, pattern = self.homes[glob.home].store, glob.pattern
        if globs.literal(pattern) is None:
            with suppress(StoreError):
                if not (metadata := store.stat(pattern)).is_dir:
                    return [Entry(pattern, metadata)]
        return globs.find(store, pattern)


def _each(locations: Any) -> Iterator[Any]:
    if not isinstance(locations, list | tuple):
        yield locations
    elif not (len(locations) == 2 and isinstance(locations[0], Store)):
        yield from locations
    elif isinstance(paths := locations[1], list | tuple):
        yield from ((locations[0], path) for path in paths)
    else:
        yield locations


class _Locator:
    """A cache that opens one store for all the files of a folder."""

    def __init__(self) -> None:
        self.homes: dict[Home, int] = {}
        self._folders: dict[str, _Glob] = {}

    def pattern(self, location: Any) -> _Pattern:
        is_pair = isinstance(location, tuple) and len(location) == 2
        path = location[1] if is_pair else location
        text = os.fspath(path) if isinstance(path, os.PathLike) else path
        texts = _expanded(text) if isinstance(text, str) else []
        expanded = tuple(self._glob((location[0], t) if is_pair else t) for t in texts)
        is_no_url = expanded and _has_braces_in_host(text)
        return _Pattern(None if is_no_url else self._glob(location), expanded)

    def _glob(self, location: Any) -> _Glob:
        text = os.fspath(location) if isinstance(location, str | os.PathLike) else ""
        name = str(text).rpartition("/")[2]
        folder = str(text).removesuffix(name) if _is_plain_name(name) else None
        if folder in self._folders:
            home, above = self._folders[folder]
            return _Glob(home, above + name)
        store, pattern, prefix = globs.locate_pattern(location)
        home = self.homes.setdefault(Home(store, prefix), len(self.homes))
        if folder is not None and pattern.endswith(name) and not re.search("[?#]", folder):
            self._folders[folder] = _Glob(home, pattern.removesuffix(name))
        return _Glob(home, pattern)


def _expanded(text: str) -> list[str]:
    """What its braces stand for, as in a shell; nothing if they stand for themselves."""
    if "{" not in text:
        return []
    from braceexpand import braceexpand

    count = 1
    for first, last in re.findall(r"\{(-?\d+)\.\.(-?\d+)\}", text):
        count *= abs(int(last) - int(first)) + 1
    if count > MOST_EXPANSIONS:
        raise InvalidPath(f"braces may stand for {MOST_EXPANSIONS:,} names, and not {count:,}")
    try:
        texts = list(braceexpand(text, escape=False))
    except ValueError:  # They are unbalanced.
        return []
    return [] if texts == [text] else texts
