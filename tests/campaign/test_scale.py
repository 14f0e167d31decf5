"""Ten times the usual sizes, in bounded memory. Each test runs in a process of its own."""

import json
import os
import shutil
import subprocess

import pytest

from tests import support
from tests.campaign.loads import GIB, STAGING_BYTES
from tests.support import MIB

SLACK_BYTES = 12 * MIB
PROGRAM = """
    import json, sys
    from tests.campaign import loads
    name, *arguments = json.loads(sys.argv[1])
    getattr(loads, name)(*arguments)
"""


@pytest.fixture
def run(tmp_path, seed):
    def run(load, *arguments):
        text = json.dumps([load, str(tmp_path), seed, *arguments])
        command = support.python_command(PROGRAM, text)
        ran = subprocess.run(command, cwd=support.REPOSITORY, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr
        return json.loads(ran.stdout)

    yield run
    shutil.rmtree(tmp_path)


@pytest.fixture(params=["host", "bounce", "cufile"])
def route(request):
    if request.param != "host":
        request.getfixturevalue("cupy" if request.param == "bounce" else "gds")
    return request.param


def test_a_huge_file(run, route, tmp_path, long, tally):
    # The short run has its bytes beyond 4 GiB too, after a hole.
    hole_bytes, nbytes = (0, 10 * GIB) if long else (4 * GIB - 32 * MIB, 64 * MIB)
    if shutil.disk_usage(tmp_path).free < nbytes + GIB:
        pytest.skip(f"needs {nbytes >> 30} GiB of free disk")
    excess_bytes = run("huge_file", route, hole_bytes, nbytes)
    assert excess_bytes < STAGING_BYTES + SLACK_BYTES
    tally("scale: MiB written as one file, read back and compared", nbytes // MIB)
    tally(f"scale: MiB of memory beyond the buffers, huge file by {route}", excess_bytes // MIB)


def test_very_many_ranges(run, route, long, tally):
    count = 1_000_000 if long else 20_000
    excess_bytes = run("many_ranges", route, count)
    assert excess_bytes < STAGING_BYTES + SLACK_BYTES + 100 * count
    tally("scale: ranges read and compared", 2 * count)
    tally(f"scale: MiB of memory beyond the buffers, ranges by {route}", excess_bytes // MIB)


def test_a_huge_listing(run, tmp_path, long, tally):
    count = 1_000_000 if long else 15_000
    if 0 < os.statvfs(tmp_path).f_favail < 2 * count:
        pytest.skip(f"needs room for {count} files")
    excess_bytes = run("huge_listing", count)
    assert excess_bytes < 3 * MIB
    tally("scale: files in one listing", count)
    tally("scale: MiB of memory for that listing", excess_bytes // MIB)
