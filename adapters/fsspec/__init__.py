"""The fsspec filesystem "gds": `gds:///path`, and `gds::` in front of any other fsspec URL."""

from ._filesystem import GdsFileSystem

__all__ = ["GdsFileSystem"]
