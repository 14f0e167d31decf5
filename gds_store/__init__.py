"""Read and write any storage straight into GPU memory."""

from gds_store import layers, services
from gds_store.engine import Transfer
from gds_store.errors import (
    AlreadyExists,
    Changed,
    DeviceError,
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

__version__ = "0.1.0"

__all__ = [
    "AlreadyExists",
    "Changed",
    "DeviceError",
    "Entry",
    "FormatError",
    "GdsUnavailable",
    "InvalidPath",
    "IsADirectory",
    "Metadata",
    "NotADirectory",
    "NotFound",
    "OutOfRange",
    "PermissionDenied",
    "Store",
    "StoreError",
    "Transfer",
    "Unsupported",
    "layers",
    "services",
]
