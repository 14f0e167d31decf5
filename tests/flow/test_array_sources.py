"""Tensor files as items, and the rows of a lazy array."""

import pickle

import numpy as np
import pytest

import gds_store as gs
from tests.flow.parts import filled, through_parts
from tests.support import example, open_descriptors, optional, watched

TABLE = np.arange(103 * 6, dtype=np.float32).reshape(103, 2, 3)


def listed(arrays):
    return [array.tolist() for array in arrays]


@pytest.fixture(params=["cpu", "cuda:0"])
def store(request, tmp_path):
    if request.param != "cpu":
        request.getfixturevalue("cupy")
    np.save(tmp_path / "table.npy", TABLE)
    return gs.Store(tmp_path, device=request.param)


def device(array):
    return "cpu" if isinstance(array, np.ndarray) else f"cuda:{array.device.id}"


def test_arrays_load_whatever_their_order_of_bytes_and_axes(tmp_path, store):
    arrays = [TABLE[0].astype(">i4"), np.asfortranarray(TABLE[:4]), np.float64(2), TABLE[:0]]
    for number, array in enumerate(arrays):
        np.save(tmp_path / f"{number}.npy", array)
    flow = gs.Flow.from_files((store, "?.npy"))
    assert listed(flow) == listed(through_parts(flow)) == listed(arrays)
    assert set(flow.map(device)) == {store.engine.settings.device}


def test_the_name_tells_tensors_from_bytes(tmp_path, store):
    np.savez(tmp_path / "a.npz", x=TABLE)
    gs.save(tmp_path / "b.safetensors", {"y": TABLE})
    (tmp_path / "c.bin").write_bytes(npy := (tmp_path / "table.npy").read_bytes())
    (tmp_path / "d.zip").write_bytes(npz := (tmp_path / "a.npz").read_bytes())
    a, b, c, d = gs.Flow.from_files((store, "?.*"))
    assert a["x"].tolist() == b["y"].tolist() == TABLE.tolist()
    assert (c.tobytes(), d.tobytes()) == (npy, npz)


@pytest.mark.parametrize("name", ["bad.npy", "bad.NPZ", "bad.safetensors"])
@pytest.mark.parametrize("run", [list, through_parts])
def test_a_damaged_tensor_file_is_an_error(tmp_path, name, run):
    (tmp_path / name).write_bytes(b"<html>Not found</html>")
    with pytest.raises(gs.FormatError, match=name):
        run(gs.Flow.from_files(tmp_path / "*"))


def test_parts_of_files_hold_no_descriptors(tmp_path):
    for number in range(40):
        np.save(tmp_path / f"{number}.npy", TABLE[number])
    before = open_descriptors()
    flow = gs.Flow.from_files((gs.Store(tmp_path, device="cpu"), "*"))
    # What other tests have left may be closed meanwhile.
    assert max(through_parts(flow, lambda _: open_descriptors())) <= before


def test_rows_come_in_batches(store):
    reports = []
    flow = gs.Flow.from_rows(gs.open_array((store, "table.npy")), rows=50)
    batches = flow.collect(on_report=reports.append)
    assert listed(batches) == listed([TABLE[:50], TABLE[50:100], TABLE[100:]])
    assert device(batches[0]) == store.engine.settings.device
    assert listed(through_parts(flow)) == listed(batches)
    assert " bytes by " in reports[0].stages[0].note
    with pytest.raises(gs.FlowError, match=r"rows 100 to 103 of 'table\.npy'"):
        flow.map(lambda batch: batch[3]).collect()


def test_a_seed_fixes_the_shuffle_for_every_run_and_shard(store):
    def shuffled(seed):
        return gs.Flow.from_rows(gs.open_array((store, "table.npy")), rows=10, shuffle_seed=seed)

    batches = listed(flow := shuffled(0))
    rows = [row for batch in batches for row in batch]
    assert sorted(rows) == TABLE.tolist() != rows
    assert listed(pickle.loads(pickle.dumps(flow))) == batches != listed(shuffled(1))
    assert [listed(flow.shard(rank, 3)) for rank in range(3)] == [batches[r::3] for r in range(3)]
    travelled = through_parts(flow, lambda part: filled(pickle.loads(pickle.dumps(part))))
    assert listed(travelled) == batches


def test_a_shard_of_rows_reads_only_its_own(tmp_path):
    np.save(tmp_path / "table.npy", TABLE)
    layers = watched(lambda _: None)
    table = gs.open_array((gs.Store(tmp_path, layers=layers), "table.npy"))
    header_bytes = layers[0].moved
    shard = gs.Flow.from_rows(table, rows=10, shuffle_seed=3).shard(1, 4).collect()
    assert layers[0].moved - header_bytes == sum(batch.nbytes for batch in shard) == 30 * 24


def test_rows_of_a_replaced_file_are_an_error(tmp_path, store):
    flow = gs.Flow.from_rows(gs.open_array((store, "table.npy")))
    gs.save(tmp_path / "table.npy", -TABLE)
    with pytest.raises(gs.Changed):
        flow.collect()


def test_bad_arguments_for_rows(tmp_path):
    np.save(tmp_path / "none.npy", TABLE[:0])
    np.save(tmp_path / "scalar.npy", 1)
    empty = gs.open_array(tmp_path / "none.npy")
    assert gs.Flow.from_rows(empty, shuffle_seed=1).collect() == []
    with pytest.raises(TypeError, match="what open_array returns"):
        gs.Flow.from_rows(TABLE)
    with pytest.raises(ValueError, match="has no rows"):
        gs.Flow.from_rows(gs.open_array(tmp_path / "scalar.npy"))
    for options in [{"rows": 0}, {"shuffle_seed": -1}, {"shuffle_seed": False}]:
        with pytest.raises(ValueError, match=next(iter(options))):
            gs.Flow.from_rows(empty, **options)


def test_every_source_gives_the_frameworks_arrays(tmp_path):
    torch = optional("torch")
    np.save(tmp_path / "table.npy", TABLE)
    pair = gs.Store(tmp_path, device="cpu", framework="torch"), "table.npy"
    rows = gs.Flow.from_rows(gs.open_array(pair))
    for flow in gs.Flow.from_files(pair), gs.Flow.from_chunks(pair), rows:
        assert flow.map(type).collect() == [torch.Tensor]


def test_the_statistics_example(tmp_path):
    values = np.random.default_rng(0).normal(1e4, 2, 5_000_000).astype("f4")
    values.tofile(tmp_path / "values")
    printed = example("file_statistics.py", tmp_path / "values", CUDA_VISIBLE_DEVICES="")
    mean, deviation = values.mean(dtype="f8"), values.std(dtype="f8")
    assert printed.splitlines()[-1] == (
        f"5,000,000 values from {values.min():.4f} to {values.max():.4f}, "
        f"mean {mean:.4f}, deviation {deviation:.4f}"
    )


def test_the_training_example():
    optional("torch")
    lines = example("flow_training.py", CUDA_VISIBLE_DEVICES="").splitlines()
    losses = [float(line.split()[-1]) for line in lines if line.startswith("epoch")]
    assert losses[-1] < 0.02 < losses[0]
