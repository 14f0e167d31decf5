"""The files of weights that vLLM expects, in the version that its config came from."""

from __future__ import annotations

import posixpath
from contextlib import ExitStack, closing, suppress

from gds_store import Changed, PermissionDenied, Store, open_tensors
from gds_store.raw.pytorch import Mirror, Tensors, origin_of

_INDEX = ".index.json"
# Mistral's folders hold two forms with different names, of which vLLM expects this one.
_MISTRAL = "consolidated.safetensors"
_CHOICES = [
    name + end
    for name in (_MISTRAL, "model.safetensors", "pytorch_model.bin")
    for end in ("", _INDEX)
]


def open_weights(store: Store, path: str, folder: str) -> Tensors:
    """The weights at `path`. If vLLM's `folder` came from `local_folder`, of that version alone."""
    if not (origin := origin_of(folder)):
        own = posixpath.join(path, _MISTRAL)
        with suppress(PermissionDenied):
            path = own if store.exists(own) or store.exists(own + _INDEX) else path
        return _open(store, path)
    with closing(Mirror((store, path), url=origin.url)) as mirror, ExitStack() as undo:
        if mirror.origin.version != origin.version:
            cause = "the model was replaced after vLLM read its config"
            raise Changed(cause, fix="Start vLLM again.", path=mirror.name)
        files = mirror.listing.files
        key = next((files[name].key for name in _CHOICES if name in files), path)
        tensors = undo.enter_context(_open(mirror.store, key))
        mirror.confirm({tensors.file, *(entry.file for entry in tensors.entries.values())})
        undo.pop_all()
    return tensors


def _open(store: Store, path: str) -> Tensors:
    """A model slices whole tensors itself, and copies each slice to its device."""
    return open_tensors((store, path), device="cpu", framework="torch")
