"""The places where the libraries read weights, which lead to a store for our own folders.

They are replaced when they are first needed, and stay. Every call that is about another file, on
whichever thread, goes on to the library unchanged.
A reader that is not on this list meets a stand-in, and raises.
"""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any

import safetensors
import torch
from transformers import PreTrainedModel, core_model_loading
from transformers.integrations import is_deepspeed_zero3_enabled

from gds_store import FormatError, StoreError, Unsupported
from gds_store.raw import RawFile
from gds_store.raw.clients import ReadAhead
from gds_store.raw.pytorch import Mirror, Weights, fork_safe_lock

from ._base_config import remember_folders
from ._rebind import rebind
from ._sources import InPlace, Mirrored, Source
from ._weights import AHEAD_BYTES, OpenFile, Slice

_lock = fork_safe_lock()
# The mirrors of the loads under way, and by their folders those that `local_folder` gave.
_loading_from: list[Mirrored] = []
_kept: dict[Path, Mirror] = {}
_own: ContextVar[tuple[Source, ...]] = ContextVar("sources", default=())
_safe_open = safetensors.safe_open


@contextmanager
def serving(source: Source) -> Iterator[None]:
    """Within the block the libraries get this source's weights. A failed read is raised."""
    with ExitStack() as undo, source.raising():
        undo.callback(_own.reset, _own.set((source, *_own.get())))
        _hook(files=isinstance(source, Mirrored))
        if isinstance(source, Mirrored):
            _loading_from.append(source)
            undo.callback(_loading_from.remove, source)
        yield


def keep_serving(mirror: Mirror) -> None:
    """From now on the libraries get this mirror's weights."""
    _hook(files=True)
    for earlier in tuple(_kept.values()):
        earlier.close()  # Otherwise the heads of every version's files would add up.
    _kept[mirror.folder] = mirror


def _source_of(paths: Sequence[Any]) -> Source | None:
    """A library may read on threads of its own, so a stand-in is served on any."""
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        return None
    own, kept = _own.get(), map(Mirrored, tuple(_kept.values()))
    # A local folder that is read in place comes last, as it may be one of `local_folder`'s.
    mirrored = [source for source in own if isinstance(source, Mirrored)]
    for source in (*mirrored, *kept, *_loading_from, *own):
        if all(source.serves(os.fsdecode(path)) for path in paths):
            return source
    return None


def _hook(*, files: bool) -> None:
    """Only stand-ins need the hooks for `files`."""
    with _lock:
        _replace(PreTrainedModel, "_load_pretrained_model", _loading)
        _replace(core_model_loading, "spawn_materialize", _announcing)
        if files:
            _replace(torch, "load", _unpickling)
            if safetensors.safe_open is not SafeOpen:
                rebind("safe_open", _safe_open, SafeOpen)


def _replace(owner: Any, name: str, hook: Callable[[Any], Any]) -> None:
    """If a release lacks the name, its loads go the slower way of `safe_open`."""
    original = vars(owner).get(name)
    function = getattr(original, "__func__", original)
    if function is not None and not hasattr(function, "is_gds_store_hook"):
        (ours := hook(function)).is_gds_store_hook = True
        setattr(owner, name, ours if function is original else type(original)(ours))


class _OfOpenFiles(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, (_safe_open, OpenFile))


class SafeOpen(metaclass=_OfOpenFiles):
    """`safetensors.safe_open`. It is a class, as programs use that one as a type."""

    def __new__(cls, filename: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(source := _source_of([filename]), Mirrored):
            return _safe_open(filename, *arguments, **options)
        with source.watch():
            (file,) = source.weights([os.fsdecode(filename)], False)
        return OpenFile(file, *arguments, **options)


def _unpickling(original: Any) -> Any:
    @wraps(original)
    def load(f: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(source := _source_of([f]), Mirrored):
            return original(f, *arguments, **options)
        file = RawFile(source.handles([os.fsdecode(f)])[0], ahead=ReadAhead())
        try:
            return original(file, *arguments, **options | {"mmap": False})
        finally:
            if isinstance(file.failure, StoreError):  # PyTorch would blame the file.
                with source.watch():
                    raise file.failure

    load.__module__ = "torch"  # Pickle then finds it, and the original in torch.serialization.
    return load


def _loading(original: Any) -> Any:
    """transformers has chosen its files. It gets their tensors as slices, whatever the format."""
    signature = inspect.signature(original)

    @wraps(original)
    def load(*arguments: Any, **options: Any) -> Any:
        call = signature.bind(*arguments, **options)
        given = call.arguments
        paths, config = given.get("checkpoint_files") or (), given.get("load_config")
        if given.get("state_dict") is not None or not (source := _source_of(paths)):
            return original(*arguments, **options)
        _require_extra_files(source, model := given["model"], paths)
        if isinstance(source, Mirrored):  # PEFT saves this name as an adapter's base model.
            names = {str(mirror.folder): mirror.name for mirror in source.mirrors}
            model.name_or_path = names.get(str(model.name_or_path), model.name_or_path)
            remember_folders(model, {name: folder for folder, name in names.items()})
        if "disk" in (getattr(config, "device_map", None) or {}).values():
            if isinstance(source, InPlace):
                return original(*arguments, **options)
            # Otherwise it would come back to the files at each forward pass.
            given["checkpoint_files"] = None
        elif is_deepspeed_zero3_enabled():  # That takes whole tensors.
            return original(*arguments, **options)
        if (slices := _slices(source, paths, not getattr(config, "disable_mmap", False))) is None:
            return original(*arguments, **options)
        given["state_dict"] = slices
        with source.raising():
            return original(*call.args, **call.kwargs)

    return load


def _slices(source: Source, paths: Sequence[Any], may_map: bool) -> dict[str, Slice] | None:
    """None leaves them to `torch.load`, if they are pickles with more in them than tensors."""
    are_pickles = not os.fsdecode(paths[0]).endswith(".safetensors")
    try:
        files = source.weights([*map(os.fsdecode, paths)], may_map)
    except (FormatError, Unsupported, TypeError):
        if are_pickles:
            return None
        raise
    if are_pickles and any(file.tensors.metadata for file in files):
        return None
    weights, device = Weights(), own[0].device if (own := _own.get()) else None
    return {name: Slice(file, name, weights, device) for file in files for name in file.tensors}


def _announcing(original: Any) -> Any:
    """transformers names all the tensors that it wants, before it waits for the first."""
    signature = inspect.signature(original)

    @wraps(original)
    def spawn(thread_pool: Any, tensor: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(tensor, Slice):
            given = signature.bind(thread_pool, tensor, *arguments, **options).arguments
            if given.get("sharding_op") is None:
                device, dtype = tensor.device or given.get("device"), given.get("dtype")
                # It has no threads where it quantizes or offloads, and the whole may not fit.
                ahead_bytes = AHEAD_BYTES if thread_pool is None else math.inf
                return tensor.file.announce(tensor.weights, tensor.name, device, dtype, ahead_bytes)
        return original(thread_pool, tensor, *arguments, **options)

    return spawn


def _require_extra_files(source: Source, model: Any, paths: Sequence[Any]) -> None:
    """transformers takes such a file if it sees one, and otherwise starts those weights anew."""
    if isinstance(source, Mirrored) and not source.mirror.listing.is_complete:
        for name in getattr(type(model.config), "extra_files", ()):
            if name not in map(os.path.basename, paths):
                cause = f"the model may have weights in {name}, and the store cannot list"
                raise Unsupported(cause, path=source.mirror.name)
