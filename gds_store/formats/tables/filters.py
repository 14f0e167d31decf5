"""A pyarrow expression, bound to the columns that it needs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from gds_store.formats.headers import listed
from gds_store.formats.tables.column import Indices

_MOST_TRIALS = 256  # of the types of partitions' keys


class Misfit(ValueError):
    """The error for a filter that does not fit these columns."""


class Filter(NamedTuple):
    """A filter's expression. `schema` has the fields that it names, and no others."""

    expression: Any
    schema: Any

    def passing(self, rows: int, arrays: Mapping[str, Any]) -> Indices:
        """The numbers of the rows that pass."""
        table = pa.table(arrays or {"rows": pa.nulls(rows)})
        try:
            found = ds.dataset(table).to_table({"passes": self.expression}, use_threads=False)
        except pa.ArrowException as error:
            raise ValueError(f"the filter fails on the table's values: {error}") from error
        return np.asarray(pc.indices_nonzero(found.column(0)), np.int64)


def bind(
    expression: Any,
    names: list[str],
    type_of: Callable[[str], Any],
    keys: Mapping[str, list[Any]],
) -> Filter:
    """pyarrow does not list an expression's columns. They are those without which it fails.

    Args:
        names, type_of: The files' own fields.
        keys: The types that each key of the partitions can be taken for, the best first.
    """
    text = str(expression)
    own = {name: type_of(name) for name in names if name in text}
    choices = {key: kinds for key, kinds in keys.items() if key in text and key not in own}
    problems = []
    for kinds in itertools.islice(itertools.product(*choices.values()), _MOST_TRIALS):
        fields = own | dict(zip(choices, kinds, strict=True))
        if problem := _problem(expression, fields):
            problems.append(problem)
            continue
        for name in list(fields):
            fewer = {other: kind for other, kind in fields.items() if other != name}
            fields = fields if _problem(expression, fewer) else fewer
        return Filter(expression, pa.schema(fields))
    cause = problems[0]
    if cause.startswith("No match for"):
        cause = f"{cause.partition(' in ')[0]} among {listed([*names, *keys])}. "
        cause += 'A field of a struct is field("s", "a")'
    raise Misfit(f"the filter does not fit the table: {cause}")


def check(expression: object) -> None:
    if not isinstance(expression, ds.Expression | None):
        raise TypeError(
            f"filter must be a pyarrow expression, not {type(expression).__name__}. "
            "pyarrow.parquet.filters_to_expression makes one of pandas' list of tuples"
        )
    if "FieldPath(" in str(expression):
        raise ValueError("the filter must give its columns by name, and not by position")


def _problem(expression: Any, fields: dict[str, Any]) -> str | None:
    try:
        ds.dataset([], pa.schema(fields)).to_table(filter=expression, use_threads=False)
    except (pa.ArrowException, TypeError) as error:
        return str(error).splitlines()[0]
    return None
