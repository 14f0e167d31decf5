"""The `map_gpu` operator: the check of its arguments, and the choice of processors for each run."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence

from gds_store.errors import DeviceError
from gds_store.flow.batching import Adaptive
from gds_store.flow.contract import Item, Operator, Run
from gds_store.flow.kernel import Function, Kernel, as_kernel, function_for, name_of
from gds_store.flow.offload.batch_sizers import Batching
from gds_store.flow.offload.local import local_processor
from gds_store.flow.offload.pipeline import Pipeline
from gds_store.flow.offload.policies import Schedule
from gds_store.flow.offload.processor import Processor, ProcessorPool
from gds_store.flow.offload.scheduler import Scheduler
from gds_store.flow.offload.stats import RunStats
from gds_store.flow.schedule import Feedback
from gds_store.memory import cuda
from gds_store.memory import devices as memory_devices


class MapGpu(Operator):
    """The operator that runs a kernel on batches of items.

    Whatever depends on the machine is left to `run`, since a flow may be sent to another.
    """

    takes_parts = True

    def __init__(
        self,
        kernel: Kernel | Function,
        batching: Batching | None = None,
        schedule: Schedule | None = None,
        devices: Iterable[str] | str | None = None,
        pool: ProcessorPool | None = None,
    ) -> None:
        self._kernel = as_kernel(kernel)
        self.name = f"map_gpu({name_of(self._kernel)})"
        if not isinstance(batching, Batching | None):
            raise TypeError(f"batching must be such as gs.batching.Fixed(64), not {batching!r}")
        if not isinstance(schedule, Schedule | None):
            raise TypeError(f"schedule must be such as gs.schedule.Feedback(), not {schedule!r}")
        if pool is not None and not hasattr(pool, "__gds_processors__"):
            raise TypeError(f"pool must be an AcceleratorPool, not {type(pool).__name__}")
        self._batching = batching or Adaptive()
        self._schedule = schedule or Feedback()
        self._devices = None if devices is None else _checked(devices, self._kernel)
        if self._devices == () and pool is None:
            raise ValueError("devices is empty, and there is no pool")
        self._pool = pool

    def run(self, items: Iterator[Item], run: Run) -> Generator[Item, None, None]:
        processors = self._local_processors()
        try:
            if self._pool is not None:
                if not (nodes := self._pool.__gds_processors__(self._kernel)):
                    raise DeviceError(f"the pool of {self.name} has no nodes")
                if self._devices is None and self._kernel.cpu is self._kernel.gpu:
                    for processor in processors:
                        processor.is_optional = processor.memory == "cpu"
                processors += nodes
            names = [processor.name for processor in processors]
            if len(set(names)) < len(names):
                raise ValueError(f"a processor is named twice in {', '.join(names)}")
            spare = self._pool is not None and self._devices is None
            scheduler = Scheduler(
                processors, self._batching, self._schedule, run.queue_bytes, spare_locals=spare
            )
        except BaseException:
            for processor in processors:
                processor.close()
            raise
        stats = RunStats(self.name, names, self._notes())
        run.report = stats.report
        yield from Pipeline(self.name, run, scheduler, stats).results(items)

    def _local_processors(self) -> list[Processor]:
        kernel = self._kernel
        if self._devices is not None:
            return [local_processor(kernel, device) for device in self._devices]
        if self._pool is not None and kernel.cpu is None and _why_no_gpu():
            return []
        first = local_processor(kernel)
        if first.memory == "cpu" or kernel.cpu is None:
            return [first]
        cpu = local_processor(kernel, "cpu")
        cpu.is_optional = kernel.cpu is kernel.gpu
        return [first, cpu]

    def _notes(self) -> Sequence[str]:
        wanted = self._devices is None or "auto" in self._devices
        if wanted and self._pool is None and self._kernel.gpu and (lack := _why_no_gpu()):
            return [f"the CPU function ran, as {lack}"]
        return []


def _why_no_gpu() -> str | None:
    found = cuda.probe()
    return found.cause if isinstance(found, DeviceError) else None


def _checked(devices: Iterable[str] | str, kernel: Kernel) -> tuple[str, ...]:
    if not isinstance(devices, Iterable):
        raise TypeError(f'devices must be a list such as ["cpu", "cuda:0"], not {devices!r}')
    names = (
        (devices,)
        if isinstance(devices, str)
        else tuple(d if isinstance(d, str) else memory_devices.name_of(d) for d in devices)
    )
    for name in names:
        if name.startswith(("MIG-", "GPU-")):
            raise ValueError(f'list {name} in CUDA_VISIBLE_DEVICES, and name it as "cuda:N"')
        kind, _ = memory_devices.parse(name)
        if kind != "auto":
            function_for(kernel, name, is_gpu=kind != "cpu")
        if names.count(name) > 1:
            raise ValueError(f"devices names {name!r} twice")
    return names
