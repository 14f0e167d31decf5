"""The query: the columns, filter and nulls that the user asks of a table."""

from __future__ import annotations

import datetime
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from gds_store.extras import need

_STAND_INS = (Real, str, bytes, np.generic, datetime.date, datetime.time, datetime.timedelta)


class Query(NamedTuple):
    """The options of `read_table` and `from_table`."""

    columns: list[str] | None
    filter: Any
    nulls: Any

    @staticmethod
    def checked(columns: Iterable[str] | None, filter: Any, nulls: Any) -> Query:
        need("pyarrow", "reading tables", "arrow")
        nulls = dict(nulls) if isinstance(nulls, Mapping) else nulls
        for value in nulls.values() if isinstance(nulls, dict) else [nulls]:
            if value is not None and not isinstance(value, _STAND_INS):
                words = "nulls must be a number, a string or a time, or a dict of such by column"
                raise TypeError(f"{words}, not {type(value).__name__}")
        if columns is None:
            return Query(None, filter, nulls)
        names = [columns] if isinstance(columns, str) else list(columns)
        if not all(isinstance(name, str) for name in names):
            raise TypeError("columns must be names")
        if not names or len(set(names)) < len(names):
            raise ValueError("columns must name at least one, and each once")
        return Query(names, filter, nulls)

    def may_need(self, field: str) -> bool:
        """False only if the field is sure not to be read."""
        if self.columns is None or (self.filter is not None and field in str(self.filter)):
            return True
        return any(name == field or name.startswith(f"{field}.") for name in self.columns)
