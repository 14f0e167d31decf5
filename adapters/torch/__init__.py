"""A dataset for PyTorch's `DataLoader`, over arrays that stay in their files."""

from ._dataset import ArrayDataset

__all__ = ["ArrayDataset"]
