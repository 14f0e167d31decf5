"""`save_pretrained`: the library decides what the files hold, and we move their bytes."""

from __future__ import annotations

import posixpath
import sys
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from gds_store import NotFound, Store, Unsupported
from gds_store.raw import Location, Operation, locate, to_key
from gds_store.raw.pytorch import ModelFolder, naming

from ._base_config import guide_peft
from ._save_capture import Capture, overriding
from ._save_lazy import Mutated, Sources
from ._save_ranks import Ranks, is_sharded

_REFUSED = {
    "push_to_hub": "use the model's own push_to_hub",
    "distributed_checkpoint": "use CheckpointWriter of gds_store.adapters.torch",
}
_LIBRARIES = "transformers.", "peft.", "diffusers."
_CARD = "README.md"
_WRAPPERS = torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel


def save_pretrained(model_or_tokenizer: Any, url: Location, **options: Any) -> None:
    """Write what the object's own `save_pretrained` would, to a folder in any store.

    A model replaces the folder's model, whole or not at all, and leaves all other files alone.
    In a process group rank 0 writes, unless `is_main_process` says otherwise. If the model is
    sharded, as by FSDP2, every rank calls this, and none holds more than a weight or two.

    Args:
        model_or_tokenizer: Or a processor, config or pipeline, of transformers, PEFT or diffusers.
        url: A path, a URL or a `(store, path)` pair.
        options: Those of its `save_pretrained`, such as `max_shard_size`.

    Raises:
        Changed: Another process began a later save of a model there, which takes its place.
    """
    saved = _unwrapped(model_or_tokenizer)
    guide_peft()  # The model may have been loaded by another process, and pickled.
    given = options.get("state_dict")
    is_main = options.pop("is_main_process", _rank() == 0)
    # FSDP2 keeps whole parameters after a forward pass, but gives their shards here.
    states = {
        module: module.state_dict() if given is None else given
        for module in _modules(saved)
        if given is not None or _may_be_sharded(module)
    }
    if sharded := [(n, t) for state in states.values() for n, t in state.items() if is_sharded(t)]:
        ranks = Ranks(sharded)
        ranks.run(partial(_save_sharded, saved, url, options, states, ranks))
    elif is_main:
        if given is not None and not given:
            raise ValueError("the state_dict is empty, so there are no weights to save")
        with _alone(saved):
            _save_whole(saved, url, options)


def _rank() -> int:
    return int(dist.get_rank()) if dist.is_available() and dist.is_initialized() else 0


def _unwrapped(saved: Any) -> Any:
    while isinstance(saved, _WRAPPERS):
        saved = saved.module
    if isinstance(saved, type) or not hasattr(saved, "save_pretrained"):
        raise TypeError(
            f"expected a model or a tokenizer, and then the URL, not {type(saved).__name__}; "
            "gds_store.save writes any state dict"
        )
    if getattr(saved, "_tp_size", None) and not hasattr(
        saved, "gather_sharded_state_dict_for_save"
    ):
        cause = "this release of transformers gathers a tensor-parallel model in a way of its own"
        raise Unsupported(cause, fix="Upgrade it, or use the model's own save_pretrained.")
    return getattr(saved, "_orig_mod", saved)  # What torch.compile was given.


def _modules(saved: Any) -> list[Any]:
    """The model, or the models of a pipeline of diffusers."""
    parts = (
        [saved] if isinstance(saved, torch.nn.Module) else getattr(saved, "components", {}).values()
    )
    return [getattr(p, "_orig_mod", p) for p in parts if isinstance(p, torch.nn.Module)]


def _may_be_sharded(module: Any) -> bool:
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    has_fsdp = any(isinstance(each, fsdp) for each in module.modules())
    return has_fsdp or any(map(is_sharded, module.parameters()))


def _save_whole(saved: Any, url: Location, options: dict[str, Any]) -> None:
    is_usual = type(saved).save_pretrained is PreTrainedModel.save_pretrained
    if is_usual and not getattr(saved, "hf_quantizer", None):
        state = options.get("state_dict")
        state = saved.state_dict() if state is None else state
        if all(map(_is_dense, state.values())) and not _is_offloaded(saved):
            sources = Sources()
            lazy = {name: sources.of_tensor(tensor) for name, tensor in state.items()}
            with suppress(Mutated):
                return _save(saved, url, options | {"state_dict": lazy})
    return _save(saved, url, options)


def _is_dense(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_complex())


def _is_offloaded(saved: Any) -> bool:
    """Whether the library loads its weights shard by shard, so that they must not pile up here."""
    is_model = isinstance(saved, PreTrainedModel)
    return is_model and any(parameter.is_meta for parameter in saved.parameters())


def _save_sharded(
    saved: Any,
    url: Location,
    options: dict[str, Any],
    states: Mapping[Any, Mapping[str, Any]],
    ranks: Ranks,
) -> None:
    """The library runs on this rank alone, on tensors that are gathered as they are written."""
    options = {n: v for n, v in options.items() if n != "state_dict"}
    sources, count = Sources(), 0
    with ExitStack() as stack:
        for module, state in states.items():
            lazy = dict(state)
            for name, tensor in state.items():
                if is_sharded(tensor):
                    lazy[name] = sources.of_sharded(tensor, partial(ranks.gather, count))
                    count += 1
            stack.enter_context(overriding(module, state_dict=partial(_copy_of, lazy)))
            stack.enter_context(_alone(module))
        try:
            _save(saved, url, options)
        except Mutated as error:
            cause = f"the library changes a weight in place ({error}), which shards do not allow"
            raise Unsupported(cause, fix="Give save_original_format=False.") from error


def _copy_of(state: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    return dict(state)


def _alone(saved: Any) -> AbstractContextManager[None]:
    """A block in which transformers writes on this rank, and neither gathers nor waits."""
    if not (isinstance(saved, PreTrainedModel) and (_rank() or _may_be_sharded(saved))):
        return nullcontext()
    return overriding(
        saved,
        should_save_on_this_rank=lambda *args, **kwargs: True,
        gather_sharded_state_dict_for_save=lambda model, state_dict, *args, **kwargs: state_dict,
        barrier_after_gathered_checkpoint_save=lambda *args, **kwargs: None,
    )


def _save(saved: Any, url: Location, options: dict[str, Any]) -> None:
    for name, instead in _REFUSED.items():
        if options.get(name):
            raise ValueError(f"{name} does not apply to a save to a URL; {instead}")
    store, path = locate(url)
    if str(path).endswith(".safetensors"):
        raise ValueError("the URL names a file of weights; give the model's folder")
    with naming(url), tempfile.TemporaryDirectory() as local:
        with Operation("save_pretrained", path):
            folder = posixpath.join(to_key(path), "")
        owners = (getattr(m, "save_pretrained", None) for m in (saved, *_modules(saved)))
        is_known = all(str(f.__module__).startswith(_LIBRARIES) for f in filter(None, owners))
        capture = Capture(Path(local), may_defer=is_known)
        if hasattr(saved, "create_or_update_model_card"):  # PEFT adds to the card that it finds.
            _fetch(store, folder + _CARD, capture.folder / _CARD)
        with ExitStack() as stack:
            if not _is_offloaded(saved):
                stack.enter_context(capture.taking_tensors())
            saved.save_pretrained(local, **options)
        ModelFolder(store, folder, *capture.files()).save()


def _fetch(store: Store, path: str, target: Path) -> None:
    store.revalidate(path)
    with suppress(NotFound):
        target.write_bytes(store.read_bytes(path))
