"""Zarr 2 and 3. Zarr parses the metadata, and decodes what we have not proved."""
