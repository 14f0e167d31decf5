"""One suite for every service and route. "direct" is the fs service with O_DIRECT throughout."""

import pytest

SERVICES = ("fs", "direct", "memory", "s3", "http")
COMBINATIONS = [*(f"{s}-{route}" for s in SERVICES for route in ("host", "bounce")), "fs-cufile"]
# These run once more through a cache, and so does S3 in test_read.py.
CACHED = ("fs-host", "fs-cufile")


def pytest_generate_tests(metafunc):
    """HTTP is read-only, so it takes part in the tests of test_read.py and those that name it."""
    if "setup" in metafunc.fixturenames:
        reading = metafunc.module.__name__.endswith("test_read")
        names = [name for name in COMBINATIONS if reading or "http" not in name]
        if only := metafunc.definition.get_closest_marker("on"):
            names = only.args
        if also := metafunc.definition.get_closest_marker("also_on"):
            names = [*names, *also.args]
        cached = (*CACHED, "s3-bounce") if reading else CACHED
        names = [*names, *(f"{name}-cached" for name in names if name in cached)]
        metafunc.parametrize("setup", names, indirect=True)


@pytest.fixture
def setup(request, make_setup):
    return make_setup(*request.param.split("-"))


@pytest.fixture
def transfers():
    return []


@pytest.fixture
def store(setup, transfers):
    with setup.open_store(on_transfer=transfers.append) as store:
        yield store
    # Bytes from a file's read() are always host memory.
    assert {transfer.route for transfer in transfers} <= {setup.route, "host"}


@pytest.fixture
def memory(setup):
    return setup.memory


@pytest.fixture
def seed(setup):
    return setup.seed


@pytest.fixture
def backend(setup):
    return setup.backend
