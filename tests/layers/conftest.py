import pytest

from tests.layers.caching import Origin


@pytest.fixture
def origin(tmp_path):
    return Origin(tmp_path / "origin")
