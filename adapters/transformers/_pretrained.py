"""`from_pretrained`, which gives a library a folder, and serves the weights that it asks for."""

from __future__ import annotations

import inspect
import os
import posixpath
import re
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import torch

from gds_store import InvalidPath, NotFound, Store, StoreError, Unsupported
from gds_store.raw import Location, allocator, need
from gds_store.raw.clients import local_path, split_url
from gds_store.raw.pytorch import Mirror, is_usable_in_place, naming

from ._hooks import serving
from ._names import rename
from ._sources import InPlace, Mirrored, Source

_ATTEMPTS = 8
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def from_pretrained(
    model_class: Any, url: Location, *arguments: Any, device: Any = None, **options: Any
) -> Any:
    """What `model_class.from_pretrained` gives, for a model in any store.

    The library chooses the files and applies its options. Of a transformers model only the weights
    that it asks for are read, each into its own device and dtype. All files are of one version:
    if the model is replaced meanwhile, the load begins again.

    Args:
        model_class: A class of transformers, PEFT or diffusers: a model, a tokenizer, a processor,
            a config or a diffusers pipeline.
        url: The model's folder, or its file of weights.
        arguments: Those of the class's `from_pretrained`. `PeftModel` takes its base model here.
        device: Such as "cuda". By default the CPU, or what `device_map` says.
        options: Those of the class's `from_pretrained`. `revision` needs an `hf://` URL.
    """
    if not hasattr(model_class, "from_pretrained"):
        raise TypeError(
            "expected a class that has from_pretrained, and then the URL; "
            "for a pipeline or any other loader, give it local_folder(url)"
        )
    if (library := model_class.__module__.partition(".")[0]) in ("peft", "diffusers"):
        need(library, "from_pretrained", library)
    if device is not None and options.get("device_map") is not None:
        raise ValueError("give either device or device_map")
    location, target = _with_hub_options(url, options), _torch_device(device)
    has_base = _takes_base_model(model_class)
    before = [options.pop("model")] if has_base and "model" in options else []
    if has_base and not before:
        before, arguments = [*arguments[:1]], arguments[1:]

    for attempts_left in reversed(range(_ATTEMPTS)):
        with naming(url), ExitStack() as stack:
            source = _source(url, location, options, not has_base, stack)
            source.device = target
            try:
                with serving(source):
                    call = (*before, source.folder, *arguments)
                    result = model_class.from_pretrained(*call, **options)
                    if device is not None and not _move(result, target):  # It is a processor's.
                        result = model_class.from_pretrained(*call, device=device, **options)
                source.finish()
            except Exception as error:
                # A base model may be half adapted by now, so that load cannot be repeated.
                if attempts_left and not has_base and _was_replaced(source):
                    result = None
                    continue
                if isinstance(source, Mirrored):
                    _explain(error, source.mirror)
                raise
            if isinstance(source, Mirrored):
                _complete(result[0] if isinstance(result, tuple) else result, source)
            break
    return result


def _with_hub_options(url: Location, options: dict[str, Any]) -> Location:
    """For a local folder the libraries would ignore these."""
    revision, token = options.pop("revision", None), options.get("token")
    if isinstance(url, str) and url.startswith("hf://"):
        given = {"revision": revision, "token": token}
        if settings := {name: value for name, value in given.items() if isinstance(value, str)}:
            root, path = split_url(url)
            return Store(root, options=settings), path
    elif revision not in (None, "main"):
        raise TypeError("revision does not apply, as the URL is not one of the Hub's")
    return url


def _torch_device(device: Any) -> Any:
    if device is None:
        return None
    has_gpus = device != "auto" or torch.cuda.is_available()
    gpu = allocator(device, "torch").gpu if has_gpus else None
    return torch.device(f"cuda:{gpu.index}" if gpu else "cpu")


def _takes_base_model(model_class: Any) -> bool:
    return next(iter(inspect.signature(model_class.from_pretrained).parameters), "") == "model"


def _source(
    url: Location, location: Location, options: dict[str, Any], with_base: bool, stack: ExitStack
) -> Source:
    subfolder = os.fspath(options.get("subfolder") or "")
    if isinstance(location, str | os.PathLike):
        with suppress(InvalidPath):
            if is_usable_in_place(folder := local_path(location), subfolder):
                return InPlace(folder, subfolder)
    # transformers maps a GGUF file by itself.
    copied = [posixpath.join(subfolder, name)] if (name := options.get("gguf_file")) else []
    try:
        mirror = Mirror(
            location,
            subfolder=subfolder,
            variant=options.get("variant"),
            copied=copied,
            url=url if isinstance(url, str) else None,
            with_base=with_base,
        )
    except NotFound as error:
        if isinstance(url, str) and _HUB_NAME.fullmatch(url) and not Path(url).parent.exists():
            error.fix = f"For a model on the Hub, write 'hf://{url}'."
        raise
    return Mirrored(stack.enter_context(closing(mirror)))


def _move(result: Any, device: Any) -> bool:
    """For what is not there yet, such as buffers that no file holds. False if it cannot move."""
    loaded = result[0] if isinstance(result, tuple) else result
    if not hasattr(type(loaded), "to"):
        return False
    if device.type != "cpu":
        loaded.to(device)
    return True


def _was_replaced(source: Source) -> bool:
    with suppress(StoreError):
        return not source.is_current()
    return False


def _explain(error: Exception, mirror: Mirror) -> None:
    """The library knows the local folder alone, and takes a base model's URL for a bad name."""
    if isinstance(error, StoreError):
        return
    if isinstance(base := mirror.base, StoreError):
        if "://" in str(base.path) and repr(base.path) in str(error):
            base.cause += f"; it is the base model of the adapter {mirror.name!r}"
            raise base from None
        error.add_note(f"The adapter's base model cannot be read: {base}")
    folder = str(mirror.folder)
    error.args = tuple(a.replace(folder, mirror.name) if type(a) is str else a for a in error.args)
    error.add_note(f"{folder} is the local folder for {mirror.name!r}.")
    if not mirror.listing.is_complete:
        error.add_note("The store cannot list, so only files with the usual names were found.")


def _complete(loaded: Any, source: Mirrored) -> None:
    mirror = source.mirror
    # A tokenizer that finds no vocabulary makes an empty one.
    names = {*getattr(type(loaded), "vocab_files_names", {}).values()}
    found = {*map(posixpath.basename, mirror.listing.files)}
    if names and not mirror.listing.is_complete and not found & {*names, "tokenizer.json"}:
        cause = f"the store cannot list, and none of {sorted(names)} was found"
        raise Unsupported(cause, path=mirror.name)
    rename(loaded, {str(mirror.folder): mirror.name for mirror in source.mirrors})
