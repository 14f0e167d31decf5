"""The query: the columns, filter, nulls and categories that the user asks of a table."""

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
    categories: dict[str, tuple[Any, ...]]

    @staticmethod
    def checked(columns: Iterable[str] | None, filter: Any, nulls: Any, categories: Any) -> Query:
        need("pyarrow", "reading tables", "arrow")
        nulls = dict(nulls) if isinstance(nulls, Mapping) else nulls
        for value in nulls.values() if isinstance(nulls, dict) else [nulls]:
            if value is not None and not isinstance(value, _STAND_INS):
                words = "nulls must be a number, a string or a time, or a dict of such by column"
                raise TypeError(f"{words}, not {type(value).__name__}")
        if not isinstance(categories, Mapping | None):
            raise TypeError("categories must be a dict, with a list of strings for each column")
        fixed = {name: _words(name, words) for name, words in (categories or {}).items()}
        if columns is None:
            return Query(None, filter, nulls, fixed)
        names = [columns] if isinstance(columns, str) else list(columns)
        if not all(isinstance(name, str) for name in names):
            raise TypeError("columns must be names")
        if not names or len(set(names)) < len(names):
            raise ValueError("columns must name at least one, and each once")
        return Query(names, filter, nulls, fixed)

    def may_need(self, field: str) -> bool:
        """False only if the field is sure not to be read."""
        if self.columns is None or (self.filter is not None and field in str(self.filter)):
            return True
        return any(name == field or name.startswith(f"{field}.") for name in self.columns)


def _words(name: str, given: Any) -> tuple[Any, ...]:
    # A set of strings has another order in each process.
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | set | frozenset)
    words = tuple(given) if is_list else ()
    if not is_list or not all(isinstance(word, str | bytes | None) for word in words):
        raise TypeError(f"categories[{name!r}] must be a list of strings")
    if len({word.encode() if isinstance(word, str) else word for word in words}) < len(words):
        raise ValueError(f"categories[{name!r}] has a string twice")
    return words
