"""vLLM's model loader. It loads each rank's slices if vLLM names them, or else whole tensors."""

from __future__ import annotations

import dataclasses
import os
import shutil
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from vllm.config import get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

import gds_store as gs
from gds_store import Store
from gds_store.raw.clients import split_url
from gds_store.raw.pytorch import Tensors, origin_of

from ._files import open_weights
from ._plans import load_by_plan

_log = init_logger("vllm.gds_store")
_SETTINGS = ("url", "options", "cache", "cache_bytes")


class GdsStoreLoader(DefaultModelLoader):  # type: ignore[misc]
    """The loader. It leaves to vLLM's own the check that every parameter has been loaded."""

    def __init__(self, load_config: Any) -> None:
        self._settings = settings = dict(load_config.model_loader_extra_config or {})
        if unknown := sorted(settings.keys() - _SETTINGS):
            raise ValueError(f"gds_store takes the settings {_SETTINGS}, and not {unknown}")
        if "cache_bytes" in settings and "cache" not in settings:
            raise ValueError("cache_bytes is the size of cache, which is not given")
        usual = {"load_format": "auto", "model_loader_extra_config": {}}
        super().__init__(dataclasses.replace(load_config, **usual))

    def download_model(self, model_config: Any) -> None:
        with self._open(model_config) as tensors:
            paths = {tensors.entries[name].file.path for name in tensors}
            if "cache" in self._settings:
                tensors.file.store.fill_caches(paths, None)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
        if getattr(model, "allow_patterns_overrides", None):
            if self._url(model_config):
                words = "this model chooses its own files, which vLLM reads from MODEL"
                raise ValueError(f"{words}, so url would be ignored. Give the weights as MODEL.")
            _log.info("this model chooses its own files, so vLLM's loader reads them from MODEL")
            yield from super().get_all_weights(model_config, model)
            return
        with self._open(model_config) as tensors:
            yield from tensors.iterate(_used(tensors, model))
        for source in getattr(model, "secondary_weights", ()):
            yield from self._get_weights_iterator(source)

    def load_weights(self, model: Any, model_config: Any) -> None:
        if getattr(model, "allow_patterns_overrides", None):
            return super().load_weights(model, model_config)  # type: ignore[no-any-return]
        try:
            with self._open(model_config) as tensors:
                loaded = load_by_plan(model, tensors, _used(tensors, model))
        except NotImplementedError as lack:
            _log.info("gds_store reads whole tensors, as there is no plan: %s", lack)
            return super().load_weights(model, model_config)  # type: ignore[no-any-return]
        _log.info("gds_store has read this rank's slices alone")
        if model_config.quantization is None and loaded is not None:
            self.track_weights_loading(model, loaded)
        return None

    def _url(self, model_config: Any) -> Any:
        url = None if _is_separate_draft(model_config) else self._settings.get("url")
        if url or not (origin := origin_of(model_config.model)):
            return url
        if origin.url is None:
            raise ValueError("this folder does not say where its weights are, so give them as url")
        return origin.url

    def _open(self, model_config: Any) -> Tensors:
        settings, layers = self._settings, []
        url = self._url(model_config)
        if not url and not os.path.exists(url := model_config.model):
            # The commit that the config came from, even if its branch has moved since.
            revision = getattr(model_config.revision, "resolved", model_config.revision)
            url = f"hf://{url}@{quote(revision or 'main', safe='')}"
        if folder := settings.get("cache"):
            os.makedirs(folder, exist_ok=True)
            nbytes = settings.get("cache_bytes") or shutil.disk_usage(folder).total // 2
            layers.append(gs.layers.Cache(disk=folder, disk_bytes=nbytes))
        root, path = split_url(str(url))
        store = Store(root, options=settings.get("options"), layers=layers)
        return open_weights(store, path, model_config.model)


def _is_separate_draft(model_config: Any) -> bool:
    """A draft model for speculation gets the settings of its target."""
    speculation = getattr(get_current_vllm_config_or_none(), "speculative_config", None)
    target = getattr(speculation, "target_model_config", None)
    return target is not None and target.model != model_config.model


def _used(tensors: Tensors, model: Any) -> list[str]:
    is_unused = getattr(model, "is_unused_checkpoint_weight", None) or (lambda name: False)
    return [name for name in tensors if not is_unused(name)]
