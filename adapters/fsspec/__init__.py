"""The fsspec adapter."""
