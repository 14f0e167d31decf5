"""The location of one object: a path, a URL, or a store and a path in it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

from gds_store.errors import InvalidPath, StoreError
from gds_store.paths import StrPath
from gds_store.services import urls
from gds_store.store.store import Store

Location: TypeAlias = StrPath | tuple[Store, StrPath]


def locate(location: Location) -> tuple[Store, str]:
    """A store, and the path in it. For a path or a URL the store has the default options."""
    if isinstance(location, tuple) and len(location) == 2 and isinstance(location[0], Store):
        return location[0], _text(location[1])
    if not (text := _text(location)):
        raise InvalidPath("the path is empty")
    if urls.parse(text).scheme == "memory":
        raise InvalidPath(
            'each "memory://" is a new, empty store', fix="Make one, and give (store, path)."
        )
    root, path = urls.split(text)
    return Store(root), path


@contextmanager
def naming(location: Location) -> Iterator[None]:
    """Errors in the block give a local path with its folder. A URL may hold a secret."""
    try:
        yield
    except StoreError as error:
        is_path = not isinstance(location, tuple) and not urls.parse(_text(location)).scheme
        if is_path and error.path is not None and (root := urls.split(_text(location))[0]) != ".":
            error.path = error.filename = os.path.join(root, error.path)
        raise


def _text(path: object) -> str:
    if isinstance(path, str | os.PathLike) and isinstance(text := os.fspath(path), str):
        return text
    raise TypeError(f"expected a path, a URL or a (store, path) pair, not {type(path).__name__}")
