"""`FlowDataset`: each item once in each epoch, in a new order, however it is divided or resumed."""

import copy
import csv
import gzip
import json
import pickle
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gds_store as gs
from tests import ranks
from tests.adapters.stored_flows import first, flows
from tests.support import optional

torch = optional("torch")

import torch.distributed as dist  # noqa: E402
from gds_store.adapters.torch import FlowDataset  # noqa: E402
from torch.utils.data import DataLoader, DistributedSampler  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital|.*fork|.*worker processes")
STORED = json.loads(Path(__file__).with_name("flow_states_0.2.json").read_text())


def on_rank(rank, count, flow, **options):
    """As if it had been made within a group, and then sent to a process outside it."""
    group = {"is_initialized": True, "get_rank": rank, "get_world_size": count}
    with (
        mock.patch.multiple(dist, **{k: mock.Mock(return_value=v) for k, v in group.items()}),
        mock.patch.dict("sys.modules", {"accelerate.state": None}),
    ):
        return FlowDataset(flow, **options)


def stateful(dataset, **options):
    kind = optional("torchdata.stateful_dataloader").StatefulDataLoader
    return kind(dataset, collate_fn=list, **options)


def numbers(folder, count=40, seed=5):
    np.save(folder / "x.npy", np.arange(count))
    array = gs.open_array(folder / "x.npy", device="cpu")
    return gs.Flow.from_rows(array, rows=1, shuffle_seed=seed).map(first)


def is_odd(number):
    return number % 2


def flat(batches):
    return [item for batch in batches for item in batch]


@given(st.integers(1, 30), st.integers(1, 7), st.sampled_from(["repeat", "drop"]))
def test_ranks_get_what_distributed_sampler_gives(items, count, even):
    for rank in range(count):
        sampler = DistributedSampler(range(items), count, rank, False, drop_last=even == "drop")
        dataset = on_rank(rank, count, gs.Flow.from_iter(range(items)), even=even)
        assert (len(dataset), list(dataset)) == (len(sampler), list(sampler))


@given(st.data(), st.integers(4, 30), st.integers(1, 4), st.none() | st.integers(1, 40))
def test_any_flow_is_even_and_resumes_from_the_first_ranks_state(data, items, count, steps):
    flow = gs.Flow.from_iter(range(items))
    choices = [flow, flow.batch(3), flow.skip(1).map(str), flow.batch(2).shard(0, 5).batch(2)]
    flow = data.draw(st.sampled_from(choices + [flow.filter(is_odd)] * bool(steps)))
    wholes = [list(on_rank(rank, count, flow, steps=steps)) for rank in range(count)]
    saved = on_rank(0, count, flow, steps=steps)
    assert {len(whole) for whole in wholes} == {len(saved)}
    if steps is None:
        assert {*leaves(wholes)} == {*leaves(flow)}
    done = len([*islice(saved, data.draw(st.integers(0, len(saved))))])
    for rank, whole in enumerate(wholes):
        (dataset := on_rank(rank, count, flow, steps=steps)).load_state_dict(saved.state_dict())
        assert list(dataset) == whole[done:]


def leaves(value):
    is_nested = isinstance(value, list | gs.Flow)
    return [leaf for member in value for leaf in leaves(member)] if is_nested else [value]


def test_uncounted_items_need_steps_on_several_ranks(tmp_path):
    odd = gs.Flow.from_iter(range(10)).filter(is_odd)
    for flow in odd, gs.Flow.from_tar(tmp_path / "*.tar"), gs.Flow.from_iter(iter([])):
        with pytest.raises(ValueError, match="steps="):
            on_rank(0, 2, flow)
        with pytest.raises(TypeError, match="steps="):
            len(FlowDataset(flow))
    assert [list(on_rank(rank, 2, odd, even=None)) for rank in (0, 1)] == [[], [1, 3, 5, 7, 9]]
    with pytest.raises(ValueError, match="too few items"):
        list(on_rank(1, 2, odd, even="drop", steps=6))
    with pytest.raises(ValueError, match="too few items"):
        list(on_rank(1, 2, odd.filter(callable), steps=1))


@pytest.mark.parametrize(("shards", "count"), [(2, 2), (2, 8)])
def test_a_flow_that_is_sharded_by_rank_or_machine_is_refused(shards, count):
    flow = gs.Flow.from_iter(range(8)).shard(1, shards)
    with pytest.raises(ValueError, match="ranks=None"):
        on_rank(0, count, flow)
    assert list(on_rank(0, count, flow, ranks=None)) == [1, 3, 5, 7]


def test_bad_options_are_refused():
    flow = gs.Flow.from_iter([1])
    for options in {"even": True}, {"steps": 0}, {"ranks": 2}, {"ranks": "all"}:
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            FlowDataset(flow, **options)
    with pytest.raises(TypeError, match="must return"):
        list(FlowDataset(lambda epoch: [epoch]))
    with pytest.raises(ValueError, match="no state of a FlowDataset"):
        FlowDataset(flow).load_state_dict({"step": 1})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
    ids=["alone", "forked", "persistent", "spawned"],
)
def test_each_loop_is_the_next_epoch(tmp_path, options):
    reference, dataset = FlowDataset(flow := numbers(tmp_path)), FlowDataset(flow)
    orders = [list(reference) for _ in range(4)]
    assert orders[0] == flow.collect()
    assert len({*map(tuple, orders)}) == 4
    assert all(sorted(order) == [*range(40)] for order in orders)

    loader = DataLoader(dataset, batch_size=None, **options)
    for order in orders[:2]:
        torch.manual_seed(0)
        assert list(loader) == order
    assert [*islice(loader, 3)] == orders[2][:3]
    assert list(loader) == orders[3]
    dataset.set_epoch(1)
    assert [list(loader), list(loader)] == orders[1:3]
    assert list(copy.deepcopy(dataset)) == list(pickle.loads(pickle.dumps(dataset))) == orders[3]
    assert list(dataset) == orders[3]


def test_a_look_at_one_batch_is_no_epoch(tmp_path):
    dataset = FlowDataset(flow := numbers(tmp_path))
    next(iter(dataset)), next(iter(DataLoader(dataset, 8)))
    assert list(dataset) == flow.collect()


def test_set_epoch_leaves_a_loop_that_was_made_before_it(tmp_path):
    dataset = FlowDataset(lambda epoch: gs.Flow.from_iter([epoch] * (4 + epoch)))
    items = iter(loader := DataLoader(dataset, batch_size=None, num_workers=2))
    dataset.set_epoch(7)
    assert (list(items), len(dataset), list(loader)) == ([0] * 4, 11, [7] * 11)


@pytest.mark.parametrize(
    ("items", "batch", "drops"), [(18, 4, False), (14, 4, True), (9, 0, False)]
)
def test_a_loaders_length_is_its_number_of_batches(items, batch, drops):
    flow = gs.Flow.from_iter(range(items))
    dataset = FlowDataset(flow if batch else flow.batch(3))
    loader = DataLoader(dataset, batch or None, num_workers=2, drop_last=drops)
    assert len(loader) == sum(1 for _ in loader)
    assert len(dataset) == (items if batch else 3)


def in_groups(folder):
    early = FlowDataset(numbers(Path(folder, str(dist.get_rank())), 9))
    groups = [dist.new_group(members) for members in ([0, 1], [2])]
    own = FlowDataset(gs.Flow.from_iter(range(4)), ranks=groups[dist.get_rank() // 2])
    loader = DataLoader(early, batch_size=None, num_workers=2)
    return list(loader), list(loader), list(own)


def test_real_groups(tmp_path):
    for rank in range(3):
        (tmp_path / str(rank)).mkdir()
    one, two, own = zip(*ranks.run(3, in_groups, tmp_path), strict=True)
    assert sorted(flat(one)) == sorted(flat(two)) == [*range(9)]
    assert one != two
    assert own == ([0, 2], [1, 3], [0, 1, 2, 3])


def with_a_loop_of_one_rank(folder):
    (folder := Path(folder, str(dist.get_rank()))).mkdir()
    flow, optimizer = numbers(folder), torch.optim.SGD([torch.zeros(1)])

    def train(workers, extra_before, sets_epoch=False, group="auto"):
        dataset = FlowDataset(flow, ranks=group)
        loader = DataLoader(dataset, 4, num_workers=workers, persistent_workers=workers > 1)
        seen = []
        for epoch in range(2):
            if epoch == extra_before and dist.get_rank() == 0:
                list(loader)
            if sets_epoch:
                dataset.set_epoch(epoch)
            for batch in loader:
                seen += batch.tolist()
                failures = torch.zeros(1)
                try:
                    optimizer.step()
                except RuntimeError as error:
                    failures += "set_epoch" in str(error)
                dist.all_reduce(failures)
                if failures:
                    return f"refused in epoch {epoch}"
        return seen

    refused = [train(0, 0), train(1, 1), train(2, 0, group=dist.new_group([0, 1]))]
    return refused, [train(0, None), train(2, None), train(0, 1, True), train(1, 0, True)]


def test_a_rank_that_gets_an_epoch_ahead_stops_the_training(tmp_path):
    (refused, ours), (_, theirs) = ranks.run(2, with_a_loop_of_one_rank, tmp_path)
    assert refused == [f"refused in epoch {epoch}" for epoch in (0, 1, 0)]
    for one, other in zip(ours, theirs, strict=True):
        assert sorted(one[:20] + other[:20]) == sorted(one[20:] + other[20:]) == [*range(40)]


def test_a_dry_run_is_not_compared():
    optional("torch.testing._internal.distributed.fake_pg")
    dataset = FlowDataset(lambda epoch: gs.Flow.from_iter(range(8)))
    dist.init_process_group("fake", rank=0, world_size=2, store=dist.HashStore())
    store = dist.distributed_c10d._get_default_store()
    try:
        optimizer = torch.optim.SGD([torch.zeros(1)])
        assert [optimizer.step() or item for item in dataset] == [0, 2, 4, 6]
        assert not store.check(["gds_store/epochs/0"])
    finally:
        dist.destroy_process_group()


def under_accelerate():
    import os

    flow = gs.Flow.from_iter(range(8))
    early, rank = FlowDataset(flow), str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    accelerator = optional("accelerate").Accelerator(cpu=True)
    by_group = FlowDataset(flow, ranks=dist.group.WORLD)
    spawned = {"num_workers": 1, "multiprocessing_context": "spawn"}
    for use in (
        lambda: FlowDataset(flow),
        lambda: list(accelerator.prepare(DataLoader(early))),
        lambda: next(iter(accelerator.prepare(DataLoader(by_group)))),
        lambda: next(iter(accelerator.prepare(DataLoader(by_group, **spawned)))),
    ):
        with pytest.raises(ValueError, match=r"accelerate.*ranks=None.*group\.WORLD"):
            use()
    left = accelerator.prepare(DataLoader(FlowDataset(flow, ranks=None), 2))
    return torch.cat(list(left)).tolist(), list(by_group)


def test_accelerate_is_refused_and_both_ways_out_work():
    optional("accelerate")
    for each in zip(*ranks.run(2, under_accelerate), strict=True):
        assert sorted(flat(each)) == [*range(8)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("done", [0, 1, 14, "all"])
def test_a_loader_resumes_in_its_epoch_and_goes_on_to_the_next(tmp_path, workers, done):
    flow = numbers(tmp_path)

    def loader():
        return stateful(FlowDataset(flow), batch_size=3, num_workers=workers)

    whole, saved = loader(), loader()
    epochs = [list(whole) for _ in range(3)]
    saved.dataset.set_epoch(1)
    batches = iter(saved)
    seen = [*islice(batches, None if done == "all" else done)]
    (resumed := loader()).load_state_dict(saved.state_dict())
    if done != "all":
        assert seen + list(resumed) == epochs[1]
    assert list(resumed) == epochs[2]


def test_the_datasets_own_state_is_refused_where_workers_hold_the_place(tmp_path):
    list(DataLoader(dataset := FlowDataset(numbers(tmp_path)), num_workers=1))
    with pytest.raises(ValueError, match="StatefulDataLoader"):
        dataset.state_dict()
    next(iter(dataset))
    dataset.load_state_dict(dataset.state_dict())
    with pytest.raises(ValueError, match="StatefulDataLoader"):
        list(DataLoader(dataset, num_workers=1))


def test_a_later_epoch_replaces_a_loaded_state(tmp_path):
    list(saved := FlowDataset(flow := numbers(tmp_path)))
    (dataset := FlowDataset(flow)).load_state_dict(saved.state_dict())
    dataset.set_epoch(1)
    assert list(dataset) == list(saved)


def test_a_state_is_refused_by_other_data_and_taken_by_a_copy(tmp_path):
    pa, parquet = optional("pyarrow"), optional("pyarrow.parquet")

    def sources(name):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        parquet.write_table(pa.table({"n": range(9)}), folder / "t.parquet")
        table = gs.Flow.from_table((gs.Store(folder, device="cpu"), "t.parquet"), rows=2)
        return flows(folder) | {"table": table.map(lambda part: first(part["n"]))}

    ours, copies, store = sources("a"), sources("b"), gs.Store(tmp_path / "a", device="cpu")
    rows = gs.open_array((store, "rows.npy"))
    others = [
        gs.Flow.from_files((store, "*.bin"), shuffle_seed=4),
        gs.Flow.from_files((store, "0*.bin"), shuffle_seed=3),
        gs.Flow.from_rows(rows, rows=2, shuffle_seed=3),
        gs.Flow.from_rows(rows, rows=4),
        gs.Flow.from_chunks((store, "bytes"), chunk_bytes=3),
        gs.Flow.from_iter(range(1, 25)).batch(3),
        gs.Flow.from_iter(range(24)).batch(2),
        gs.Flow.from_tar((store, "{1..3}.tar")),
        gs.Flow.from_table((store, "t.parquet"), rows=3),
    ]
    for name, flow in ours.items():
        next(items := iter(saved := FlowDataset(flow)))
        (dataset := FlowDataset(copies[name])).load_state_dict(state := saved.state_dict())
        assert list(dataset) == list(items)
        for other in others + [flow for key, flow in ours.items() if key != name]:
            (dataset := FlowDataset(other)).load_state_dict(state)
            with pytest.raises(ValueError, match="other data"):
                list(dataset)


def test_a_state_is_refused_by_other_rows_of_the_same_shape(tmp_path):
    zarr, rows = optional("zarr"), np.arange(6)
    for name in "abc":
        np.save(tmp_path / f"{name}.npy", rows)
        zarr.save_array(tmp_path / f"{name}.zarr", rows)
    np.savez(tmp_path / "both.npz", a=rows, b=rows)
    for make, ours, theirs in [
        (lambda ns: gs.open_array([tmp_path / f"{n}.npy" for n in ns], device="cpu"), "abc", "acb"),
        (lambda name: gs.open_array(tmp_path / "both.npz", name=name, device="cpu"), "a", "b"),
        (lambda name: zarr.open_array(tmp_path / f"{name}.zarr"), "a", "b"),
    ]:
        saved, same, other = (
            FlowDataset(gs.Flow.from_rows(make(n), rows=1).map(first)) for n in (ours, ours, theirs)
        )
        next(items := iter(saved))
        same.load_state_dict(saved.state_dict()), other.load_state_dict(saved.state_dict())
        assert list(same) == list(items)
        with pytest.raises(ValueError, match="other data"):
            list(other)


def test_a_state_is_refused_by_a_list_with_one_other_member():
    names = [{"path": f"{number}.jpg", "label": 0} for number in range(100)]
    next(iter(saved := FlowDataset(gs.Flow.from_iter(names))))
    names[77] = {"path": "other.jpg", "label": 0}
    saved.load_state_dict(saved.state_dict())
    with pytest.raises(ValueError, match="other data"):
        list(saved)


def test_the_length_follows_a_folder_that_grows(tmp_path):
    dataset = FlowDataset(gs.Flow.from_files((gs.Store(tmp_path, device="cpu"), "*")))
    for count in 1, 2:
        (tmp_path / str(count)).write_text("x")
        assert len(dataset) == sum(1 for _ in dataset) == count


def test_a_state_is_refused_by_other_ranks():
    flow = gs.Flow.from_iter(range(9))
    for even, rank, count in ("repeat", 0, 3), (None, 1, 2):
        next(iter(saved := on_rank(0, 2, flow, even=even)))
        (dataset := on_rank(rank, count, flow, even=even)).load_state_dict(saved.state_dict())
        with pytest.raises(ValueError, match="as many ranks"):
            list(dataset)


@pytest.mark.parametrize("case", [case for case in STORED if case != "loader"])
def test_a_state_of_release_0_2(tmp_path, case):
    name, rank, count = case.split()
    even = None if "tar" in name else "repeat"
    dataset = on_rank(int(rank), int(count), flows(tmp_path)[name], even=even)
    dataset.load_state_dict(STORED[case]["state"])
    if name == "shuffled-tar":
        with pytest.raises(ValueError, match=r"release 0\.2"):
            list(dataset)
    else:
        assert list(dataset) == STORED[case]["rest"]


def lines_of(path):
    with open(path) as file:
        yield from file


@pytest.mark.parametrize(
    "wrap", [iter, csv.DictReader, lambda f: map(int, f), lambda f: (int(line) for line in f)]
)
@pytest.mark.parametrize("opener", [open, gzip.open])
def test_workers_refuse_to_share_an_open_file(tmp_path, wrap, opener):
    with opener(tmp_path / "lines", "wt") as file:
        file.write("1\n2\n")
    with opener(tmp_path / "lines", "rt") as file:
        loader = DataLoader(FlowDataset(gs.Flow.from_iter(wrap(file))), None, num_workers=1)
        with pytest.raises(Exception, match="opened before a fork"):
            list(loader)


def test_workers_may_each_open_a_file(tmp_path):
    (path := tmp_path / "lines").write_text("".join(lines := [f"{n}\n" for n in range(9)]))
    for flow in gs.Flow.from_iter(lines_of(path)), lambda epoch: gs.Flow.from_iter(lines_of(path)):
        assert list(DataLoader(FlowDataset(flow), None, num_workers=2)) == lines


def test_a_loaders_state_of_release_0_2(tmp_path):
    loader = stateful(FlowDataset(flows(tmp_path)["files"]), batch_size=2, num_workers=2)
    loader.load_state_dict(STORED["loader"]["state"])
    assert list(loader) == STORED["loader"]["rest"]
