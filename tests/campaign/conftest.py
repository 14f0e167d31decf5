"""A seeded beating: short by default, and at full length by `pytest --long tests/campaign`."""

import threading
from collections import Counter
from pathlib import Path

import pytest

from gds_store.machine import platform


def pytest_collection_modifyitems(config, items):
    if config.getoption("long"):
        for item in items:
            if Path(__file__).parent in item.path.parents:
                item.add_marker(pytest.mark.timeout(0), append=False)


@pytest.fixture(scope="session")
def long(pytestconfig):
    return pytestconfig.getoption("long")


@pytest.fixture
def seed(pytestconfig):
    chosen = pytestconfig.getoption("seed")
    print(f"to repeat: --seed {chosen}")  # Shown beside a failure.
    return chosen


@pytest.fixture
def tally(record_property):
    """`tally(name, n)` adds to a sum that is printed when the run ends. Any thread may call it."""
    counts, lock = Counter(), threading.Lock()

    def add(name, n=1):
        with lock:
            counts[name] += int(n)

    yield add
    record_property("tally", dict(counts))


@pytest.fixture
def gds(cupy, tmp_path):
    """cuFile for files in `tmp_path`, in other processes too."""
    with (tmp_path / "trial").open("wb") as file:
        obstacle = platform.gds_obstacle(file.fileno())
    (tmp_path / "trial").unlink()
    if obstacle:
        pytest.skip(f"needs GDS, real or simulated: {obstacle.cause}")
