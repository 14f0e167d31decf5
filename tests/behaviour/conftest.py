"""One suite for every service and route. "direct" is the fs service with O_DIRECT throughout."""

import pytest

COMBINATIONS = [
    *(
        f"{service}-{route}"
        for service in ("fs", "direct", "memory")
        for route in ("host", "bounce")
    ),
    "fs-cufile",
]


def pytest_generate_tests(metafunc):
    if "setup" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("on")
        metafunc.parametrize("setup", only.args if only else COMBINATIONS, indirect=True)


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
