"""File objects: the `io` interface, and on top of it arrays and device memory."""

from __future__ import annotations

from gds_store.engine import Engine
from gds_store.errors import Operation
from gds_store.files.reading import ReadFile
from gds_store.files.writing import WriteFile
from gds_store.paths import StrPath

__all__ = ["ReadFile", "WriteFile", "open_file"]


def open_file(engine: Engine, path: StrPath, mode: str) -> ReadFile | WriteFile:
    if mode not in ("rb", "wb", "xb", "ab"):
        raise ValueError(f'mode must be "rb", "wb", "xb" or "ab", not {mode!r}')
    with Operation("open", path):
        return ReadFile(engine, path) if mode == "rb" else WriteFile(engine, path, mode)
