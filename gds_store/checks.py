"""Checks of the numbers that users give. Each error names the argument."""

from __future__ import annotations

import operator
from typing import SupportsIndex


def integer(name: str, value: SupportsIndex) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None


def positive(name: str, value: SupportsIndex) -> int:
    if (number := integer(name, value)) < 1:
        raise ValueError(f"{name} must be at least 1, not {number}")
    return number
