"""An error at each system, CUDA and cuFile call of a read and of a write, in turn.

Each must end in the right result or a clear error, leave the object whole, leak nothing, and let
the next call work. The calls are those that a clean run is seen to make. The long run fails every
one of them in every way, and the short run a few for each scenario.
"""

import json
import os
import subprocess
import sys

import pytest

from tests import support

support.optional("zarr")
SCENARIOS = support.optional("tests.campaign.scenarios").SCENARIOS
FIRST_USES = ("read_ranges-host-bypass", "write-bounce-bypass", "read-cufile-bypass")


@pytest.fixture(scope="module")
def subject(tmp_path_factory, shim_library):
    """Sends a request to trials.py, and returns its answer and its log."""
    folder = tmp_path_factory.mktemp("injection")
    log = folder / "log"
    with (
        log.open("a") as errors,
        subprocess.Popen(
            [sys.executable, "-m", "tests.campaign.trials"],
            env=os.environ | {"LD_PRELOAD": str(shim_library)},
            cwd=support.REPOSITORY,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as process,
    ):

        def ask(**request):
            errors.truncate(0)
            print(json.dumps(request), file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, log.read_text()
            return json.loads(answer), log.read_text()

        yield ask


@pytest.fixture
def beat(request, subject, tmp_path, site, long, seed, tally):
    def run(name, *, first_use):
        route = name.split("-")[1]
        if route != "host":
            simgpu = request.getfixturevalue("simgpu")
            if route != "bounce" and not simgpu.gds_enabled():
                pytest.skip("needs tests/simgpu/run --gds")
        if name.startswith("torch"):
            if not long:
                pytest.skip("PyTorch takes seconds to import, so this is for --long")
            support.optional("torch")
        # Several pieces, and ragged. From 4 MiB the router would choose cuFile by itself.
        size = (4 if long or route == "auto" else 2) * support.MIB + 4097
        rig = {"name": name, "folder": str(tmp_path), "url": site.url, "size": size, "seed": seed}
        answer, log = subject(long=long, first_use=first_use, **rig)
        print(log[max(log.rfind("Fault("), 0) :])  # where it crashed or hung, if it did
        for what, count in answer["counts"].items():
            tally(f"errors injected {what}", count)
        tally("scenarios of injected errors")
        assert not answer["problems"], "\n".join(answer["problems"])
        assert answer["counts"], "no fault was reached"
        return answer["calls"]

    return run


@pytest.mark.parametrize("name", SCENARIOS)
def test_an_error_at_any_call_gives_the_right_result_or_a_clear_error(beat, name):
    calls = beat(name, first_use=False)
    # The work went the way that the scenario is there for, and the core's calls are seen.
    assert any(call.startswith("cuFile") for call in calls) or "-cufile" not in name
    assert "cuMemcpyBatchAsync" in calls or "-bounce" not in name
    assert "io_submit" in calls or not (name.startswith("read_ranges") and "bypass" in name)


@pytest.mark.parametrize("name", FIRST_USES)
def test_an_error_in_the_first_call_of_a_process_does_not_last(beat, name):
    assert "pthread_create" in beat(name, first_use=True) or "cufile" in name
