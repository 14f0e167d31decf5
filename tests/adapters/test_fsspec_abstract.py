"""fsspec's own suite, on the local engine and on a wrapped filesystem."""

import fsspec
import pytest
from fsspec.tests import abstract


class Suite(
    abstract.AbstractCopyTests,
    abstract.AbstractGetTests,
    abstract.AbstractPutTests,
    abstract.AbstractOpenTests,
    abstract.AbstractPipeTests,
    abstract.AbstractFixtures,
):
    pass


class TestLocal(Suite):
    @pytest.fixture
    def fs(self):
        return fsspec.filesystem("gds")

    @pytest.fixture
    def fs_path(self, tmp_path):
        return str(tmp_path / "remote")


class TestWrapped(Suite):
    @pytest.fixture
    def fs(self):
        return fsspec.filesystem("gds", target_protocol="memory")

    @pytest.fixture
    def fs_path(self, tmp_path):
        yield f"/{tmp_path.name}"
        if (memory := fsspec.filesystem("memory")).exists(tmp_path.name):
            memory.rm(tmp_path.name, recursive=True)
