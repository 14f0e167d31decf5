"""The replacement of a library's function wherever it has been imported."""

from __future__ import annotations

import sys
from types import ModuleType


def rebind(name: str, old: object, new: object) -> None:
    """In every module that has imported it by name."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # A lazy module stays asleep.
            if names.get(name) is old:
                names[name] = new
