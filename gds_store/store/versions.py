"""Former names, until their last callers use `Handle` and `Store.revalidate`."""

from gds_store.store.base import StoreBase
from gds_store.store.handle import Handle

OpenVersion = Handle
distrust_caches = StoreBase.revalidate
