"""The one spelling of a path that services see."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import TypeAlias

from gds_store.errors import InvalidPath, IsADirectory

StrPath: TypeAlias = str | os.PathLike[str]

# Most paths are ASCII names that do not begin with a dot, and need no closer look.
_PLAIN = re.compile(r"(?!\.)[ -.0-~]+(?:/(?!\.)[ -.0-~]+)*").fullmatch


def to_key(path: StrPath) -> str:
    """The path as names joined by "/", or "" for the root. "." and a final "/" name nothing."""
    text = os.fspath(path)
    if not isinstance(text, str):
        raise TypeError(f"a path is a str or an os.PathLike, not {type(text).__name__}")
    if "\0" in text:
        raise InvalidPath("a path cannot hold NUL")
    if text.startswith("/"):
        raise InvalidPath("the path is absolute", fix="Give it relative to the store's root.")
    if not text.isascii():
        try:
            os.fsencode(text)
        except UnicodeEncodeError as error:
            raise InvalidPath(f"the path cannot be encoded ({error.reason})") from error
    names = text.removesuffix("/").split("/")
    if ".." in names:
        raise InvalidPath('".." could climb out of the root')
    if text and "" in names:
        raise InvalidPath('"//" would not be kept')
    return "/".join([name for name in names if name != "."] if "." in names else names)


def names_directory(path: StrPath) -> bool:
    """Whether the path is spelt so that it can only mean a directory."""
    return os.fspath(path).rpartition("/")[2] in ("", ".")


def to_readable_key(path: StrPath) -> str:
    """The root itself may be a file, as a presigned URL is."""
    return "" if path == "" else to_file_key(path)


def to_readable_keys(paths: Sequence[StrPath]) -> list[str]:
    return [p if type(p) is str and _PLAIN(p) else to_readable_key(p) for p in paths]


def to_file_key(path: StrPath) -> str:
    if isinstance(path, str) and _PLAIN(path):
        return path
    key = to_key(path)
    if names_directory(path):
        raise IsADirectory("the path names a directory, not a file")
    return key
