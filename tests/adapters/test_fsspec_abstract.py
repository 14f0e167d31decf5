"""fsspec's own suite, on the local engine and on a wrapped filesystem."""

import fsspec
import pytest
from fsspec.tests import abstract


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture(params=["local", "wrapped"])
    def fs(self, request):
        wrapped = fsspec.filesystem("memory") if request.param == "wrapped" else None
        return fsspec.filesystem("gds", fs=wrapped)

    @pytest.fixture
    def fs_path(self, fs, tmp_path):
        yield (path := str(tmp_path / "remote"))
        if fs.exists(path):
            fs.rm(path, recursive=True)


# A class for each, as two of them have a test of the same name.
class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass
