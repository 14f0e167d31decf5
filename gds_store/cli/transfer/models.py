"""What it takes to copy a model over an older one, so that readers get one of them whole.

It goes by the names that Hugging Face's libraries, `gs.save` and distributed checkpoints give
their files. A reader starts at a *manifest*, which is an index or a config.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Set
from typing import NamedTuple

from gds_store.formats.save import model_names
from gds_store.formats.save.model_names import MODEL

# Any program may keep a ".bin" file, so only these count.
_is_pickled = re.compile(r"((diffusion_)?pytorch|adapter)_model\b.*\.bin(\.index\..*)?").fullmatch
_is_config = re.compile(r"(.+_)?config\.json|model_index\.json|modules\.json").fullmatch
_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_CHECKPOINT = ".metadata"


class Model(NamedTuple):
    """What the files of one set of weights have in common, sharded or not."""

    weights: model_names.Weights
    is_pickled: bool = False


class Handover(NamedTuple):
    """The names in one folder of the target that need more than a copy.

    Attributes:
        withdrawn: Indexes to delete before shards are replaced under their old names, and to copy
            after that. A reader would take a mix of old and new shards for a model.
        superseded: The model's older form, sharded or not, to delete last.
        obstacles: What readers would take too, but may be more than an older form of this model.
    """

    withdrawn: set[str]
    superseded: set[str]
    obstacles: set[str]


def weights(name: str) -> tuple[Model, str] | None:
    """The model whose file it is, and whether that is its "index", a "shard" or "plain"."""
    if name == _CHECKPOINT or name.endswith(".distcp"):
        return Model(model_names.Weights(_CHECKPOINT)), "index" if name == _CHECKPOINT else "shard"
    is_pickled = bool(_is_pickled(name))
    if (is_pickled or ".safetensors" in name) and (found := model_names.parse(name)):
        return Model(found.weights, is_pickled), found.kind.removeprefix("our ")
    return None


def is_manifest(name: str) -> bool:
    return found[1] == "index" if (found := weights(name)) else bool(_is_config(name))


def handover(source: Set[str], changed: Set[str], target: Set[str]) -> Handover:
    """From the names in the source's folder, those of them that differ, and those in the target."""
    new, old = _by_role(source), _by_role(target)
    withdrawn, superseded, obstacles = set[str](), set[str](), set[str]()
    for model, ours in new.items():
        theirs = old.get(model, {})
        shards = ours.get("shard", set()) & changed
        if len(shards) > 1 and shards & target:
            withdrawn |= ours.get("index", set()) & target
        if "plain" in ours and "index" not in ours and "index" in theirs:
            # diffusers and vLLM go by an index, and without one vLLM loads every shard it finds.
            superseded |= theirs["index"] | theirs.get("shard", set())
        if "index" in ours and "shard" in ours and "plain" not in ours:
            # Half a download must not cost the target its only whole model.
            hiding = superseded if _are_all(ours["shard"]) else obstacles
            hiding.update(theirs.get("plain", ()))
        if ours.get("index", set()) & changed and _are_all(ours.get("shard", set())):
            # A save's shards have new names each time, so each push would leave a whole model.
            superseded |= {n for n in theirs.get("shard", ()) if _is_of_a_save(n)}
        # Beside unchanged weights, the next two may have been made from them.
        if ours.keys() == {"shard"} or not any(names & changed for names in ours.values()):
            continue
        if model.is_pickled and (preferred := Model(model.weights)) not in new:
            obstacles.update(*old.get(preferred, {}).values())
        if model.weights.stem == MODEL.stem and _CONFIG in source:
            obstacles |= {_ADAPTER_CONFIG} & target  # transformers would apply the old adapter.
    return Handover(withdrawn, superseded - source, obstacles - source)


def _is_of_a_save(name: str) -> bool:
    return model_names.kind_of(name) == "our shard"


def _are_all(shards: Set[str]) -> bool:
    """Whether they hold a whole series, as from "00001-of-00003" to "00003-of-00003"."""
    series = Counter(re.sub(r"-\d+(?=-of-\d+\.\w+$)", "", name) for name in shards)
    return any(re.search(rf"-of-0*{count}\.\w+$", name) for name, count in series.items())


def _by_role(names: Set[str]) -> dict[Model, dict[str, set[str]]]:
    models: dict[Model, dict[str, set[str]]] = {}
    for name in names:
        if found := weights(name):
            models.setdefault(found[0], {}).setdefault(found[1], set()).add(name)
    return models
