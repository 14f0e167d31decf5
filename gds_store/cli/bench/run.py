"""Find out what can be measured here, and measure it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from time import monotonic

from gds_store import DeviceError, GdsUnavailable, StoreError
from gds_store.cli.bench import machine
from gds_store.cli.bench.buffers import GpuBuffers, HostBuffers
from gds_store.cli.bench.cases import SMALLEST_BYTES, Work, file_bytes_for, plan_cases
from gds_store.cli.bench.contenders import Contender, Plain, Route
from gds_store.cli.bench.kernel import BusyKernel
from gds_store.cli.bench.report import Omission, Report
from gds_store.cli.bench.rounds import Rounds
from gds_store.cli.bench.schedule import NO_TIME, Schedule
from gds_store.cli.bench.scratch import Scratch, StaysCached, scratch_folder
from gds_store.cli.doctor import prove_dma
from gds_store.cli.sizes import format_size
from gds_store.memory.cuda import Cuda, probe

_SCRATCH_SHARE_OF_TIME = 0.15


def measure(
    parent: Path, max_bytes: int, seconds: float, announce: Callable[[str], None]
) -> Report:
    """Benchmark the storage of a directory, in a folder of its own that it removes again."""
    deadline = monotonic() + seconds
    not_run: list[Omission] = []
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(scratch_folder(parent))
        announce("looking for a GPU")
        cuda = _find_cuda(not_run)
        if cuda:
            cleanup.enter_context(cuda.gpu(0).current())
        kernel = _make_kernel(cuda, not_run) if cuda else None

        announce("writing a scratch file")
        scratch = _make_scratch(folder, cuda, max_bytes, seconds, not_run)
        contenders = _gather(scratch, cuda, not_run)
        dma = None
        if any(contender.name == "cufile" for contender in contenders):
            announce("asking cuFile whether it uses DMA")
            dma = prove_dma(scratch.path)
        possible = {Work.COLD: _can_be_cold(scratch, not_run), Work.BESIDE_KERNEL: bool(kernel)}
        works = [work for work in Work if possible.get(work, True)]

        rounds = cleanup.enter_context(closing(Rounds(scratch, kernel)))
        cases = plan_cases(works, min(max_bytes, rounds.file_bytes), rounds.file_bytes)
        results, omissions = Schedule(rounds, deadline, announce).run(cases, contenders)
        descriptions = {contender.name: contender.description for contender in contenders}
        announce("cleaning up")
        return Report(
            machine.describe(parent, cuda), descriptions, dma, results, not_run + omissions
        )


def _find_cuda(not_run: list[Omission]) -> Cuda | None:
    found = probe()
    if isinstance(found, DeviceError):
        not_run += [
            Omission(what, found.cause) for what in ("bounce", "cufile", Work.BESIDE_KERNEL)
        ]
        return None
    return found


def _make_scratch(
    folder: Path, cuda: Cuda | None, max_bytes: int, seconds: float, not_run: list[Omission]
) -> Scratch:
    room_bytes, scarcest = machine.room(folder, cuda)
    shortage = f"there is too little free {scarcest}"
    if room_bytes < SMALLEST_BYTES:
        raise StoreError(shortage)
    wanted_bytes = min(file_bytes_for(max_bytes), room_bytes)
    scratch = Scratch(folder, wanted_bytes, seconds * _SCRATCH_SHARE_OF_TIME)
    if (file_bytes := len(scratch.data)) < max_bytes:
        why = NO_TIME if file_bytes < wanted_bytes else shortage
        not_run.append(Omission(f"sizes above {format_size(file_bytes)}", why))
    return scratch


def _gather(scratch: Scratch, cuda: Cuda | None, not_run: list[Omission]) -> list[Contender]:
    folder, on_host = scratch.path.parent, HostBuffers(scratch.data)
    if not cuda:
        return [Plain(on_host), Route("host", folder, on_host)]
    on_gpu = GpuBuffers(scratch.data, cuda.cupy)
    contenders: list[Contender] = [Plain(on_gpu), Route("bounce", folder, on_gpu)]
    try:
        cufile = Route("cufile", folder, on_gpu)
        cufile.read(scratch.path, 0, on_gpu.landing[:SMALLEST_BYTES])
        contenders.append(cufile)
    except GdsUnavailable as refusal:
        not_run.append(Omission("cufile", f"{refusal.cause}; gds-store doctor gives the fix"))
    return [*contenders, Route("host", folder, on_host)]


def _make_kernel(cuda: Cuda, not_run: list[Omission]) -> BusyKernel | None:
    try:
        return BusyKernel(cuda.cupy)
    except Exception as error:  # A missing or mismatched NVRTC fails in many ways.
        detail = " ".join(str(error).split())
        not_run.append(Omission(Work.BESIDE_KERNEL, f"CuPy cannot run a kernel here ({detail})"))
        return None


def _can_be_cold(scratch: Scratch, not_run: list[Omission]) -> bool:
    try:
        scratch.evict([0], len(scratch.data))
    except StaysCached as refusal:
        not_run.append(Omission(Work.COLD, str(refusal)))
        return False
    return True
