"""A Zarr 3 store over any `gds_store.Store`, which fills Zarr's GPU buffers directly."""

from ._store import GdsStore

__all__ = ["GdsStore"]
