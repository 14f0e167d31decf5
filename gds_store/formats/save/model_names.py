"""The names that transformers, PEFT and diffusers give to configs and files of weights."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

_NUMBERS = r"-\d{5,}-of-\d{5,}"
_TOKEN = re.compile(rf"(?<=\.safetensors)-[0-9a-f]{{16}}{_NUMBERS}\.safetensors$")
_NAME = re.compile(
    rf"(?P<folder>.*/)?(?P<stem>[^./]+?)(\.(?P<variant>[^/]+?))??(?P<numbers>{_NUMBERS})?"
    r"\.(?P<format>safetensors|bin)(?P<index>\.index(\.(?P<indexed_variant>[^/]+))?\.json)?"
)
# transformers has "model.safetensors" and "pytorch_model.bin". CTranslate2 has "model.bin".
_OF_OTHER_TOOLS = {("model", "bin"), ("pytorch_model", "safetensors")}
# The files at which the libraries begin to read, in the order in which they look for them.
ADAPTER_CONFIG, CONFIG = "adapter_config.json", "config.json"
_CONFIGS = (
    *("model_index.json", ADAPTER_CONFIG, CONFIG),
    *("tokenizer_config.json", "processor_config.json", "preprocessor_config.json"),
)


class Weights(NamedTuple):
    """What the files of one set of weights have in common, sharded or not and in either format."""

    stem: str
    variant: str = ""

    @property
    def plain_name(self) -> str:
        return f"{self.stem}{self.variant}.safetensors"

    @property
    def index_name(self) -> str:
        return f"{self.stem}.safetensors.index{self.variant}.json"


class Name(NamedTuple):
    """A file of weights. A "shard" has the library's name, and "our shard" a save's token."""

    weights: Weights
    kind: Literal["index", "plain", "shard", "our shard"]


MODEL, ADAPTER = Weights("model"), Weights("adapter_model")


def parse(name: str) -> Name | None:
    if not (found := _NAME.fullmatch(bare := _TOKEN.sub("", name))):
        return None
    if (found["stem"], found["format"]) in _OF_OTHER_TOOLS:
        return None
    stem = "model" if found["stem"] == "pytorch_model" else found["stem"]
    variant = found["variant"] or found["indexed_variant"]
    weights = Weights((found["folder"] or "") + stem, f".{variant}" if variant else "")
    if bare != name:
        return Name(weights, "our shard")
    return Name(weights, "index" if found["index"] else "shard" if found["numbers"] else "plain")


def kind_of(name: str) -> str | None:
    return found.kind if (found := parse(name)) else None


def is_config(name: str) -> bool:
    return posixpath.basename(name) in _CONFIGS


def configs_among(names: Iterable[str]) -> list[str]:
    """The one that a reader of the whole folder takes first comes first."""
    return sorted(
        filter(is_config, names),
        key=lambda name: (name.count("/"), _CONFIGS.index(posixpath.basename(name)), name),
    )


def with_token(name: str, token: str) -> str:
    """The name under which a file is stored. Only a safetensors shard's differs from its own."""
    found, end = parse(name), re.search(rf"{_NUMBERS}\.safetensors$", name)
    return f"{found.weights.plain_name}-{token}{end[0]}" if found and end else name
