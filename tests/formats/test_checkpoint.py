"""A checkpoint is replaced whole or not at all, and leaves nothing behind."""

import errno
import itertools
import json
import os
import re
import subprocess

import numpy as np
import pytest

import gds_store as gs
from gds_store.formats.save import claims, replacement
from tests.support import REPOSITORY, optional, python_command

NAME = "model.safetensors"
INDEX = f"{NAME}.index.json"
PLAIN, SHARDED = None, 16
TRANSITIONS = list(itertools.product([PLAIN, SHARDED], repeat=2))


class Before(gs.layers.Layer):
    """Calls a function ahead of each call that changes the store."""

    def __init__(self, function):
        self.function = function

    def around(self, call, proceed):
        if call.operation in ("commit", "delete"):
            self.function(call)
        return proceed()


def save(where, version, shard_bytes, before=None):
    layers = [Before(before)] if before else []
    store = where if isinstance(where, gs.Store) else gs.Store(where, layers=layers)
    tensors = {name: np.full(4, version, "i4") for name in "ab"}
    gs.save((store, NAME), tensors, shard_bytes=shard_bytes)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def live(files):
    """The names of the files that a reader takes."""
    return {NAME} if NAME in files else {INDEX, *json.loads(files[INDEX])["weight_map"].values()}


def version_in(files):
    reference = optional("safetensors.numpy")
    shards = [reference.load(files[name]) for name in live(files) - {INDEX}]
    tensors = {name: tensor for shard in shards for name, tensor in shard.items()}
    assert tensors.keys() == {"a", "b"}
    (version,) = np.unique(list(tensors.values()))
    return version


def assert_only(version, files):
    assert (version_in(files), set(files)) == (version, live(files))


@pytest.mark.parametrize("service", ["fs", "memory", "s3"])
def test_each_save_replaces_the_last(make_setup, service):
    setup, seen = make_setup(service, "host"), set()
    for version, shard_bytes in enumerate([PLAIN, SHARDED, SHARDED, PLAIN, 32]):
        save(setup.open_store(), version, shard_bytes)
        assert_only(version, files := setup.backend.contents())
        assert len(files) == (3 if shard_bytes == SHARDED else 1)
        shards = set(files) - {NAME, INDEX}
        assert not shards & seen
        seen |= shards
        assert gs.load((setup.open_store(), NAME))["b"].tolist() == [version] * 4
    pattern = r"model\.safetensors-[0-9a-f]{16}-0000[12]-of-00002\.safetensors"
    assert all(re.fullmatch(pattern, name) for name in seen)


KILLED_AT_EACH_STEP = """
    import itertools, os, signal, sys
    from tests.formats.test_checkpoint import TRANSITIONS, save

    def killed(folder, shard_bytes, step):
        if not os.fork():
            steps = itertools.count()
            die = lambda call: next(steps) == step and os.kill(os.getpid(), signal.SIGKILL)
            save(folder, 2, shard_bytes, die)
            os._exit(0)
        return os.WIFSIGNALED(os.wait()[1])

    for old, new in TRANSITIONS:
        for step in itertools.count():
            save(folder := f"{sys.argv[1]}/{old}-{new}/{step:02}", 1, old)
            if not killed(folder, new, step):
                break
"""


def test_a_kill_at_any_step_leaves_one_whole_and_the_next_save_tidies(tmp_path):
    subprocess.run(python_command(KILLED_AT_EACH_STEP, tmp_path), cwd=REPOSITORY, check=True)
    for old, new in TRANSITIONS:
        folders = sorted((tmp_path / f"{old}-{new}").iterdir())
        versions = [version_in(contents(folder)) for folder in folders]
        assert (versions[0], versions[-1], versions) == (1, 2, sorted(versions))
        for folder, shard_bytes in zip(folders, itertools.cycle([PLAIN, SHARDED])):
            save(folder, 3, shard_bytes)
            assert_only(3, contents(folder))


def test_the_shards_of_killed_saves_do_not_pile_up(tmp_path):
    code = """
        import os, signal, sys
        from tests.formats.test_checkpoint import INDEX, SHARDED, save
        die = lambda call: call.path == INDEX and os.kill(os.getpid(), signal.SIGKILL)
        for version in range(4):
            os.wait() if os.fork() else save(sys.argv[1], version, SHARDED, die)
    """
    subprocess.run(python_command(code, tmp_path), cwd=REPOSITORY, check=True)
    assert len(contents(tmp_path)) == 4  # the last one's claim, lock and shards


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("failing", ["00001-of", "00002-of", INDEX])
@pytest.mark.parametrize("old", [PLAIN, SHARDED])
def test_a_failed_save_changes_nothing(tmp_path, old, failing, fault):
    def fail(call):
        if call.operation == "commit" and failing in call.path:
            raise fault

    save(tmp_path, 1, old)
    before = contents(tmp_path)
    with pytest.raises(type(fault)):
        save(tmp_path, 2, SHARDED, fail)
    assert contents(tmp_path) == before


def test_shards_stay_while_the_server_may_yet_take_their_index(tmp_path):
    def time_out(call):
        if call.path == INDEX:
            raise TimeoutError

    save(tmp_path, 1, SHARDED)
    with pytest.raises(TimeoutError):
        save(tmp_path, 2, SHARDED, time_out)
    assert len(list(tmp_path.glob("*.safetensors"))) == 4
    save(tmp_path, 3, SHARDED)
    assert_only(3, contents(tmp_path))


def test_a_failure_to_delete_fails_the_save_only_if_the_old_one_would_win(tmp_path, caplog):
    def refuse(call):
        if call.operation == "delete":
            raise OSError(errno.EIO, "broken")

    save(tmp_path, 1, PLAIN)
    with pytest.raises(OSError, match="broken"):
        save(tmp_path, 2, SHARDED, refuse)
    save(tmp_path, 3, SHARDED)
    caplog.clear()
    save(tmp_path, 4, SHARDED, refuse)
    assert version_in(contents(tmp_path)) == 4
    assert "left behind" in caplog.text


def paused_saver(folder, paused_at):
    """Another process, which saves version 2 and waits for a line before that file's commit."""
    code = """
        import sys
        import gds_store as gs
        from tests.formats.test_checkpoint import SHARDED, save
        pause = lambda call: call.operation == "commit" and sys.argv[2] in call.path and input("!")
        try:
            save(sys.argv[1], 2, SHARDED, pause)
        except gs.Changed:
            sys.exit(7)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    other = subprocess.Popen(python_command(code, folder, paused_at), cwd=REPOSITORY, **pipes)
    assert other.stdout.read(1) == b"!"
    return other


@pytest.mark.parametrize("later", [PLAIN, SHARDED])
def test_another_processs_earlier_save_raises_once_a_later_one_is_made(tmp_path, later):
    save(tmp_path, 1, SHARDED)
    with paused_saver(tmp_path, "00002-of") as other:
        save(tmp_path, 3, later)
        other.communicate(b"\n")
    assert other.returncode == 7
    assert_only(3, contents(tmp_path))


def test_an_earlier_save_that_ends_first_is_made_too(tmp_path):
    def let_it_end(call):
        if call.operation == "commit" and "00002-of" in call.path:
            other.communicate(b"\n")
            assert version_in(contents(tmp_path)) == 2

    with paused_saver(tmp_path, "00002-of") as other:
        save(tmp_path, 3, SHARDED, let_it_end)
    assert other.returncode == 0
    assert_only(3, contents(tmp_path))


def test_a_save_does_not_pass_one_that_is_stuck_in_its_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(replacement, "LOCK_SECONDS", 0.1)
    with paused_saver(tmp_path, INDEX) as other:
        with pytest.raises(TimeoutError, match="does not finish its commit"):
            save(tmp_path, 3, SHARDED)
        other.communicate(b"\n")
    assert other.returncode == 0
    assert_only(2, contents(tmp_path))


@pytest.mark.parametrize("paused_at", ["00002-of", INDEX])
def test_a_dead_process_that_is_not_reaped_holds_nothing(tmp_path, paused_at):
    with paused_saver(tmp_path, paused_at) as other:
        other.kill()
        os.waitid(os.P_PID, other.pid, os.WEXITED | os.WNOWAIT)
        shards = []
        save(tmp_path, 3, SHARDED, lambda call: shards.append(len([*tmp_path.glob("*-of-*")])))
    assert max(shards) == 2
    assert_only(3, contents(tmp_path))


def test_a_process_that_has_a_dead_ones_id_holds_nothing(tmp_path):
    signed = json.loads(claims.signature()) | {"pid": os.getppid(), "started": -1}
    (tmp_path / f"{NAME}-{'0' * 16}.committing").write_text(json.dumps(signed))
    save(tmp_path, 1, SHARDED)
    assert_only(1, contents(tmp_path))


@pytest.mark.parametrize("claim", ['{"machine": "another", "pid": 1}', "[", "[]"])
def test_what_another_machines_save_left_is_swept_before_the_first_shard(tmp_path, claim):
    def check(call):
        assert "-of-" not in call.path or call.operation == "delete" or not theirs[1].exists()

    ends = ".saving", "-00001-of-00002.safetensors", ".deleting"
    for path in (theirs := [tmp_path / f"{NAME}-{'0' * 16}{end}" for end in ends]):
        path.write_text(claim)
    save(tmp_path, 1, SHARDED, check)
    assert_only(1, contents(tmp_path))


@pytest.mark.parametrize(("old", "new"), TRANSITIONS)
def test_private_files_stay_private_at_every_step(tmp_path, old, new):
    def shown():
        files = (p for p in tmp_path.iterdir() if p.suffix in (".safetensors", ".json"))
        return [path.name for path in files if path.stat().st_mode & 0o777 != 0o640]

    save(tmp_path, 1, old)
    for path in tmp_path.iterdir():
        path.chmod(0o640)
    seen = []
    save(tmp_path, 2, new, lambda call: seen.extend(shown()))
    assert seen + shown() == []


def test_new_shards_allow_only_what_all_old_ones_did(tmp_path):
    save(tmp_path, 1, SHARDED)
    for path, mode in zip(tmp_path.glob("*-of-*"), (0o440, 0o604), strict=True):
        path.chmod(mode)
        if os.geteuid() == 0:
            os.chown(path, -1, 4321)
    groups = {path.stat().st_gid for path in tmp_path.glob("*-of-*")}
    save(tmp_path, 2, SHARDED)
    found = {(s.st_mode & 0o777, s.st_gid) for s in map(os.stat, tmp_path.glob("*-of-*"))}
    assert found == {(0o600, *groups)}


@pytest.mark.parametrize(
    "options", [{}, {"wait": False}, {"shard_bytes": 1, "metadata": {"a": ""}}]
)
def test_the_empty_state_dict_of_another_rank_is_refused(tmp_path, options):
    save(tmp_path, 1, PLAIN)
    with pytest.raises(ValueError, match=r"no tensors to save.*rank 0"):
        gs.save(tmp_path / NAME, {}, **options)
    assert_only(1, contents(tmp_path))


def test_a_save_that_lost_its_claim_does_not_commit(tmp_path):
    def revoke(call):
        if call.operation == "commit" and "00002-of" in call.path:
            next(tmp_path.glob("*.saving")).unlink()

    save(tmp_path, 1, SHARDED)
    with pytest.raises(gs.Changed, match="began later"):
        save(tmp_path, 2, SHARDED, revoke)
    assert_only(1, contents(tmp_path))


@pytest.mark.parametrize("shard_bytes", [PLAIN, SHARDED])
def test_only_this_checkpoints_files_are_deleted(tmp_path, shard_bytes):
    for name in ("model", "my-model.safetensors", "model-ema.safetensors"):
        gs.save(tmp_path / name, {"a": np.ones(4), "b": np.ones(4)}, shard_bytes=1)
    for name in ("config.json", "base.safetensors", "model-00001-of-00009.safetensors"):
        (tmp_path / name).write_text("kept")
    others = contents(tmp_path)
    (tmp_path / "model-00001-of-00001.safetensors").write_text("old")
    shards = {"a": "base.safetensors", "b": "model-00001-of-00001.safetensors", "c": "config.json"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": shards}))

    save(tmp_path, 1, shard_bytes)
    files = contents(tmp_path)
    assert {name: files.pop(name) for name in others} == others
    assert_only(1, files)


@pytest.mark.parametrize("shard_bytes", [PLAIN, SHARDED])
def test_a_broken_index_is_replaced(tmp_path, shard_bytes):
    save(tmp_path, 1, SHARDED)
    (tmp_path / INDEX).write_text("{")
    save(tmp_path, 2, shard_bytes)
    assert_only(2, contents(tmp_path))


@pytest.mark.parametrize("shard_bytes", [PLAIN, SHARDED])
def test_a_directory_is_not_replaced(tmp_path, shard_bytes):
    (tmp_path / NAME).mkdir()
    with pytest.raises(gs.IsADirectory):
        save(tmp_path, 1, shard_bytes)
    assert [path.name for path in tmp_path.iterdir()] == [NAME]


def test_a_checkpoint_in_a_new_folder_of_a_store(tmp_path):
    store, tensors = gs.Store(tmp_path), {"a": np.full(4, 1), "b": np.full(4, 1)}
    for _ in range(2):
        gs.save((store, f"run (1)/step+2/{NAME}"), tensors, shard_bytes=SHARDED)
    assert_only(1, contents(tmp_path / "run (1)/step+2"))
