"""The files of a model's folder, and the version of each."""

from __future__ import annotations

import json
import os
import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeAlias

from gds_store.errors import (
    Changed,
    InvalidPath,
    IsADirectory,
    NotADirectory,
    NotFound,
    Operation,
    PermissionDenied,
    Unsupported,
)
from gds_store.formats.arrays.model_files import find
from gds_store.formats.headers.safetensors import INDEX_SUFFIX
from gds_store.formats.save.pending import pending_files
from gds_store.paths import to_key
from gds_store.runtime.workers import for_each
from gds_store.services.metadata import Entry, Version
from gds_store.store import Store
from gds_store.store.together import together

MAX_FILES = 10_000
AT_ONCE = 64
CONFIG, ADAPTER = "config.json", "adapter_config.json"
SAFETENSORS, PYTORCH = "model.safetensors", "pytorch_model.bin"
NAME_THE_WEIGHTS = "Name the file of weights in the URL, which leaves the subfolders out."

_NAME_BYTES, _PATH_BYTES = 255, 1024
_names_weights = re.compile(r"\.(safetensors|bin|pth?|json)$").search
# What trainers and tools leave beside a model. It is large, or changes while the model does not.
_is_litter = re.compile(
    r"(^|/)(\.|(checkpoint-\d+|global_step\d+|runs|logs|wandb|__pycache__)/)"
    r"|\.(log|jsonl|saving|committing)$|\.tfevents\."
).search
# Where nothing can be listed, these are asked for by name.
_USUAL = (
    *(CONFIG, "generation_config.json", ADAPTER, "adapter_model.safetensors", "adapter_model.bin"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "normalizer.json", "tekken.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model"),
    *("chat_template.jinja", "chat_template.json", "processor_config.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json", "scheduler_config.json"),
)
_USUAL_WEIGHTS = (
    *(SAFETENSORS, PYTORCH),
    *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
)


class Listed(NamedTuple):
    """A file's path in its store, and the version that was seen there."""

    key: str
    version: Version


Files: TypeAlias = dict[str, Listed]


class Listing(NamedTuple):
    """A model's files, by the names under which its library looks for them.

    Attributes:
        is_complete: False where the store cannot list, and the usual names were tried.
        names_weights: The URL named a file of weights, which has the usual name here.
    """

    files: Files
    is_complete: bool
    names_weights: bool = False


def list_model(store: Store, path: str, subfolder: str, variant: str | None) -> Listing:
    """What lies in a folder and below it; with `subfolder`, below that one alone.

    The path may also be anything else that `load` takes for a model.
    """
    key = to_key(path)
    if not _names_weights(key):
        with suppress(NotFound, NotADirectory):
            listing = _list(store, key, subfolder, variant, descend=True)
            is_hub_cache = any(name.startswith("snapshots/") for name in listing.files)
            if listing.files and (CONFIG in listing.files or not is_hub_cache):
                return listing
    with find(store, path, lasting=False) as file:
        folder, name = posixpath.split(found := to_key(file.path))
    is_named = found.removesuffix(INDEX_SUFFIX) == key.removesuffix(INDEX_SUFFIX)
    more = [name] if is_named else []
    try:
        listing = _list(store, folder, subfolder, variant, descend=not is_named, more=more)
    except NotFound:  # A mirror of the Hub may serve files, and no listings.
        listing = Listing(_probe(store, folder, subfolder, variant, more), False)
    return _as_the_only_weights(listing, name, found) if is_named else listing


def _list(
    store: Store,
    folder: str,
    subfolder: str,
    variant: str | None,
    *,
    descend: bool,
    more: Iterable[str] = (),
) -> Listing:
    try:
        return Listing(_walk(store, folder, subfolder, descend), True)
    except _TooManyError:
        raise
    except (Unsupported, PermissionDenied):
        if not store.remote:
            raise
        return Listing(_probe(store, folder, subfolder, variant, more), False)


class _TooManyError(Unsupported):
    """The folder is no model's alone."""


def _walk(store: Store, folder: str, subfolder: str, descend: bool) -> Files:
    start = folder and f"{folder}/"

    def entries(name: str, recursive: bool) -> list[Entry]:
        with suppress(*(NotFound, NotADirectory) if name else ()):
            listed = store.list((start + name).removesuffix("/"), recursive=recursive)
            return list(islice(listed, MAX_FILES + 1))
        return []

    calls = [partial(entries, name, bool(name)) for name in dict.fromkeys(["", subfolder])]
    listed = together(store, *calls)
    if descend and not subfolder:
        names = [entry.path[len(start) :] for entry in listed[0] if entry.metadata.is_dir]
        names = [name for name in names if _is_name(name) and not _is_litter(f"{name}/")]
        listed += together(store, *(partial(entries, name, True) for name in names))
    if sum(map(len, listed)) > MAX_FILES:
        cause = f"the folder holds more than {MAX_FILES:,} files"
        raise _TooManyError(cause, fix=NAME_THE_WEIGHTS, path=folder)
    files = {
        path[len(start) :]: Listed(path, Version.of(metadata))
        for some in listed
        for path, metadata in some
        if not metadata.is_dir and path.startswith(start)
    }
    for inner in dict.fromkeys(["", subfolder and f"{subfolder}/"]):
        files = _as_saved(store, start, inner, files)
    kept = {n for n in files if _is_name(n) and not _is_litter(n.removeprefix(f"{subfolder}/"))}
    # In a bucket, "a" and "a/b" may both be objects.
    folders = {name[:at] for name in kept for at, letter in enumerate(name) if letter == "/"}
    return {name: files[name] for name in sorted(kept - folders)}


def _as_saved(store: Store, start: str, inner: str, files: Files) -> Files:
    """While a save is under way, or after it was killed, some files lie under hidden names."""
    names = [name.removeprefix(inner) for name in files if name.startswith(inner)]
    current = dict(files)
    for name, hidden in pending_files(store, start + inner, names).items():
        current.pop(inner + name, None)
        if hidden is not None:
            if inner + hidden not in files:
                raise Changed("a save went on while the folder was listed", path=start + inner)
            current[inner + name] = files[inner + hidden]
    return current


def _is_name(name: str) -> bool:
    """Whether a local file can have this name, and then lies within its folder."""
    try:
        if not name or to_key(name) != name:
            return False
    except InvalidPath:
        return False
    encoded = os.fsencode(name)
    return len(encoded) <= _PATH_BYTES and max(map(len, encoded.split(b"/"))) <= _NAME_BYTES


def _probe(
    store: Store, folder: str, subfolder: str, variant: str | None, more: Iterable[str]
) -> Files:
    files: Files = {}

    def look(name: str) -> None:
        key = posixpath.join(folder, name)
        store.revalidate(key)
        # Without the right to list, a bucket answers "denied" for what is missing.
        with suppress(NotFound, IsADirectory, PermissionDenied), Operation("stat", key):
            files[name] = Listed(key, Version.of(store.service.stat_file(key)))

    weights = [*_USUAL_WEIGHTS, *(name + INDEX_SUFFIX for name in _USUAL_WEIGHTS)]
    if variant:
        weights = [f".{variant}.".join(name.rsplit(".", 1)) for name in weights]
    names, tried = [*_USUAL, *weights, *more], set[str]()
    while new := {posixpath.join(subfolder, n) for n in names if _is_name(n)} - tried:
        tried |= new
        for_each(look, new, min(len(new), AT_ONCE))
        pointing = [n for n in new & files.keys() if posixpath.basename(n) == CONFIG or is_index(n)]
        texts = together(store, *(partial(store.read_bytes, files[n].key) for n in pointing))
        names = [name for text in texts for name in named_in(text)][:MAX_FILES]
    return dict(sorted(files.items()))


def is_index(name: str) -> bool:
    return bool(re.search(r"\.index\.(\w+\.)?json$", name))


def named_in(text: bytes) -> list[str]:
    """The files of weights that an index or a config names. Its library will judge the rest."""
    with suppress(ValueError, AttributeError, TypeError, RecursionError):
        found = json.loads(text)
        names = {found.get("transformers_weights"), *found.get("weight_map", {}).values()}
        return sorted(name for name in names if isinstance(name, str))
    return []


def _as_the_only_weights(listing: Listing, name: str, key: str) -> Listing:
    hidden = {ADAPTER, *(w + end for w in (SAFETENSORS, PYTORCH) for end in ("", INDEX_SUFFIX))}
    if name not in listing.files:
        raise NotFound("the folder does not list it as a file of the model", path=key)
    usual = SAFETENSORS if ".safetensors" in name else PYTORCH
    files = {other: listed for other, listed in listing.files.items() if other not in hidden}
    files[usual + INDEX_SUFFIX * is_index(name)] = listing.files[name]
    return Listing(files, listing.is_complete, True)
