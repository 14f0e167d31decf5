"""Parquet and Arrow IPC. Only `table` and `reading` can be imported without pyarrow."""
