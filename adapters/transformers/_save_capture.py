"""The files that a library's `save_pretrained` writes, with the tensors left where they are."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from gds_store import save
from gds_store.raw.pytorch import (
    Deferred,
    SavedPart,
    checked_metadata,
    fork_safe_lock,
    part_of,
    safetensors_file,
    tensor_of,
)

from ._save_lazy import Evaluator, Lazy, is_view

_WEIGHTS = (".safetensors", ".bin", ".flashpack")

_current: ContextVar[Capture | None] = ContextVar("capture", default=None)
_lock = fork_safe_lock()
# The captures that are taking tensors, and what puts back the libraries' functions after the last.
_takers: list[Capture] = []
_hooks = ExitStack()


class Capture:
    """What a library saves into a local folder, which must outlive the use of `files`.

    Args:
        may_defer: The code that saves is known to touch neither its files nor its tensors again.
            Otherwise each file is written into the folder when that code asks for it.
    """

    def __init__(self, folder: Path, *, may_defer: bool) -> None:
        self.folder, self._may_defer, self._evaluator = folder, may_defer, Evaluator()
        self._taken: dict[Path, list[SavedPart]] = {}

    @contextmanager
    def taking_tensors(self) -> Iterator[None]:
        """A block in which this thread's safetensors files in the folder come to `take`."""
        with _lock:
            if not _takers:
                _hook()
            _takers.append(self)
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            with _lock:
                _takers.remove(self)
                if not _takers:
                    _hooks.close()

    def take(self, path: Path, tensors: Mapping[str, Any], metadata: object) -> None:
        # In this order each weight is gathered and converted once, however many tensors it gives.
        ordered = sorted(tensors.items(), key=lambda item: _place(item[1]))
        arrays = {name: self._array(tensor) for name, tensor in ordered}
        checked = checked_metadata(metadata or {})
        if self._may_defer or not arrays:
            self._taken[path] = safetensors_file([*starmap(tensor_of, arrays.items())], checked)
        else:
            save(path, arrays, metadata=checked)
            self._evaluator = Evaluator()

    def files(self) -> tuple[dict[str, bytes], dict[str, list[SavedPart]]]:
        """The small files, and the files of weights, by their names in the folder."""
        texts, weights = {}, dict(self._taken)
        for path in sorted(filter(Path.is_file, self.folder.rglob("*"))):
            if path.suffix in _WEIGHTS and path.stat().st_size:
                weights[path] = [part_of(np.memmap(path, mode="r"))]
            else:
                texts[self._name(path)] = path.read_bytes()
        return texts, {self._name(path): parts for path, parts in weights.items()}

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _array(self, tensor: Any) -> Any:
        if not isinstance(tensor, Lazy):
            return tensor
        if is_view(tensor):
            return self._made(tensor)[0]
        return Deferred(tensor.dtype, tuple(tensor.shape), partial(self._made, tensor))

    def _made(self, tensor: Lazy) -> list[Any]:
        with torch.no_grad():
            return [self._evaluator.value(tensor, any_strides=True)]


def _place(tensor: Any) -> tuple[int, int]:
    return tensor.step.place if isinstance(tensor, Lazy) else (-1, -1)


def _hook() -> None:
    """All calls but those of a capture go on unchanged, as another thread may be saving."""
    for module, name, hook in [
        (safetensors.torch, "save_file", _diverted),
        (sys.modules.get("transformers.modeling_utils"), "safe_save_file", _diverted),
        (sys.modules.get("peft.peft_model"), "safe_save_file", _diverted),
        (safetensors.torch, "_flatten_as_ptr", _evaluating),
        (safetensors.torch, "_flatten", _evaluating),  # Its name in older releases.
    ]:
        if original := getattr(module, name, None):
            _hooks.enter_context(_replacing(module, name, hook(original)))


def _diverted(save_file: Callable[..., None]) -> Callable[..., None]:
    @wraps(save_file)
    def diverted(tensors: Any, filename: Any, metadata: Any = None, **options: Any) -> None:
        if (capture := _current.get()) and Path(filename).is_relative_to(capture.folder):
            return capture.take(Path(filename), tensors, metadata)
        return save_file(tensors, filename, metadata, **options)

    return diverted


def _evaluating(flatten: Callable[..., Any]) -> Callable[..., Any]:
    """For `save_file` under any other name. It reads at `data_ptr`, where a `Lazy` has nothing."""

    @wraps(flatten)
    def evaluating(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if _current.get() and isinstance(tensors, dict):
            value = Evaluator().value
            tensors = {n: value(t).cpu() if isinstance(t, Lazy) else t for n, t in tensors.items()}
        return flatten(tensors, *args, **kwargs)

    return evaluating


@contextmanager
def overriding(instance: object, **methods: Callable[..., Any]) -> Iterator[None]:
    """A block in which this thread finds these methods in place of those that an object has."""
    thread = threading.get_ident()

    def chosen(ours: Any, theirs: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (ours if threading.get_ident() == thread else theirs)(*args, **kwargs)

    with ExitStack() as stack:
        for name, ours in methods.items():
            if theirs := getattr(instance, name, None):
                stack.enter_context(_replacing(instance, name, partial(chosen, ours, theirs)))
        yield


@contextmanager
def _replacing(owner: object, name: str, value: object) -> Iterator[None]:
    own = vars(owner)
    before, own[name] = own.get(name), value
    try:
        yield
    finally:
        if before is None:
            del own[name]
        else:
            own[name] = before
