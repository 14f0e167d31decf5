"""The classes of `Store.aio` and its files, for annotations."""

from gds_store.store.aio import AsyncReadFile, AsyncStore, AsyncWriteFile

__all__ = ["AsyncReadFile", "AsyncStore", "AsyncWriteFile"]
