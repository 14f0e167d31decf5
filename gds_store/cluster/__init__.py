"""A pool of accelerator nodes, on Dask."""
