"""The stages of the GPU report and their steps, each list with the most valuable first."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

# A process for each, as a fault on a GPU fails all that its process does afterwards.
GPU_TESTS = (
    "routes",
    "remote",
    "models",
    "streams",
    "capture",
    "attention_blocks",
    "jax",
    "training",
    "tables",
    "chunks",
    "nccl",
)
# Of the tests that also run on the simulator, those that a real driver is likeliest to fail.
DEVICE_TESTS = (
    *("tests/core", "tests/memory", "tests/routes", "tests/formats/test_gpu_codecs.py"),
    *("tests/test_tensor_cache.py", "tests/test_tensor_cache_out.py"),
    "tests/adapters/test_vllm_mover.py",
    *("tests/flow/test_map_gpu.py", "tests/flow/test_kernel.py", "tests/flow/test_gpu_context.py"),
    *("tests/behaviour/test_read.py", "tests/behaviour/test_ownership.py"),
)
# The simulator's own tests, and those of the report, say nothing of a card.
_LEFT_OUT = ("tests/gpu", "tests/simgpu", "tests/oldest")


class Step(NamedTuple):
    """A command of Python's, and the most that it may take of its stage's time."""

    name: str
    share: float
    arguments: list[str]


def stages(data: Path, jobs: int, shrink: int) -> dict[str, list[Step]]:
    """`data` is a folder on the disk to measure."""

    def bench(name: str, share: float, module: str, *names: str) -> Step:
        return Step(name, share, ["-m", f"bench.{module}", "--folder", str(data), *names])

    def tests(name: str, share: float, *arguments: str) -> Step:
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-p", "tests.gpu.recorder"]
        return Step(name, share, ["-m", "pytest", *options, *arguments])

    # Even one worker of xdist's is worth having: if it crashes, that test fails and the rest go on.
    side_by_side = f"-n{jobs}", "--continue-on-collection-errors", "--timeout=90"
    # A rehearsal spares itself the demo's half gigabyte.
    demo = ["examples/round_trip.py", *(["README.md"] if shrink > 1 else [])]
    machine = bench("machine", 0.1, "routes", "machine")
    return {
        "races": [
            machine,
            bench("bounce", 0.1, "routes", "bounce"),
            bench("cached", 0.4, "device", "cached"),
            bench("save", 0.2, "device", "save"),
            bench("tensor_cache", 0.2, "device", "tensor_cache"),
            Step("doctor", 0.1, ["-m", "gds_store.cli", "doctor", str(data)]),
            bench("cufile", 0.1, "routes", "cufile"),
            Step("demo", 0.1, demo),
            bench("attention_blocks", 0.3, "attention_blocks", "prefix"),
            bench("others", 1.0, "device", "ranges", "cufile", "busy", "write", "cold"),
        ],
        "tests": [
            machine,
            *(tests(name, 0.2, "-n1", f"tests/gpu/test_{name}.py") for name in GPU_TESTS),
            tests("device", 0.4, *side_by_side, *DEVICE_TESTS),
            tests("rest", 1.0, *side_by_side, *(f"--ignore={p}" for p in DEVICE_TESTS + _LEFT_OUT)),
        ],
        "models": [
            machine,
            bench("dense", 0.6, "weights", "dense"),
            bench("experts", 1.0, "weights", "experts"),
        ],
        "chunks": [
            machine,
            bench("race", 0.7, "gpu_chunks", "race"),
            bench("cold", 0.8, "gpu_chunks", "cold"),
            bench("share", 1.0, "gpu_chunks", "share"),
        ],
        "sweep": [machine, bench("settings", 1.0, "sweep")],
    }


def chosen(every: dict[str, list[Step]], names: list[str]) -> dict[str, list[Step]]:
    """The steps that names such as "races" and "tests.jax" mean. Each stage names its machine."""
    known = [*every, *(f"{stage}.{step.name}" for stage in every for step in every[stage])]
    if unknown := [name for name in names if name not in known]:
        raise SystemExit(f"There is no stage {unknown[0]!r}. There are: {' '.join(known)}")
    return {
        stage: [
            step
            for step in every[stage]
            if step.name == "machine" or stage in names or f"{stage}.{step.name}" in names
        ]
        for stage in dict.fromkeys(name.partition(".")[0] for name in names)
    }
