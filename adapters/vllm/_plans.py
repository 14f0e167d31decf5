"""vLLM's plan of which slice of each tensor a rank needs, and where. These are its internals."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gds_store import DeviceError
from gds_store.raw.pytorch import Tensors, fill, read_into, torch_dtype


def load_by_plan(model: Any, tensors: Tensors, names: list[str]) -> set[str] | None:
    """The parameters that were loaded, if the model tells.

    Raises:
        NotImplementedError: There is no plan, for the reason given. Nothing has been read.
    """
    plan, reads, whole = _plan(model, tensors, names), [], []
    loaded: set[str] = set()
    overlapping = {}
    for name in names:
        if (targets := plan.get_dest(name)) is None:
            whole.append(name)
            continue
        loaded.update(f"{w.module}.{w.tensor}".lstrip(".") for w in plan.entries[name].writes)
        # From a bucket, each slice of columns would bring the gaps between its rows along.
        if tensors.file.store.remote and _span_more(targets, tensors[name].shape):
            overlapping[name] = targets
            continue
        for box, target in targets:
            index = tuple(slice(start, stop) for start, stop in box)
            try:
                shaped = target.view([stop - start for start, stop in box])
                reads.append(read_into(tensors.entries[name], index, shaped, cast=True))
            except DeviceError:
                raise
            except (RuntimeError, TypeError, ValueError):  # It has another order, or an odd dtype.
                target.copy_(tensors[name][index].reshape(target.shape))
    fill(reads)
    for name, tensor in tensors.iterate(list(overlapping)):
        for box, target in overlapping[name]:
            target.copy_(tensor[tuple(slice(*ends) for ends in box)].reshape(target.shape))
    rest = model.load_weights(tensors.iterate(whole)) if whole else set()
    if rest is None:
        return None
    if (tracked := vars(model).get("_loaded_params")) is not None:
        tracked.update(loaded)
    return loaded | set(rest)


def _span_more(targets: Any, shape: tuple[int, ...]) -> bool:
    """Whether these boxes, each from its first item to its last, add up to more than the tensor."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    spans = (
        1 + sum((stop - start - 1) * n for (start, stop), n in zip(box, strides, strict=True))
        for box, _ in targets
    )
    return sum(spans) > math.prod(shape)


def _plan(model: Any, tensors: Tensors, names: list[str]) -> Any:
    if getattr(model, "secondary_weights", None):
        raise NotImplementedError("the model has weights from several sources")
    try:
        from vllm.distributed.weight_transfer.base import ParamMeta
        from vllm.model_executor.model_loader.reload import direct, plan_loads

        if not direct.direct_reload_enabled():
            raise RuntimeError("these settings rule out vLLM's direct reload")
        metas = [ParamMeta(n, torch_dtype(tensors.entries[n]), tensors[n].shape) for n in names]
        with torch.no_grad(), _leaving_no_record(model):
            direct.record_checkpoint_layout(model)
            direct.begin_direct_reload(model)
            return plan_loads(model, metas)
    except DeviceError:
        raise
    except (ImportError, RuntimeError) as error:
        raise NotImplementedError(str(error)) from error


@contextmanager
def _leaving_no_record(model: Any) -> Iterator[None]:
    """vLLM plans only within a reload. To finish that would process the weights a second time."""
    marks = ("_ckpt", "_direct_reload", "_loaded_params", "_required_params")
    holders = [model, *model.parameters(), *model.buffers()]
    before = [{k: v for k, v in vars(h).items() if k.startswith(marks)} for h in holders]
    try:
        yield
    finally:
        for holder, own in zip(holders, before, strict=True):
            for key in [key for key in vars(holder) if key.startswith(marks)]:
                del vars(holder)[key]
            vars(holder).update(own)
