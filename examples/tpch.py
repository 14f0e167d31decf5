"""TPC-H's first and sixth queries: the arithmetic on the GPU if there is one, the rest in DuckDB.

It makes a small lineitem table with the benchmark's types and ranges.
"""

import tempfile
from datetime import date
from typing import Any

import duckdb
import numpy as np
import pyarrow.dataset as ds

import gds_store as gs

Rows = list[tuple[Any, ...]]

LINEITEM = """
    select
        (1 + hash(i, 1) % 50)::decimal(15, 2) as l_quantity,
        ((90000 + hash(i, 2) % 10400000)::bigint * 0.01)::decimal(15, 2) as l_extendedprice,
        ((hash(i, 3) % 11)::bigint * 0.01)::decimal(15, 2) as l_discount,
        ((hash(i, 4) % 9)::bigint * 0.01)::decimal(15, 2) as l_tax,
        date '1992-01-02' + (hash(i, 5) % 2526)::int as l_shipdate,
        if(l_shipdate > date '1995-06-01', 'N', if(i % 2 = 0, 'A', 'R')) as l_returnflag,
        if(l_shipdate > date '1995-06-17', 'O', 'F') as l_linestatus
    from range(300000) rows(i)
"""
# The first query, over rows that have their discounted price and their charge.
SUMMARY = """
    select l_returnflag, l_linestatus, sum(l_quantity), sum(l_extendedprice), sum(discounted),
        sum(charge), avg(l_quantity), avg(l_extendedprice), avg(l_discount), count(*)
    from {rows} group by all order by all
"""
shipped = ds.field("l_shipdate")


def pricing_summary(url: str) -> Rows:
    def charges(t: Any) -> dict[str, Any]:
        discounted = t["l_extendedprice"] * (1 - t["l_discount"])
        return {**t, "discounted": discounted, "charge": discounted * (1 + t["l_tax"])}

    names = ["l_returnflag", "l_linestatus", "l_quantity", "l_extendedprice", "l_discount", "l_tax"]
    flow = gs.Flow.from_table(url, columns=names, filter=shipped <= date(1998, 9, 2))
    flow = flow.map_gpu(charges)
    return list(duckdb.sql(SUMMARY.format(rows="flow")).fetchall())


def revenue_change(url: str) -> Rows:
    def revenue(t: Any) -> dict[str, Any]:
        discount = t["l_discount"]
        counts = (discount >= 0.05) & (discount <= 0.07) & (t["l_quantity"] < 24)
        # Axis 0 holds the parts of a batch, and axis 1 their rows.
        return {"revenue": (t["l_extendedprice"] * discount * counts).sum(axis=1)}

    in_1994 = (shipped >= date(1994, 1, 1)) & (shipped < date(1995, 1, 1))
    names = ["l_extendedprice", "l_discount", "l_quantity"]
    flow = gs.Flow.from_table(url, columns=names, filter=in_1994)
    flow = flow.map_gpu(revenue)
    return list(duckdb.sql("select sum(revenue) from flow").fetchall())


def by_duckdb_alone(url: str) -> tuple[Rows, Rows]:
    duckdb.read_parquet(url).create_view("lineitem")
    charges = """(
        select *, l_extendedprice * (1 - l_discount) as discounted,
            discounted * (1 + l_tax) as charge
        from lineitem where l_shipdate <= date '1998-09-02'
    )"""
    revenue = """
        select sum(l_extendedprice * l_discount) from lineitem
        where l_shipdate >= date '1994-01-01' and l_shipdate < date '1995-01-01'
            and l_discount between 0.05 and 0.07 and l_quantity < 24
    """
    return duckdb.sql(SUMMARY.format(rows=charges)).fetchall(), duckdb.sql(revenue).fetchall()


def assert_equal(found: Rows, expected: Rows) -> None:
    """DuckDB's products are exact decimals, and ours are float64."""
    for ours, theirs in zip(found, expected, strict=True):
        for value, exact in zip(ours, theirs, strict=True):
            if isinstance(value, float):
                np.testing.assert_allclose(value, float(exact), rtol=1e-11)
            else:
                assert value == exact


with tempfile.TemporaryDirectory() as folder:
    url = f"{folder}/lineitem.parquet"
    duckdb.sql(LINEITEM).write_parquet(url)
    summary, change = pricing_summary(url), revenue_change(url)
    for found, expected in zip((summary, change), by_duckdb_alone(url), strict=True):
        assert_equal(found, expected)

for flag, status, quantity, _, _, charge, *_, count in summary:
    print(f"{flag} {status}: {count:,} lines, {quantity:,} items, charged {charge:,.2f}")
print(f"Without small discounts, 1994's revenue would be {change[0][0]:,.2f} higher")
