"""`from_pretrained`, which gives transformers a model's settings, and weights read on demand."""

from __future__ import annotations

import posixpath
import re
import tempfile
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig, PreTrainedModel

from gds_store import NotFound, PermissionDenied, Store, Unsupported, open_tensors
from gds_store.raw import Location, Operation, allocator, locate, redact, to_key, together
from gds_store.raw.pytorch import Tensors, Weights, naming, parse_json

from ._weights import state_dict

_CONFIG, _GENERATION = "config.json", "generation_config.json"
_ADAPTER = "adapter_config.json"
_INDEX_SUFFIX = ".index.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# With any of these transformers chooses each rank's device.
_DISTRIBUTING = ("distributed_config", "device_mesh", "tp_plan", "tp_size")
# They say where the files are, which is the URL's part.
_LOCATING = {
    *("cache_dir", "force_download", "gguf_file", "local_files_only", "proxies", "revision"),
    *("state_dict", "subfolder", "token", "use_safetensors", "variant"),
}
# A config has these too, but they are meant for the load.
_LOADING = ("dtype", "torch_dtype", "quantization_config", "generation_config")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def from_pretrained(model_class: Any, url: Location, *, device: Any = None, **options: Any) -> Any:
    """What `model_class.from_pretrained` gives, for a model in any store.

    Each weight is read into its own device and dtype, so the model is never held twice.

    Args:
        model_class: Such as `AutoModelForCausalLM` or `BertModel`.
        url: The model's folder or its file of weights, as for `gds_store.load`. `config.json` and
            `generation_config.json` come from beside the weights.
        device: Such as "cuda". By default the CPU, or what `device_map` says.
        options: Those of `from_pretrained`, such as `dtype`, but for the ones that locate files.
    """
    for name in sorted(_LOCATING & options.keys()):
        if options.pop(name) is not None:
            raise TypeError(f"{name} does not apply, as the URL says where the model is")
    if device is not None:
        if options.get("device_map") is not None:
            raise ValueError("give either device or device_map")
        has_gpus = device != "auto" or torch.cuda.is_available()
        gpu = allocator(device, "torch").gpu if has_gpus else None
        device = torch.device(f"cuda:{gpu.index}" if gpu else "cpu")
    elif all(options.get(name) is None for name in ("device_map", *_DISTRIBUTING)):
        device = torch.get_default_device()
    store, path = locate(url)
    store = store.snapshot()
    with naming(url), ExitStack() as stack:
        try:
            tensors = stack.enter_context(_open(store, path))
        except NotFound as error:
            if isinstance(url, str) and _HUB_NAME.fullmatch(url) and not Path(url).parent.exists():
                error.fix = f"For a model on the Hub, write 'hf://{url}'."
            raise
        folder = posixpath.dirname(found := tensors.file.path)
        config, generation, has_adapter = together(
            store,
            partial(_read, store, folder, _CONFIG, optional=options.get("config") is not None),
            partial(_read, store, folder, _GENERATION, optional=True),
            partial(_has_file, store, folder, _ADAPTER),
        )
        texts = {_CONFIG: config, _GENERATION: generation}
        options = _configured(model_class, folder, texts, options)
        if _stem(found) != _stem(path) and (
            other := _meant(store, found, options["config"], has_adapter)
        ):
            tensors = stack.enter_context(_open(store, other))
        weights = stack.enter_context(closing(Weights(tensors, device)))
        if not issubclass(model_class, PreTrainedModel):  # An Auto class would need a folder.
            model_class, options["config"] = _chosen(model_class, options["config"])
        result = model_class.from_pretrained(None, state_dict=state_dict(weights), **options)
    model = result[0] if isinstance(result, tuple) else result
    name = str(url[1]) if isinstance(url, tuple) else redact(str(url))
    model.name_or_path = model.config.name_or_path = name
    if device is not None and device.type == "cuda":
        model.to(device)  # for the buffers that no file holds
    return result


def _open(store: Store, path: str) -> Tensors:
    return open_tensors((store, path), device="cpu", framework="torch")


def _stem(path: str) -> str:
    return to_key(path).removesuffix(_INDEX_SUFFIX)


def _read(store: Store, folder: str, name: str, *, optional: bool) -> bytes | None:
    # Without the right to list, a bucket answers "denied" for what is missing.
    absent = (NotFound, PermissionDenied) if store.remote else (NotFound,)
    path = posixpath.join(folder, name)
    with suppress(*absent if optional else ()), Operation("from_pretrained", path):
        return store.read_bytes(path)
    return None


def _has_file(store: Store, folder: str, name: str) -> bool:
    path = posixpath.join(folder, name)
    with suppress(NotFound, PermissionDenied), Operation("from_pretrained", path):
        store.service.stat_file(to_key(path))
        return True
    return False


def _meant(store: Store, found: str, config: Any, has_adapter: bool) -> str | None:
    """The file that transformers takes from a folder, unless it is the one that was found there."""
    folder, name = posixpath.split(_stem(found))
    extras = [_ADAPTER] if has_adapter else []
    extras += [n for n in getattr(type(config), "extra_files", ()) if _has_file(store, folder, n)]
    if extras:
        raise Unsupported(
            f"the folder has {extras[0]}, which would not be applied",
            fix="For the model without it, name the file of weights in the URL.",
        )
    if stated := getattr(config, "transformers_weights", None):
        return posixpath.join(folder, to_key(stated))
    if name in _WEIGHTS:
        return None
    other = posixpath.join(folder, _WEIGHTS[1])
    with suppress(PermissionDenied):
        if store.exists(other) or store.exists(other + _INDEX_SUFFIX):
            return other
    cause = f"the folder holds neither {' nor '.join(_WEIGHTS)}"
    raise NotFound(cause, fix=f"If {name} is the model, name it in the URL.", path=folder)


def _configured(
    model_class: Any, source: str, texts: dict[str, bytes | None], options: dict[str, Any]
) -> dict[str, Any]:
    """transformers reads its files itself, from copies, so that all its conversions apply."""
    loading = {name: options.pop(name) for name in _LOADING if name in options}
    config = options.pop("config", None)
    is_auto = not issubclass(model_class, PreTrainedModel)
    with tempfile.TemporaryDirectory() as folder:
        for name, text in texts.items():
            if text is None:
                continue
            with Operation("from_pretrained", posixpath.join(source, name)):
                Path(folder, name).write_bytes(text)
                has_code = "auto_map" in parse_json(text, "it")
                if has_code and is_auto and options.get("trust_remote_code"):
                    fix = "Import the model's class and give that, or leave out trust_remote_code."
                    raise Unsupported("it names code of its own, which is not run", fix=fix)
        if "generation_config" not in loading:
            for name in (_GENERATION, _CONFIG):
                if Path(folder, name).exists():
                    # An Auto class gives such options to the model's config alone.
                    shared = {} if is_auto else options
                    given = {k: v for k, v in shared.items() if hasattr(GenerationConfig(), k)}
                    given |= {"_from_model_config": True} if name == _CONFIG else {}
                    with suppress(*[ValueError] * (name == _CONFIG)):  # It may not generate.
                        read = GenerationConfig.from_pretrained(folder, name, **given)
                        loading["generation_config"] = read
                    break
        if config is None or isinstance(config, str | Path):
            kind = getattr(model_class, "config_class", None) or AutoConfig
            if kind is AutoConfig and options.get("trust_remote_code") is None:
                options["trust_remote_code"] = False  # or else it would ask on the terminal
            config, options = kind.from_pretrained(
                config or folder, return_unused_kwargs=True, **options
            )
    return {"config": config, **options, **loading}


def _chosen(auto_class: Any, config: Any) -> tuple[Any, Any]:
    """The class that it stands for, and its config, which may be the text's part of this one."""
    # Its public way, `from_config`, would build a whole model to tell.
    classes = auto_class._model_mapping  # noqa: SLF001
    if type(config) not in classes:
        raise ValueError(f"{auto_class.__name__} has no model for a {type(config).__name__}")
    if isinstance(kind := classes[type(config)], tuple | list):
        kind = next((k for k in kind if k.__name__ in (config.architectures or ())), kind[0])
    if kind.config_class is not config.sub_configs.get("text_config"):
        return kind, config
    text = config.get_text_config()
    if quantization := getattr(config, "quantization_config", None):
        text.quantization_config = quantization
    return kind, text
