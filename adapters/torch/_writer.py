"""The writer of distributed checkpoints, which writes straight from the tensors."""

from __future__ import annotations

import dataclasses
import functools
import io
import pickle
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch.distributed.checkpoint import DefaultSavePlanner, StorageWriter, filesystem
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.checkpoint.storage import WriteResult

from gds_store import AlreadyExists, Changed, Unsupported
from gds_store.raw import Array, Location
from gds_store.raw.pytorch import Replacement, and_finally, write_arrays

from ._folder import Folder

# A planner may make each tensor as it is asked for, and those of one file are held together.
_FILE_BYTES = 1 << 30
_FORMAT_VERSION = "1.0.0"
# How long an `async_save` waits for the thread of the one before, which may have failed to start.
_START_SECONDS = 10.0


class _Staged(NamedTuple):
    """The place of an `async_save` in the order of saves, until its own thread takes it."""

    replacement: Replacement
    caller: int
    taken: threading.Event


class CheckpointWriter(StorageWriter, BlockingAsyncStager):  # type: ignore[misc]
    """A writer for `torch.distributed.checkpoint.save` and `async_save`, in PyTorch's format.

    Each save has new files, and takes effect when its `.metadata` replaces the old one, durably.
    Only then are the old files deleted. So whichever rank is killed, one whole save is left.
    Of two saves that overlap the later stays, and the earlier may fail with `Changed`.

    Args:
        url: The checkpoint's folder, as a path, a URL or a `(store, path)` pair.
    """

    def __init__(self, url: Location) -> None:
        BlockingAsyncStager.__init__(self)
        self._folder = Folder(url)
        self._staged: _Staged | None = None
        # PyTorch makes all calls of one save on one thread.
        self._here = threading.local()

    def __getstate__(self) -> dict[str, Any]:
        if staged := self._staged:  # Another process will make that save.
            staged.taken.set()
        return vars(self) | {"_staged": None, "_here": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _here=threading.local())

    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id:
            self._folder = self._here.given = Folder(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True

    def stage(self, state_dict: Any, **options: Any) -> Any:
        """The save takes its place in the order now, however late its thread starts."""
        if earlier := self._staged:  # A thread could not tell which of two places is its own.
            earlier.taken.wait(_START_SECONDS)
        copied = super().stage(state_dict, **options)
        self._staged = _Staged(Replacement(self._folder), threading.get_ident(), threading.Event())
        return copied

    def storage_meta(self) -> Any:
        return _storage_meta(getattr(self._here, "given", self._folder))

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        here, staged = self._here, self._staged
        if staged and (staged.caller == threading.get_ident() or staged.taken.is_set()):
            staged = None
        usual = cast(Folder, staged.replacement.files) if staged else self._folder
        here.folder = folder = vars(here).pop("given", usual)
        here.own_rank = None if kwargs.get("use_collectives", True) else kwargs["rank"]
        here.replacement = (
            staged.replacement if staged and usual.label == folder.label else Replacement(folder)
        )
        if staged:
            staged.taken.set()

    def prepare_local_plan(self, plan: Any) -> Any:
        if self._here.own_rank is not None:
            self._require_new_folder()
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        if (own_rank := self._here.own_rank) is None:
            with self._ending_on_failure():
                self._here.replacement.begin()
        return [
            dataclasses.replace(plan, storage_data=own_rank or rank)
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: Any, planner: Any) -> Any:
        with self._ending_on_failure():
            results = self._write_files(plan, planner)
        (done := torch.futures.Future()).set_result(results)
        return done

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        folder, replacement = self._here.folder, self._here.replacement
        metadata.storage_data = {r.index: r.storage_data for some in results for r in some}
        metadata.storage_meta = _storage_meta(folder)
        metadata.version = _FORMAT_VERSION
        if self._here.own_rank is not None:
            self._require_new_folder()
            return self._publish(folder, metadata)
        replacement.written = {folder.path(w.relative_path) for w in metadata.storage_data.values()}

        def commit() -> None:
            if not metadata.storage_data:
                raise ValueError("the state dict is empty, so there is nothing to save")
            replacement.commit(lambda: self._publish(folder, metadata))

        return and_finally(commit, replacement.end)

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        replacement = self._here.replacement
        try:
            yield
        except BaseException:
            replacement.end()  # `finish` will not be called.
            raise

    def _require_new_folder(self) -> None:
        folder = self._here.folder
        for path in folder.metadata_path(None), folder.metadata_path(self._here.own_rank):
            if folder.stat(path):
                cause = "without collectives the ranks cannot replace a checkpoint all at once"
                raise AlreadyExists(cause, fix="Save to a new folder.", path=path)

    def _write_files(self, plan: Any, planner: Any) -> list[Any]:
        # The token is no part of the plan, which a planner may keep for the next save.
        folder, results, token = self._here.folder, [], uuid.uuid4().hex[:12]
        old = _old_files(folder, plan.storage_data)
        # The default planner gives the state's own tensors, so it costs nothing to hold them all.
        holds_all = all(
            getattr(type(planner), name, None) is getattr(DefaultSavePlanner, name)
            for name in ("resolve_data", "lookup_object", "transform_object")
        )
        files: dict[str, list[Array]] = {}
        for number, chunks in enumerate(_files(plan.items, planner)):
            name, offset = f"__{plan.storage_data}_{number}.{token}.distcp", 0
            files[folder.path(name)] = [part for _, parts in chunks for part in parts]
            for item, parts in chunks:
                # The format has this class in its pickle.
                where = filesystem._StorageInfo(name, offset, _nbytes(parts))  # noqa: SLF001
                results.append(WriteResult(item.index, where.length, where))
                offset += where.length
            chunks.clear()
            if not holds_all:
                write_arrays(folder.store, files, old)
                files.clear()
        write_arrays(folder.store, files, old)
        return results

    def _publish(self, folder: Folder, metadata: Any) -> None:
        names = {where.relative_path for where in metadata.storage_data.values()}
        if lost := names - set(folder.names()):
            cause = f"{min(lost)} is gone, or its rank sees another folder under this name"
            raise Changed(cause, fix="Give all ranks one shared folder.", path=folder.label)
        path = folder.metadata_path(self._here.own_rank)
        old = [] if folder.store.remote or folder.stat(path) else _old_files(folder, 0)
        write_arrays(folder.store, {path: [_array(pickle.dumps(metadata))]}, old)


def _storage_meta(folder: Folder) -> Any:
    return StorageMeta(checkpoint_id=folder.label, save_id=str(uuid.uuid4()))


def _old_files(folder: Folder, rank: int) -> list[str]:
    """Whose permissions new files take: of this rank and the first, so that not all look at all."""
    if folder.store.remote:
        return []
    starts = "__0_", "__0.", f"__{rank}_"
    old = [folder.path(n) for n in folder.names() if n.startswith(starts) and folder.is_data(n)]
    return [*folder.manifests, *old]


def _files(items: list[Any], planner: Any) -> Iterator[list[tuple[Any, list[Array]]]]:
    chunks, nbytes = [], 0
    for item in items:
        if isinstance(data := planner.resolve_data(item), io.BytesIO):
            parts = [_array(data.getvalue())]
        elif data.layout != torch.strided or data.is_quantized:
            raise Unsupported(
                f"{item.index.fqn!r} is sparse or quantized; save it as a dense tensor"
            )
        else:
            head, tail = _frame(data.dtype, data.shape)
            parts = [head, data.view(torch.uint8) if data.itemsize == 1 else data, tail]
        chunks.append((item, parts))
        if (nbytes := nbytes + _nbytes(parts)) >= _FILE_BYTES:
            yield chunks
            chunks, nbytes = [], 0
    if chunks:
        yield chunks


@functools.lru_cache(maxsize=1024)
def _frame(dtype: torch.dtype, shape: torch.Size) -> tuple[Array, Array]:
    """What `torch.save` writes before and after such a tensor's bytes. They get no checksum."""

    class Around(io.BytesIO):
        gap = 0

        def seek(self, offset: int, whence: int = 0, /) -> int:
            self.gap = self.tell()
            return self.gap

    with torch.serialization.skip_data():  # The tensor's pages are never touched.
        torch.save(torch.empty(shape, dtype=dtype, device="cpu"), around := Around())
    return _array(around.getvalue()[: around.gap]), _array(around.getvalue()[around.gap :])


def _array(data: bytes) -> Array:
    return np.frombuffer(data, np.uint8)


def _nbytes(arrays: list[Array]) -> int:
    return sum(array.nbytes for array in arrays)
