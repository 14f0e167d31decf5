"""Runs stages of the GPU report, and writes their logs, records and summary as it goes."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import sys
import time
from pathlib import Path

from bench import records
from bench.report import processes, summary
from bench.report.stages import Step, chosen, stages


class Report:
    """The folder of results, and the environment in which steps add to it."""

    def __init__(self, folder: Path, scratch: Path, data: Path, shrink: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._data, self._shrink = folder, data, shrink
        self._records = folder / "records.jsonl"
        self.site = scratch / "site"
        self._environment = {"PYTHONPYCACHEPREFIX": str(scratch / "bytecode"), **os.environ} | {
            # The simulator's sitecustomize must come first, and then runs ours.
            "PYTHONPATH": _joined(os.environ.get("PYTHONPATH"), self.site, Path.cwd()),
            "PATH": _joined(self.site / "bin", Path(sys.executable).parent, os.environ["PATH"]),
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            "PIP_NO_INDEX": "1",
            "HF_HUB_OFFLINE": "1",
            "CUFILE_LOGFILE_PATH": os.devnull,
            "COLUMNS": "100",
            "BENCH_SHRINK": str(shrink),
            records.FILE_VARIABLE: str(self._records),
        }

    def run_stage(self, stage: str, steps: list[Step], seconds: float) -> bool:
        """Whether no step failed. The first is the install, without which the others cannot run."""
        deadline, passed = time.monotonic() + seconds, True
        for step in steps:
            allowed = min(step.share * seconds, deadline - time.monotonic())
            passed &= self._run_step(stage, step, allowed)
            if not passed and step is steps[0]:
                print(*self._log(stage).read_text(errors="replace").splitlines()[-20:], sep="\n")
                break
        return passed

    def _log(self, stage: str) -> Path:
        return self._folder / f"{stage}.log"

    def _run_step(self, stage: str, step: Step, seconds: float) -> bool:
        name, began, outcome = f"{stage}.{step.name}", time.monotonic(), "interrupted"
        date = time.strftime("%F %R UTC", time.gmtime())
        records.append(self._records, name, "began", date=date, shrink=self._shrink)
        self.summarize()
        with self._log(stage).open("a") as log:
            print(f"\n==== {name}, {date}: python", *step.arguments, file=log)
        try:
            outcome = self._outcome(name, step, self._log(stage), seconds)
        finally:
            taken = time.monotonic() - began
            records.append(self._records, name, "ended", outcome=outcome, seconds=taken)
            self.summarize()
            print(f"{name}: {outcome}, {taken:.0f} s", flush=True)
        return outcome == "passed"

    def _outcome(self, name: str, step: Step, log: Path, seconds: float) -> str:
        if seconds <= 0:
            return "no time was left"
        environment = self._environment | {
            records.STEP_VARIABLE: name,
            "BENCH_SECONDS": str(seconds),
        }
        self._data.mkdir(parents=True, exist_ok=True)
        try:
            status = processes.run([sys.executable, *step.arguments], environment, log, seconds)
        finally:
            shutil.rmtree(self._data)
        if status is None:
            return "out of time"
        return f"failed with status {status}" if status else "passed"

    def summarize(self) -> str:
        text = summary.render(records.latest(self._records))
        (self._folder / "summary.md").write_text(text)
        return text


def _joined(*folders: str | Path | None) -> str:
    return os.pathsep.join(str(folder) for folder in folders if folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help="without any, only the summary is written again")
    for name in ("folder", "wheels", "scratch", "disk"):
        parser.add_argument(f"--{name}", required=True, type=lambda path: Path(path).resolve())
    for name in ("seconds", "jobs", "shrink"):
        parser.add_argument(f"--{name}", required=True, type=int)
    options = parser.parse_args()
    # A shell's background jobs ignore SIGINT, and so would the steps.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)

    data = options.disk / f".bench-report-{os.getpid()}"
    plan = chosen(stages(data, options.jobs, options.shrink), options.stages)
    report = Report(options.folder, options.scratch, data, options.shrink)
    paths = str(options.wheels), str(report.site)
    install = Step("install", 0.5, ["-m", "bench.report.install", *paths])
    passed = [report.run_stage(name, [install, *plan[name]], options.seconds) for name in plan]
    print(f"\n{report.summarize()}\nThis and the logs are in {options.folder}.")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
