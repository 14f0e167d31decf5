"""Arrays that stay in their files."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gds_store as gs
from tests import support
from tests.formats import samples
from tests.formats.samples import assert_same, in_memory, npy_bytes, numbers

TABLE = numbers(200, 300)
ROWS = [199, 3, 3, -200, 77]


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "table.npy", TABLE)
    return tmp_path / "table.npy"


@pytest.mark.parametrize(
    "names", ["fs-host", "direct-bounce", "fs-cufile", "memory-host", "http-bounce", "s3-host"]
)
def test_rows_of_one_version_by_every_route(make_setup, names):
    setup = make_setup(*names.split("-"))
    setup.backend.put("f", npy_bytes(TABLE))
    array = gs.open_array((setup.open_store(), "f"))
    assert isinstance(array[ROWS], setup.memory.array_type)
    assert_same(array[ROWS], TABLE[ROWS])
    assert_same(pickle.loads(pickle.dumps(array))[5:9, ::-7], TABLE[5:9, ::-7])
    writer = gs.Store(setup.backend.root) if setup.service == "http" else setup.open_store()
    writer.write("f", npy_bytes(TABLE + 1))
    for stale in (array, pickle.loads(pickle.dumps(array))):
        with pytest.raises(gs.Changed):
            stale[ROWS]


def test_it_describes_itself(path):
    array = gs.open_array(path, device="cpu")
    assert (array.shape, array.dtype, array.ndim, len(array)) == ((200, 300), "f4", 2, 200)
    assert array.size == TABLE.size
    assert repr(array) == "<lazy array 'table.npy' of float32[200, 300]>"
    assert type(array[1, 2]) is np.float32
    assert_same(np.asarray(array), TABLE)
    assert_same(list(array)[-1], TABLE[-1])
    with pytest.raises(TypeError, match="no length"):
        len(gs.open_array(in_memory(npy_bytes(np.array(1)))))


def test_only_what_is_needed_is_read_as_one_batch(path):
    transfers = []
    array = gs.open_array((gs.Store(path.parent, on_transfer=transfers.append), path.name))
    for index in (ROWS, np.s_[:, 100:200], np.s_[::-2], np.s_[ROWS, ROWS], np.s_[:, 7]):
        transfers.clear()
        assert_same(array[index], TABLE[index])
        assert [transfer.nbytes for transfer in transfers] == [TABLE[index].nbytes]


def test_many_items_that_lie_close_are_read_across_their_gaps(path):
    sizes = []
    store = gs.Store(path.parent, device="cpu", on_transfer=lambda t: sizes.append(t.nbytes))
    assert_same(gs.open_array((store, path.name))[:100, ::2], TABLE[:100, ::2])
    assert sizes[-1] == TABLE[:100].nbytes - 4


def test_an_array_far_larger_than_memory(tmp_path):
    huge = np.lib.format.open_memmap(tmp_path / "f", "w+", "u1", (1 << 40,))
    huge[-2], huge[1 << 35] = 7, 9
    huge.flush()
    array = gs.open_array(tmp_path / "f", device="cpu")
    assert array[[-2, 0, 1 << 35]].tolist() == [7, 0, 9]
    assert array[:: 1 << 35].tolist() == [0, 9] + [0] * 30
    (tmp_path / "f").unlink()


def test_names(tmp_path):
    tensors = {"a": TABLE, "b": numbers(4)}
    samples.write_shards(tmp_path, [{"a": TABLE}, {"b": numbers(4)}])
    for location in (tmp_path, in_memory(samples.npz_bytes(tensors))):
        assert_same(gs.open_array(location, name="a")[ROWS], TABLE[ROWS])
        with pytest.raises(ValueError, match="file has 'a', 'b'"):
            gs.open_array(location)
        with pytest.raises(KeyError, match="lacks 'c'"):
            gs.open_array(location, name="c")
    assert gs.open_array(in_memory(samples.safetensors_bytes({"b": numbers(4)}))).shape == (4,)
    with pytest.raises(KeyError, match="no name"):
        gs.open_array(in_memory(npy_bytes(TABLE)), name="a")
    with pytest.raises(gs.Unsupported, match="'a' is compressed"):
        gs.open_array(in_memory(samples.npz_bytes(tensors, np.savez_compressed)), name="a")


@pytest.mark.parametrize(
    "index",
    [
        *(200, -201, 10**30, [0, 200], np.uint64([2**63]), (0, 0, 0), (..., ...)),
        *(1.0, [1.0], "a", [True], ([0, 1], [0, 1, 2])),
    ],
)
def test_bad_indices(path, index):
    with pytest.raises(IndexError):
        gs.open_array(path, device="cpu")[index]


def test_indices_and_results_of_pytorch(path):
    torch = support.optional("torch")
    rows = gs.open_array(path, device="cpu", framework="torch")[torch.tensor(ROWS), torch.tensor(2)]
    assert torch.equal(rows, torch.from_numpy(TABLE[ROWS, 2]))


def test_a_twin_on_the_gpu_and_reads_into_given_arrays(cupy):
    array = gs.open_array(in_memory(npy_bytes(TABLE.astype(">f4"))))
    twin = array.source.on("cuda", None)
    assert twin.dtype.isnative
    assert isinstance(twin[cupy.asarray(ROWS)], cupy.ndarray)
    for out in (np.empty((5, 300), "f4"), cupy.empty((5, 300), "f4")):
        array.source.read_into(ROWS, out)
        assert_same(out, TABLE[ROWS])
        with pytest.raises(ValueError, match="shape"):
            array.source.read_into(ROWS[1:], out)


def test_an_index_on_the_gpu_comes_through_pinned_memory(cupy, simgpu):
    array, rows = gs.open_array(in_memory(npy_bytes(TABLE)), device="cpu"), cupy.asarray(ROWS)
    indices = [(rows, ROWS), (rows[::-2], ROWS[::-2]), (rows[1], ROWS[1]), (rows[:0], [])]
    indices.append((cupy.asarray(mask := np.arange(len(TABLE)) % 3 == 0), mask))
    before = simgpu.pageable_bytes()
    for index, on_host in indices:
        assert_same(array[index], TABLE[on_host])
    assert simgpu.pageable_bytes() == before


def test_it_holds_no_descriptor_and_misses_a_deleted_file(path):
    before = support.open_descriptors()
    array = gs.open_array(path, device="cpu")
    array[0]
    assert support.open_descriptors() <= before
    path.unlink()
    with pytest.raises(gs.Changed, match="deleted"):
        array[0]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_forked_workers(path):
    array = gs.open_array(path, device="cpu")
    with ThreadPoolExecutor(4) as pool:
        assert_same(np.stack(list(pool.map(array.__getitem__, range(200)))), TABLE)
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: assert_same(array[ROWS * 20], TABLE[ROWS * 20])
    )
    worker.start()
    worker.join()
    assert worker.exitcode == 0


def test_it_outlives_the_closing_of_its_store():
    store, path = in_memory(npy_bytes(numbers(3, 2)))
    with store:
        array = gs.open_array((store, path))
    assert array[2].tolist() == [4, 5]


def test_a_time_to_live_never_joins_an_old_header_to_new_data(tmp_path):
    def cached_store(folder):
        cache = gs.layers.Cache(disk=tmp_path / folder, disk_bytes=1 << 20, ttl_seconds=600)
        return gs.Store(tmp_path, device="cpu", layers=[cache])

    np.save(tmp_path / "a.npy", np.arange(4, dtype="i4"))
    here, there = cached_store("here"), cached_store("there")
    here.read("a.npy"), there.read("a.npy")
    np.save(tmp_path / "a.npy", np.arange(4, dtype="f4") + 0.5)

    array = gs.open_array((here, "a.npy"))
    assert array[:].tolist() == [0.5, 1.5, 2.5, 3.5]
    # As on another machine, whose own cache still vouches for the old version.
    travelled = pickle.loads(pickle.dumps(array))
    travelled.source.entry.file.store = there
    assert travelled[:].tolist() == [0.5, 1.5, 2.5, 3.5]
