"""Two saved reports, side by side."""

from __future__ import annotations

from typing import Any, NamedTuple

from rich.console import Console

from gds_store import StoreError
from gds_store.cli.bench import table
from gds_store.cli.bench.report import Report, Result
from gds_store.cli.terminal import printable


class Pair(NamedTuple):
    """One contender's results for one case, in both reports."""

    a: Result
    b: Result

    @property
    def ratio(self) -> float:
        return self.b.gb_per_second.over(self.a.gb_per_second).median

    @property
    def change(self) -> str:
        if not (self.a.turns and self.b.turns):
            return "no spread"
        ratio = self.b.gb_per_second.over(self.a.gb_per_second)
        return "faster" if ratio.low > 1 else "slower" if ratio.high < 1 else "in spread"


def pairs(a: Report, b: Report) -> list[Pair]:
    others = b.by_case()
    found = [
        Pair(result, others[case][name])
        for case, row in a.by_case().items()
        for name, result in row.items()
        if name in others.get(case, ())
    ]
    if not found:
        raise StoreError("the two reports have no case in common")
    return found


def as_json(a: Report, b: Report) -> dict[str, Any]:
    return {
        "machine": [a.machine, b.machine],
        "verdict": [a.verdict, b.verdict],
        "results": [
            {"a": p.a.as_json(), "b": p.b.as_json(), "ratio": p.ratio, "change": p.change}
            for p in pairs(a, b)
        ],
    }


def show(a: Report, b: Report, console: Console) -> None:
    found = pairs(a, b)
    facts = [(t, a.machine.get(t, "-"), b.machine.get(t, "-")) for t in a.machine | b.machine]
    console.print(table.grid([("", "A", "B"), *facts]))
    for name in dict.fromkeys(pair.a.contender for pair in found):
        rows = {
            p.a.case: [*map(_bandwidth, p), f"{p.ratio:.2f}", p.change]
            for p in found
            if p.a.contender == name
        }
        table.print_table(console, f"{printable(name)}, GB/s", ("A", "B", "B / A", "B is"), rows)
    console.print()
    alone = [
        (f"only in {label}", _unmatched(report, [pair[side] for pair in found]))
        for side, (label, report) in enumerate({"A": a, "B": b}.items())
    ]
    verdicts = [("verdict A", a.verdict), ("verdict B", b.verdict)]
    console.print(table.grid(row for row in (*alone, *verdicts) if row[1]))


def _bandwidth(result: Result) -> str:
    figure = result.gb_per_second
    return table.cell(figure) if result.turns else table.number(figure.median)


def _unmatched(report: Report, matched: list[Result]) -> str:
    names = {result.contender for result in matched}
    rest = [result for result in report.results if result not in matched]
    return "; ".join(
        dict.fromkeys(str(r.case) if r.contender in names else r.contender for r in rest)
    )
