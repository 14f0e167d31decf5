"""Where a GPU starts to pay, by batching and by scheduler, on the processors of this machine.

Items begin and end in host memory, so a GPU's figures include both copies. The plots go to
build/experiments/. On the simulated GPU the figures say nothing about any hardware.
"""

from __future__ import annotations

import itertools
import os
import statistics
import time
from pathlib import Path
from typing import Any

# Each CPU worker has a core already, for which BLAS's own threads would only compete.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator

import gds_store as gs
from bench import harness
from bench.kernels import WORKLOADS, Workload
from gds_store import system
from gds_store.memory import cuda

PLOTS = Path("build/experiments")
SIZES = [1, 4, 16, 64, 256, 1024, 4096]
MAX_BATCH_BYTES = 64 * harness.MIB
BATCHING_SECONDS, SCHEDULING_SECONDS = 0.25, 0.75  # of one run
RUNS = 3
DISTINCT_ITEMS = 31
COLOURS = {"cpu": "tab:blue", "cuda:0": "tab:green"}


def processors() -> tuple[list[str], str]:
    """The devices, and a description of them."""
    cpu, found = f"{system.cores()} CPU cores", cuda.probe()
    if isinstance(found, gs.DeviceError):
        return ["cpu"], f"NO GPU: {cpu} only"
    name = found.runtime.getDeviceProperties(0)["name"].decode()
    return ["cpu", "cuda:0"], f"{cpu}, and cuda:0 is {name}"


def throughput(
    workload: Workload, seconds: float, step: int = 1, **options: Any
) -> tuple[float, Any]:
    """The median of items a second, with the results checked; and `map_gpu`'s last report.

    A run is fed for so many `seconds`, and then up to a multiple of `step` items.
    """
    items, reports = workload.items(DISTINCT_ITEMS), list[Any]()
    expected = [workload.reference(*item) for item in items]

    def run(**reporting: Any) -> tuple[float, list[Any]]:
        started = time.perf_counter()

        def source() -> Any:
            for number, item in enumerate(itertools.cycle(items)):
                if not number % step and time.perf_counter() - started > seconds:
                    return
                yield item

        flow = gs.Flow.from_iter(source()).map_gpu(workload.kernel, **options)
        # One value of each result is kept, as all of them would measure the page faults.
        corners = [result.item(-1) for result in flow.iterate(**reporting)]
        return len(corners) / (time.perf_counter() - started), corners

    whole = gs.Flow.from_iter(items).map_gpu(workload.kernel, **options).collect()
    runs = [run() for _ in range(RUNS - 1)] + [run(on_report=reports.append)]
    corners = np.array([result.item(-1) for result in expected])
    pairs: list[tuple[Any, Any]] = [(whole, expected)]
    pairs += [(found, np.resize(corners, len(found))) for _, found in runs]
    if not all(np.allclose(found, wanted, rtol=1e-4, atol=1e-5) for found, wanted in pairs):
        raise SystemExit("wrong results")
    return statistics.median(rate for rate, _ in runs), reports[0].stages[1]


def batching(_: Path) -> None:
    devices, machine = processors()
    figure, panels = _figure("Batching, by the intensity of the kernel", machine)
    for workload, axes in zip(WORKLOADS, panels, strict=True):
        item_bytes = sum(array.nbytes for array in workload.items(1)[0])
        sizes = [size for size in SIZES if size * item_bytes <= MAX_BATCH_BYTES]
        print(f"\n{workload.title}: thousands of items a second ({machine})")
        print(f"  {'batch size':18}{''.join(f'{size:9}' for size in sizes)}")
        fixed = {device: _sweep(workload, device, sizes, axes) for device in devices}
        verdict = "no GPU to compare with"
        if "cuda:0" in fixed:
            best_cpu = max(fixed["cpu"])
            wins = [n for n, rate in zip(sizes, fixed["cuda:0"], strict=True) if rate > best_cpu]
            verdict = "the GPU never beats the CPU's best"
            if wins:
                verdict = f"the GPU beats the CPU's best from {wins[0]} a batch"
                axes.axvline(wins[0], color="grey", linewidth=1)
        print(f"  {verdict}")
        axes.set(title=f"{workload.title}\n{verdict}", xscale="log", yscale="log")
        axes.set_xticks(sizes, list(map(str, sizes)))
        axes.set(xlabel="items in a batch", ylabel="items a second")
        axes.minorticks_off()
        axes.yaxis.set_minor_locator(LogLocator(subs=(2, 5)))
        axes.yaxis.set_major_formatter(EngFormatter())
        axes.yaxis.set_minor_formatter(EngFormatter())
        axes.grid(alpha=0.3, which="both")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    _save(figure, "batching.png")


def _sweep(workload: Workload, device: str, sizes: list[int], axes: Any) -> list[float]:
    """Print and plot each strategy on one device, and return the rates of `Fixed`."""

    def rate(strategy: object, size: int = 1) -> tuple[float, Any]:
        return throughput(workload, BATCHING_SECONDS, size, batching=strategy, devices=[device])

    def show(name: str, xs: list[int], rates: list[float], style: str, **more: Any) -> None:
        at = "" if xs == sizes else f"   at {xs[0]}"
        print(f"  {f'{device}, {name}':18}{''.join(f'{r / 1e3:9.2f}' for r in rates)}{at}")
        axes.plot(xs, rates, style, color=COLOURS[device], label=f"{device}, {name}", **more)

    fixed = [rate(gs.batching.Fixed(size), size)[0] for size in sizes]
    show("Fixed", sizes, fixed, "o-")
    show("Timed 2 ms", sizes, [rate(gs.batching.Timed(n, 0.002))[0] for n in sizes], "^:")
    show("Single", [1], [rate(gs.batching.Single())[0]], "s", markersize=11, fillstyle="none")
    adaptive, report = rate(gs.batching.Adaptive())
    usual = max(report.batch_sizes, key=lambda size: size * report.batch_sizes[size])
    show("Adaptive", [usual], [adaptive], "*", markersize=16, markeredgecolor="black")
    return fixed


def scheduling(_: Path) -> None:
    devices, machine = processors()
    has_gpu = len(devices) > 1
    subject = "Schedulers" if has_gpu else "Schedulers, with nothing to choose between"
    figure, panels = _figure(subject, machine)
    alone = {"CPU only": {"devices": ["cpu"]}, "GPU only": {"devices": ["cuda:0"]}}
    schedules = {
        "Static, even": gs.schedule.Static([1] * len(devices)),
        "WorkStealing": gs.schedule.WorkStealing(),
        "Predictive": gs.schedule.Predictive(),
        "Feedback": gs.schedule.Feedback(),
    }
    contenders = alone | {n: {"devices": devices, "schedule": s} for n, s in schedules.items()}
    for workload, axes in zip(WORKLOADS, panels, strict=True):
        print(f"\n{workload.title}: thousands of items a second ({machine})")
        best_alone = 0.0
        for row, (name, options) in enumerate(contenders.items()):
            if name == "GPU only" and not has_gpu:
                print(f"  {name:14}   absent")
                axes.text(0, row, " there is no GPU", va="center")
                continue
            rate, report = throughput(workload, SCHEDULING_SECONDS, **options)
            line = ", ".join(f"{share:.0%} on {device}" for device, share in report.shares.items())
            if name in alone:
                best_alone = max(best_alone, rate)
            else:
                line += f"; {rate / best_alone:.2f}x the best single processor"
            print(f"  {name:14}{rate / 1e3:9.2f}   {line}")
            left = 0.0
            for device in devices:
                width = rate * report.shares.get(device, 0)
                label = f"items that ran on {device}" if not row else None
                axes.barh(row, width, left=left, color=COLOURS[device], label=label)
                left += width
        axes.axvline(best_alone, color="black", linestyle="--", label="the best single processor")
        axes.set_yticks(range(len(contenders)), list(contenders))
        axes.set(title=workload.title, xlabel="items a second")
        axes.set_xlim(0, 1.05 * axes.dataLim.xmax)
        axes.xaxis.set_major_formatter(EngFormatter())
        axes.invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    _save(figure, "scheduling.png")


def _figure(title: str, machine: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(14, 5), layout="constrained")
    figure.suptitle(f"{title} ({machine})", fontweight="bold")
    return figure, figure.subplots(1, len(WORKLOADS))


def _save(figure: Figure, name: str) -> None:
    PLOTS.mkdir(parents=True, exist_ok=True)
    figure.savefig(PLOTS / name, dpi=110)
    print(f"\nplotted in {PLOTS / name}")


if __name__ == "__main__":
    harness.main(batching, scheduling)
