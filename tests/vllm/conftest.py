"""`make test-vllm` runs these tests, in an environment that has vLLM."""

import importlib.util
import sys
import tempfile
from pathlib import Path

import pytest

if importlib.util.find_spec("vllm"):
    sys.path.append(str(Path(__file__).parents[2]))  # after the installed package
    from tests.vllm.cpu import install_platform

    _plugins = tempfile.TemporaryDirectory()
    install_platform(Path(_plugins.name))
    pytest.register_assert_rewrite("tests.vllm.harness")
else:
    collect_ignore_glob = ["test_*"]


@pytest.fixture(params=["tier", "spec"])
def way(request):
    return request.param


@pytest.fixture
def model(tmp_path, monkeypatch):
    from tests.vllm.harness import write_model

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(Path.home() / ".cache/vllm"))
    return write_model(tmp_path / "model")


@pytest.fixture
def start(way, model, tmp_path):
    """Starts an `Engine` on the test's model and folder. `settings` go on top of the usual."""
    from tests.vllm.harness import Engine

    def start(settings=None, model=model, **options):
        usual = {"disk": str(tmp_path / "blocks"), "disk_bytes": 1 << 28}
        return Engine(model, way, usual | (settings or {}), **options)

    return start
