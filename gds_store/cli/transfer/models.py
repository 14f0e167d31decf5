"""What it takes to copy a model over an older one, so that readers get one of them whole.

It goes by the names that Hugging Face's libraries, `gs.save` and distributed checkpoints give
their files. A reader starts at a *manifest*, which is an index or a config.
"""

from __future__ import annotations

import re
from collections.abc import Set
from typing import NamedTuple

# Any program may keep a ".bin" file, so only these count.
_STEM = r"(?P<stem>.+?(?=.*\.safetensors)|(?:diffusion_)?pytorch_model|adapter_model)"
_VARIANT, _TYPE = r"(?P<variant>\.\w+)?", r"\.(?P<type>safetensors|bin)"
_NUMBERS = r"(?:\.safetensors-[0-9a-f]{16})?-\d+-of-\d+"
_FORMS = {
    "index": re.compile(rf"{_STEM}{_TYPE}\.index{_VARIANT}\.json"),
    "shard": re.compile(rf"{_STEM}{_VARIANT}{_NUMBERS}(?P<late>\.\w+)?{_TYPE}"),
    "plain": re.compile(rf"{_STEM}{_VARIANT}{_TYPE}"),
}
_is_config = re.compile(r"(.+_)?config\.json|model_index\.json|modules\.json").fullmatch
_CHECKPOINT = ".metadata"


class Weights(NamedTuple):
    """`model` is the name that it would have as one plain file. `role` is a key of `_FORMS`."""

    model: str
    role: str


class Handover(NamedTuple):
    """The names in one folder of the target that need more than a copy.

    Attributes:
        withdrawn: Indexes to delete before shards are replaced under their old names, and to copy
            after that. A reader would take a mix of old and new shards for a model.
        superseded: Another form of the same model, which readers would prefer, to delete last.
    """

    withdrawn: set[str]
    superseded: set[str]


def weights(name: str) -> Weights | None:
    if name == _CHECKPOINT or name.endswith(".distcp"):
        return Weights(_CHECKPOINT, "index" if name == _CHECKPOINT else "shard")
    if ".safetensors" in name or ".bin" in name:
        for role, form in _FORMS.items():
            if found := form.fullmatch(name):
                variant = found["variant"] or found.groupdict().get("late") or ""
                return Weights(f"{found['stem']}{variant}.{found['type']}", role)
    return None


def is_manifest(name: str) -> bool:
    return bool(_is_config(name)) or (weights(name) or Weights("", "")).role == "index"


def handover(source: Set[str], changed: Set[str], target: Set[str]) -> Handover:
    """From the names in the source's folder, those of them that differ, and those in the target."""
    new, old = _by_role(source), _by_role(target)
    withdrawn, superseded = set[str](), set[str]()
    for model, ours in new.items():
        theirs = old.get(model, {})
        shards = ours.get("shard", set()) & changed
        if len(shards) > 1 and shards & target:
            withdrawn |= ours.get("index", set()) & target
        if "plain" in ours and "index" not in ours and "index" in theirs:
            # diffusers and vLLM go by an index, and without one vLLM loads every shard it finds.
            superseded |= theirs["index"] | theirs.get("shard", set())
        if "index" in ours and "shard" in ours and "plain" not in ours:
            superseded |= theirs.get("plain", set())
        # Safetensors are preferred. Beside unchanged weights they may be a conversion of those.
        preferred = re.sub(r"^pytorch_|(?<=\.)bin$", "", model) + "safetensors"
        is_new = any(names & changed for names in ours.values())
        if model.endswith(".bin") and preferred not in new and is_new and ours.keys() != {"shard"}:
            superseded = superseded.union(*old.get(preferred, {}).values())
    return Handover(withdrawn, superseded - source)


def _by_role(names: Set[str]) -> dict[str, dict[str, set[str]]]:
    models: dict[str, dict[str, set[str]]] = {}
    for name in names:
        if found := weights(name):
            models.setdefault(found.model, {}).setdefault(found.role, set()).add(name)
    return models
