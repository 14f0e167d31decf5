"""`gds-store sync` against s5cmd's, on the modelled bucket. Every figure is modelled.

The model slows the clock, and the times are scaled back. That would shrink the start of a process
too, so each command's start is timed by itself, against a bucket that makes nothing wait, and is
counted in full.
"""

from __future__ import annotations

import math
import os
import shutil
import subprocess
import sys
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from bench import harness, s5cmd
from bench.bucket import Bucket, Model, serve
from bench.bucket.race import COSTS, TURNS, Run
from bench.harness import GIB, OURS, noise, shrunk
from gds_store.cli.bench.timing import take_turns, timed

SIZE, SHARDS, SMALL_FILES = shrunk(GIB), 4, max(2000 // harness.SHRINK, 1)
PEER = "s5cmd"
_AT_ONCE = Model(wait_seconds=0, connection_rate=math.inf)


def _sync(name: str, bucket: Bucket, cache: Path, source: str, target: str) -> None:
    if name == PEER:
        s5cmd.run(bucket, "sync", f"{source}/{'*' * ('://' in source)}", f"{target}/")
        return
    environment = {**os.environ, **bucket.environment, "XDG_CACHE_HOME": str(cache)}
    command = [sys.executable, "-m", "gds_store.cli", "sync", source, target]
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)


def _start_seconds(folder: Path, names: list[str]) -> dict[str, float]:
    """Of a sync of one empty file that is there already."""
    (tree := folder / "start/tree").mkdir(parents=True)
    (tree / "file").touch()
    with serve(tree.parent, _AT_ONCE) as bucket:

        def once(name: str) -> float:
            work = partial(_sync, name, bucket, folder, f"{bucket.url}/tree", str(folder / name))
            return timed([work])[0].seconds

        played = take_turns({name: partial(once, name) for name in names}, range(TURNS + 1))
    return {name: min(seconds) for name, seconds in played.items()}


def _race(title: str, folder: Path, bucket: Bucket, turn: Callable[[str], Run]) -> None:
    names, slowdown = [OURS, *[PEER] * s5cmd.installed()], bucket.model.slowdown
    starts = _start_seconds(folder, names)
    played = take_turns({name: partial(turn, name) for name in names}, range(TURNS))
    print(f"\n{title} (modelled, time slowed {slowdown:g}x)")
    print(f"  {'':12}{'no start':>10}{'with start':>12}{COSTS}")
    times = {}
    for name, runs in played.items():
        run = Run.median(runs)
        bare = (run.seconds - starts[name]) / slowdown
        times[name] = bare, bare + starts[name]
        print(f"  {name:12}{bare * 1e3:7.0f} ms{times[name][1] * 1e3:9.0f} ms{run.costs()}")
    if PEER in times:
        bare, whole = (theirs / ours for ours, theirs in zip(times[OURS], times[PEER], strict=True))
        print(f"  {'':12}{bare:9.2f}x{whole:11.2f}x", flush=True)


def _run(name: str, bucket: Bucket, cache: Path, source: str, target: str) -> Run:
    """Its `seconds` are on the slowed clock, with the start."""
    bucket.take_log()
    before = os.times()
    sample, _ = timed([partial(_sync, name, bucket, cache, source, target)])
    return Run.of(sample.seconds, sum(os.times()[2:4]) - sum(before[2:4]), bucket)


def _make_model(folder: Path) -> dict[str, int]:
    """Only the names and the sizes are a model's. Returns each file's CRC-32."""
    shards = [f"model-{n:05}-of-{SHARDS:05}.safetensors" for n in range(1, SHARDS + 1)]
    sizes = {name: SIZE // SHARDS + 8 * n for n, name in enumerate(shards)}
    sizes |= {"model.safetensors.index.json": 24_000, "config.json": 800}
    sizes |= {"tokenizer.json": 7_000_000, "tokenizer_config.json": 8_000}
    folder.mkdir(parents=True)
    for name, nbytes in sizes.items():
        noise(nbytes).tofile(folder / name)
    return _checksums(folder)


def _checksums(folder: Path) -> dict[str, int]:
    return {path.name: zlib.crc32(path.read_bytes()) for path in folder.iterdir()}


def _require(found: Mapping[str, int], expected: Mapping[str, int]) -> None:
    if found != expected:
        raise SystemExit("wrong bytes")


def up(folder: Path) -> None:
    """Target: 1x s5cmd."""
    expected = _make_model(model := folder / "model")
    (empty := folder / "bucket").mkdir()
    with serve(empty, Model()) as bucket:

        def turn(name: str) -> Run:
            run = _run(name, bucket, folder, str(model), f"{bucket.url}/model")
            _require({key: bucket.audit(f"model/{key}")[0] for key in expected}, expected)
            bucket.clear()
            return run

        _race(f"A model of {SIZE >> 20} MiB, up", folder, bucket, turn)


def down(folder: Path) -> None:
    """Target: 1x s5cmd, which does not sync its files to the disk as we do."""
    expected, copy = _make_model(folder / "bucket/model"), folder / "copy"
    with serve(folder / "bucket", Model()) as bucket:

        def turn(name: str) -> Run:
            run = _run(name, bucket, folder, f"{bucket.url}/model", str(copy))
            _require(_checksums(copy), expected)
            shutil.rmtree(copy)
            return run

        _race(f"A model of {SIZE >> 20} MiB, down", folder, bucket, turn)


def unchanged(folder: Path) -> None:
    """Target: no request but those of the listing."""
    (tree := folder / "bucket/tree").mkdir(parents=True)
    for number in range(SMALL_FILES):
        (tree / f"{number}.jpg").write_bytes(os.urandom(1000))
    with serve(tree.parent, _AT_ONCE) as bucket:
        for name in [OURS, *[PEER] * s5cmd.installed()]:
            _sync(name, bucket, folder, f"{bucket.url}/tree", str(folder / f"copy-{name}"))
        bucket.set_model(Model())

        def turn(name: str) -> Run:
            run = _run(
                name, bucket, folder, f"{bucket.url}/tree", str(copy := folder / f"copy-{name}")
            )
            _require(_checksums(copy), _checksums(tree))
            return run

        _race(f"An unchanged tree of {SMALL_FILES} files, down", folder, bucket, turn)


if __name__ == "__main__":
    harness.main(up, down, unchanged)
