"""The records of a GPU report: a line of JSON for each finding, appended as soon as it is known.

The report names the file and the step in the environment. Outside a report nothing is recorded.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

FILE_VARIABLE = "BENCH_RECORDS"
STEP_VARIABLE = "BENCH_STEP"

Record = dict[str, Any]


def add(kind: str, **fields: object) -> None:
    if path := os.environ.get(FILE_VARIABLE):
        append(Path(path), os.environ[STEP_VARIABLE], kind, **fields)


def append(path: Path, step: str, kind: str, **fields: object) -> None:
    with path.open("ab", buffering=0) as file:
        file.write(json.dumps({"step": step, "kind": kind, **fields}).encode() + b"\n")


def latest(path: Path) -> dict[str, list[Record]]:
    """The records of each step's last run, the first of which is its "began"."""
    steps: dict[str, list[Record]] = {}
    # What follows the last line's end is nothing, or a record that was cut off.
    for line in path.read_text().split("\n")[:-1] if path.exists() else ():
        record = json.loads(line)
        if record["kind"] == "began":
            steps[record["step"]] = []
        steps[record["step"]].append(record)
    return steps
