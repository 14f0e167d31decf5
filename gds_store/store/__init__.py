"""`Store`, its async twin and its files, and what their verbs do."""

from gds_store.store.store import Store

__all__ = ["Store"]
