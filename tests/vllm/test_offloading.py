"""Both ways in, through the scheduler. The harness checks each hit, and that no request fails."""

import os
import resource
import signal
import socket
import time
from multiprocessing import get_context
from pathlib import Path

import pytest

from tests.vllm.harness import BLOCK_BYTES, TOKENS, forked, prompt, write_model

ALL = 8 * TOKENS


def block_files(tmp_path):
    """The files that hold blocks, whatever the cache calls them."""
    files = [path for path in (tmp_path / "blocks").rglob("*") if path.is_file()]
    return sorted(p for p in files if "index" not in p.name and p.stat().st_size >= BLOCK_BYTES / 4)


def join(*children):
    for child in children:
        child.join(120)
        assert child.exitcode == 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ranks": 2},
        {"window": 32},
        {"extra": {"blocks_per_chunk": 4}},
        {"settings": {"verify": False}},
    ],
    ids=str,
)
def test_blocks_hit_after_a_restart(start, options):
    with start(**options) as engine:
        assert engine.run(prompt(1)) == 0
    with start(**options) as engine:
        assert engine.run(prompt(1)) == ALL
        assert engine.run(prompt(2)) == 0


def test_a_conversation_goes_on_from_its_earlier_turns(start):
    with start() as engine:
        for turn in range(4):
            assert engine.run(prompt(1, 32)[: turn * 64 + 70]) == turn * 64
            engine.empty_memory()


def test_two_processes_share_a_folder(start):
    barrier = get_context("fork").Barrier(2, timeout=60)

    def serve(own, other):
        with start() as engine:
            barrier.wait()
            for seed in range(6):
                engine.add(prompt(seed))
                engine.add(prompt(own + seed))
            engine.finish()
            barrier.wait()
            engine.empty_memory()
            for seed in range(6):
                assert engine.run(prompt(seed)) == engine.run(prompt(other + seed)) == ALL

    join(forked(lambda: serve(100, 200)), forked(lambda: serve(200, 100)))


def overwrite(path):
    """As a disk would do it, without a change to the file's times."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(64))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("harm", [overwrite, lambda path: os.truncate(path, 100), os.unlink])
def test_a_damaged_or_lost_block_is_computed_and_stored_again(start, tmp_path, harm, ranks):
    with start(ranks=ranks) as engine:
        engine.run(prompt(1))
    files = block_files(tmp_path)
    harm(files[len(files) // 2])
    with start(ranks=ranks) as engine:
        assert engine.run(prompt(1)) < ALL
    with start(ranks=ranks) as engine:
        assert engine.run(prompt(1)) == ALL


def test_the_harness_notices_the_damage_that_verify_would_have_caught(start, tmp_path):
    with start() as engine:
        engine.run(prompt(1))
    overwrite(block_files(tmp_path)[0])
    with start({"verify": False}) as engine, pytest.raises(AssertionError, match="is wrong"):
        engine.run(prompt(1))


@pytest.mark.parametrize("steps", range(1, 5))
def test_blocks_that_are_lost_during_a_request_do_not_fail_it(start, tmp_path, steps):
    with start() as engine:
        engine.run(prompt(1))
        engine.empty_memory()
        files, request = block_files(tmp_path), engine.add(prompt(1), new_tokens=3)
        for _ in range(steps):
            engine.step()
            time.sleep(0.02)
        for path in files:
            path.unlink(missing_ok=True)
        engine.finish()
        assert request.num_output_tokens == 3


def test_a_full_disk_is_a_miss(start):
    def serve():
        with start() as engine:
            engine.run(prompt(1))
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            usual = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]))
            for _ in range(2):
                assert engine.run(prompt(2)) == 0
                engine.empty_memory()
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
            assert engine.run(prompt(1)) == ALL
            engine.run(prompt(3))
            engine.empty_memory()
            assert engine.run(prompt(3)) == ALL

    join(forked(serve))


def test_the_budget_holds_and_the_latest_conversation_stays(start, tmp_path):
    budget = 40 * BLOCK_BYTES
    with start({"disk_bytes": budget}) as engine:
        for seed in range(15):
            engine.run(prompt(seed))
            assert 0 < sum(path.stat().st_size for path in block_files(tmp_path)) <= budget
        engine.empty_memory()
        assert engine.run(prompt(14)) == ALL
        assert engine.run(prompt(0)) == 0
        engine.run(prompt(99, blocks=60))
        engine.empty_memory()
        assert 20 * TOKENS < engine.run(prompt(99, blocks=60)) < 40 * TOKENS


@pytest.mark.parametrize("seconds", [0, 0.013, 0.05])
def test_a_killed_engine_leaves_only_right_blocks(start, seconds):
    served = get_context("fork").RawValue("i", 0)

    def serve():
        with start() as engine:
            # vLLM removes its cache in host memory only when it shuts down.
            for path in Path("/dev/shm").glob(f"*{engine.config.kv_transfer_config.engine_id}*"):
                path.unlink()
            while True:
                engine.run(prompt(served.value))
                served.value += 1

    child = forked(serve)
    while served.value < 2:
        assert child.is_alive()
        time.sleep(0.001)
    time.sleep(seconds)
    child.kill()
    child.join()
    with start() as engine:
        hits = [engine.run(prompt(seed)) for seed in range(served.value + 1)]
        assert hits[:-1] == [ALL] * served.value


def test_preempted_requests_resume_with_right_blocks(start):
    with start(num_gpu_blocks_override=24, max_model_len=256) as engine:
        for _ in range(2):
            requests = [engine.add(prompt(seed, 4), new_tokens=70) for seed in range(5)]
            engine.finish()
            assert sum(request.num_preemptions for request in requests) > 0
            engine.empty_memory()
        assert [engine.hits[request.request_id] for request in requests] == [4 * TOKENS] * 5


def test_a_request_may_be_aborted_at_any_step(start):
    with start() as engine:
        for steps in range(8):
            for _ in ("while it stores", "while it loads"):
                request = engine.add(prompt(steps), new_tokens=20)
                for _ in range(steps):
                    engine.step()
                engine.core.abort_requests([request.request_id])
                engine.run(prompt(steps))
                engine.empty_memory()
            assert engine.run(prompt(steps)) == ALL


def test_another_machine_hits_through_the_remote_tier(start, tmp_path):
    (tmp_path / "shared").mkdir()
    remote = {"remote": f"file://{tmp_path}/shared"}
    with start(remote) as engine:
        engine.run(prompt(1))
    elsewhere = remote | {"disk": str(tmp_path / "other disk")}
    with start(elsewhere, write_model(tmp_path / "other path")) as engine:
        assert engine.run(prompt(1)) == ALL


@pytest.mark.parametrize("is_silent", [False, True], ids=["refuses", "never answers"])
def test_a_dead_bucket_is_a_miss(start, monkeypatch, is_silent):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if is_silent:
            server.listen(512)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
            monkeypatch.setenv(name, "test")
        with start({"remote": "s3://bucket/blocks"}) as engine:
            assert engine.run(prompt(1)) == 0
            engine.empty_memory()
            assert engine.run(prompt(1, blocks=10)) == ALL
            server.close()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"disk_byte": 1}, "disk_byte"),
        ({"verify": "no"}, "true or false"),
        ({"disk": None}, "disk"),
    ],
)
def test_a_wrong_setting_stops_the_start(start, settings, words):
    with pytest.raises(ValueError, match=words):
        start(settings)


def test_a_budget_below_one_block_stops_the_start(start):
    with pytest.raises(ValueError, match=f"too small, as a block takes {BLOCK_BYTES:,}"):
        start({"disk_bytes": 200})
