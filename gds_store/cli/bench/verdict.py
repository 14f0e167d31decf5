"""The verdict on whether GDS is worth it. It is a pure function of the figures."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile

from gds_store.cli.bench.cases import Case, Work
from gds_store.cli.bench.report import Report, Result
from gds_store.cli.bench.table import duration, number
from gds_store.cli.bench.timing import Figure
from gds_store.cli.sizes import MIB, format_size

# A lead counts from here, if the two ranges do not meet.
_LEAD = 1.1
# A ratio that may be this much more or less than it seems decides nothing.
_MAX_UNCERTAINTY = 1.5
_MOST_LOAD = 0.25
# Shorter reads show the storage's latency, and not its limit.
_LARGE_BYTES = 16 * MIB
_PCIE_4_GB_PER_SECOND = 25

_Row = dict[str, Result]


def verdict(report: Report) -> str:
    rows = report.by_case()
    if report.load > _MOST_LOAD:
        return (
            f"No verdict: other processes took {report.load:.0%} of the CPUs meanwhile. "
            "Run it again when the machine is idle."
        )
    if any(case.work is Work.REMOTE_READ for case in rows):
        return _remote(_reads(rows, Work.REMOTE_READ, "plain"))
    if not (cold := _reads(rows, Work.COLD, "host")):
        return "No verdict: GDS is for reads that miss the page cache, and none could be timed."
    with_gds = [row for row in cold if {"cufile", "bounce"} <= row.keys()]
    if with_gds and not (report.dma and report.dma.verdict is False):
        proved = report.dma and report.dma.verdict
        doubt = [] if proved else ["DMA could not be proved, so cuFile may have used host memory."]
        if with_gds[-1]["cufile"].case.size_bytes < _LARGE_BYTES:
            return (
                f"No verdict: GDS is for reads of {format_size(_LARGE_BYTES)} and more, and the "
                f"largest cold one was {_size(with_gds[-1])}. Raise --max-size or --seconds."
            )
        return " ".join([*doubt, *_gain(with_gds), _auto(rows)])
    return " ".join([*_bound(report, cold[-1]), *([_auto(rows)] if with_gds else [])])


def _reads(rows: dict[Case, _Row], work: Work, needed: str) -> list[_Row]:
    return [r for c, r in rows.items() if c.work is work and c.threads == 1 and needed in r]


def _ratio(row: _Row, name: str, other: str) -> Figure:
    return row[name].gb_per_second.over(row[other].gb_per_second)


def _leads(ratio: Figure) -> bool:
    return ratio.median >= _LEAD and ratio.low > 1


def _is_inconclusive(ratio: Figure) -> bool:
    return (
        ratio.low < ratio.median / _MAX_UNCERTAINTY or ratio.high > ratio.median * _MAX_UNCERTAINTY
    )


def _size(row: _Row) -> str:
    return format_size(next(iter(row.values())).case.size_bytes)


def _times(ratio: Figure) -> str:
    return f"{ratio.median:.2f} times ({ratio.low:.2f} to {ratio.high:.2f})"


def _gain(rows: list[_Row]) -> Iterator[str]:
    def wins(row: _Row) -> bool:
        return _leads(_ratio(row, "cufile", "bounce"))

    last, ratio = rows[-1], _ratio(rows[-1], "cufile", "bounce")
    if streak := list(takewhile(wins, reversed(rows))):
        yield f"GDS wins on cold reads from {_size(streak[-1])} on."
    elif _is_inconclusive(ratio) and ratio.high > _LEAD:
        yield (
            f"No verdict: the samples spread too widely. At {_size(last)} GDS has anything from "
            f"{ratio.low:.2f} to {ratio.high:.2f} times the bandwidth of the bounce route. "
            "Raise --seconds, or wait until the storage is idle."
        )
        return
    elif sizes := ", ".join(_size(row) for row in rows if wins(row)):
        yield f"GDS wins on cold reads of {sizes}, but not on the largest."
    else:
        yield f"GDS has no clear lead on cold reads of any size up to {_size(last)}."
    cpu = [number(last[name].cpu_seconds_per_gb.median) for name in ("cufile", "bounce")]
    wait = [duration(rows[0][name].p50_seconds.median) for name in ("cufile", "bounce")]
    yield (
        f"At {_size(last)} it has {_times(ratio)} the bandwidth of the bounce route, and takes "
        f"{cpu[0]} CPU seconds per GB against {cpu[1]}. A read of {_size(rows[0])} takes "
        f"{wait[0]} against {wait[1]}."
    )


def _auto(rows: dict[Case, _Row]) -> str:
    missed = [
        (_ratio(row, other, "auto").median, str(case), other)
        for case, row in rows.items()
        for other in ("cufile", "bounce")
        if {"auto", other} <= row.keys() and row["auto"].route != other
        if _leads(_ratio(row, other, "auto"))
    ]
    if not missed:
        return 'gds="auto" chooses well: the other route was never clearly faster.'
    gain, case, other = max(missed)
    setting = "require" if other == "cufile" else "never"
    return (
        f'gds="auto" misses the faster route in {len(missed)} of {len(rows)} cases. The worst is '
        f'{case}, where gds="{setting}" is {gain:.1f} times as fast.'
    )


def _bound(report: Report, row: _Row) -> Iterator[str]:
    """GDS can outrun neither the storage nor the link."""
    link = report.link_gb_per_second
    if report.dma:
        yield "cuFile goes through host memory here, so this is not GDS."
    else:
        yield "GDS does not work here." if link else "There is no GPU here."
    if row["host"].case.size_bytes < _LARGE_BYTES:
        yield (
            f"No verdict: the storage's limit shows from {format_size(_LARGE_BYTES)} on. "
            "Raise --max-size or --seconds."
        )
        return
    storage = max(result.gb_per_second for result in row.values())
    gives = f"The storage gives {number(storage.median)} GB/s"
    if not link or "bounce" not in row:
        below = storage.high < _PCIE_4_GB_PER_SECOND / 2
        yield (
            f"{gives} ({number(storage.low)} to {number(storage.high)}), and a GPU on PCIe 4 takes "
            f"about {_PCIE_4_GB_PER_SECOND}. "
            + (
                "So the storage would be the limit, and GDS could add little bandwidth."
                if below
                else "Only a run with a GPU can show what GDS would add."
            )
        )
        return
    bounce = row["bounce"]
    gain = min(storage, link).over(bounce.gb_per_second)
    yield (
        f"{gives} and the link to the GPU {number(link.median)}; the bounce route reaches "
        f"{number(bounce.gb_per_second.median)} at {_size(row)}."
    )
    if _is_inconclusive(gain):
        yield (
            "No verdict: the samples spread too widely, and allow GDS anything up to "
            f"{gain.high:.1f} times that. Raise --seconds, or wait until the storage is idle."
        )
        return
    cpu = bounce.cpu_seconds_per_gb.median
    yield (
        f"So GDS could give at most {max(gain.median, 1):.2f} times that bandwidth "
        f"({max(gain.high, 1):.2f} at the edge of the spread), and save at most {number(cpu)} CPU "
        f"seconds per GB, which is {cpu * bounce.gb_per_second.median:.1f} cores at full speed."
    )


def _remote(rows: list[_Row]) -> str:
    said = "GDS cannot help here, as cuFile reads local files only."
    row = rows[-1] if rows else {}
    route = "bounce" if "bounce" in row else "host"
    if route in row:
        ratio = _times(_ratio(row, route, "plain"))
        said += f" At {_size(row)} the {route} route has {ratio} the plain way's bandwidth."
    return said
