"""The reader of distributed checkpoints, which reads by byte range."""

from __future__ import annotations

import dataclasses
import uuid
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, StorageReader
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType

from gds_store import Changed, NotFound, Unsupported, open_tensors
from gds_store.raw import Handle, Location, Operation, for_each, io_depth
from gds_store.raw.pytorch import SavedTensors, fill, read_into, torch_dtype

from ._folder import Folder
from ._values import vetted

_FILES_AT_ONCE = 32
_ATTEMPTS = 8


class CheckpointReader(StorageReader):  # type: ignore[misc]
    """A reader for `torch.distributed.checkpoint.load`. A rank reads just its own ranges.

    It takes what PyTorch's own writer or `CheckpointWriter` saved, on any number of ranks, and the
    safetensors of `HuggingFaceStorageWriter`. From
    `.metadata` it unpickles the checkpoint's own classes alone, and values that are no tensors pass
    PyTorch's `weights_only` loader. `torch.serialization.safe_globals` allows more in both.

    Args:
        url: The checkpoint's folder, as a path, a URL or a `(store, path)` pair.
    """

    def __init__(self, url: Location) -> None:
        self._folder = Folder(url)
        self._metadata: Any = None
        self._entries: dict[str, Any] | None = None  # of the safetensors form
        self._rank: int | None = None
        self._is_alone = False

    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id:
            self._folder = Folder(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        self._rank = kwargs.get("rank")
        self._folder.store.revalidate(self._folder.metadata_path(self._rank))
        try:
            metadata, self._entries = self._folder.read_metadata(self._rank), None
        except NotFound:
            if self._rank is not None or not self._folder.has_safetensors():
                raise
            metadata, self._entries = _of_safetensors(self._folder)
        metadata.storage_meta = getattr(metadata, "storage_meta", None) or StorageMeta()
        metadata.storage_meta.load_id = str(uuid.uuid4())
        return metadata

    def set_up_storage_reader(self, metadata: Any, *args: Any, **kwargs: Any) -> None:
        self._metadata, self._is_alone = metadata, False

    def prepare_local_plan(self, plan: Any) -> Any:
        return dataclasses.replace(plan, storage_data=self._metadata.storage_meta.save_id)

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise Changed("the ranks have found different saves", path=self._folder.label)
        self._is_alone = len(plans) == 1 and self._rank is None
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        for _ in range(_ATTEMPTS):
            try:
                self._read(plan, planner)
            except (NotFound, Changed):
                old, new = self._metadata, self.read_metadata(rank=self._rank)
                if new.storage_data == old.storage_data:
                    raise
                # Several ranks could not agree on the next save, and the plan must fit it.
                if not self._is_alone or _layout(new) != _layout(old):
                    break
                self._metadata = new
            else:
                (done := torch.futures.Future()).set_result(None)
                return done
        cause = "a save replaced it during the load, which has filled only a part of the state"
        raise Changed(cause, fix="Load it again.", operation="load", path=self._folder.label)

    def _read(self, plan: Any, planner: Any) -> None:
        if (entries := self._entries) is not None:
            _fill([(item, entries[item.storage_index.fqn]) for item in plan.items], planner)
            return
        by_file = defaultdict(list)
        for item in plan.items:
            chunk = self._metadata.storage_data[item.storage_index]
            if getattr(chunk, "transform_descriptors", None):
                raise Unsupported("the checkpoint is compressed, so it cannot be read in parts")
            by_file[self._folder.path(chunk.relative_path)].append((item, chunk))
        paths, chunks = list(by_file), SavedTensors()
        for first in range(0, len(paths), _FILES_AT_ONCE):
            some = {path: by_file[path] for path in paths[first : first + _FILES_AT_ONCE]}
            with ExitStack() as closing:
                _fill(self._open(some, chunks, closing), planner)

    def _open(self, wanted: dict[str, Any], chunks: SavedTensors, closing: ExitStack) -> list[Any]:
        """Each item with its entry, or with its bytes if it is no tensor."""
        found: dict[str, list[Any]] = {}

        def open_file(path: str) -> None:
            spans = [(at.offset, at.length, _tensors_name(item)) for item, at in wanted[path]]
            with Operation("load", path):
                # PyTorch's own writer uses its names again.
                file = closing.enter_context(Handle(self._folder.store, path, fresh=True))
                found[path] = chunks.find(file, spans)

        for_each(open_file, wanted, min(len(wanted), io_depth()))
        return [
            (item, source)
            for path in wanted
            for (item, _), source in zip(wanted[path], found[path], strict=True)
        ]


def _tensors_name(item: Any) -> str | None:
    return None if item.type == LoadItemType.BYTE_IO else str(item.storage_index.fqn)


def _of_safetensors(folder: Folder) -> tuple[Any, dict[str, Any]]:
    """The metadata and the entries. To the planner each tensor is one chunk, wherever it lies."""
    with open_tensors((folder.store, folder.key), device="cpu") as tensors:
        entries, files = tensors.entries, tensors.files
    described = {}
    for name, entry in entries.items():
        size = torch.Size(entry.stored.shape)
        chunk = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
        described[name] = TensorStorageMetadata(TensorProperties(torch_dtype(entry)), size, [chunk])
    versions = {file.path: (file.size, file.version) for file in files}
    # Each machine may have a local copy of its own, with another time.
    shared = sorted((p, v if folder.store.remote else v[0]) for p, v in versions.items())
    save = StorageMeta(save_id=str(uuid.uuid5(uuid.NAMESPACE_URL, repr(shared))))
    return Metadata(described, storage_data=versions, storage_meta=save), entries


def _layout(metadata: Any) -> tuple[Any, Any]:
    return metadata.state_dict_metadata, metadata.planner_data


def _fill(found: list[Any], planner: Any) -> None:
    # Another planner may hand out one buffer again and again, or a new one for each item.
    in_place = all(
        getattr(type(planner), name, None) is getattr(DefaultLoadPlanner, name)
        for name in ("resolve_tensor", "transform_tensor")
    )
    values = [
        (item, vetted(item.dest_index.fqn, source, planner))
        for item, source in found
        if isinstance(source, bytes)
    ]
    tensors = [(item, source) for item, source in found if not isinstance(source, bytes)]
    for batch in [tensors] if in_place else ([pair] for pair in tensors):
        targets, reads = [planner.resolve_tensor(item).detach() for item, _ in batch], []
        for (item, entry), target in zip(batch, targets, strict=True):
            spans = zip(item.storage_offsets, item.lengths, strict=True)
            index = tuple(slice(start, start + length) for start, length in spans)
            is_whole = tuple(item.lengths) == entry.stored.shape and not any(item.storage_offsets)
            try:
                reads.append(read_into(entry, ... if is_whole else index, target, True))
            except (ValueError, IndexError) as error:
                raise ValueError(f"{item.dest_index.fqn!r}: {error}") from None
        fill(reads)
        for (item, _), target in zip(batch, targets, strict=True):
            planner.commit_tensor(item, target)
    for item, value in values:
        planner.load_bytes(item, value)
