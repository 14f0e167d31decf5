"""The names that loaded objects remember their folder by, which should be the model's URL."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig

_ATTRIBUTES = ("name_or_path", "_name_or_path", "base_model_name_or_path")


def rename(loaded: Any, names: Mapping[str, str]) -> None:
    """Replace each of these folders by its name. PEFT saves that as an adapter's base model."""

    def renamed(value: object) -> str | None:
        for folder, name in names.items():
            if isinstance(value, str) and value.startswith(folder):
                return name + value.removeprefix(folder)
        return None

    for holder in _holders(loaded, set()):
        values = holder if isinstance(holder, dict) else vars(holder)
        for attribute in _ATTRIBUTES:
            if (name := renamed(values.get(attribute))) is not None:
                values[attribute] = name
        is_diffusers = hasattr(type(holder), "register_to_config")  # Its configs are frozen.
        if is_diffusers and (name := renamed(holder.config.get("_name_or_path"))) is not None:
            holder.register_to_config(_name_or_path=name)


def _holders(loaded: Any, seen: set[int]) -> Iterator[Any]:
    """It, and its parts that could have been loaded by themselves."""
    if id(loaded) in seen or not hasattr(loaded, "__dict__"):
        return
    seen.add(id(loaded))
    yield loaded
    own = vars(loaded)
    if isinstance(options := own.get("init_kwargs"), dict):
        yield options
    parts = [*own.values()]
    if isinstance(adapters := own.get("peft_config"), dict):
        parts += adapters.values()
    if isinstance(loaded, torch.nn.Module):
        parts += loaded.modules()
    for part in parts:
        if isinstance(part, PreTrainedConfig) or hasattr(type(part), "from_pretrained"):
            yield from _holders(part, seen)
