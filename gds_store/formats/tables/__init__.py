"""Parquet and Arrow IPC. `read`, `table`, `column`, `derived` and `tags` import without pyarrow."""
