import json
import subprocess
import sys

import pytest

from tests import servers, support
from tests.campaign.hardships import PAYLOAD


@pytest.fixture
def run(request, tmp_path):
    service, *more = request.param.split("-")
    url, options = str(tmp_path / "store"), None
    if "gpu" in more:
        request.getfixturevalue("cupy")
    if service == "s3":
        bucket = request.getfixturevalue("s3")
        url, options = bucket.url, bucket.options
    elif service == "http":
        (tmp_path / "blob").write_bytes(PAYLOAD)
        site = request.getfixturevalue("site")
        url = site.url
        if "stream" in more:
            site.fault = lambda request, answer: servers.Response(200, {}, PAYLOAD)
    where = (
        url,
        options,
        "cuda" if "gpu" in more else "cpu",
        "cached" in more and str(tmp_path / "c"),
    )

    def run(*call):
        command = [sys.executable, "-m", "tests.campaign.hardships", json.dumps([*call, *where])]
        ran = subprocess.run(
            command,
            cwd=support.REPOSITORY,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert ran.returncode == 0, ran.stderr[-3000:]
        return int(ran.stdout)

    return run


@pytest.mark.parametrize("run", ["fs", "fs-gpu", "fs-cached", "s3", "http"], indirect=True)
def test_real_signals_at_random_moments(run, long, seed, tally):
    landed = run("signals", 150 if long else 5, seed)
    assert landed > 5
    tally("signals that landed inside a call", landed)


@pytest.mark.parametrize("run", ["fs", "fs-cached"], indirect=True)
def test_few_descriptors(run, long, tally):
    refused = run("few_descriptors", list(range(12)) if long else [0, 1, 3])
    assert refused > 5
    tally("calls rightly refused for want of descriptors", refused)


@pytest.mark.parametrize("run", ["fs-cached", "fs-gpu", "s3", "http", "http-stream"], indirect=True)
def test_a_fork_with_every_kind_of_object_open(run, tally):
    tally("calls made on both sides of a fork", run("forks"))
