import os
from pathlib import Path

import pytest

import gds_store as gs
from gds_store.services import urls


@pytest.mark.parametrize("spoil", [Path, os.path.abspath, "\ufeff{}".format])
@pytest.mark.parametrize("scheme", ["abfs", "wasbs", "s3n", "hdfs"])
def test_a_damaged_url_of_another_tool_is_no_local_path(scheme, spoil, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gs.InvalidPath, match="looks like a damaged"):
        gs.Store(spoil(f"{scheme}://container/run"))


def test_a_chain_keeps_a_web_urls_query_behind_its_name():
    assert urls.split("simplecache::http://h/d/x.npy?a=b") == (
        "gds::simplecache::http://h/d/x.npy?a=b",
        "",
    )
