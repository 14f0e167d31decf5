"""The identity of the weights that vLLM has loaded: a commit, hashes of files, or their ETags."""

from __future__ import annotations

import os
import re
import stat
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import xxhash

from gds_store import Changed, InvalidPath, Store, StoreError
from gds_store.raw import Handle, cache_folder, for_each, redact
from gds_store.raw.clients import local_path, split_url
from gds_store.raw.pytorch import Mirror, list_model, origin_of

# These read the model's own files, and nothing else.
_LOADERS = frozenset(
    {
        *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt"),
        *("runai_streamer", "runai_streamer_sharded", "sharded_state", "gds_store"),
    }
)
_is_weights = re.compile(r"\.(safetensors|bin|pth?|gguf)$").search
# Configs too, as vLLM reads those of a quantization or an image processor by itself.
_is_description = re.compile(r"(\.py|(\.index|config|params)\.json)$").search
_is_irrelevant = re.compile(
    r"(optimizer|scheduler|rng_state|training_args|generation_config|tokenizer_config)[^/]*$"
).match
_CHUNK_BYTES, _THREADS = 4 << 20, 8
# A later write may get the same time as one that is more recent than this.
_SETTLED_NS = 2 * 10**9


class UnknownWeightsError(ValueError):
    """Nothing tells these weights from others."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"gds_store cannot tell these weights from others, as {cause}. Give them a name with "
            "the setting 'weights_name', and change it whenever they change."
        )


def identify(model: Any, load: Any, started_ns: int, *, is_draft: bool = False) -> object:
    """Plain values that are equal only for the same weights, given vLLM's two configs.

    Raises:
        UnknownWeightsError: There are no such values.
        Changed: The files have changed since `started_ns`, so vLLM may have either version.
    """
    if (loader := str(load.load_format).lower()) not in _LOADERS:
        raise UnknownWeightsError(f"they come from --load-format {loader}")
    if any(getattr(model.hf_config, f"{part}_model_id", None) for part in ("text", "audio")):
        raise UnknownWeightsError("the model takes some from other repositories")
    settings = load.model_loader_extra_config or {}
    choice = [loader, load.ignore_patterns, settings.get("pattern")]
    url, options, origin = model.model_weights, None, None
    if loader == "gds_store":
        origin, options = origin_of(model.model), settings.get("options")
        url = (None if is_draft else settings.get("url")) or (origin and origin.url)
    if not url and not os.path.exists(model.model):
        return [choice, model.model, _commit(model.revision)]
    try:
        return [choice, _files(str(url or model.model), options, origin, started_ns)]
    except Changed:
        raise
    except (OSError, StoreError) as error:
        raise UnknownWeightsError(f"their files cannot be read ({error})") from error


def _files(url: str, options: Any, origin: Any, started_ns: int) -> object:
    """With `origin`, vLLM has a folder from `local_folder`, and has loaded that version or none."""
    if re.match(r"hf://[^@]+@[0-9a-f]{40}(/|$)", url):
        return url
    root, path = split_url(url)
    with Store(root, options=options) as store:
        if origin:
            with closing(Mirror((store, path), url=origin.url)) as mirror:
                if mirror.origin.version != origin.version:
                    raise _changed(url)
        listed = list_model(store, path, "", None).files
        keys = {name: file.key for name, file in listed.items() if _matters(name)}
        if not any(map(_is_weights, keys)):
            raise UnknownWeightsError(f"{redact(url)} lists no file of weights")
        try:
            folder = Path(local_path(root)).absolute()
        except InvalidPath:
            folder = None
        if folder:
            return _hashes({name: folder / key for name, key in keys.items()}, started_ns)
        # An ETag means something only at its own URL.
        return [redact(url), _etags(store, keys, None if origin else started_ns)]


def _matters(name: str) -> bool:
    return bool(_is_weights(name) or _is_description(name)) and not _is_irrelevant(name)


def _commit(revision: str | None) -> str:
    commit = str(getattr(revision, "resolved", revision))
    if not re.fullmatch(r"[0-9a-f]{40}", commit):
        raise UnknownWeightsError("vLLM found no commit for them, and --revision names none")
    return commit


def _etags(store: Store, keys: dict[str, str], started_ns: int | None) -> dict[str, object]:
    """`started_ns` is None where the files are known to be those that vLLM has loaded."""
    tags: dict[str, object] = {}

    def look(name: str) -> None:
        with Handle(store, keys[name], fresh=True) as file:
            tags[name] = version = file.version
        if not version.strong:
            raise UnknownWeightsError(f"the server gives {name} no strong ETag")
        if started_ns is None:
            return
        if not (modified := store.stat(keys[name]).modified):
            raise UnknownWeightsError(f"their URL names no commit, and {name} has no date")
        if modified.timestamp() * 1e9 > started_ns:
            raise _changed(name)

    for_each(look, keys, _THREADS)
    return tags


def _hashes(paths: dict[str, Path], started_ns: int) -> dict[str, str]:
    hashes: dict[str, str] = {}

    def look(name: str) -> None:
        hashes[name] = _hash(paths[name])
        _check_unchanged(paths[name], started_ns)

    for_each(look, paths, _THREADS)
    return hashes


def _check_unchanged(path: Path, started_ns: int) -> None:
    """Also by the links and the folders on the way to it, which may have been swapped."""
    real = path.resolve()
    for part in {path, *path.parents, real, *real.parents}:
        if (found := part.lstat()).st_ctime_ns <= started_ns:
            continue
        # A folder that is moved changes its parent, and only one of its own times. A new entry
        # changes both, and a container's first write below it leaves its parent alone.
        is_moved = found.st_ctime_ns != found.st_mtime_ns
        is_moved &= part.parent.stat().st_mtime_ns > started_ns
        if is_moved or not stat.S_ISDIR(found.st_mode):
            raise _changed(str(part))


def _hash(path: Path) -> str:
    """The hash of a file's content. It is remembered for as long as the file stays as it is."""
    with path.open("rb", buffering=0) as file:
        found = os.fstat(file.fileno())
        stamp = f"{found.st_dev} {found.st_ino} {found.st_size} {found.st_ctime_ns} "
        note = cache_folder("hashes") / xxhash.xxh3_128_hexdigest(bytes(path.resolve()))
        with suppress(OSError, ValueError):
            if known := re.fullmatch(stamp + r"([0-9a-f]{32})", note.read_text()):
                return known[1]
        is_settled = time.time_ns() - found.st_ctime_ns > _SETTLED_NS
        state, chunk = xxhash.xxh3_128(), memoryview(bytearray(_CHUNK_BYTES))
        while nbytes := file.readinto(chunk):
            state.update(chunk[:nbytes])
    if is_settled:
        with suppress(OSError):
            note.parent.mkdir(0o700, parents=True, exist_ok=True)
            note.write_text(stamp + state.hexdigest())
    return state.hexdigest()


def _changed(path: str) -> Changed:
    return Changed("it changed while vLLM was starting", path=redact(path))
