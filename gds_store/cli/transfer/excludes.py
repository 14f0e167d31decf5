"""The patterns of `--exclude`."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable


class Excludes:
    """Globs for paths relative to a tree's root.

    One without "/" matches a name at any depth, and any other the whole path, in which "*" may
    span directories. A final "/" matches only directories.
    """

    def __init__(self, globs: Iterable[str] = ()) -> None:
        self._rules: list[tuple[re.Pattern[str], bool, bool]] = []
        for glob in globs:
            bare = re.sub(r"^\.?/", "", glob.rstrip("/"))
            by_name = "/" not in glob.rstrip("/")
            # "**/" also stands for no directory at all.
            for form in {bare, re.sub(r"(^|/)\*\*/", r"\1", bare)}:
                self._rules.append((re.compile(fnmatch.translate(form)), by_name, glob[-1:] == "/"))

    def matches(self, path: str, is_dir: bool) -> bool:
        """It does not look at the directories above the path."""
        name = path.rpartition("/")[2]
        return any(
            pattern.match(name if by_name else path)
            for pattern, by_name, needs_dir in self._rules
            if is_dir or not needs_dir
        )
