"""PyTorch's modules, distributed checkpoints and data loaders, on any store."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from gds_store.raw import need as _need

_need("torch", "gds_store.adapters.torch", "torch")

from gds_store.raw.pytorch import load_model

from ._dataset import ArrayDataset
from ._flows import FlowDataset

if TYPE_CHECKING:
    from ._reader import CheckpointReader
    from ._writer import CheckpointWriter

__all__ = ["ArrayDataset", "CheckpointReader", "CheckpointWriter", "FlowDataset", "load_model"]

# torch.distributed.checkpoint takes a second to import.
_LATE = {"CheckpointReader": "._reader", "CheckpointWriter": "._writer"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LATE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_import_module(_LATE[name], __name__), name)
