"""The doctor's report, which joins what the system's files say with what the trial found."""

from __future__ import annotations

import os
import re
import stat
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from gds_store.cli.doctor import trial as steps
from gds_store.cli.doctor.advice import advice
from gds_store.cli.doctor.child import Outcome
from gds_store.cli.doctor.timeout import with_timeout
from gds_store.cli.doctor.trial import Proof, Trial, judge_dma, run_trial
from gds_store.cli.locations import errors_as, locate
from gds_store.errors import Operation, Unsupported
from gds_store.machine import platform
from gds_store.machine.facts import Machine, read_machine
from gds_store.machine.mounts import BlockDevice, Mount
from gds_store.machine.platform import Obstacle
from gds_store.routes.cufile import NO_DMA
from gds_store.services import urls

_DISTRIBUTIONS = {"CuPy": r"cupy(-cuda\w+|-rocm.*)?", "KvikIO": r"kvikio(-cu\d+)?"}
_FIX_CUDA = "Check that `nvidia-smi` works, and that CuPy is built for the driver's CUDA or older."
_FIX_CUFILE = 'Pass gds="never" for now, and run `gdscheck -p` to test cuFile alone.'
_REMOTE = Obstacle(
    "cuFile reads local files only",
    "Nothing is wrong. For data that is read many times, `gds-store cp` it to a local NVMe drive.",
)


class Survey(NamedTuple):
    """The facts that can be had without loading CUDA.

    `packages` lists each library's installed copies.
    """

    path: str
    machine: Machine
    mount: Mount | None
    device: BlockDevice | None
    packages: dict[str, list[str]]
    advice: list[Obstacle]


class Report(NamedTuple):
    """The doctor's findings. Where `route` is None, `reason` says why it is unknown."""

    path: str
    findings: dict[str, str]
    route: str | None
    reason: str
    dma: Proof
    obstacles: list[Obstacle]
    advice: list[Obstacle]

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {
            "dma": self.dma._asdict(),
            "obstacles": [obstacle._asdict() for obstacle in self.obstacles],
            "advice": [item._asdict() for item in self.advice],
        }


def examine(path: Path) -> Report:
    """Examine the machine, and a file or directory on it.

    Raises:
        StoreError: `path` cannot be reached in time, or is neither a file nor a directory.
    """
    with Operation("examine", path):
        survey = with_timeout(take_survey, path)
    return diagnose(survey, run_trial(path))


def examine_remote(url: str, options: dict[str, str]) -> Report:
    """Examine the GPU, and see that a remote service answers.

    Raises:
        StoreError: The service is unknown, refuses, or does not answer in time.
    """
    with Operation("examine", label := urls.label(url)):
        exists = with_timeout(_exists, url, options)
    survey = Survey(label, read_machine(platform.ROOT), None, None, _installed_packages(), [])
    return diagnose_remote(survey, run_trial(None), exists)


def _exists(url: str, options: dict[str, str]) -> bool:
    location = locate(url, options)
    with errors_as(location.label):
        return location.store.exists(location.path)


def take_survey(path: Path) -> Survey:
    with Operation("examine", path):
        if stat.S_IFMT(path.stat().st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
            raise Unsupported("it is neither a file nor a directory")
        mount, device = platform.locate_path(path)
    machine = read_machine(platform.ROOT)
    tips = list(advice(platform.ROOT, mount, in_container=bool(machine.container)))
    return Survey(os.path.realpath(path), machine, mount, device, _installed_packages(), tips)


def _installed_packages() -> dict[str, list[str]]:
    found: dict[str, set[str]] = {library: set() for library in _DISTRIBUTIONS}
    for distribution in metadata.distributions():
        name = (distribution.name or "").lower().replace("_", "-")
        for library, pattern in _DISTRIBUTIONS.items():
            if re.fullmatch(pattern, name):
                found[library].add(f"{name} {distribution.version}")
    return {library: sorted(copies) for library, copies in found.items()}


def diagnose(survey: Survey, trial: Trial) -> Report:
    outcome, dma = trial.outcome, judge_dma(trial)
    route, reason = _route(outcome)
    obstacles = [
        *platform.obstacles(survey.machine, survey.mount, survey.device),
        *_package_obstacles(survey, outcome),
    ]
    causes = [obstacle.cause for obstacle in obstacles]
    obstacles += [
        new
        for new in _trial_obstacles(survey, trial, dma)
        if not any(cause in new.cause for cause in causes)
    ]
    tips = list(survey.advice)
    if outcome.death and all(outcome.death.cause != known.cause for known in obstacles):
        tips.append(Obstacle(outcome.death.cause, "What it had found by then is shown above."))
    return Report(survey.path, _findings(survey, outcome), route, reason, dma, obstacles, tips)


def diagnose_remote(survey: Survey, trial: Trial, exists: bool) -> Report:
    outcome, dma = trial.outcome, Proof(None, f"It was not tried, because {_REMOTE.cause}.")
    route, reason = "host", "there is no usable GPU; with one, remote data goes by bounce"
    if steps.USE_GPU in outcome.results:
        route, reason = "bounce", "remote data flows through pinned host memory to the GPU"
    known = _findings(survey, outcome)
    findings = {topic: known[topic] for topic in ("GPU", "driver", "CuPy")}
    findings["storage"] = "remote; it answers" + ("" if exists else ", but nothing has this path")
    without_kvikio = survey._replace(packages={"CuPy": survey.packages["CuPy"]})
    obstacles = [
        _REMOTE,
        *_package_obstacles(without_kvikio, outcome),
        *_trial_obstacles(survey, trial, dma),
    ]
    return Report(survey.path, findings, route, reason, dma, obstacles, [])


def _route(outcome: Outcome) -> tuple[str | None, str]:
    if steps.EXPLAIN in outcome.results:
        route, reason = outcome.results[steps.EXPLAIN]
        return route, reason
    failure = outcome.failures.get(steps.EXPLAIN) or outcome.failures.get(steps.WRITE_SAMPLE)
    if failure and failure.fix:
        return None, f"{failure.cause}. {failure.fix}"
    failure = failure or outcome.death
    return None, failure.cause if failure else "no step ran"


def _package_obstacles(survey: Survey, outcome: Outcome) -> Iterator[Obstacle]:
    cuda = outcome.results.get(steps.ASK_DRIVER, {}).get("cuda", "")
    extra = "cuda12" if cuda.startswith("12.") else "cuda13"
    for library, copies in survey.packages.items():
        if not copies:
            fix = f'Run `pip install ".[{extra}]"` in a clone of gds_store.'
            yield Obstacle(f"{library} is not installed", fix)
        elif len(copies) > 1 and steps.LOAD_CUFILE not in outcome.results:
            fix = "Uninstall them all, then install one."
            yield Obstacle(f"{' and '.join(copies)} are installed over each other", fix)


def _trial_obstacles(survey: Survey, trial: Trial, dma: Proof) -> Iterator[Obstacle]:
    """What went wrong in the trial, except where the survey has foretold it."""
    outcome = trial.outcome
    has_driver = survey.machine.driver is not None or survey.machine.is_wsl
    fixes = {}
    if has_driver and survey.packages["CuPy"]:
        fixes[steps.USE_GPU] = _FIX_CUDA
    if survey.packages["KvikIO"]:
        logged = f" Its log says: {trial.logged_error}" if trial.logged_error else ""
        fixes |= dict.fromkeys((steps.LOAD_CUFILE, steps.OPEN, steps.READ), _FIX_CUFILE + logged)
    for step, failure in outcome.failures.items():
        if step in fixes:
            # Where the library knows no fix, it sends the user here.
            known = failure.fix and "gds-store doctor" not in failure.fix
            yield Obstacle(failure.cause, failure.fix if known else fixes[step])
        elif failure == outcome.death and step in (steps.ASK_DRIVER, steps.EXPLAIN):
            yield Obstacle(failure.cause, _FIX_CUDA if step == steps.ASK_DRIVER else _FIX_CUFILE)
    if dma.verdict is False and steps.COUNT in outcome.results:
        yield Obstacle("cuFile accepts the file, but reads it through host memory", NO_DMA.fix)


def _findings(survey: Survey, outcome: Outcome) -> dict[str, str]:
    machine, mount = survey.machine, survey.mount
    driver = outcome.results.get(steps.ASK_DRIVER, {})
    cuda = f", for CUDA {driver['cuda']}" if driver else ""
    sections = platform.p2pdma_sections(mount, survey.device)
    nodes = "" if machine.nvidia_fs is None or machine.has_nvidia_fs_nodes else ", without devices"
    return {
        "kernel": machine.kernel or "unknown",
        "container": machine.container or "none found",
        "WSL": "yes" if machine.is_wsl else "no",
        "GPU": _counted(driver.get("gpus") or machine.gpus) or "none found",
        "driver": _module(machine.driver or ("" if driver.get("gpus") else machine.driver)) + cuda,
        **{name: ", ".join(copies) or "not installed" for name, copies in survey.packages.items()},
        "cuFile": _cufile(outcome),
        "nvidia-fs": _module(machine.nvidia_fs) + nodes,
        "P2PDMA": "not set up" if platform.p2pdma_gaps(machine, *sections) else "set up",
        "file system": f"{mount.filesystem} at {mount.point}" if mount else "unknown",
        "mount options": ",".join(mount.options) if mount else "unknown",
        "storage": _stack(survey.device) if survey.device else mount.source if mount else "unknown",
    }


def _counted(names: Sequence[str]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in Counter(names).items())


def _module(version: str | None) -> str:
    return "not loaded" if version is None else version or "loaded"


def _cufile(outcome: Outcome) -> str:
    if steps.ASK_CUFILE in outcome.results:
        return "{}.{}".format(*outcome.results[steps.ASK_CUFILE])
    if failure := outcome.failures.get(steps.LOAD_CUFILE):
        return f"not loaded: {failure.cause}"
    return "loaded" if steps.LOAD_CUFILE in outcome.results else "not tried"


def _stack(device: BlockDevice) -> str:
    members = ", ".join(map(_stack, device.members))
    return f"{device.name} ({device.raid_level or 'over'} {members})" if members else device.name
