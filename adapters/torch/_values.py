"""The values of a distributed checkpoint that are no tensors, such as its step."""

from __future__ import annotations

import io
import pickle
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner

from gds_store.raw.pytorch import read_value


def vetted(name: str, saved: bytes, planner: Any) -> io.BytesIO:
    """Bytes for `planner.load_bytes`, which unpickles whatever it is given.

    They are what the `weights_only` loader made of the value, saved again. A planner with a form
    of its own gets the file's bytes, if unpickling them would import nothing.
    """
    has_own_form = type(planner).load_bytes is not DefaultLoadPlanner.load_bytes
    if has_own_form and not saved.startswith(b"PK\x03\x04") and not _imports(saved):
        return io.BytesIO(saved)
    torch.save(read_value(name, saved), again := io.BytesIO())
    again.seek(0)
    return again


def _imports(saved: bytes) -> bool:
    """PyTorch's old format is several pickles in a row, which may refer to storages."""
    stream, asked = io.BytesIO(saved), []

    class Asking(pickle.Unpickler):
        def find_class(self, *name: object) -> NoReturn:
            asked.append(name)
            raise pickle.UnpicklingError

        persistent_load = find_class

    with suppress(Exception):  # The bytes end, or are no pickle.
        while True:
            Asking(stream, encoding="utf-8").load()
    return bool(asked)
