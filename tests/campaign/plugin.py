"""The campaign's flags and its closing counts.

They are not in conftest.py, which is read too late for a flag, and never by the process that
reports for xdist's workers.
"""

from collections import Counter


def pytest_addoption(parser):
    group = parser.getgroup("campaign")
    group.addoption("--long", action="store_true", help="run tests/campaign at full length")
    group.addoption("--seed", type=int, default=0, help="the seed of tests/campaign's choices")


def pytest_terminal_summary(terminalreporter, config):
    sums = Counter()
    for reports in terminalreporter.stats.values():
        for report in reports:
            if getattr(report, "when", None) == "teardown":
                sums.update(dict(report.user_properties).get("tally", {}))
    if sums:
        terminalreporter.section(f"campaign with seed {config.getoption('seed')}")
        for name, total in sorted(sums.items()):
            terminalreporter.line(f"{total:>16,}  {name}")
