"""The compiled core by itself. `sanitized` runs these tests under the sanitizers."""

import pytest

import gds_store as gs
from gds_store import core
from tests.core import places


@pytest.fixture
def gpu():
    try:
        gpu = places.shared_gpu()
    except gs.DeviceError as error:
        pytest.skip(f"needs a GPU, real or simulated: {error.cause}")
    yield gpu
    assert not gpu.ring.taken


@pytest.fixture(params=["host", "gpu"])
def memory(request):
    yield places.Host() if request.param == "host" else request.getfixturevalue("gpu")
    assert not core.taken()
