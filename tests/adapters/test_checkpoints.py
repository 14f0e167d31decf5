"""Distributed checkpoints, beside PyTorch's own reader and writer."""

import datetime
import io
import json
import os
import pickle
import signal

import numpy as np
import pytest

import gds_store as gs
from tests import ranks
from tests.support import optional

torch = optional("torch")
dist = optional("torch.distributed")
dcp = optional("torch.distributed.checkpoint")
states = optional("torch.distributed.checkpoint.state_dict")
fsdp = optional("torch.distributed.fsdp")
dtensor = optional("torch.distributed.tensor")
ours = optional("gds_store.adapters.torch")

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected pickle")


def mixed(fill):
    return {
        "twins": {name: fill(300, 7) for name in "ab"},
        "transposed": fill(7, 300).T,
        "half": fill(5).bfloat16(),
        "flags": fill(3) > 0,
        "scalar": fill(()),
        "empty": fill(0, 4),
        "epoch": int(fill is torch.randn),
    }


@pytest.mark.parametrize("writer", [ours.CheckpointWriter, dcp.FileSystemWriter])
@pytest.mark.parametrize("reader", [ours.CheckpointReader, dcp.FileSystemReader])
@pytest.mark.parametrize("collectives", [True, False])
def test_either_side_reads_what_the_other_wrote(tmp_path, writer, reader, collectives):
    saved, loaded = mixed(torch.randn), mixed(torch.zeros)
    if not collectives and torch.__version__ < "2.9":
        pytest.skip("PyTorch saves without collectives from 2.9 on")
    options = {} if collectives else {"use_collectives": False}
    dcp.save(saved, storage_writer=writer(tmp_path), **options)
    dcp.load(loaded, storage_reader=reader(tmp_path))
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    loaded = gs.load(tmp_path, device="cpu", framework="torch", select=lambda name: "twins" in name)
    torch.testing.assert_close([*loaded.values()], [*saved["twins"].values()], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
def test_new_metadata_is_not_read_with_files_that_a_cache_remembers(tmp_path):
    store = gs.Store(tmp_path, layers=[gs.layers.Cache(host_bytes=8 << 20, ttl_seconds=3600)])
    for version in (1, 2):
        dcp.save({"a": torch.full([3], version)}, checkpoint_id=tmp_path)
        state = {"a": torch.full([3], 0)}
        dcp.load(state, storage_reader=ours.CheckpointReader((store, "")))
        assert state["a"].tolist() == [version] * 3


def test_a_planner_that_reuses_one_buffer(tmp_path):
    class Doubling(dcp.DefaultLoadPlanner):
        buffer = torch.empty(3)

        def resolve_tensor(self, item):
            return self.buffer

        def commit_tensor(self, item, tensor):
            self.state_dict[item.dest_index.fqn].copy_(2 * tensor)

    dcp.save({"a": torch.ones(3), "b": -torch.ones(3)}, checkpoint_id=tmp_path)
    state = {"a": torch.zeros(3), "b": torch.zeros(3)}
    dcp.load(state, storage_reader=ours.CheckpointReader(tmp_path), planner=Doubling())
    assert [state["a"][0], state["b"][0]] == [2, -2]


def test_metadata_with_a_foreign_class_is_refused(tmp_path):
    class Mkdir:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(dcp.Metadata({}, planner_data=Mkdir())))
    with pytest.raises(gs.FormatError, match="mkdir is not one of a checkpoint's classes"):
        ours.CheckpointReader(tmp_path).read_metadata()
    with pytest.raises(gs.FormatError, match="mkdir is not one of a checkpoint's classes"):
        gs.load(tmp_path)
    assert not (tmp_path / "made").exists()


def test_metadata_may_hold_plans_and_the_classes_that_are_allowed(tmp_path):
    state, planner = {"a": torch.ones(2), "step": 1}, dcp.DefaultSavePlanner()
    dcp.save(state, storage_writer=(writer := dcp.FileSystemWriter(tmp_path)), planner=planner)
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    metadata.all_local_plans = writer.prepare_global_plan([planner.create_local_plan()])
    metadata.day = datetime.date(2020, 1, 2)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(gs.FormatError, match=r"datetime\.date.*safe_globals"):
        ours.CheckpointReader(tmp_path).read_metadata()
    with torch.serialization.safe_globals([datetime.date]):
        found = ours.CheckpointReader(tmp_path).read_metadata()
    assert (found.all_local_plans, found.day) == (metadata.all_local_plans, metadata.day)


def test_a_value_passes_the_weights_only_loader_before_anything_is_filled(tmp_path):
    saved = {"a": torch.ones(2), "day": datetime.date(2020, 1, 2)}
    dcp.save(saved, storage_writer=ours.CheckpointWriter(tmp_path))
    state = {"a": torch.zeros(2), "day": None}
    with pytest.raises(dcp.CheckpointException, match=r"value of 'day'.*safe_globals"):
        dcp.load(state, storage_reader=ours.CheckpointReader(tmp_path))
    assert not state["a"].any()
    with torch.serialization.safe_globals([datetime.date]):
        dcp.load(state, storage_reader=ours.CheckpointReader(tmp_path))
    assert state["day"] == saved["day"]


def test_numpys_numbers_need_no_allowing(tmp_path):
    saved = {"lr": np.float64(0.1), "best": np.float32(2), "step": np.int64(3), "done": np.True_}
    dcp.save(saved, storage_writer=ours.CheckpointWriter(tmp_path))
    with torch.serialization.safe_globals([np.dtype]):
        before = set(torch.serialization.get_safe_globals())
        dcp.load(state := dict.fromkeys(saved), storage_reader=ours.CheckpointReader(tmp_path))
        assert set(torch.serialization.get_safe_globals()) == before
    assert repr(state) == repr(saved)


def test_a_planners_own_form_of_values_is_read_unless_it_is_a_pickle_that_imports(tmp_path):
    class Saving(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return io.BytesIO(value)

    class Loading(dcp.DefaultLoadPlanner):
        def load_bytes(self, item, value):
            loaded.append(value.read())

    def round_trip(value):
        dcp.save({"v": value}, storage_writer=ours.CheckpointWriter(tmp_path), planner=Saving())
        dcp.load({"v": b""}, storage_reader=ours.CheckpointReader(tmp_path), planner=Loading())

    loaded, text = [], json.dumps({"step": 1}, indent=1).encode()
    round_trip(text)
    for start in b"", pickle.dumps(1):
        with pytest.raises(dcp.CheckpointException, match="weights_only"):
            round_trip(start + pickle.dumps(datetime.date(2020, 1, 2), protocol=0))
    assert loaded == [text]


def test_a_truncated_file_is_named(tmp_path):
    dcp.save({"a": torch.ones(999)}, storage_writer=ours.CheckpointWriter(tmp_path))
    os.truncate(next(tmp_path.glob("*.distcp")), 2000)
    with pytest.raises(dcp.CheckpointException, match=r"distcp': the file is truncated"):
        dcp.load({"a": torch.zeros(999)}, storage_reader=ours.CheckpointReader(tmp_path))


def test_a_checkpoint_loads_beside_a_value_that_is_refused(tmp_path):
    saved = {"model": {"w": torch.ones(2)}, "day": datetime.date(2020, 1, 2), "step": 7}
    dcp.save(saved, storage_writer=ours.CheckpointWriter(tmp_path))
    with pytest.warns(UserWarning, match="'day', 'step' are no tensors"):
        assert gs.load(tmp_path, device="cpu")["model.w"].tolist() == [1, 1]
    with gs.open_tensors(tmp_path) as tensors:
        with pytest.raises(gs.FormatError, match=r"value of 'day'.*safe_globals"):
            tensors.metadata  # noqa: B018
        with torch.serialization.safe_globals([datetime.date]):
            assert tensors.metadata == {"day": saved["day"], "step": 7}


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
@pytest.mark.parametrize("writer", [ours.CheckpointWriter, dcp.FileSystemWriter])
def test_a_load_starts_again_when_a_save_comes_between(tmp_path, writer):
    def save_once(name):
        if not saves:  # The same sizes, but in each other's places.
            saves.append(name)
            state = {"b": torch.full([2], 4.0), "a": torch.full([2], 3.0)}
            dcp.save(state, storage_writer=writer(tmp_path))
        return True

    dcp.save({"a": torch.ones(2), "b": torch.zeros(2)}, storage_writer=writer(tmp_path))
    saves = []
    loaded = gs.load(tmp_path, device="cpu", select=save_once)
    assert {name: array.tolist() for name, array in loaded.items()} == {"a": [3, 3], "b": [4, 4]}


def train(places, resuming):
    """Two steps, a save and a third step; or a load from each place and the third step."""

    def step(number):
        torch.manual_seed(number)
        model(torch.randn(4, 10)).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
        return [parameter.full_tensor().detach() for parameter in model.parameters()]

    torch.manual_seed(resuming)
    model = torch.nn.Sequential(torch.nn.Linear(10, 17), torch.nn.Tanh(), torch.nn.Linear(17, 2))
    mesh = dtensor.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model):
        fsdp.fully_shard(module, mesh=mesh)
    optimizer, results = torch.optim.AdamW(model.parameters(), lr=0.1), []
    for number in () if resuming else (1, 2):
        step(number)
    for url, options in places:
        state = dict(zip("mo", states.get_state_dict(model, optimizer), strict=True))
        location = gs.Store(url, options=options), "run"
        if resuming:
            dcp.load(state, storage_reader=ours.CheckpointReader(location))
            given = {"model_state_dict": state["m"], "optim_state_dict": state["o"]}
            states.set_state_dict(model, optimizer, **given)
            results.append(step(3))
        else:
            dcp.async_save(state, storage_writer=ours.CheckpointWriter(location)).result()
    return results or step(3)


def test_training_resumes_on_other_numbers_of_ranks(tmp_path, s3):
    places = [(tmp_path, None), (s3.url, s3.options)]
    expected, _ = ranks.run(2, train, places, False)
    # On PyTorch 2.8 that step differs by the number of ranks, with its own reader and writer too.
    for count in (1, 3) if torch.__version__ >= (2, 9) else (2,):
        for resumed in ranks.run(count, train, places, True):
            torch.testing.assert_close(resumed, [expected] * 2)


def sharded(value, axis):
    mesh = dtensor.init_device_mesh("cpu", (dist.get_world_size(),))
    whole = {f"w{n}": torch.arange(768.0 * 768).reshape(768, -1) * value for n in range(3)}
    return {n: dtensor.distribute_tensor(t, mesh, [dtensor.Shard(axis)]) for n, t in whole.items()}


def save_twice_and_die(folder):
    def die(transfer):
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    dcp.save(sharded(1, 0), storage_writer=ours.CheckpointWriter(folder))
    writer = ours.CheckpointWriter((gs.Store(folder, on_transfer=die), ""))
    with pytest.raises(BaseException, match="peer"):
        dcp.save(sharded(2, 0), storage_writer=writer)
    return True


def reshard_and_save(folder):
    sizes, state = [], sharded(0, 1)
    store = gs.Store(folder, on_transfer=lambda transfer: sizes.append(transfer.nbytes))
    dcp.load(state, storage_reader=ours.CheckpointReader((store, "")))
    assert all(torch.equal(state[n].to_local(), t.to_local()) for n, t in sharded(1, 1).items())
    dcp.save(state, storage_writer=ours.CheckpointWriter(folder))
    return sum(sizes) / sum(tensor.to_local().nbytes for tensor in state.values())


def test_a_killed_save_leaves_the_last_one_and_each_rank_reads_its_share(tmp_path):
    assert ranks.run(2, save_twice_and_die, tmp_path) == [True, None]
    assert max(ranks.run(3, reshard_and_save, tmp_path)) < 1.05
    assert len([*tmp_path.glob("*.distcp")]) == 3


def save_with_a_cached_plan(folder):
    planner, listings = dcp.DefaultSavePlanner(enable_plan_caching=True), []
    for value in (1, 2):
        state = {"a": torch.ones(3) * value}
        dcp.save(state, storage_writer=ours.CheckpointWriter(folder), planner=planner)
        listings.append(set(os.listdir(folder)))
    return listings


def test_a_cached_plan_does_not_write_over_the_last_save(tmp_path):
    [(first, second)] = ranks.run(1, save_with_a_cached_plan, tmp_path)
    assert (first & second, len(second)) == ({".metadata"}, 2)


def load_on_meta(path):
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Linear(7, 1))
    fsdp.fully_shard(model, mesh=dtensor.init_device_mesh("cpu", (2,)))
    for _ in range(2):  # After a call its parameters are the gathered ones.
        ours.load_model(model, path, device="cpu", group=dist.group.WORLD)
        with torch.no_grad():
            result = model(torch.ones(4))
    return result


def test_a_sharded_module_on_the_meta_device(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Linear(7, 1))
    gs.save(path := tmp_path / "m.safetensors", model.state_dict())
    torch.testing.assert_close(ranks.run(2, load_on_meta, path), [model(torch.ones(4))] * 2)
