"""Layers: a service around a service. Give them to a store as `layers=[...]`."""

from gds_store.layers.cache import Cache
from gds_store.layers.layer import Call, Layer
from gds_store.layers.metrics import Metrics
from gds_store.layers.retry import Retry

__all__ = ["Cache", "Call", "Layer", "Metrics", "Retry"]
