"""A run of the benchmark, which finds the contenders that work here and measures them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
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
from gds_store.cli.sizes import format_size
from gds_store.memory.cuda import Cuda, probe
from gds_store.routes.cufile import load as load_kvikio
from gds_store.services import urls

_SCRATCH_SHARE_OF_TIME = 0.15

_S = TypeVar("_S", bound=Scratch)


class Run(ExitStack):
    """One run, within a budget of time. The end of its `with` block removes what it has made."""

    def __init__(self, max_bytes: int, seconds: float, announce: Callable[[str], None]) -> None:
        super().__init__()
        self._max_bytes, self._seconds, self._announce = max_bytes, seconds, announce
        self._deadline = monotonic() + seconds
        self._not_run: list[Omission] = []

    def local(self, parent: Path) -> Report:
        """Benchmark the storage of a directory, in a folder of its own."""
        folder = self.enter_context(scratch_folder(parent))
        cuda = self._find_cuda("bounce", "cufile", Work.BESIDE_KERNEL)
        kernel = self._make_kernel(cuda) if cuda else None

        self._announce("writing a scratch file")
        scratch = self._make_scratch(partial(ScratchFile, folder), *machine.room(folder, cuda))
        on_host, dma, link = HostBuffers(scratch.data), None, None
        contenders: list[Contender] = [Plain(on_host)]
        if cuda:
            on_gpu = GpuBuffers(scratch.data, cuda.cupy)
            if cufile := self._cufile(scratch, on_gpu):
                self._announce("asking cuFile whether it uses DMA")
                dma = prove_dma(scratch.path)
            link = on_gpu.link_gb_per_second()
            bounce, auto = (Route(name, folder, on_gpu) for name in ("bounce", "auto"))
            contenders = [Plain(on_gpu), bounce, *cufile, auto, *self._kvikio(on_gpu, bool(cufile))]
        contenders.append(Route("host", folder, on_host))

        works = LOCAL_WORKS - (set() if kernel else {Work.BESIDE_KERNEL})
        try:
            scratch.evict([0], len(scratch.data))
        except StaysCached as refusal:
            self._omit(Work.COLD, str(refusal))
            works -= COLD_WORKS
        facts = machine.describe(str(parent), machine.storage_of(parent), cuda)
        report = Report(facts, {}, dma, [], [], link)
        return self._race(report, Rounds(scratch, kernel), works, contenders)

    def remote(self, url: str, options: dict[str, str]) -> Report:
        """The same for a remote service, below a prefix of its own."""
        self._omit("cufile", "cuFile reads local files only")
        folder = self.enter_context(scratch_prefix(url, options))
        cuda = self._find_cuda("bounce")

        self._announce("writing a scratch object")
        bucket = Bucket(folder, options)
        scratch = self._make_scratch(partial(ScratchObject, bucket), *machine.room(None, cuda))
        on_host = HostBuffers(scratch.data)
        on_gpu = GpuBuffers(scratch.data, cuda.cupy) if cuda else None
        contenders: list[Contender] = [
            PlainOpendal(bucket, on_gpu or on_host),
            *([Route("bounce", folder, on_gpu, options)] if on_gpu else []),
            Route("host", folder, on_host, options),
        ]
        facts = machine.describe(urls.label(url), f"remote, {urls.parse(url).scheme}", cuda)
        report = Report(facts, {}, None, [], [])
        return self._race(report, Rounds(scratch), REMOTE_WORKS, contenders)

    def _race(
        self, report: Report, rounds: Rounds, works: set[Work], contenders: list[Contender]
    ) -> Report:
        self.callback(rounds.close)
        cases = plan_cases(works, min(self._max_bytes, rounds.file_bytes), rounds.file_bytes)
        load = machine.CpuLoad()
        results, omissions = Schedule(rounds, self._deadline, self._announce).run(cases, contenders)
        self._announce("cleaning up")
        report = report._replace(
            contenders={contender.name: contender.description for contender in contenders},
            results=results,
            not_run=self._not_run + omissions,
            load=load.share(),
        )
        return report._replace(verdict=verdict(report))

    def _omit(self, what: str, why: str) -> None:
        self._not_run.append(Omission(what, why))

    def _find_cuda(self, *needed_for: str) -> Cuda | None:
        self._announce("looking for a GPU")
        if isinstance(found := probe(), DeviceError):
            self._not_run += [Omission(what, found.cause) for what in needed_for]
            return None
        self.enter_context(found.gpu(0).current())
        return found

    def _make_kernel(self, cuda: Cuda) -> BusyKernel | None:
        try:
            return BusyKernel(cuda.cupy)
        except Exception as error:  # A missing or mismatched NVRTC fails in many ways.
            detail = " ".join(str(error).split())
            self._omit(Work.BESIDE_KERNEL, f"CuPy cannot run a kernel here ({detail})")
            return None

    def _make_scratch(self, make: Callable[[int, float], _S], room_bytes: int, scarcest: str) -> _S:
        shortage = f"there is too little free {scarcest}"
        if room_bytes < SMALLEST_BYTES:
            raise StoreError(shortage)
        wanted_bytes = min(file_bytes_for(self._max_bytes), room_bytes)
        scratch = make(wanted_bytes, self._seconds * _SCRATCH_SHARE_OF_TIME)
        if (file_bytes := len(scratch.data)) < self._max_bytes:
            why = NO_TIME if file_bytes < wanted_bytes else shortage
            self._omit(f"sizes above {format_size(file_bytes)}", why)
        return scratch

    def _cufile(self, scratch: Scratch, buffers: GpuBuffers) -> list[Contender]:
        try:
            route = Route("cufile", scratch.path.parent, buffers)
            route.read(scratch.path, 0, buffers.destination[:SMALLEST_BYTES])
        except GdsUnavailable as refusal:
            self._omit("cufile", f"{refusal.cause}; gds-store doctor gives the fix")
            return []
        return [route]

    def _kvikio(self, buffers: GpuBuffers, has_cufile: bool) -> list[Contender]:
        """At its best: on many threads, and without a cuFile that would only go by POSIX I/O."""
        try:
            kvikio = load_kvikio()
        except GdsUnavailable as refusal:
            self._omit("kvikio", refusal.cause)
            return []
        mode = {} if has_cufile else {"compat_mode": kvikio.CompatMode.ON}
        self.enter_context(kvikio.defaults.set({"num_threads": MOST_THREADS, **mode}))
        return [Kvikio(kvikio, buffers)]
