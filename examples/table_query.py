"""Compute on a partitioned Parquet table, on the GPU if there is one, and let DuckDB group it."""

import tempfile

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds

import gds_store as gs

number = np.arange(600_000)
sales = {
    "year": 2023 + number % 3,
    "city": np.array(["Lima", "Oslo"])[number % 2],
    "price": number % 100,
    "count": number % 5,
}

with tempfile.TemporaryDirectory() as url:  # or "s3://bucket/sales"
    by_year = {"partitioning": ["year"], "partitioning_flavor": "hive"}
    ds.write_dataset(pa.table(sales), url, format="parquet", **by_year)

    tables = gs.Flow.from_table(
        url, columns=["city", "price", "count"], filter=ds.field("year") > 2023
    )
    flow = tables.map_gpu(lambda t: {"city": t["city"], "revenue": t["price"] * t["count"]})
    totals = dict(duckdb.sql("select city, sum(revenue) from flow group by city").fetchall())

wanted = (sales["year"] > 2023) & (sales["city"] == "Oslo")
assert totals["Oslo"] == (sales["price"] * sales["count"])[wanted].sum()
print(f"Oslo's revenue is {totals['Oslo']:,}")
