"""Saving a checkpoint beside safetensors, and a model beside transformers and s5cmd."""

from __future__ import annotations

import shutil
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

import gds_store as gs
from bench import bucket, harness, s5cmd
from bench.bucket.race import race as bucket_race
from bench.harness import MIB, OURS, SHRINK, bandwidth, noise, race

NBYTES = 512 * MIB
TENSORS = 128
MANY_TENSORS = 100_000


def synced(folder: Path) -> None:
    _race(f"{NBYTES >> 20} MiB in {TENSORS} tensors, synced", folder, _tensors(NBYTES, TENSORS))


def many(folder: Path) -> None:
    for count in (MANY_TENSORS // 10, MANY_TENSORS):
        _race(f"{count:,} tensors of 256 bytes, synced", folder, _tensors(256 * count, count))


def pretrained(folder: Path) -> None:
    """transformers does not sync what it writes, so that is done for it."""
    from gds_store.adapters.transformers import save_pretrained

    for kind in ("Llama", "Mixtral"):
        model, expected = _model(kind, folder / "expected")
        target = folder / "model"

        def theirs(model: Any = model, target: Path = target) -> None:
            model.save_pretrained(target)
            for path in [*target.iterdir(), target, folder]:
                harness.sync(path)

        def remove(target: Path = target) -> None:
            shutil.rmtree(target, ignore_errors=True)
            harness.sync(folder)

        savers: harness.Contenders = {
            f"{OURS} save_pretrained": partial(save_pretrained, model, target),
            "transformers, then fsync": theirs,
        }
        title = f"{kind} of {_bytes_of(model) >> 20} MiB to a folder, synced"
        check = partial(_holds, expected, (gs.Store(folder), target.name))
        race(title, savers, check, bandwidth(_bytes_of(model)), prepare=remove, runs=3)


def pretrained_to_bucket(folder: Path) -> None:
    """Each save is the first under its prefix, as s5cmd's replaces nothing as a whole."""
    from gds_store.adapters.transformers import save_pretrained

    if not s5cmd.installed():
        return
    model, expected = _model("Llama", folder / "expected")
    (empty := folder / "empty").mkdir(exist_ok=True)
    with bucket.serve(empty, bucket.Model()) as served:
        store = gs.Store(served.url, options=served.options, device="cpu")

        def theirs() -> None:
            model.save_pretrained(folder / "copy")
            s5cmd.upload(served, folder / "copy", "model")

        def check_and_remove(result: object) -> bool:
            is_right = _holds(expected, (store, "model"), result)
            shutil.rmtree(folder / "copy", ignore_errors=True)
            store.delete("model", recursive=True)
            return is_right

        savers: harness.Contenders = {
            OURS: partial(save_pretrained, model, (store, "model")),
            "transformers, then s5cmd": theirs,
        }
        title = f"Llama of {_bytes_of(model) >> 20} MiB to a bucket"
        bucket_race(title, served, savers, check_and_remove, bandwidth(_bytes_of(model)))


def _model(kind: str, folder: Path) -> tuple[Any, dict[str, int]]:
    """One with random weights, and the checksums of the tensors that transformers saves of it."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 8}
    sizes |= {"vocab_size": 4096, "num_hidden_layers": max(16 // SHRINK, 1)}
    experts = {"num_local_experts": 16, "intermediate_size": 256}
    sizes |= experts if kind == "Mixtral" else {"intermediate_size": 4096}
    model_class = getattr(transformers, f"{kind}ForCausalLM")
    with torch.device("meta"):
        model = model_class(model_class.config_class(**sizes)).bfloat16()
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.view(-1).view(torch.int64).random_()
    model.save_pretrained(folder)
    checksums = _checksums(folder)
    shutil.rmtree(folder)
    return model, checksums


def _bytes_of(model: Any) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def _checksums(url: Any) -> dict[str, int]:
    tensors = gs.load(url, device="cpu")
    return {name: zlib.crc32(tensor.view(np.uint8)) for name, tensor in tensors.items()}


def _holds(expected: dict[str, int], url: tuple[gs.Store, str], _: object) -> bool:
    return url[0].exists(f"{url[1]}/config.json") and _checksums(url) == expected


def _race(title: str, folder: Path, tensors: dict[str, Any]) -> None:
    path = folder / "model.safetensors"

    def theirs() -> None:
        safetensors.numpy.save_file(tensors, path)
        harness.sync(path)
        harness.sync(folder)

    def remove() -> None:
        path.unlink(missing_ok=True)
        harness.sync(folder)

    def check(_: object) -> bool:
        return _same(safetensors.numpy.load_file(path), tensors)

    savers = {f"{OURS} save": lambda: gs.save(path, tensors), "safetensors, then fsync": theirs}
    rate = bandwidth(sum(tensor.nbytes for tensor in tensors.values()))
    race(title, savers, check, rate, prepare=remove, runs=3)


def _tensors(nbytes: int, count: int) -> dict[str, Any]:
    """Each in memory of its own, which is aligned no better than a model's."""
    rows = noise(nbytes).view(np.float32).reshape(count, -1)
    return {f"layers.{index}.weight": row.copy() for index, row in enumerate(rows)}


def _same(found: dict[str, Any], tensors: dict[str, Any]) -> bool:
    return found.keys() == tensors.keys() and all(
        found[name].tobytes() == tensor.tobytes() for name, tensor in tensors.items()
    )


if __name__ == "__main__":
    harness.main(synced, many, pretrained, pretrained_to_bucket)
