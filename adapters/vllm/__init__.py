"""Plug-ins for vLLM: `--load-format gds_store`, `GdsTier` and `GdsOffloadingSpec`.

vLLM finds the loader by its entry point, and the other two by this module's name.
"""

from __future__ import annotations

import importlib
import logging
from typing import Any

from gds_store.raw import need

from ._engine import check_release

_MODULES = {"GdsTier": "._tier", "GdsOffloadingSpec": "._spec"}


def __getattr__(name: str) -> Any:
    """These import much of vLLM, which most of its processes do without."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_release(need("vllm", name, "vllm").__version__, name)
    return getattr(importlib.import_module(_MODULES[name], __name__), name)


def register() -> None:
    """Never raises, as vLLM calls every installed plug-in, and would not start."""
    try:
        from vllm.model_executor.model_loader import register_model_loader

        register_model_loader("gds_store")(_loader_class())
    except Exception as error:
        logging.getLogger(__name__).warning("vLLM cannot use gds_store: %s", error)


def _loader_class() -> Any:
    """Ours, or else one that tells whoever chooses it why ours does not work."""
    import vllm

    try:
        need("vllm", "--load-format gds_store", "vllm")
        from ._loader import GdsStoreLoader
    except Exception as error:
        from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

        cause = error

        class Unusable(DefaultModelLoader):  # type: ignore[misc]
            def __init__(self, load_config: Any) -> None:
                words = f"gds_store cannot load for vLLM {vllm.__version__}: {cause}"
                raise ImportError(words) from cause

        return Unusable
    return GdsStoreLoader
