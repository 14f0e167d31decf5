"""The dataset, under PyTorch's own `DataLoader`."""

import pickle

import numpy as np
import pytest

import gds_store as gs
from tests.support import example, optional

torch = optional("torch")

from gds_store.adapters.torch import ArrayDataset  # noqa: E402
from torch.utils.data import BatchSampler, DataLoader  # noqa: E402

TABLE = np.arange(100 * 6, dtype="f4").reshape(100, 2, 3)
LABELS = np.arange(100) * 7


@pytest.fixture
def transfers():
    return []


@pytest.fixture
def arrays(tmp_path, transfers):
    np.save(tmp_path / "table.npy", TABLE)
    np.save(tmp_path / "labels.npy", LABELS)
    store = gs.Store(tmp_path, device="cpu", on_transfer=transfers.append)
    return [gs.open_array((store, name)) for name in ("table.npy", "labels.npy")]


def assert_one_epoch(batches):
    x, y = (torch.cat(column).numpy() for column in zip(*batches, strict=True))
    assert sorted(y) == list(LABELS)
    assert np.array_equal(x, TABLE[y // 7])


def test_samples_are_rows(arrays):
    dataset = ArrayDataset(*arrays)
    x, y = dataset[-2]
    assert (len(dataset), x.tolist(), y.shape, y.item()) == (100, TABLE[98].tolist(), (), 686)
    assert ArrayDataset(arrays[0])[3].tolist() == TABLE[3].tolist()
    with pytest.raises(IndexError):
        dataset[100]


def test_a_batch_is_one_read_of_each_array_and_stays_as_it_was(arrays, transfers):
    transfers.clear()
    assert_one_epoch(list(DataLoader(ArrayDataset(*arrays), batch_size=32, shuffle=True)))
    assert len(transfers) == 4 * 2


def test_one_array_gives_bare_tensors_in_the_order_asked(arrays):
    (batch,) = DataLoader(ArrayDataset(arrays[0]), batch_sampler=[[9, 2, 9, 0]])
    assert np.array_equal(batch.numpy(), TABLE[[9, 2, 9, 0]])


def test_a_collate_function_gets_a_list_of_samples(arrays):
    (samples,) = DataLoader(ArrayDataset(*arrays), batch_sampler=[[5, 1]], collate_fn=list)
    assert [(x.shape, y.item()) for x, y in samples] == [((2, 3), 35), ((2, 3), 7)]


def test_a_sampler_of_batches_needs_no_collating(arrays):
    sampler = BatchSampler(range(100), 32, drop_last=False)
    assert_one_epoch(list(DataLoader(ArrayDataset(*arrays), batch_size=None, sampler=sampler)))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_yield_host_tensors_whatever_the_device(arrays, tmp_path, cupy, start):
    on_gpu = [
        gs.open_array(tmp_path / f"{name}.npy", device="cuda") for name in ("table", "labels")
    ]
    assert isinstance(on_gpu[0][0], cupy.ndarray)  # CUDA has started, so a fork cannot use it.
    loader = DataLoader(ArrayDataset(*on_gpu), 32, num_workers=1, multiprocessing_context=start)
    assert_one_epoch(list(loader))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_share_an_epoch(arrays):
    loader = DataLoader(
        ArrayDataset(*arrays), 16, True, num_workers=2, multiprocessing_context="fork"
    )
    assert_one_epoch(list(loader))


def test_it_pickles_without_the_data(tmp_path):
    np.save(tmp_path / "big.npy", np.arange(1 << 16))
    pickled = pickle.dumps(ArrayDataset(gs.open_array(tmp_path / "big.npy", device="cpu")))
    assert len(pickled) < 4096
    assert pickle.loads(pickled)[77].item() == 77


def test_what_is_no_dataset_is_refused(arrays, tmp_path):
    np.save(tmp_path / "short.npy", LABELS[:99])
    with pytest.raises(ValueError, match=r"\[100, 99\]"):
        ArrayDataset(arrays[0], gs.open_array(tmp_path / "short.npy"))
    for wrong in [(), (TABLE,), ("table.npy",)]:
        with pytest.raises(TypeError, match="open_array"):
            ArrayDataset(*wrong)


def test_the_example_learns():
    assert example("training_batches.py").splitlines()[-1].startswith("epoch 2: loss 0.0000")
