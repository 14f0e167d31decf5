"""The names that the adapter for xarray needs of the formats of arrays."""

from gds_store.formats.arrays import cf, classic
from gds_store.formats.arrays.hdf5 import dataset as hdf5
from gds_store.formats.arrays.hdf5 import links as hdf5_links
from gds_store.formats.arrays.hdf5 import netcdf as hdf5_netcdf
from gds_store.formats.arrays.hdf5 import reader as hdf5_reader
from gds_store.formats.arrays.open import device_for
from gds_store.formats.arrays.zarr import open as zarr
from gds_store.formats.headers import detection, netcdf
from gds_store.formats.lazy import LazyArray, dask_array
from gds_store.formats.save.permissions import local_path
from gds_store.memory import devices
from gds_store.store.locations import naming
