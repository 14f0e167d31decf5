"""Checks of the numbers that users give. Each error names the argument."""

from __future__ import annotations

import math
import numbers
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


def natural(name: str, value: SupportsIndex) -> int:
    if (number := integer(name, value)) < 0:
        raise ValueError(f"{name} must not be negative, but is {number}")
    return number


def count(name: str, value: object) -> None:
    """As `positive`, for a value that is kept as it was given."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    positive(name, int(value))


def amount(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value}")
    return float(value)
