"""Loads by several ranks. The functions without "test" run on each."""

import ctypes
import itertools
import os
import socket

import numpy as np
import pytest

import gds_store as gs
from gds_store.formats.tensors import ranks as exchange
from gds_store.memory import host
from tests import ranks
from tests.formats.samples import numbers, safetensors_bytes
from tests.support import optional

torch = optional("torch")
dist = optional("torch.distributed")
dtensor = optional("torch.distributed.tensor")

TENSORS = {
    "columns": numbers(700, 1000),
    "rows": numbers(1001, 300),
    "deep": numbers(2, 301, 402, dtype="i4"),
    "everyones": numbers(50_000, dtype="f8"),
    "backward": numbers(40, 90, dtype="i2"),
    "picked": numbers(10, 3),
}


def parts_of(rank):
    return {
        "columns": np.s_[:, rank * 250 : (rank + 1) * 250],
        "rows": np.s_[rank * 251 : (rank + 1) * 251],
        "deep": np.s_[:, :, rank::4],
        "everyones": ...,
        "backward": np.s_[::-1, rank : rank + 50],
        "picked": [rank, 9],
    }


def load_parts(url, options):
    exchange.ROUND_BYTES, exchange.WINDOW_BYTES = 400_000, 99_999
    sizes, parts = [], parts_of(dist.get_rank())
    store = gs.Store(url, device="cpu", options=options, on_transfer=lambda t: sizes.append(t[0]))
    found = gs.load((store, "m"), select=parts, group=dist.group.WORLD)
    fetched = sum(sizes)
    into = {name: np.empty(array.shape, "f8", order="F") for name, array in found.items()}
    gs.load((store, "m"), select=parts, into=into, cast=True, group=dist.group.WORLD)
    for name, index in parts.items():
        np.testing.assert_array_equal(found[name], TENSORS[name][index], strict=True)
        np.testing.assert_array_equal(into[name], TENSORS[name][index])
    return fetched


def test_four_ranks_fetch_the_file_once_between_them(s3):
    s3.put("m", payload := safetensors_bytes(TENSORS))
    fetched = ranks.run(4, load_parts, s3.url, s3.options)
    assert sum(fetched) < 1.02 * len(payload)
    assert max(fetched) < 0.4 * len(payload)


def fail_in_each_way(folder):
    def failing(transfer):
        if rank == 1 and transfer.nbytes > 100_000:
            raise OSError("the disk is gone")

    exchange.ROUND_BYTES, exchange.WINDOW_BYTES = 400_000, 200_000
    rank, outcomes = dist.get_rank(), []
    for url, options in [
        (f"{folder}/{'absent' if rank else 'm'}", {}),
        (f"{folder}/m", {"select": ["typo" if rank else "rows"]}),
        (f"{folder}/m", {"device": "tpu" if rank else "cpu"}),
        ((gs.Store(folder, on_transfer=failing), "m"), {"select": ["columns"]}),
        (f"{folder}/{'other/' * rank}m", {}),
        (f"{folder}/m", {"select": ["rows"] * rank}),
    ]:
        try:
            outcomes.append(
                len(gs.load(url, **{"device": "cpu"} | options, group=dist.group.WORLD))
            )
        except Exception as error:
            outcomes.append(type(error).__name__)
    return outcomes


def test_if_one_rank_fails_all_raise_and_the_group_goes_on(tmp_path):
    (tmp_path / "other").mkdir()
    for name in ("m", "other/m"):
        (tmp_path / name).write_bytes(safetensors_bytes(TENSORS))
    errors = ["NotFound", "KeyError", "ValueError", "StorageFailure", "Changed"]
    assert ranks.run(2, fail_in_each_way, tmp_path) == [[*errors, 0], [*errors, 1]]


def load_what_differs(folder):
    rank, group = dist.get_rank(), dist.group.WORLD
    socket.gethostname = lambda: f"node{rank}"
    with pytest.raises(gs.Changed, match="different files"):
        gs.load(f"{folder}/{rank}/m", device="cpu", group=group)
    # One rank alone finds a reason to begin again.
    with pytest.raises(gs.Changed, match="after the ranks"), exchange.Ranks(group) as together:  # noqa: PT012
        for _ in range(1 + rank):
            together.read([])
    return True


def test_ranks_neither_mix_files_of_two_machines_nor_fall_out_of_step(tmp_path):
    for rank, dtype in enumerate(["f4", "i4"]):
        (tmp_path / str(rank)).mkdir()
        (tmp_path / f"{rank}/m").write_bytes(safetensors_bytes({"a": numbers(9, dtype=dtype)}))
    assert all(ranks.run(2, load_what_differs, tmp_path))


def load_own_copy(folder):
    socket.gethostname = lambda: f"node{dist.get_rank()}"
    try:
        found = gs.load(f"{folder}/{dist.get_rank()}/m", device="cpu", group=dist.group.WORLD)
    except gs.Changed:
        return None
    return found["a"].tobytes()


@pytest.mark.parametrize("changed", [np.s_[1000:], np.s_[[1000, -1]]])
def test_no_tensor_is_made_of_two_machines_copies(tmp_path, changed):
    arrays = [np.zeros(3 << 20, "f4") for _ in range(2)]
    arrays[1][changed] = 1
    for rank, array in enumerate(arrays):
        (tmp_path / str(rank)).mkdir()
        (tmp_path / f"{rank}/m").write_bytes(safetensors_bytes({"a": array}))
        os.utime(tmp_path / f"{rank}/m", (rank, rank))
    own = [None] * 2 if isinstance(changed, slice) else [array.tobytes() for array in arrays]
    assert ranks.run(2, load_own_copy, tmp_path) == own


def run_out_of_memory(path):
    def empty(*arguments, **options):
        if rank == 1 and next(allocations) == failing:
            raise MemoryError
        return allocate(*arguments, **options)

    exchange.ROUND_BYTES, exchange.WINDOW_BYTES = 400_000, 200_000
    rank, allocate, outcomes = dist.get_rank(), host.empty, []
    into = {"columns": np.empty_like(TENSORS["columns"])}
    host.empty = empty
    for failing in (*range(8), None):  # noqa: B007
        allocations = itertools.count()
        try:
            outcomes.append(len(gs.load(path, into=into, select="columns", group=dist.group.WORLD)))
        except MemoryError:
            outcomes.append("full")
    return outcomes


def test_a_failed_allocation_leaves_no_rank_waiting(tmp_path):
    (tmp_path / "m").write_bytes(safetensors_bytes(TENSORS))
    assert ranks.run(2, run_out_of_memory, tmp_path / "m") == [["full"] * 8 + [1]] * 2


def load_as_by_nccl(path):
    """NCCL does not run on the simulated GPU, so gloo carries the bytes from device to device."""
    import simgpu

    def on_host(box):
        address = simgpu._control(
            "simHostView", box.data_ptr() if real else box.data.ptr, box.nbytes
        )
        return torch.frombuffer(
            (ctypes.c_char * box.nbytes).from_address(address), dtype=torch.uint8
        )

    operation, allocator, parts = dist.P2POp, exchange.allocator, parts_of(dist.get_rank())
    dist.get_backend_config = lambda group: "cuda:nccl"
    dist.P2POp = lambda verb, box, *rest: operation(verb, on_host(box), *rest)
    if not (real := torch.cuda.is_available()):
        exchange.allocator = lambda device, framework: allocator(device, None)
    exchange.ROUND_BYTES, exchange.WINDOW_BYTES = 2_000_000, 999_999
    parts["rows"] = ...
    found = gs.load(path, select=parts, group=dist.group.WORLD)
    moved, pageable = simgpu.link_bytes(), simgpu.pageable_bytes()
    import cupy

    into = {"backward": cupy.empty((50, 40), "i2").T, "everyones": cupy.empty(50_000, "f4")}
    into["rows"] = np.empty_like(TENSORS["rows"])
    gs.load(path, select={n: parts[n] for n in into}, into=into, cast=True, group=dist.group.WORLD)
    for name, array in (*found.items(), *into.items()):
        np.testing.assert_array_equal(
            cupy.asnumpy(array), TENSORS[name][parts[name]].astype(array.dtype)
        )
    return moved, pageable


def test_under_nccl_each_byte_goes_up_once_and_is_exchanged_on_the_gpus(simgpu, tmp_path):
    (tmp_path / "m").write_bytes(payload := safetensors_bytes(TENSORS))
    moved, pageable = zip(*ranks.run(2, load_as_by_nccl, tmp_path / "m"), strict=True)
    assert (0.9 < sum(moved) / len(payload) < 1.01, pageable) == (True, (0, 0))


def fill_dtensors(path):
    shard, whole = dtensor.Shard, dtensor.Replicate()
    strided = dtensor.placement_types._StridedShard(0, split_factor=2)
    mesh, own = dtensor.init_device_mesh("cpu", (2, 2)), {"src_data_rank": None}
    saved = gs.load(path, device="cpu", framework="torch")
    for placements in (
        [shard(0), shard(1)],
        [whole, shard(-1)],
        [strided, shard(0)],
        [strided, whole],
    ):
        for group in (None, dist.group.WORLD):
            into = {
                name: dtensor.distribute_tensor(torch.zeros(t.shape), mesh, placements, **own)
                for name, t in saved.items()
            }
            gs.load(path, into=into, group=group, cast=True)
            for name, tensor in into.items():
                expected = dtensor.distribute_tensor(saved[name].float(), mesh, placements, **own)
                assert torch.equal(tensor.to_local(), expected.to_local()), (name, placements)
    with pytest.raises(ValueError, match=r"its shape is \(8, 2\)"):
        gs.load(path, into={"even": dtensor.zeros(8, 2, device_mesh=mesh)}, select="even")
    return True


def test_dtensors_get_their_own_parts(tmp_path):
    tensors = {"even": numbers(8, 6), "odd": numbers(7, 5, dtype="f2"), "small": numbers(1, 1)}
    (path := tmp_path / "m").write_bytes(safetensors_bytes(tensors))
    assert all(ranks.run(4, fill_dtensors, path))
