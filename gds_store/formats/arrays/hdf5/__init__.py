"""Datasets of HDF5 and NetCDF-4 files."""
