"""The places where the libraries read weights, which lead to a store while a load is under way.

They are replaced when the first load begins, and put back when the last one ends. Meanwhile every
call that is not about a load's own files, on whichever thread, goes on to the library unchanged.
A reader that is not on this list meets a stand-in, and raises.
"""

from __future__ import annotations

import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import wraps
from types import ModuleType
from typing import Any

import safetensors
import torch
from transformers import PreTrainedModel, core_model_loading
from transformers.integrations import is_deepspeed_zero3_enabled

from gds_store import FormatError, StoreError, Unsupported
from gds_store.raw import RawFile
from gds_store.raw.clients import ReadAhead
from gds_store.raw.pytorch import Weights, fork_safe_lock

from ._sources import InPlace, Mirrored, Source
from ._weights import AHEAD_BYTES, OpenFile, Slice

_lock = fork_safe_lock()
_sources: list[Source] = []
# What puts back the hooks of transformers, and those that only stand-ins need.
_for_models, _for_files = ExitStack(), ExitStack()
_own: ContextVar[tuple[Source, ...]] = ContextVar("sources", default=())


@contextmanager
def serving(source: Source) -> Iterator[None]:
    """Within the block the libraries get this source's weights. A failed read is raised."""
    outer = _own.get()
    try:
        _own.set((source, *outer))
        with _lock:
            if not _sources:
                _hook_models()
            if isinstance(source, Mirrored) and not _has_mirrors():
                _hook_files()
            _sources.append(source)
        yield
    except Exception:
        if source.failure is None:
            raise
    finally:
        _own.set(outer)
        with _lock:
            if source in _sources:
                _sources.remove(source)
            if not _has_mirrors():
                _for_files.close()
            if not _sources:
                _for_models.close()
    if source.failure is not None:
        raise source.failure


def _has_mirrors() -> bool:
    return any(isinstance(source, Mirrored) for source in _sources)


def _source_of(paths: Sequence[Any]) -> Source | None:
    """A library may read on threads of its own, so a stand-in is served on any."""
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        return None
    mirrored = [source for source in tuple(_sources) if isinstance(source, Mirrored)]
    for source in (*_own.get(), *mirrored):
        if all(source.serves(os.fsdecode(path)) for path in paths):
            return source
    return None


def _replace(stack: ExitStack, owner: Any, name: str, hook: Callable[[Any], Any]) -> None:
    """If a release lacks the name, its loads go the slower way of `safe_open`."""
    if (original := vars(owner).get(name)) is None:
        return
    is_wrapped = isinstance(original, staticmethod | classmethod)
    ours = type(original)(hook(original.__func__)) if is_wrapped else hook(original)

    def put_back() -> None:
        if vars(owner).get(name) is ours:
            setattr(owner, name, original)

    stack.callback(put_back)
    setattr(owner, name, ours)


def _hook_models() -> None:
    _replace(_for_models, PreTrainedModel, "_load_pretrained_model", _loading)
    _replace(_for_models, core_model_loading, "spawn_materialize", _announcing)


def _hook_files() -> None:
    _replace(_for_files, torch, "load", _unpickling)
    original = safetensors.safe_open

    class SafeOpen:  # A class, as modules that are imported meanwhile may use it as a type.
        def __new__(cls, filename: Any, *arguments: Any, **options: Any) -> Any:
            if not isinstance(source := _source_of([filename]), Mirrored):
                return original(filename, *arguments, **options)
            with source.watch():
                (file,) = source.weights([os.fsdecode(filename)], False)
            return OpenFile(file, *arguments, **options)

    _for_files.callback(_rebind, "safe_open", SafeOpen, original)
    _rebind("safe_open", original, SafeOpen)


def _rebind(name: str, old: object, new: object) -> None:
    """In every module that has imported it by name."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # A lazy module stays asleep.
            if names.get(name) is old:
                names[name] = new


def _unpickling(original: Any) -> Any:
    @wraps(original)
    def load(f: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(source := _source_of([f]), Mirrored):
            return original(f, *arguments, **options)
        file = RawFile(source.handles([os.fsdecode(f)])[0], ahead=ReadAhead())
        try:
            return original(file, *arguments, **options | {"mmap": False})
        finally:
            if isinstance(file.failure, StoreError):
                source.failure = source.failure or file.failure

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
        _require_extra_files(source, given["model"], paths)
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
    weights, device = Weights(), source.device if source in _own.get() else None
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
