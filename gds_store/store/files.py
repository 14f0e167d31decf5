"""Opens a file in any mode."""

from __future__ import annotations

from gds_store.errors import Operation
from gds_store.paths import StrPath
from gds_store.store.base import StoreBase
from gds_store.store.read_file import ReadFile
from gds_store.store.write_file import WriteFile


def open_file(store: StoreBase, path: StrPath, mode: str) -> ReadFile | WriteFile:
    if mode not in ("rb", "wb", "xb", "ab"):
        raise ValueError(f'mode must be "rb", "wb", "xb" or "ab", not {mode!r}')
    with Operation("open", path):
        return ReadFile(store, path) if mode == "rb" else WriteFile(store, path, mode)
