"""xarray's engine "gds": Zarr, NetCDF and HDF5 from any store, with variables on a GPU.

xarray's own stores give the metadata, and xarray decides how to decode. We move the variables.
"""

from gds_store.raw import need

need("xarray", 'the engine "gds"', "xarray")

from ._datasets import open_groups

__all__ = ["open_groups"]
