"""The names that transformers, PEFT and diffusers give to files of weights."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

_NUMBERS = r"-\d{5,}-of-\d{5,}"
_TOKEN = re.compile(rf"(?<=\.safetensors)-[0-9a-f]{{16}}{_NUMBERS}\.safetensors$")
_NAME = re.compile(
    rf"(?P<folder>.*/)?(?P<stem>[^./]+?)(\.(?P<variant>[^/]+?))??(?P<numbers>{_NUMBERS})?"
    r"\.(safetensors|bin)(?P<index>\.index(\.(?P<indexed_variant>[^/]+))?\.json)?"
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
    stem = "model" if found["stem"] == "pytorch_model" else found["stem"]
    variant = found["variant"] or found["indexed_variant"]
    weights = Weights((found["folder"] or "") + stem, f".{variant}" if variant else "")
    if bare != name:
        return Name(weights, "our shard")
    return Name(weights, "index" if found["index"] else "shard" if found["numbers"] else "plain")


def kind_of(name: str) -> str | None:
    return found.kind if (found := parse(name)) else None


def with_token(name: str, token: str) -> str:
    """The name under which a file is stored. Only a safetensors shard's differs from its own."""
    found, end = parse(name), re.search(rf"{_NUMBERS}\.safetensors$", name)
    return f"{found.weights.plain_name}-{token}{end[0]}" if found and end else name
