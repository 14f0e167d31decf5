"""Writes a distributed checkpoint, straight from its tensors."""

from __future__ import annotations

import dataclasses
import functools
import io
import pickle
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.distributed.checkpoint import StorageWriter, filesystem
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.storage import WriteResult

from gds_store.errors import AlreadyExists, Changed, NotFound, Unsupported
from gds_store.formats.saving.parts import Part, part_of, size_of, write
from gds_store.store.locations import Location

from ._folder import Folder

# A planner may make each tensor as it is asked for, and those of one file are held together.
_FILE_BYTES = 1 << 30
_FORMAT_VERSION = "1.0.0"
_DATA_FILE = re.compile(r"__\d+_\d+(\.[0-9a-f]{12})?\.distcp").fullmatch


class CheckpointWriter(StorageWriter):  # type: ignore[misc]
    """For `torch.distributed.checkpoint.save` and `async_save`, in PyTorch's own format.

    Each save has new files, and takes effect when its `.metadata` replaces the old one, durably.
    Only then are the old files deleted. So whichever rank is killed, one whole save is left.

    Args:
        url: The checkpoint's folder, as a path, a URL or a `(store, path)` pair.
    """

    def __init__(self, url: Location) -> None:
        self._folder = Folder(url)
        self._own_rank: int | None = None
        self._earlier: set[str] = set()

    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id:
            self._folder = Folder(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True

    def storage_meta(self) -> Any:
        return StorageMeta(checkpoint_id=self._folder.label, save_id=str(uuid.uuid4()))

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._own_rank = None if kwargs.get("use_collectives", True) else kwargs["rank"]

    def prepare_local_plan(self, plan: Any) -> Any:
        folder = self._folder
        for rank in () if self._own_rank is None else (None, self._own_rank):
            if folder.store.exists(path := folder.metadata_path(rank)):
                cause = "without collectives the ranks cannot replace a checkpoint all at once"
                raise AlreadyExists(cause, fix="Save to a new folder.", path=path)
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        self._earlier = self._data_files() if self._own_rank is None else set()
        return [
            dataclasses.replace(plan, storage_data=self._own_rank or rank)
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: Any, planner: Any) -> Any:
        # The token is no part of the plan, which a planner may keep for the next save.
        results, token = [], uuid.uuid4().hex[:12]
        for number, chunks in enumerate(_files(plan.items, planner)):
            name, offset = f"__{plan.storage_data}_{number}.{token}.distcp", 0
            write(self._folder.store, self._folder.path(name), [p for _, ps in chunks for p in ps])
            for item, parts in chunks:
                # The format has this class in its pickle.
                where = filesystem._StorageInfo(name, offset, size_of(parts))  # noqa: SLF001
                results.append(WriteResult(item.index, where.length, where))
                offset += where.length
            chunks.clear()
        (done := torch.futures.Future()).set_result(results)
        return done

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        folder, store = self._folder, self._folder.store
        metadata.storage_data = {r.index: r.storage_data for some in results for r in some}
        metadata.storage_meta = self.storage_meta()
        metadata.version = _FORMAT_VERSION
        names = {where.relative_path for where in metadata.storage_data.values()}
        if lost := names - self._data_files():
            cause = f"{min(lost)} is gone, or its rank sees another folder under this name"
            raise Changed(cause, fix="Let one save end before the next begins.", path=folder.label)
        store.write(folder.metadata_path(self._own_rank), pickle.dumps(metadata))
        for name in self._earlier - names:
            store.delete(folder.path(name))

    def _data_files(self) -> set[str]:
        with suppress(NotFound):
            return set(filter(_DATA_FILE, self._folder.store.names(self._folder.key, "__")))
        return set()


def _files(items: list[Any], planner: Any) -> Iterator[list[tuple[Any, list[Part]]]]:
    chunks, nbytes = [], 0
    for item in items:
        if isinstance(data := planner.resolve_data(item), io.BytesIO):
            parts = [part_of(data.getvalue())]
        elif data.layout != torch.strided or data.is_quantized:
            raise Unsupported(
                f"{item.index.fqn!r} is sparse or quantized; save it as a dense tensor"
            )
        else:
            head, tail = _frame(data.dtype, data.shape)
            parts = [head, part_of(data.view(torch.uint8) if data.itemsize == 1 else data), tail]
        chunks.append((item, parts))
        if (nbytes := nbytes + size_of(parts)) >= _FILE_BYTES:
            yield chunks
            chunks, nbytes = [], 0
    if chunks:
        yield chunks


@functools.lru_cache(maxsize=1024)
def _frame(dtype: torch.dtype, shape: torch.Size) -> tuple[Part, Part]:
    """What `torch.save` writes before and after such a tensor's bytes. They get no checksum."""

    class Around(io.BytesIO):
        gap = 0

        def seek(self, offset: int, whence: int = 0, /) -> int:
            self.gap = self.tell()
            return self.gap

    with torch.serialization.skip_data():  # The tensor's pages are never touched.
        torch.save(torch.empty(shape, dtype=dtype, device="cpu"), around := Around())
    return part_of(around.getvalue()[: around.gap]), part_of(around.getvalue()[around.gap :])
