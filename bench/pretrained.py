"""`from_pretrained`, beside transformers on a local folder, and s5cmd on the modelled bucket."""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
import transformers
from gds_store.adapters.transformers import from_pretrained
from huggingface_hub import snapshot_download

import gds_store as gs
from bench import harness, s5cmd
from bench.bucket import Model, serve
from bench.bucket import race as modelled
from bench.harness import MIB, OURS, bandwidth, chill, race, warm

AUTO, TOKENIZER = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
SMOL, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
FILES = ["*config.json", "tokenizer.json", "model.safetensors"]
REAL_TIME = Model(slowdown=1)

_PEAK = """
import re, sys
from bench.pretrained import *
from transformers import LlamaForCausalLM

def kibibytes(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

before = kibibytes("VmRSS")
model = touched(from_pretrained(AUTO, sys.argv[1], dtype=sys.argv[2]))
print((kibibytes("VmHWM") - before) * 1024 - sum(p.nbytes for p in model.parameters()))
"""


def _fetch(name: str, folder: Path) -> Path:
    transformers.logging.disable_progress_bar()
    source = Path(snapshot_download(name, allow_patterns=FILES))
    folder.mkdir(parents=True, exist_ok=True)
    for path in (path for pattern in FILES for path in source.glob(pattern)):
        shutil.copyfile(path, folder / path.name)
    return source


def touched(model: Any) -> Any:
    """transformers maps the file, and reads nothing until a page is used."""
    for parameter in model.parameters():
        parameter.detach().view(-1).view(torch.uint8)[::4096].sum()
    return model


def _same(model: Any, state: dict[str, Any]) -> bool:
    found = model.state_dict()
    return found.keys() == state.keys() and all(torch.equal(found[n], state[n]) for n in state)


def _each_file(folder: Path, action: Callable[[Path], None]) -> None:
    for path in folder.iterdir():
        action(path)
    ctypes.CDLL(None).malloc_trim(0)  # A program's one load gets new pages.


def _loaded(load: Callable[..., Any], folder: Path, dtype: str) -> Any:
    return touched(load(folder, dtype=dtype))


def local(folder: Path) -> None:
    """Targets: 1.5x cold, and 0.95x cached."""
    source = _fetch(SMOL, folder)
    rate = bandwidth((folder / "model.safetensors").stat().st_size)
    ways = {OURS: partial(from_pretrained, AUTO), "transformers": AUTO.from_pretrained}
    for dtype in ("bfloat16", "float32"):
        state = AUTO.from_pretrained(source, dtype=dtype).state_dict()
        for name, action in (("cold", chill), ("cached", warm)):
            race(
                f"SmolLM2-135M, saved as bfloat16, as {dtype}, every page touched, {name}",
                {way: partial(_loaded, load, folder, dtype) for way, load in ways.items()},
                partial(_same, state=state),
                rate,
                prepare=partial(_each_file, folder, action),
            )


def bucket(folder: Path) -> None:
    """Targets: sooner than s5cmd and then transformers, with no weights on the disk."""
    source = _fetch(SMOL, folder / "bucket/model")
    # A slowed clock makes light of the time in transformers, and a real one of a machine's cores.
    for network in (Model(), REAL_TIME):
        _race_with_s5cmd(folder, source, network)


def _race_with_s5cmd(folder: Path, source: Path, network: Model) -> None:
    state, text = AUTO.from_pretrained(source).state_dict(), "A model from one URL"
    tokens = TOKENIZER.from_pretrained(source)(text).input_ids
    on_disk = {}
    with serve(folder / "bucket", network) as server:
        (store := gs.Store(server.url, options=server.options)).exists("absent")

        def ours() -> Any:
            os.environ["XDG_CACHE_HOME"] = scratch = mkdtemp(dir=folder)  # Nothing is there yet.
            model = touched(from_pretrained(AUTO, (store, "model")))
            return OURS, scratch, model, from_pretrained(TOKENIZER, (store, "model"))

        def theirs() -> Any:
            s5cmd.download(server, "model", Path(scratch := mkdtemp(dir=folder)))
            model = touched(AUTO.from_pretrained(scratch))
            return "s5cmd", scratch, model, TOKENIZER.from_pretrained(scratch)

        def check(loaded: Any) -> bool:
            way, scratch, model, tokenizer = loaded
            on_disk[way] = sum(p.stat().st_size for p in Path(scratch).rglob("*") if p.is_file())
            shutil.rmtree(scratch)
            return _same(model, state) and bool(tokenizer(text).input_ids == tokens)

        ways = {OURS: ours} | ({"s5cmd, then transformers": theirs} if s5cmd.installed() else {})
        modelled.race("SmolLM2-135M and its tokenizer", server, ways, check, modelled.milliseconds)
    for way, nbytes in on_disk.items():
        print(f"  {way} left {nbytes / MIB:.1f} MiB on the disk")


def encoder(folder: Path) -> None:
    """Target: it fetches at most 1.1 times its size."""
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    source, kind = _fetch(T5, folder / "bucket/t5"), transformers.T5EncoderModel
    with serve(folder / "bucket", REAL_TIME) as server:
        model = from_pretrained(kind, (gs.Store(server.url, options=server.options), "t5"))
        fetched = sum(exchange.nbytes for exchange in server.take_log())
    if not _same(model, kind.from_pretrained(source).state_dict()):
        raise SystemExit("wrong bytes")
    size = sum(parameter.nbytes for parameter in model.parameters())
    print(f"\nThe encoder of T5-small fetched {fetched / size:.3f} times its size")


def memory(folder: Path) -> None:
    """Target: a peak within the model and 256 MiB."""
    _fetch(SMOL, folder / "bucket/model")
    print("\nPeak memory beyond SmolLM2-135M, from the modelled bucket, in a new process")
    with serve(folder / "bucket", REAL_TIME) as server:
        environment = os.environ | server.environment | {"XDG_CACHE_HOME": str(folder / "cache")}
        for dtype in ("bfloat16", "float32"):
            command = [sys.executable, "-c", _PEAK, f"{server.url}/model", dtype]
            extra = int(subprocess.check_output(command, env=environment))
            print(f"  as {dtype:12}{extra / MIB:.0f} MiB")


if __name__ == "__main__":
    harness.main(local, bucket, encoder, memory)
