"""A run of the benchmark, which finds the contenders that work here and measures them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TypeVar

from gds_store import DeviceError, GdsUnavailable, StoreError
from gds_store.cli.bench import machine
from gds_store.cli.bench.bucket import Bucket, PlainOpendal, ScratchObject, scratch_prefix
from gds_store.cli.bench.buffers import GpuBuffers, HostBuffers
from gds_store.cli.bench.cases import (
    COLD_WORKS,
    LOCAL_WORKS,
    MOST_THREADS,
    REMOTE_WORKS,
    SMALLEST_BYTES,
    Work,
    file_bytes_for,
    plan_cases,
)
from gds_store.cli.bench.contenders import Contender, Kvikio, Plain, Route
from gds_store.cli.bench.kernel import BusyKernel
from gds_store.cli.bench.report import Omission, Report
from gds_store.cli.bench.rounds import Rounds
from gds_store.cli.bench.schedule import NO_TIME, Schedule
from gds_store.cli.bench.scratch import Scratch, ScratchFile, StaysCached, scratch_folder
from gds_store.cli.bench.verdict import verdict
from gds_store.cli.doctor import prove_dma
from gds_store.cli.locations import label_of
from gds_store.cli.sizes import format_size
from gds_store.memory.cuda import Cuda, probe
from gds_store.routes.cufile import load as load_kvikio
from gds_store.services.urls import parse

_SCRATCH_SHARE_OF_TIME = 0.15

_S = TypeVar("_S", bound=Scratch)


def measure(
    parent: Path, max_bytes: int, seconds: float, announce: Callable[[str], None]
) -> Report:
    """Benchmark the storage of a directory, in a folder of its own that it removes again."""
    deadline = monotonic() + seconds
    not_run: list[Omission] = []
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(scratch_folder(parent))
        announce("looking for a GPU")
        cuda = _find_cuda(["bounce", "cufile", Work.BESIDE_KERNEL], not_run)
        if cuda:
            cleanup.enter_context(cuda.gpu(0).current())
        kernel = _make_kernel(cuda, not_run) if cuda else None

        announce("writing a scratch file")
        room = machine.room(folder, cuda)
        scratch = _make_scratch(partial(ScratchFile, folder), room, max_bytes, seconds, not_run)
        contenders = _contenders(scratch, cuda, not_run)
        dma = link = None
        if has_cufile := any(contender.name == "cufile" for contender in contenders):
            announce("asking cuFile whether it uses DMA")
            dma = prove_dma(scratch.path)
        if isinstance(buffers := contenders[0].buffers, GpuBuffers):
            link = buffers.link_gb_per_second()
            contenders[-1:-1] = _kvikio(buffers, has_cufile, cleanup, not_run)  # before "host"
        works = LOCAL_WORKS - (set() if _can_be_cold(scratch, not_run) else COLD_WORKS)
        works -= set() if kernel else {Work.BESIDE_KERNEL}

        facts = machine.describe(str(parent), machine.storage_of(parent), cuda)
        report = Report(facts, {}, dma, [], not_run, link)
        rounds = cleanup.enter_context(closing(Rounds(scratch, kernel)))
        return _race(report, rounds, works, max_bytes, contenders, deadline, announce)


def measure_remote(
    url: str,
    options: dict[str, str],
    max_bytes: int,
    seconds: float,
    announce: Callable[[str], None],
) -> Report:
    """The same for a remote service, below a prefix of its own."""
    deadline = monotonic() + seconds
    not_run = [Omission("cufile", "cuFile reads local files only")]
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(scratch_prefix(url, options))
        announce("looking for a GPU")
        if cuda := _find_cuda(["bounce"], not_run):
            cleanup.enter_context(cuda.gpu(0).current())

        announce("writing a scratch object")
        bucket, room = Bucket(folder, options), machine.room(None, cuda)
        scratch = _make_scratch(partial(ScratchObject, bucket), room, max_bytes, seconds, not_run)
        on_host = HostBuffers(scratch.data)
        on_gpu = GpuBuffers(scratch.data, cuda.cupy) if cuda else None
        contenders: list[Contender] = [
            PlainOpendal(bucket, on_gpu or on_host),
            *([Route("bounce", folder, on_gpu, options)] if on_gpu else []),
            Route("host", folder, on_host, options),
        ]

        facts = machine.describe(label_of(url), f"remote, {parse(url).scheme}", cuda)
        report = Report(facts, {}, None, [], not_run)
        rounds = cleanup.enter_context(closing(Rounds(scratch)))
        return _race(report, rounds, REMOTE_WORKS, max_bytes, contenders, deadline, announce)


def _race(
    report: Report,
    rounds: Rounds,
    works: set[Work],
    max_bytes: int,
    contenders: list[Contender],
    deadline: float,
    announce: Callable[[str], None],
) -> Report:
    cases = plan_cases(works, min(max_bytes, rounds.file_bytes), rounds.file_bytes)
    load = machine.CpuLoad()
    results, omissions = Schedule(rounds, deadline, announce).run(cases, contenders)
    announce("cleaning up")
    report = report._replace(
        contenders={contender.name: contender.description for contender in contenders},
        results=results,
        not_run=report.not_run + omissions,
        load=load.share(),
    )
    return report._replace(verdict=verdict(report))


def _kvikio(
    buffers: GpuBuffers, has_cufile: bool, cleanup: ExitStack, not_run: list[Omission]
) -> list[Contender]:
    """At its best: on many threads, and without a cuFile that would only go by POSIX I/O."""
    try:
        kvikio = load_kvikio()
    except GdsUnavailable as refusal:
        not_run.append(Omission("kvikio", refusal.cause))
        return []
    mode = {} if has_cufile else {"compat_mode": kvikio.CompatMode.ON}
    cleanup.enter_context(kvikio.defaults.set({"num_threads": MOST_THREADS, **mode}))
    return [Kvikio(kvikio, buffers)]


def _find_cuda(needed_for: list[str], not_run: list[Omission]) -> Cuda | None:
    found = probe()
    if isinstance(found, DeviceError):
        not_run += [Omission(what, found.cause) for what in needed_for]
        return None
    return found


def _make_scratch(
    make: Callable[[int, float], _S],
    room: tuple[int, str],
    max_bytes: int,
    seconds: float,
    not_run: list[Omission],
) -> _S:
    room_bytes, scarcest = room
    shortage = f"there is too little free {scarcest}"
    if room_bytes < SMALLEST_BYTES:
        raise StoreError(shortage)
    wanted_bytes = min(file_bytes_for(max_bytes), room_bytes)
    scratch = make(wanted_bytes, seconds * _SCRATCH_SHARE_OF_TIME)
    if (file_bytes := len(scratch.data)) < max_bytes:
        why = NO_TIME if file_bytes < wanted_bytes else shortage
        not_run.append(Omission(f"sizes above {format_size(file_bytes)}", why))
    return scratch


def _contenders(scratch: Scratch, cuda: Cuda | None, not_run: list[Omission]) -> list[Contender]:
    folder, on_host = scratch.path.parent, HostBuffers(scratch.data)
    if not cuda:
        return [Plain(on_host), Route("host", folder, on_host)]
    on_gpu = GpuBuffers(scratch.data, cuda.cupy)
    contenders: list[Contender] = [Plain(on_gpu), Route("bounce", folder, on_gpu)]
    try:
        cufile = Route("cufile", folder, on_gpu)
        cufile.read(scratch.path, 0, on_gpu.destination[:SMALLEST_BYTES])
        contenders.append(cufile)
    except GdsUnavailable as refusal:
        not_run.append(Omission("cufile", f"{refusal.cause}; gds-store doctor gives the fix"))
    return [*contenders, Route("auto", folder, on_gpu), Route("host", folder, on_host)]


def _make_kernel(cuda: Cuda, not_run: list[Omission]) -> BusyKernel | None:
    try:
        return BusyKernel(cuda.cupy)
    except Exception as error:  # A missing or mismatched NVRTC fails in many ways.
        detail = " ".join(str(error).split())
        not_run.append(Omission(Work.BESIDE_KERNEL, f"CuPy cannot run a kernel here ({detail})"))
        return None


def _can_be_cold(scratch: ScratchFile, not_run: list[Omission]) -> bool:
    try:
        scratch.evict([0], len(scratch.data))
    except StaysCached as refusal:
        not_run.append(Omission(Work.COLD, str(refusal)))
        return False
    return True
