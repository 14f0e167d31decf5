"""The former place of `Ahead`."""

from gds_store.runtime.ahead import Ahead

__all__ = ["Ahead"]
