"""Writes a distributed checkpoint, straight from its tensors."""

from __future__ import annotations

import dataclasses
import functools
import io
import pickle
import threading
import uuid
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch.distributed.checkpoint import StorageWriter, filesystem
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.checkpoint.storage import WriteResult

from gds_store.errors import AlreadyExists, Changed, Unsupported
from gds_store.formats.saving.parts import Part, part_of, size_of, write
from gds_store.formats.saving.permissions import Permissions, strictest
from gds_store.formats.saving.replacement import Replacement
from gds_store.store.locations import Location
from gds_store.workers import and_finally

from ._folder import Folder

# A planner may make each tensor as it is asked for, and those of one file are held together.
_FILE_BYTES = 1 << 30
_FORMAT_VERSION = "1.0.0"


class CheckpointWriter(StorageWriter, BlockingAsyncStager):  # type: ignore[misc]
    """For `torch.distributed.checkpoint.save` and `async_save`, in PyTorch's own format.

    Each save has new files, and takes effect when its `.metadata` replaces the old one, durably.
    Only then are the old files deleted. So whichever rank is killed, one whole save is left.
    Of two saves that overlap the later stays, and the earlier may fail with `Changed`.

    Args:
        url: The checkpoint's folder, as a path, a URL or a `(store, path)` pair.
    """

    def __init__(self, url: Location) -> None:
        BlockingAsyncStager.__init__(self)
        self._folder = Folder(url)
        self._own_rank: int | None = None
        # By the thread that called `async_save`, and by the one that coordinates the save.
        self._staged: dict[int, Replacement] = {}
        self._begun: dict[int, Replacement] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_staged": {}, "_begun": {}}

    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id:
            self._folder = Folder(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True

    def stage(self, state_dict: Any, **options: Any) -> Any:
        """The save takes its place in the order now, however late its thread starts."""
        self._staged = {threading.get_ident(): Replacement(self._folder)}
        return super().stage(state_dict, **options)

    def storage_meta(self) -> Any:
        return StorageMeta(checkpoint_id=self._folder.label, save_id=str(uuid.uuid4()))

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._own_rank = None if kwargs.get("use_collectives", True) else kwargs["rank"]

    def prepare_local_plan(self, plan: Any) -> Any:
        if self._own_rank is not None:
            self._require_new_folder()
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        if self._own_rank is None:
            self._begin()
        return [
            dataclasses.replace(plan, storage_data=self._own_rank or rank)
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            results = self._write_files(plan, planner)
        except BaseException:
            if replacement := self._begun.pop(threading.get_ident(), None):
                replacement.end()  # `finish` will not be called.
            raise
        (done := torch.futures.Future()).set_result(results)
        return done

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        metadata.storage_data = {r.index: r.storage_data for some in results for r in some}
        metadata.storage_meta = self.storage_meta()
        metadata.version = _FORMAT_VERSION
        if self._own_rank is not None:
            self._require_new_folder()
            return self._publish(self._folder, metadata)
        begun = self._begun.pop(threading.get_ident(), None) or self._begun.popitem()[1]
        folder = cast(Folder, begun.files)
        begun.written = {folder.path(w.relative_path) for w in metadata.storage_data.values()}

        def commit() -> None:
            if not metadata.storage_data:
                raise ValueError("the state dict is empty, so there is nothing to save")
            begun.commit(lambda: self._publish(folder, metadata))

        return and_finally(commit, begun.end)

    def _begin(self) -> None:
        here, label = threading.get_ident(), self._folder.label
        staged = self._staged.popitem()[1] if self._staged.keys() - {here} else None
        is_mine = staged and cast(Folder, staged.files).label == label
        self._begun[here] = begun = staged if staged and is_mine else Replacement(self._folder)
        try:
            begun.begin()
        except BaseException:
            self._begun.pop(here).end()
            raise

    def _require_new_folder(self) -> None:
        folder = self._folder
        for path in folder.metadata_path(None), folder.metadata_path(self._own_rank):
            if folder.stat(path):
                cause = "without collectives the ranks cannot replace a checkpoint all at once"
                raise AlreadyExists(cause, fix="Save to a new folder.", path=path)

    def _write_files(self, plan: Any, planner: Any) -> list[Any]:
        # The token is no part of the plan, which a planner may keep for the next save.
        folder, results, token = self._folder, [], uuid.uuid4().hex[:12]
        permissions = _permissions(folder, plan.storage_data)
        for number, chunks in enumerate(_files(plan.items, planner)):
            name, offset = f"__{plan.storage_data}_{number}.{token}.distcp", 0
            write(folder.store, folder.path(name), [p for _, ps in chunks for p in ps], permissions)
            for item, parts in chunks:
                # The format has this class in its pickle.
                where = filesystem._StorageInfo(name, offset, size_of(parts))  # noqa: SLF001
                results.append(WriteResult(item.index, where.length, where))
                offset += where.length
            chunks.clear()
        return results

    def _publish(self, folder: Folder, metadata: Any) -> None:
        names = {where.relative_path for where in metadata.storage_data.values()}
        if lost := names - set(folder.names()):
            cause = f"{min(lost)} is gone, or its rank sees another folder under this name"
            raise Changed(cause, fix="Give all ranks one shared folder.", path=folder.label)
        path = folder.metadata_path(self._own_rank)
        permissions = None if folder.stat(path) else _permissions(folder, 0)
        write(folder.store, path, [part_of(pickle.dumps(metadata))], permissions)


def _permissions(folder: Folder, rank: int) -> Permissions | None:
    """Of `.metadata` and of the files of this rank and the first, so that not all look at all."""
    if folder.store.remote:
        return None
    starts = "__0_", "__0.", f"__{rank}_"
    old = [folder.path(n) for n in folder.names() if n.startswith(starts) and folder.is_data(n)]
    return strictest(folder.store, [*folder.manifests, *old])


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
