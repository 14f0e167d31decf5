import pytest

import gds_store as gs
from tests import servers
from tests.services.s3.mock import MockS3


@pytest.fixture
def mock():
    with MockS3() as server:
        yield server


@pytest.fixture
def proxy(s3):
    """It stands before the real server. `proxy.store()` goes through it."""
    with servers.Server(servers.forward(s3.server.endpoint)) as server:
        options = s3.options | {"endpoint": server.url}
        server.store = lambda **more: gs.Store(s3.url, options=options, **{"device": "cpu"} | more)
        yield server


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Writes AWS's configuration file from lines that "; " separates."""

    def write(text):
        (tmp_path / "config").write_text(text.replace("; ", "\n"))
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))

    return write
