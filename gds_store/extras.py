"""Optional libraries."""

from __future__ import annotations

import importlib
from typing import Any


def need(module: str, purpose: str, extra: str) -> Any:
    """The module, or an error that says how to get it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        name = module.partition(".")[0]
        message = f'{purpose} needs {name}: pip install "gds-store[{extra}]"'
        raise ModuleNotFoundError(message, name=name) from error
