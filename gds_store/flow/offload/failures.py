"""The errors with which `map_gpu` ends a flow, and the search for the item at fault."""

from __future__ import annotations

import traceback
from typing import NoReturn, TypeVar

from gds_store.errors import DeviceError, FlowError, StoreError
from gds_store.flow.contract import Run, item_error
from gds_store.flow.offload.jobs import Job
from gds_store.flow.offload.processor import Processor, ProcessorLost
from gds_store.runtime import workers

E = TypeVar("E", bound=BaseException)


def raise_kernel_error(
    name: str, run: Run, job: Job, processor: Processor, error: Exception
) -> NoReturn:
    """Raise the error for a failed job. Its halves are run again, to find the items at fault."""
    if is_source_error(job, error):
        raise error  # as it would be without this operator
    # After a fault of CUDA's, every later call fails too.
    while len(job.batch) > 1 and not isinstance(error, DeviceError):
        failing = (half for half in job.halves() if _fails_the_same_way(half, processor, error))
        if not (half := next(failing, None)):
            break
        job = half
    raise item_error(name, _sources(run, job), error) from error


def is_source_error(job: Job, error: Exception) -> bool:
    return job.batch.in_storage and isinstance(error, StoreError) and error.path is not None


def no_processor_error(name: str, run: Run, job: Job, last: Exception) -> FlowError:
    """The error for a job that no processor is left to run."""
    if isinstance(last, ProcessorLost):
        error = FlowError(f"{name} has no processor left for {_sources(run, job)}: {last}")
    else:
        error = item_error(name, _sources(run, job), last)
    error.__cause__ = last
    return error


def without_locals(error: E) -> E:
    """The error, with its traceback, but no longer holding the batch's buffers alive."""
    link: BaseException | None = error
    seen = set()
    while link and id(link) not in seen:
        seen.add(id(link))
        traceback.clear_frames(link.__traceback__)
        link = link.__cause__ or link.__context__
    return error


def _fails_the_same_way(job: Job, processor: Processor, error: Exception) -> bool:
    workers.check_cancelled()
    try:
        processor.run(job.batch)
    except Exception as again:
        return type(again) is type(error)
    return False


def _sources(run: Run, job: Job) -> str:
    first, last = (run.source_of(job.pending.numbers[job.positions[end]]) for end in (0, -1))
    return first if first == last else f"a batch of {len(job.batch)}, from {first} to {last},"
