"""OpenDAL's spelling of paths, turned into the store's."""

from __future__ import annotations

import os

from opendal import exceptions

from gds_store import InvalidPath, IsADirectory
from gds_store.raw import StrPath
from gds_store.raw.clients import names_directory

from ._errors import also


def key_of(path: StrPath) -> str:
    """The names of a path, without the slashes that are first, last or doubled. Spaces are kept."""
    names = [name for name in os.fspath(path).split("/") if name and name != "."]
    if ".." in names:
        error = InvalidPath('".." could climb out of the root', path=os.fspath(path))
        raise also(error, exceptions.NotFound)
    return "/".join(names)


def file_key_of(path: StrPath) -> str:
    if names_directory(path):
        error = IsADirectory("the path names a directory, not a file", path=os.fspath(path))
        raise also(error, exceptions.IsADirectory)
    return key_of(path)
