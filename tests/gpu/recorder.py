"""A plugin that adds each test's outcome to the GPU report's records, as soon as it is known."""

from bench import records


def pytest_configure(config):
    # xdist's workers pass their reports on to the first process.
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder())


class Recorder:
    def pytest_collectreport(self, report):
        if not report.passed:
            _record(report)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            _record(report)


def _record(report):
    if isinstance(report.longrepr, tuple):
        reason = report.longrepr[2].removeprefix("Skipped: ")
    elif crash := getattr(report.longrepr, "reprcrash", None):
        reason = crash.message
    else:
        reason = report.longreprtext[-200:]
    gpu = report.nodeid.startswith("tests/gpu/")
    records.add("test", test=report.nodeid, outcome=report.outcome, reason=reason[:500], gpu=gpu)
