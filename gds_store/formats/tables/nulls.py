"""The values that stand for nulls."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
import pyarrow as pa

from gds_store.formats.headers import listed
from gds_store.formats.tables.forms import Form


def stand_ins(nulls: Any, forms: Mapping[str, Form | None]) -> dict[str, Any]:
    """The user's values by column, as its arrays hold them; strings stay strings.

    One value for all is taken by the columns that can hold it.
    """
    if not isinstance(nulls, Mapping):
        found = {name: _held(nulls, form.leaf) for name, form in forms.items() if form}
        return {name: value for name, value in found.items() if value is not None}
    if absent := [name for name in nulls if name not in forms]:
        raise KeyError(f"nulls names {listed(absent)}; the columns are {listed([*forms])}")
    found = {}
    for name, value in nulls.items():
        if value is not None:
            form = forms[name]
            found[name] = form and _held(value, form.leaf)
            if found[name] is None:
                kind = form.kind if form else "no array"
                raise ValueError(f"{value!r} cannot stand for nulls in {name!r}, which is {kind}")
    return found


def _held(value: Any, form: Form) -> Any:
    """None if it cannot hold the value."""
    if value is None or form.is_text != isinstance(value, str | bytes):
        return None
    if form.is_text:
        kind = getattr(form.kind, "storage_type", form.kind)
        return None if _scalar(value, kind) is None else value
    is_count = isinstance(value, Real | np.bool_) and not isinstance(value, np.timedelta64)
    if form.times is not None and not is_count:
        time = _scalar(value, form.kind)
        return None if time is None else time.value
    if not is_count:
        return None
    if form.dtype.kind == "f":
        with np.errstate(over="ignore"):
            rounded = form.dtype.type(value).item()
        return None if math.isinf(rounded) and not math.isinf(value) else rounded
    if not (isinstance(value, Integral) or float(value).is_integer()):
        return None
    if form.dtype.kind == "b":
        return bool(value) if value in (0, 1) else None
    limits = np.iinfo(form.dtype)
    return int(value) if limits.min <= int(value) <= limits.max else None


def _scalar(value: Any, kind: Any) -> Any:
    values = np.array([value]) if isinstance(value, np.generic) else [value]
    try:
        return pa.array(values).cast(kind)[0]
    except pa.ArrowException:
        return None
