"""The same work inside an image of containers/build and outside it, in turns.

Run it as root, with buildah installed. With `--sgemm` it is the work itself.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import gds_store as gs
from bench import harness
from bench.kernels import WORKLOADS

ROUNDS = 7
SETTINGS = ["env", "OPENBLAS_NUM_THREADS=1", "PYTHONSAFEPATH=1"]


def output(*command: object) -> str:
    variables = {"BUILDAH_ISOLATION": "chroot", **os.environ}
    words = list(map(str, command))
    return subprocess.run(words, env=variables, capture_output=True, text=True, check=True).stdout


@contextmanager
def sides(folder: Path) -> Iterator[dict[str, list[object]]]:
    """The command for Python on each side. Both see `folder`, and bench/ within it."""
    output("cp", "-r", Path(__file__).parent, folder)
    output("chmod", "-R", "a+rwX", folder)
    container = output("buildah", "from", os.environ.get("IMAGE", "gds-store:cpu")).strip()
    enter = ["buildah", "run", "--volume", f"{folder}:/data", container, "--"]
    try:
        yield {
            "outside": [*SETTINGS, f"PYTHONPATH={folder}", "env", "-C", folder, sys.executable],
            "inside": [*enter, *SETTINGS, "PYTHONPATH=/data", "python"],
        }
    finally:
        output("buildah", "rm", container)


def compare(folder: Path, arguments: str, rates: Callable[[str], dict[str, float]]) -> None:
    samples: dict[str, dict[str, list[float]]] = {}
    with sides(folder) as pythons:
        for turn in range(ROUNDS):
            for side in sorted(pythons, reverse=turn % 2 == 1):
                for work, rate in rates(output(*pythons[side], *arguments.split())).items():
                    samples.setdefault(work, {}).setdefault(side, []).append(rate)
    for work, found in samples.items():
        if [len(side) for side in found.values()] == [ROUNDS, ROUNDS]:
            inside, outside = (statistics.median(found[side]) for side in ("inside", "outside"))
            spread = statistics.stdev(found["outside"]) / outside
            print(f"  {work:36}{inside / outside:.3f}x inside; runs outside vary by {spread:.0%}")


def command_line(folder: Path) -> None:
    def rates(report: str) -> dict[str, float]:
        return {
            f"{case['work']}, {case['size_bytes']:,} bytes": case["gb_per_second"]
            for case in json.loads(report)["results"]
            if case["contender"] != "plain" and case["threads"] == 1
        }

    print("\ngds-store bench")
    compare(folder, "-m gds_store.cli bench --json --max-size 16M --seconds 4", rates)


def sgemm(folder: Path) -> None:
    print("\nThe SGEMM flow")
    compare(folder, "-m bench.containers --sgemm", lambda rate: {"items a second": float(rate)})


def sgemm_rate(repeats: int = 500) -> float:
    workload = WORKLOADS[-1]
    items = workload.items(64)
    flow = gs.Flow.from_iter(items * repeats).map_gpu(workload.kernel)
    started = time.perf_counter()
    corners = [result.item(-1) for result in flow]
    seconds = time.perf_counter() - started
    expected = [workload.reference(*item).item(-1) for item in items] * repeats
    if not np.allclose(corners, expected, rtol=1e-4):
        raise SystemExit("wrong results")
    return len(corners) / seconds


if __name__ == "__main__":
    if sys.argv[1:] == ["--sgemm"]:
        print(sgemm_rate())
    else:
        harness.main(command_line, sgemm)
