"""The config of an adapter's base model, for PEFT, which looks only on the disk and on the Hub.

It compares the vocabulary with the model's, to tell whether the embeddings were resized and must be
saved with the adapter. Without the config it leaves them out, and the new tokens' rows are lost.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook

from ._rebind import rebind

_FOLDERS = "_gds_store_folders"
_STATE_DICT = "get_peft_model_state_dict"


def remember_folders(model: Any, folders: Mapping[str, str]) -> None:
    """Note the local folder of each name that an adapter on this model may give as its base."""
    vars(model)[_FOLDERS] = dict(folders)
    guide_peft()
    _guide_peft_later()


def guide_peft() -> None:
    """If PEFT is in use, lead it to those folders from now on, in a Trainer's saves too."""
    original = getattr(sys.modules.get("peft.utils.save_and_load"), _STATE_DICT, None)
    if original and not hasattr(original, "is_guided"):
        rebind(_STATE_DICT, original, _guided(original))


@cache
def _guide_peft_later() -> None:
    """PEFT may be imported after the load. To make an adapter, it has to register modules."""
    register_module_module_registration_hook(lambda *_: guide_peft())


def _guided(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @wraps(original)
    def state_dict(model: Any, *arguments: Any, **options: Any) -> Any:
        if not (folders := getattr(model, _FOLDERS, None)):
            return original(model, *arguments, **options)
        call = signature.bind(model, *arguments, **options)
        call.apply_defaults()
        config = model.peft_config[call.arguments["adapter_name"]]
        name = config.base_model_name_or_path
        config.base_model_name_or_path = folders.get(name, name)
        try:
            return original(model, *arguments, **options)
        finally:
            config.base_model_name_or_path = name

    vars(state_dict)["is_guided"] = True
    return state_dict
