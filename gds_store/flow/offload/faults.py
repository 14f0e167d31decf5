"""The errors with which `map_gpu` ends a flow, and the search for the item at fault."""

from __future__ import annotations

import traceback
from typing import NoReturn, TypeVar

from gds_store.errors import DeviceError, FlowError, StoreError
from gds_store.flow.contract import Run
from gds_store.flow.offload.processor import Processor, ProcessorLost
from gds_store.flow.offload.stations import Job
from gds_store.flow.stage import blame
from gds_store.runtime import workers

E = TypeVar("E", bound=BaseException)


def raise_for(name: str, run: Run, job: Job, processor: Processor, error: Exception) -> NoReturn:
    """A processor failed on a job. Halves of it are run, to name as few items as can be."""
    if is_the_sources(job, error):
        raise error  # as it would be without this operator
    # After a fault of CUDA's, every later call fails too.
    while len(job.batch) > 1 and not isinstance(error, DeviceError):
        failing = (half for half in job.halves() if _fails_alike(half, processor, error))
        if not (half := next(failing, None)):
            break
        job = half
    raise blame(name, _sources(run, job), error) from error


def is_the_sources(job: Job, error: Exception) -> bool:
    return job.batch.in_storage and isinstance(error, StoreError) and error.path is not None


def stranded(name: str, run: Run, job: Job, last: Exception) -> FlowError:
    """For a job that no processor is left to run."""
    if isinstance(last, ProcessorLost):
        error = FlowError(f"{name} has no processor left for {_sources(run, job)}: {last}")
    else:
        error = blame(name, _sources(run, job), last)
    error.__cause__ = last
    return error


def unburdened(error: E) -> E:
    """The error, with its traceback, but no longer holding the batch's buffers alive."""
    link: BaseException | None = error
    seen = set()
    while link and id(link) not in seen:
        seen.add(id(link))
        traceback.clear_frames(link.__traceback__)
        link = link.__cause__ or link.__context__
    return error


def _fails_alike(job: Job, processor: Processor, error: Exception) -> bool:
    workers.check_cancelled()
    try:
        processor.run(job.batch)
    except Exception as again:
        return type(again) is type(error)
    return False


def _sources(run: Run, job: Job) -> str:
    first, last = (run.source_of(job.ticket.numbers[job.positions[end]]) for end in (0, -1))
    return first if first == last else f"a batch of {len(job.batch)}, from {first} to {last},"
