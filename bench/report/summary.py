"""The GPU report's summary, as a pure function of its records."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bench.records import Record

Steps = dict[str, list[Record]]

_OURS, _PINNED = "gds_store", "limit"
_LOADERS = ("safetensors", "InstantTensor", "fastsafetensors")
_MOST_LISTED = 25


class Target(NamedTuple):
    """In a race, our speed must reach `ratio` times that of the best whose name begins `peer`."""

    title: str
    race: str
    peer: str
    ratio: float
    ours: str = _OURS


_MODELS = {"dense": "A model of 8 GB", "experts": "A model of 18,000 tensors"}
TARGETS = [
    Target("A cached GiB", "large read", _PINNED, 0.95),
    Target("A cached GiB", "large read", "KvikIO", 1.15),
    Target("A cached 4 KiB", "small read", "KvikIO", 1.5),
    Target("`save(wait=False)`", "save", _PINNED, 0.8),
    Target("`TensorCache`, put", "cache put", _PINNED, 0.8),
    Target("`TensorCache`, get", "cache get", _PINNED, 0.8),
    *(
        Target(f"Attention blocks, {title}", race, "a file for each", ratio, f"{_OURS}, checked")
        for title, race, ratio in (
            ("stored", "kv store", 0.7),
            ("loaded, cached", "kv load, cached", 1.0),
            ("loaded, cold", "kv load, cold", 1.0),
        )
    ),
    *(
        Target(f"{name}, chunks of 1 MiB", name, "host", 4.0)
        for name in ("Zarr 3 in Zstandard", "Zarr 2 in Blosc", "HDF5 in Deflate")
    ),
    *(
        Target(f"{title}, {state}", f"{kind} model, {state}", loader, 1.0)
        for kind, title in _MODELS.items()
        for state in ("cached", "cold")
        for loader in _LOADERS
    ),
]


def render(steps: Steps) -> str:
    sections = {
        "Targets": _targets(steps),
        "Loaders that failed": (
            f"- {r['name']}, on the {r['target']}: {_short(r['reason'])}"
            for r in _all(steps, "failure")
        ),
        "Routes": (f"- `{r['route']}`: {r['outcome']}" for r in _all(steps, "route")),
        "Tests": _tests(steps),
        "Settings": _settings(steps),
        "Steps": _table(["Step", "Outcome", "Seconds"], map(_step_row, steps.values())),
    }
    parts = ["# GPU report", *_machines(steps)]
    for title, lines in sections.items():
        if text := "\n".join(lines):
            parts += [f"## {title}", text]
    return "\n\n".join(parts) + "\n"


def _all(steps: Steps, kind: str) -> list[Record]:
    return [record for records in steps.values() for record in records if record["kind"] == kind]


def _short(text: str) -> str:
    return " ".join(text.split())[:200]


def _table(heads: list[str], rows: Iterable[list[str]]) -> Iterator[str]:
    body = list(rows)
    for row in [heads, ["---"] * len(heads), *body] if body else ():
        yield f"| {' | '.join(row)} |"


def _machines(steps: Steps) -> Iterator[str]:
    stages: dict[str, list[str]] = {}
    for record in _all(steps, "machine"):
        card = f"**{record['card']}**"
        if record["simulated"]:
            card = "**The GPU is simulated, so no figure says anything of real hardware**"
        stages.setdefault(f"{card}; {record['details']}.", []).append(record["step"].split(".")[0])
    for machine, names in stages.items():
        yield f"For {', '.join(names)}: {machine}"
    if not stages:
        yield "**No stage has come as far as naming its GPU.**"


def _why_no_verdict(steps: Steps, step: str) -> str | None:
    machine = {r["step"]: r for r in _all(steps, "machine")}.get(f"{step.split('.')[0]}.machine")
    if not machine:
        return "the GPU is unknown"
    if machine["simulated"]:
        return "simulated"
    if any(record.get("device") == "cpu" for record in steps[step]):
        return "PyTorch sees no GPU"
    return "sizes were shrunk" if steps[step][0]["shrink"] > 1 else None


def _targets(steps: Steps) -> Iterator[str]:
    def quickest(race: str, prefix: str) -> Record | None:
        found = (r for r in _all(steps, "result") if r["target"] == race)
        named = (r for r in found if r["name"].startswith(prefix))
        return min(named, key=lambda record: record["seconds"], default=None)

    def figure(record: Record | None) -> str:
        return f"{record['rate']} ±{record['spread']:.0%}" if record else ""

    def row(target: Target) -> list[str]:
        ours, peer = quickest(target.race, target.ours), quickest(target.race, target.peer)
        ratio, verdict = "", "not measured"
        if ours and peer:
            times = peer["seconds"] / ours["seconds"]
            ratio, verdict = f"{times:.2f}", "met" if times >= target.ratio else "**missed**"
            if why := _why_no_verdict(steps, ours["step"]):
                verdict = f"open: {why}"
        beside = peer["name"] if peer else target.peer
        beside = "a pinned copy" if target.peer == _PINNED else beside
        needed = f"{target.ratio:.2f}"
        return [target.title, figure(ours), beside, figure(peer), ratio, needed, verdict]

    heads = ["Race", "Ours", "Beside", "Theirs", "Our speed over theirs", "Target", "Verdict"]
    return _table(heads, map(row, TARGETS))


def _tests(steps: Steps) -> Iterator[str]:
    tests = _all(steps, "test")
    counts = Counter((test["step"], test["outcome"]) for test in tests)
    outcomes = ["passed", "failed", "skipped"]
    rows = (
        [step, *(str(counts[step, outcome]) for outcome in outcomes)]
        for step in dict.fromkeys(test["step"] for test in tests)
    )
    yield from _table(["Step", *map(str.capitalize, outcomes)], rows)

    failed = [f"`{t['test']}`: {_short(t['reason'])}" for t in tests if t["outcome"] == "failed"]
    yield from _listed("Failed:", failed, _MOST_LISTED)
    for title, marked in [("**GPU tests that did not run:**", True), ("Other skips:", False)]:
        skips = (t for t in tests if t["outcome"] == "skipped" and t["gpu"] == marked)
        reasons = Counter(_short(test["reason"]) for test in skips).most_common()
        lines = [f"{count} x {reason}" for reason, count in reasons]
        yield from _listed(title, lines, len(lines) if marked else 10)


def _listed(title: str, lines: list[str], most: int) -> Iterator[str]:
    if lines:
        yield f"\n{title}\n"
        yield from (f"- {line}" for line in lines[:most])
    if len(lines) > most:
        yield f"- and {len(lines) - most} more, in tests.log"


def _settings(steps: Steps) -> Iterator[str]:
    for best in _all(steps, "settings")[-1:]:
        untried = f" Not swept: {', '.join(best['untried'])}." if best["untried"] else ""
        yield f"The best are `{best['settings']}`.{untried}\n"
        yield from _table(["Workload", "Defaults", "CPU", "Best", "CPU"], best["rows"])


def _step_row(records: list[Record]) -> list[str]:
    for end in (record for record in records if record["kind"] == "ended"):
        return [end["step"], end["outcome"], f"{end['seconds']:.0f}"]
    return [records[0]["step"], "began, and has not ended", ""]
