"""User metadata of local files: the extended attributes "user.KEY", where OpenDAL keeps it too."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_PREFIX = "user."


def read(path: str) -> dict[str, str] | None:
    """None if there is none, or if the file system keeps none."""
    try:
        names = os.listxattr(path) if hasattr(os, "listxattr") else []
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return None
    found = {}
    for name in names:
        if name.startswith(_PREFIX):
            with suppress(OSError, UnicodeDecodeError):  # removed meanwhile, hidden, or no text
                found[name.removeprefix(_PREFIX)] = os.getxattr(path, name).decode()
    return found or None


def update(file: Any, values: Mapping[str, str]) -> None:
    """Set these keys on a path or a descriptor, and keep the others."""
    for key, value in values.items():
        os.setxattr(file, _PREFIX + key, str.encode(value))
