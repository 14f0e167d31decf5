"""Saves and loads of one distributed checkpoint that overlap, fail or are killed."""

import itertools
import os
import pickle
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import gds_store as gs
from gds_store.formats.save import claims, replacement
from tests.formats.test_checkpoint_races import Meddler
from tests.support import REPOSITORY, optional, python_command

torch = optional("torch")
dcp = optional("torch.distributed.checkpoint")
ours = optional("gds_store.adapters.torch")

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def state(step, length=4):
    return {"w": torch.full((length,), float(step)), "step": step}


def writer(folder, meddle=None):
    return ours.CheckpointWriter((gs.Store(folder, layers=[Meddler(meddle)] * bool(meddle)), ""))


def save(folder, step, meddle=None):
    dcp.save(state(step), storage_writer=writer(folder, meddle))


def step_in(folder, reader=None):
    dcp.load(found := state(-1), storage_reader=reader or dcp.FileSystemReader(folder))
    assert found["w"].tolist() == [found["step"]] * 4
    return found["step"]


def cause_of(error):
    return error.failures[0][0]


@pytest.mark.parametrize("places", ["threads", "processes", "machines"])
def test_a_save_that_begins_at_any_moment_of_another_stays(tmp_path, monkeypatch, places):
    blocked, sleep, refused = threading.Event(), time.sleep, 0
    monkeypatch.setattr(time, "sleep", lambda seconds: (blocked.set(), sleep(0.001)))
    if places != "threads":
        monkeypatch.setattr(replacement.Replacement, "note_commit", lambda self, number: None)
    if places == "machines":
        monkeypatch.setattr(claims, "_machine", lambda: os.urandom(8).hex())
    for moment in itertools.count():
        save(folder := tmp_path / str(moment), 1)
        calls, others = [], []

        def meddle(call, calls=calls, others=others, folder=folder, moment=moment):
            if calls or call.operation == "create" or places == "threads":
                calls.append(call)
            if len(calls) == moment + 1:
                blocked.clear()
                others.append(dcp.async_save(state(3), storage_writer=writer(folder)))
                others[0].add_done_callback(lambda future: blocked.set())
                assert blocked.wait(20)

        with ThreadPoolExecutor(1) as thread:
            if error := thread.submit(save, folder, 2, meddle).exception():
                assert isinstance(cause_of(error), gs.Changed)
                refused += 1
        if not others:
            break
        others[0].result()
        assert (step_in(folder), len(os.listdir(folder))) == (3, 2), calls[moment]
    assert 0 < refused < moment


@pytest.mark.parametrize("ends_first", [False, True])
def test_an_async_save_has_the_place_of_its_call_however_late_it_starts(tmp_path, ends_first):
    class Late(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            assert go.wait(20)
            return super().create_local_plan()

    def let_it_end(call):
        if ends_first and call.operation == "commit" and "distcp" in call.path:
            go.set()
            first.result()

    go = threading.Event()
    first = dcp.async_save(state(1), storage_writer=writer(tmp_path), planner=Late())
    save(tmp_path, 2, let_it_end)
    go.set()
    assert ends_first or isinstance(cause_of(first.exception()), gs.Changed)
    assert (step_in(tmp_path), len(os.listdir(tmp_path))) == (2, 2)


@pytest.mark.parametrize("same_folder", [True, False])
def test_async_saves_of_one_writer_keep_their_order_and_folders(tmp_path, same_folder):
    class Late(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            assert go.wait(20)
            return super().create_local_plan()

    go, one = threading.Event(), ours.CheckpointWriter(tmp_path)
    a, b = tmp_path / "a", tmp_path / ("a" if same_folder else "b")
    first = dcp.async_save(state(1), storage_writer=one, checkpoint_id=a, planner=Late())
    dcp.async_save(state(2), storage_writer=one, checkpoint_id=b).result()
    go.set()
    if same_folder:
        assert isinstance(cause_of(first.exception()), gs.Changed)
    else:
        first.result()
        assert step_in(a) == 1
    assert step_in(b) == 2


def test_one_writer_serves_many_saves_and_folders_and_pickles(tmp_path):
    one = ours.CheckpointWriter(tmp_path)
    for step in range(0, 6, 2):
        dcp.async_save(state(step), storage_writer=one).result()
        dcp.save(state(step + 1), storage_writer=one)
    dcp.async_save(state(7), storage_writer=one, checkpoint_id=tmp_path / "b").result()
    one.stage({})
    dcp.save(state(8), storage_writer=pickle.loads(pickle.dumps(one)), checkpoint_id=tmp_path / "c")
    assert [step_in(tmp_path / name) for name in ("", "b", "c")] == [5, 7, 8]


def test_killed_saves_leave_the_last_one_and_do_not_pile_up(tmp_path):
    code = """
        import itertools, os, signal, sys, warnings
        from tests.adapters.test_checkpoint_races import claims, save, step_in

        def die(call):
            assert len([n for n in os.listdir(folder) if n.endswith("distcp")]) <= 2
            if call.operation in ("commit", "delete") and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        warnings.simplefilter("ignore")
        save(folder := sys.argv[1], last := 0)
        for step in itertools.count():
            steps = itertools.count()
            if not os.fork():
                save(folder, step + 1, die)
                os._exit(0)
            status = os.wait()[1]
            assert (found := step_in(folder)) in (last, step + 1)
            last = found
            if not os.WIFSIGNALED(status):
                sys.exit(status or step < 5)
    """
    subprocess.run(python_command(code, tmp_path), cwd=REPOSITORY, check=True)
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("failing", ["distcp", ".metadata", "an empty state"])
def test_a_failed_save_changes_nothing(tmp_path, failing):
    def fail(call):
        if call.operation == "commit" and failing in call.path:
            raise OSError(28, "full")

    save(tmp_path, 1)
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(dcp.CheckpointException, match=r"full|nothing to save"):
        dcp.save({} if "empty" in failing else state(2), storage_writer=writer(tmp_path, fail))
    assert (step_in(tmp_path), sorted(os.listdir(tmp_path))) == (1, before)


@pytest.mark.parametrize("old", ["PyTorch's", "the ranks' own", "damaged"])
def test_another_kind_of_checkpoint_is_kept_until_the_commit(tmp_path, old):
    def check(call):
        if call[:2] == ("commit", ".metadata"):
            assert before <= set(os.listdir(tmp_path))

    dcp.save(state(1), checkpoint_id=tmp_path)
    if old == "the ranks' own":
        (tmp_path / ".metadata").rename(tmp_path / "__0.metadata")
    elif old == "damaged":
        (tmp_path / ".metadata").write_bytes(b"?")
    before = set(os.listdir(tmp_path))
    save(tmp_path, 2, check)
    assert (step_in(tmp_path), len(os.listdir(tmp_path))) == (2, 2)


@pytest.mark.parametrize("private", ["*", "*.distcp", ".metadata"])
def test_private_files_stay_private(tmp_path, private):
    save(tmp_path, 1)
    for path in tmp_path.glob(private):
        path.chmod(0o600)
    save(tmp_path, 2)
    paths = [*tmp_path.glob(private), *tmp_path.glob("*.distcp")]
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o600}


def test_a_load_beside_a_save_gets_one_whole_version(tmp_path):
    def reader_overtaken_by(states):
        def meddle(call):
            if call.operation == "open" and "distcp" in call.path and states:
                dcp.save(states.pop(), storage_writer=writer(tmp_path))

        return ours.CheckpointReader((gs.Store(tmp_path, layers=[Meddler(meddle)]), ""))

    save(tmp_path, 1)
    assert step_in(tmp_path, reader_overtaken_by([state(3), state(2)])) == 3
    for states in [state(step) for step in range(8)], [state(9, length=5)]:
        with pytest.raises(dcp.CheckpointException) as caught:
            step_in(tmp_path, reader_overtaken_by(states))
        assert isinstance(cause_of(caught.value), gs.Changed)


def test_a_file_that_is_really_missing_is_not_found(tmp_path):
    save(tmp_path, 1)
    next(tmp_path.glob("*.distcp")).unlink()
    with pytest.raises(dcp.CheckpointException) as caught:
        step_in(tmp_path, ours.CheckpointReader(tmp_path))
    assert isinstance(cause_of(caught.value), gs.NotFound)
