"""The doctor's trial: a real use of CUDA, a route and cuFile, in a child process."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import gds_store as gs
from gds_store.cli.doctor import counters
from gds_store.cli.doctor.child import Failure, Journal, Outcome, run_in_child
from gds_store.cli.doctor.timeout import with_timeout
from gds_store.machine.mounts import read_text
from gds_store.routes import cufile

SAMPLE_BYTES = 32 << 20
_PREFIX = ".gds-store-doctor-"

# The steps, in order. Each name completes "the test process hung while ...".
WRITE_SAMPLE = "writing a sample file"
ASK_DRIVER = "asking the CUDA driver"
USE_GPU = "copying to the GPU"
EXPLAIN = "choosing the route"
LOAD_CUFILE = "loading cuFile"
ASK_CUFILE = "asking for cuFile's version"
OPEN = "opening the file with cuFile"
START_COUNTING = "starting cuFile's counters"
READ = "reading through cuFile"
COUNT = "reading cuFile's counters"
STOP_COUNTING = "stopping cuFile's counters"


class Trial(NamedTuple):
    """The outcome of the steps, and the first error in cuFile's log, which may be empty."""

    outcome: Outcome
    logged_error: str = ""


class Proof(NamedTuple):
    """The verdict on whether cuFile's reads went by DMA, or None. `sentence` says why."""

    verdict: bool | None
    sentence: str

    @property
    def word(self) -> str:
        return {True: "proved", False: "disproved", None: "unknown"}[self.verdict]


def prove_dma(path: Path) -> Proof:
    """Read a file through cuFile in a subprocess, and judge by cuFile's counters how it went.

    For a directory, a sample file is written there and removed. A missing path or GPU, a hang and
    a crash all give the verdict None.
    """
    return judge_dma(run_trial(path))


def judge_dma(trial: Trial) -> Proof:
    """Only counted reads prove DMA. Any by POSIX disprove it, and so does cuFile's own word."""
    results, failures, death = trial.outcome
    if OPEN in failures and failures[OPEN].cause == cufile.NO_DMA.cause:
        return Proof(False, f"{cufile.NO_DMA.cause}.")
    if COUNT not in results:
        steps = (USE_GPU, WRITE_SAMPLE, EXPLAIN, LOAD_CUFILE, OPEN, START_COUNTING, READ, COUNT)
        failure = next((failures[step] for step in steps if step in failures), death)
        return Proof(
            None, f"No proof of DMA, because {failure.cause if failure else 'no step ran'}."
        )
    reads = counters.Reads(*results[COUNT])
    if reads.posix:
        logged = f" Its log says: {trial.logged_error}" if trial.logged_error else ""
        share = f"{reads.posix} of {sum(reads)}"
        return Proof(False, f"cuFile fell back to POSIX I/O for {share} reads.{logged}")
    if not any(reads):
        return Proof(None, "No proof of DMA, because cuFile counted no reads.")
    ways = {"nvidia-fs": reads.nvidia_fs, "P2PDMA": reads.p2pdma}
    counts = " and ".join(f"{count} through {way}" for way, count in ways.items() if count)
    return Proof(True, f"Every read that cuFile counted went by DMA: {counts}.")


def run_trial(path: Path | None) -> Trial:
    """Run the steps on a file, on a sample in a directory, or with None on the GPU alone.

    Nothing is left behind, unless the storage stops answering.
    """
    with ExitStack() as cleanup:
        try:
            folder = tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True)
        except OSError as error:
            return Trial(Outcome({}, {}, Failure(f"there is no temporary directory: {error}")))
        scratch = Path(cleanup.enter_context(folder))
        log = scratch / "cufile.log"
        environment = {"CUFILE_LOGFILE_PATH": str(log)}
        if path is None:
            return Trial(run_in_child(_gpu_steps, [], scratch=scratch, environment=environment))
        # This process owns the sample's folder, so that it goes even if the child is killed.
        sample = path / f"{_PREFIX}{os.urandom(8).hex()}" / "sample"
        cleanup.callback(_remove, sample.parent)
        try:
            arguments = with_timeout(_choose_file, path, sample)
        except gs.StoreError as error:
            return Trial(Outcome({}, {}, Failure(error.cause, error.fix or "")))
        outcome = run_in_child(_steps, arguments, scratch=scratch, environment=environment)
        # cuFile logs the lack of the optional liburcu as an error, on healthy machines too.
        errors = re.findall(r"ERROR +(?!.*liburcu)(.+)", read_text(log))
        return Trial(outcome, errors[0].strip() if errors else "")


def _choose_file(path: Path, sample: Path) -> tuple[str, str]:
    """The real path of the file to try, and its role for `_steps`."""
    if not os.path.isdir(path):
        return os.path.realpath(path), "given"
    try:
        sample.parent.mkdir(0o700)
    except OSError as error:
        return str(path), f"no sample file can be written in the directory ({error.strerror})"
    return os.path.realpath(sample), "sample"


def _remove(folder: Path) -> None:
    with suppress(gs.StoreError):
        with_timeout(shutil.rmtree, folder, ignore_errors=True)


def _gpu_steps(journal: Journal) -> bool:
    journal.step(ASK_DRIVER, _ask_driver)
    return journal.step(USE_GPU, _use_gpu)


def _steps(journal: Journal, path: str, role: str) -> None:
    """`role` is "given", "sample" for a file yet to be written, or why there is no file."""
    file = Path(path)
    has_file = role == "given" or journal.step(WRITE_SAMPLE, lambda: _write_sample(file, role))
    has_gpu = _gpu_steps(journal)
    has_file = has_file and journal.step(EXPLAIN, lambda: _explain(file, has_gpu))
    if has_gpu and journal.step(LOAD_CUFILE, _load_cufile):
        journal.step(ASK_CUFILE, counters.cufile_version)
        # Counting opens cuFile's driver, which is safe only where the library itself would.
        if has_file and journal.step(OPEN, lambda: _read(file, 4096)):
            counting = journal.step(START_COUNTING, counters.start_counting)
            if counting and journal.step(READ, lambda: _read(file, SAMPLE_BYTES)):
                journal.step(COUNT, counters.counted_reads)
            journal.step(STOP_COUNTING, counters.stop_counting)


def _write_sample(file: Path, role: str) -> None:
    if role != "sample":
        raise gs.StoreError(role, fix="Name a large file in it instead.")
    with gs.Store(file.parent, device="cpu") as store:
        store.write(file.name, os.urandom(SAMPLE_BYTES), durable=True)


def _ask_driver() -> dict[str, object]:
    # Unlike CuPy the driver is always there with a GPU, and unlike /proc it knows which are ours.
    cuda = ctypes.CDLL("libcuda.so.1")
    version, count, device = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(version))
    if cuda.cuInit(0) == 0:
        cuda.cuDeviceGetCount(ctypes.byref(count))
    names = []
    for index in range(count.value):
        name = ctypes.create_string_buffer(256)
        cuda.cuDeviceGet(ctypes.byref(device), index)
        cuda.cuDeviceGetName(name, len(name), device)
        names.append(name.value.decode())
    return {"cuda": f"{version.value // 1000}.{version.value % 1000 // 10}", "gpus": names}


def _use_gpu() -> None:
    # This also makes the CUDA context, without which cuFile can hang.
    with gs.Store("memory://", device="cuda") as store:
        store.write("byte", b"\0")
        store.read("byte")


def _explain(file: Path, has_gpu: bool) -> tuple[str, str]:
    with gs.Store(file.parent, device="cuda" if has_gpu else "cpu") as store:
        choice = store.explain(file.name)
    return choice.route, choice.reason if has_gpu else "there is no usable GPU"


def _load_cufile() -> None:
    cufile.load()


def _read(file: Path, most_bytes: int) -> None:
    with gs.Store(file.parent, device="cuda", gds="require") as store:
        store.read(file.name, size=min(most_bytes, store.stat(file.name).size))
