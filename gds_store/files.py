"""The classes of what `Store.open` returns, for annotations."""

from gds_store.store.read_file import ReadFile
from gds_store.store.write_file import WriteFile

__all__ = ["ReadFile", "WriteFile"]
