"""The files that a library's `save_pretrained` writes, with the tensors left where they are."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from gds_store.raw.pytorch import (
    Deferred,
    SavedPart,
    checked_metadata,
    part_of,
    safetensors_file,
    tensor_of,
)

from ._save_lazy import Evaluator, Lazy, is_view

# Where the libraries keep safetensors' `save_file`. One that is missed writes a temporary file.
_WRITERS = {
    safetensors.torch.__name__: "save_file",
    "transformers.modeling_utils": "safe_save_file",
    "peft.peft_model": "safe_save_file",
}
_WEIGHTS = (".safetensors", ".bin", ".flashpack")

_current: ContextVar[Capture | None] = ContextVar("capture", default=None)


class Capture:
    """What a library saves into a local folder, which must outlive the use of `files`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._evaluator = folder, Evaluator()
        self._taken: dict[Path, list[SavedPart]] = {}

    @contextmanager
    def taking_tensors(self) -> Iterator[None]:
        """A block in which this thread's safetensors files in the folder are only laid out."""
        for name, attribute in _WRITERS.items():
            save_file = getattr(sys.modules.get(name), attribute, None)
            if save_file and not hasattr(save_file, "is_diverted"):
                setattr(sys.modules[name], attribute, _diverted(save_file))
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def take(self, path: Path, tensors: Mapping[str, Any], metadata: object) -> None:
        # In this order each weight is gathered and converted once, however many tensors it gives.
        ordered = sorted(tensors.items(), key=lambda item: _place(item[1]))
        laid_out = [tensor_of(name, self._array(tensor)) for name, tensor in ordered]
        self._taken[path] = safetensors_file(laid_out, checked_metadata(metadata or {}))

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


def _diverted(save_file: Callable[..., None]) -> Callable[..., None]:
    """It stays in place, as another thread may be saving, and passes on all calls but ours."""

    @wraps(save_file)
    def diverted(tensors: Any, filename: Any, metadata: Any = None, **options: Any) -> None:
        if (capture := _current.get()) and Path(filename).is_relative_to(capture.folder):
            return capture.take(Path(filename), tensors, metadata)
        return save_file(tensors, filename, metadata, **options)

    vars(diverted)["is_diverted"] = True
    return diverted


@contextmanager
def overriding(instance: object, **methods: Callable[..., Any]) -> Iterator[None]:
    """A block in which one object has these methods in place of its class's."""
    with ExitStack() as stack:
        for name, method in methods.items():
            if name in (own := vars(instance)):
                stack.callback(own.__setitem__, name, own[name])
            else:
                stack.callback(own.pop, name)
            own[name] = method
        yield
