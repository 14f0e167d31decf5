import os
from pathlib import Path

import pytest

import gds_store as gs


@pytest.mark.parametrize("spoil", [Path, os.path.abspath, "\ufeff{}".format])
@pytest.mark.parametrize("scheme", ["abfs", "wasbs", "s3n", "hdfs"])
def test_a_damaged_url_of_another_tool_is_no_local_path(scheme, spoil, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gs.InvalidPath, match="looks like a damaged"):
        gs.Store(spoil(f"{scheme}://container/run"))
