"""Parquet and Arrow IPC. `read`, `derived`, and what those import at once need no pyarrow."""
