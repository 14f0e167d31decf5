"""Read and write any storage straight into GPU memory."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from gds_store import layers, services
from gds_store.errors import (
    AlreadyExists,
    Changed,
    DeviceError,
    FlowError,
    FormatError,
    GdsUnavailable,
    InvalidPath,
    IsADirectory,
    NotADirectory,
    NotFound,
    OutOfRange,
    PermissionDenied,
    StoreError,
    Unsupported,
)
from gds_store.services.contract import Entry, Metadata
from gds_store.store import Store
from gds_store.store.engine import Transfer

if TYPE_CHECKING:
    from gds_store.cache.arrays.tensor_cache import TensorCache
    from gds_store.cluster.pool import AcceleratorPool
    from gds_store.flow import batching, schedule
    from gds_store.flow.flow import Flow
    from gds_store.flow.kernel import Kernel
    from gds_store.formats.arrays.open import open_array
    from gds_store.formats.save import save
    from gds_store.formats.tables.read import read_table
    from gds_store.formats.tensors import open_tensors
    from gds_store.formats.tensors.load import load

__version__ = "0.3.0"

__all__ = [
    "AcceleratorPool",
    "AlreadyExists",
    "Changed",
    "DeviceError",
    "Entry",
    "Flow",
    "FlowError",
    "FormatError",
    "GdsUnavailable",
    "InvalidPath",
    "IsADirectory",
    "Kernel",
    "Metadata",
    "NotADirectory",
    "NotFound",
    "OutOfRange",
    "PermissionDenied",
    "Store",
    "StoreError",
    "TensorCache",
    "Transfer",
    "Unsupported",
    "batching",
    "layers",
    "load",
    "open_array",
    "open_tensors",
    "read_table",
    "save",
    "schedule",
    "services",
]

# Imported when first used, so that a program pays only for what it needs.
_LATE = {
    "AcceleratorPool": "cluster.pool",
    "Flow": "flow.flow",
    "Kernel": "flow.kernel",
    "TensorCache": "cache.arrays.tensor_cache",
    "batching": "flow.batching",
    "load": "formats.tensors.load",
    "open_array": "formats.arrays.open",
    "open_tensors": "formats.tensors",
    "read_table": "formats.tables.read",
    "save": "formats.save",
    "schedule": "flow.schedule",
}

if not TYPE_CHECKING:  # A type checker would take every misspelt name for one of these.

    def __getattr__(name: str) -> object:
        if name not in _LATE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _import_module(f"{__name__}.{_LATE[name]}")
        globals()[name] = getattr(module, name, module)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
