"""The capability flags of an operator."""

from __future__ import annotations

from abc import ABC
from typing import Any

import opendal.capability as _real

__all__ = ["Capability"]

_DEFAULTS = {
    name: None if name.endswith("_size") else False
    for name in dir(_real.Capability)
    if not name.startswith("_")
}


class Capability(ABC):  # noqa: B024
    """OpenDAL's flags and size limits, as attributes. The real package's count as instances."""

    def __init__(self, **values: bool | int | None) -> None:
        self._values = _DEFAULTS | values

    def __getattr__(self, name: str) -> Any:
        if name not in _DEFAULTS:
            raise AttributeError(f"no capability is called {name!r}")
        return self._values[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_DEFAULTS]


Capability.register(_real.Capability)
