"""Generated models into a GPU, beside safetensors, InstantTensor and fastsafetensors.

Each loader has a process of its own, so one that crashes or hangs leaves the others their race.
Where PyTorch sees no GPU they load into host memory, which some of them refuse.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import gds_store as gs
from bench import generated_models, harness, records
from bench.generated_models import Model, Shapes
from bench.harness import OURS, SHRINK, Result

Tensors = dict[str, Any]
Loader = Callable[[Model, str], Tensors]

LOADER_SECONDS = 60


def _ours(model: Model, device: str) -> Tensors:
    return dict(gs.load(model.folder, device=device, framework="torch"))


def _safetensors(model: Model, device: str, **options: str) -> Tensors:
    tensors: Tensors = {}
    for path in model.files:
        tensors |= safetensors.torch.load_file(path, device, **options)
    return tensors


def _safetensors_prefetch(model: Model, device: str) -> Tensors:
    with ExitStack() as stack:
        files = [stack.enter_context(safetensors.safe_open(f, "pt", device)) for f in model.files]
        loaders = [stack.enter_context(file.prefetch()) for file in files]
        return {name: tensor for loader in loaders for name, tensor in loader}


def _instanttensor(model: Model, device: str, *, backend: str | None = None) -> Tensors:
    import instanttensor

    if backend:
        os.environ["INSTANTTENSOR_BACKEND"] = backend
    with instanttensor.safe_open(list(map(str, model.files)), "pt", device) as file:
        return dict(file.tensors())


@cache
def _show_fastsafetensors_the_runtime() -> None:
    """It looks only for libcudart.so, which a CUDA toolkit has and PyTorch's wheels do not."""
    import fastsafetensors.cpp

    if torch.version.cuda:
        fastsafetensors.cpp.load_library_functions(f"libcudart.so.{torch.version.cuda[:2]}")


def _fastsafetensors(model: Model, device: str, *, direct: bool, gds: bool = False) -> Tensors:
    import fastsafetensors

    _show_fastsafetensors_the_runtime()
    os.environ["FASTSAFETENSORS_ODIRECT"] = str(int(direct))
    paths = list(map(str, model.files))
    with fastsafetensors.fastsafe_open(paths, device=device, nogds=not gds) as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}


_SAFETENSORS: dict[str, Loader] = {
    "safetensors, prefetch": _safetensors_prefetch,
    "safetensors, pread": partial(_safetensors, backend="pread"),
    "safetensors": _safetensors,
}
# By default two of the peers pass by the page cache, which would waste a cached model on them.
# The likely winners come first, in case the time runs out.
LOADERS: dict[str, dict[str, Loader]] = {
    "cached": {
        OURS: _ours,
        "InstantTensor, mapped": partial(_instanttensor, backend="MMAP"),
        "InstantTensor, buffered": partial(_instanttensor, backend="BUFFERED"),
        "fastsafetensors, buffered": partial(_fastsafetensors, direct=False),
        **_SAFETENSORS,
    },
    "cold": {
        OURS: _ours,
        "InstantTensor": _instanttensor,
        "fastsafetensors": partial(_fastsafetensors, direct=True),
        **_SAFETENSORS,
        "fastsafetensors, GDS": partial(_fastsafetensors, direct=True, gds=True),
    },
}


def _holds(model: Model, noise: Any, tensors: Tensors) -> bool:
    """Compares, and then spoils the tensors so that their memory cannot pass again unfilled."""
    if tensors.keys() != model.shapes.keys():
        return False
    for name, tensor in tensors.items():
        expected = noise[model.slices[name]].view(model.shapes[name])
        if (tensor.dtype, tensor.device) != (torch.bfloat16, noise.device):
            return False
        if not torch.equal(tensor.view(torch.int16), expected):
            return False
        tensor.zero_()
    return True


def _measure(model: Model, state: str, loader: Loader) -> tuple[str, float, Result]:
    """The device, the seconds of the process's first load, and the result of the later ones."""
    on_gpu = torch.cuda.is_available()
    device = "cuda:0" if on_gpu else "cpu"
    check = partial(_holds, model, torch.from_numpy(model.noise).to(device))

    def load() -> Tensors:
        tensors = loader(model, device)
        if on_gpu:
            torch.cuda.synchronize()
        return tensors

    def prepare() -> None:
        # A program's one load finds no blocks in PyTorch's cache.
        gc.collect()
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        for path in model.files if state == "cold" else ():
            harness.chill(path)

    runs = max((2 if state == "cold" else 5) // SHRINK, 1)
    first, *later = (
        harness.measure(load, check, prepare, 1, rehearse=False) for _ in range(1 + runs)
    )
    return device, first[0], Result.of(later)


def _serve(work: Callable[[], object], answer: Connection) -> None:
    gc.freeze()
    try:
        answer.send(work())
    except (Exception, SystemExit) as error:
        traceback.print_exc(limit=-3)
        answer.send(f"{type(error).__name__}: {error}")


def in_child(work: Callable[[], Any], seconds: float) -> Any:
    """What the work gives in a forked process, or a string that says why it gave nothing."""
    context = multiprocessing.get_context("fork")
    answer, childs_end = context.Pipe(duplex=False)
    (child := context.Process(target=_serve, args=(work, childs_end))).start()
    childs_end.close()
    try:
        return answer.recv() if answer.poll(seconds) else f"it took over {seconds:g} s"
    except EOFError:
        child.join()
        return f"its process ended with {child.exitcode}"
    finally:
        child.kill()
        child.join()


def _race(folder: Path, kind: str, shapes: Shapes) -> None:
    """This process must leave CUDA alone, or its children could not use it."""
    model = Model(folder, shapes)
    rate = harness.bandwidth(model.nbytes)
    for state, loaders in LOADERS.items():
        print(f"\n{model.nbytes:,} bytes in {len(shapes):,} tensors, {state}", flush=True)
        target, results = f"{kind} model, {state}", {}
        for name, loader in loaders.items():
            for path in model.files if state == "cached" else ():
                harness.warm(path)
            outcome = in_child(partial(_measure, model, state, loader), LOADER_SECONDS)
            if isinstance(outcome, str):
                print(f"  {name} failed: {outcome}", flush=True)
                records.add("failure", target=target, name=name, reason=outcome)
                continue
            device, first, results[name] = outcome
            print(f"  ({name} into {device}: a process's first load at {rate(first)})", flush=True)
            records.add("device", target=target, device=device)
            harness.record(target, name, results[name], rate)
        harness.show(results, rate)
        if OURS not in results:
            raise SystemExit(f"{OURS} has failed.")


def dense(folder: Path) -> None:
    _race(folder, "dense", generated_models.dense(SHRINK))


def experts(folder: Path) -> None:
    _race(folder, "experts", generated_models.experts(SHRINK))


if __name__ == "__main__":
    harness.main(dense, experts)
