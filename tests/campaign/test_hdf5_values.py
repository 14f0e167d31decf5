"""`open_array` gives what h5py gives, for whatever h5py can write."""

import multiprocessing
import shutil
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from random import Random

import pytest

import gds_store as gs
from gds_store.formats.arrays.hdf5 import dataset, index, layout
from gds_store.formats.chunks import array as chunked
from tests.campaign.hdf5_files import written_and_read
from tests.campaign.selections import assert_reads


@pytest.fixture(scope="module")
def write():
    """`written_and_read` in another process, as HDF5 crashes in writing a few combinations."""
    pools = []

    def call(*arguments):
        if not pools:
            pools.append(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        try:
            return pools[0].submit(written_and_read, *arguments).result()
        except BrokenProcessPool:
            return pools.pop().shutdown()

    yield call
    for pool in pools:
        pool.shutdown()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_any_dataset_has_the_values_of_h5py(
    request, tmp_path, monkeypatch, write, device, seed, long, tally
):
    if device == "cuda":
        request.getfixturevalue("cupy")
    count, compared = {"cpu": 300, "cuda": 40}[device] * (10 if long else 1), 0
    for number in range(count):
        random = Random(f"{seed} {device} {number}")
        monkeypatch.setattr(chunked, "SLAB_BYTES", random.choice([256, 1 << 20]))
        monkeypatch.setattr(dataset, "_BOX_BYTES", random.choice([100, 1 << 20]))
        monkeypatch.setattr(index, "_LISTED_ON_OPENING", random.choice([0, 64]))
        monkeypatch.setattr(index, "LISTED_AT_ONCE", random.choice([-1 << 40, 4096]))
        monkeypatch.setattr(layout, "TILE_BYTES", random.choice([400, 1 << 20]))
        (folder := tmp_path / str(number)).mkdir()
        try:
            outcome = compare(random, folder, device, write(random.random(), folder))
        except BaseException as error:
            error.add_note(f"in {folder}")
            raise
        tally(f"HDF5 datasets {outcome}")
        compared += outcome.startswith("equal")
        shutil.rmtree(folder)
    assert compared > count * 0.6


def compare(random, folder, device, written):
    if written is None:
        return "that h5py cannot write"
    name, is_elsewhere, expected = written
    store = gs.Store(folder, on_transfer=(transfers := []).append)
    if expected is None:
        with pytest.raises(gs.StoreError):
            gs.open_array((store, "main.h5"), name=name, device="cpu")[...]
        return "refused, as by h5py"
    if expected.dtype.kind not in "biufc" or expected.dtype.char == "g":
        device = "cpu"
    assert_reads(random, gs.open_array((store, "main.h5"), name=name, device=device), expected)
    by_h5py = any("h5py" in transfer.reason for transfer in transfers)
    where = ", from other files" * is_elsewhere
    return f"equal to h5py's, read by {'h5py' if by_h5py else 'the fast path'}{where}"
