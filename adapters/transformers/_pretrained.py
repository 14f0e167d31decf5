"""Gives transformers a model's settings, and weights that are read when it asks for them."""

from __future__ import annotations

import posixpath
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig, PreTrainedModel

from gds_store.errors import NotFound, PermissionDenied
from gds_store.formats.tensors import Tensors, open_tensors
from gds_store.memory import devices
from gds_store.services import urls
from gds_store.store.locations import Location

from ._weights import Weights

_CONFIG, _GENERATION = "config.json", "generation_config.json"
# They say where the files are, which is the URL's part.
_LOCATING = {
    *("cache_dir", "force_download", "gguf_file", "local_files_only", "proxies", "revision"),
    *("state_dict", "subfolder", "token", "use_safetensors", "variant"),
}
# A config has these too, but they are meant for the load.
_LOADING = ("dtype", "torch_dtype", "quantization_config", "generation_config")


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
    if wrong := sorted(_LOCATING & options.keys()):
        raise TypeError(f"{wrong[0]} does not apply, as the URL says where the model is")
    if device is not None:
        if options.get("device_map") is not None:
            raise ValueError("give either device or device_map")
        gpu = devices.resolve(device) if device != "auto" or torch.cuda.is_available() else None
        device = torch.device(f"cuda:{gpu.index}" if gpu else "cpu")
    elif options.get("device_map") is None and "distributed_config" not in options:
        device = torch.get_default_device()
    with (
        open_tensors(url, device="cpu", framework="torch") as tensors,
        closing(Weights(tensors, device)) as weights,
    ):
        options = _configured(model_class, tensors, options)
        if not issubclass(model_class, PreTrainedModel):  # An Auto class would need a folder.
            model_class, options["config"] = _chosen(model_class, options["config"])
        result = model_class.from_pretrained(None, state_dict=weights.state_dict(), **options)
    model = result[0] if isinstance(result, tuple) else result
    name = str(url[1]) if isinstance(url, tuple) else urls.redact(str(url))
    model.name_or_path = model.config.name_or_path = name
    if device is not None and device.type == "cuda":
        model.to(device)  # for the buffers that no file holds
    return result


def _configured(model_class: Any, tensors: Tensors, options: dict[str, Any]) -> dict[str, Any]:
    """transformers reads its files itself, from copies, so that all its conversions apply."""
    store, source = tensors.file.store, posixpath.dirname(tensors.file.path)
    loading = {name: options.pop(name) for name in _LOADING if name in options}
    config = options.pop("config", None)
    with tempfile.TemporaryDirectory() as folder:
        for name in (_CONFIG, _GENERATION):
            optional = config is not None or name == _GENERATION
            # Without the right to list, a bucket answers "denied" for what is missing.
            absent = (NotFound, PermissionDenied) if store.remote else (NotFound,)
            with suppress(*absent if optional else ()):
                Path(folder, name).write_bytes(store.read_bytes(posixpath.join(source, name)))
        if "generation_config" not in loading:
            for name in (_GENERATION, _CONFIG):
                if Path(folder, name).exists():
                    given = {k: v for k, v in options.items() if hasattr(GenerationConfig(), k)}
                    given |= {"_from_model_config": True} if name == _CONFIG else {}
                    with suppress(*[ValueError] * (name == _CONFIG)):  # It may not generate.
                        read = GenerationConfig.from_pretrained(folder, name, **given)
                        loading["generation_config"] = read
                    break
        if config is None or isinstance(config, str | Path):
            kind = getattr(model_class, "config_class", None) or AutoConfig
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
