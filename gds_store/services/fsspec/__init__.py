"""Every fsspec filesystem, as a service."""
