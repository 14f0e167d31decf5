import errno
import gc
from itertools import pairwise
from pathlib import PurePosixPath

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gds_store as gs
from tests.support import MIB, packed

SIZE = 20 * 4096 + 77
near_pages = st.builds(lambda n, d: max(n * 4096 + d, 0), st.integers(0, 9), st.integers(-1, 1))
positions = near_pages | st.integers(0, SIZE // 2)
skews = st.sampled_from([0, 1, 512, 4095]) | st.integers(0, 4095)
chunk_sizes = st.sampled_from([4096, 8192, 5 * 4096, 64 * 4096])


@pytest.mark.parametrize("size", [0, 1, 4096, 70_001, 9 * MIB + 5])
def test_read_gives_the_whole_object(store, seed, memory, setup, transfers, size):
    payload = seed("blob", size)
    array = store.read("blob")
    assert (array.dtype, array.shape) == (np.uint8, (size,))
    assert memory.to_bytes(array) == payload
    [transfer] = transfers
    assert (transfer.nbytes, transfer.route) == (size, setup.route)
    assert transfer.seconds > 0
    assert store.explain("blob").route == setup.route


@pytest.mark.parametrize(
    ("offset", "size", "expected"),
    [(3, None, b"3456789"), (3, 2, b"34"), (10, None, b""), (10, 0, b""), (np.int8(9), 1, b"9")],
)
def test_read_takes_a_range(store, backend, memory, offset, size, expected):
    backend.put("a/digits", b"0123456789")
    array = store.read(PurePosixPath("a/digits"), offset=offset, size=size)
    assert memory.to_bytes(array) == expected


@pytest.mark.parametrize(
    ("offset", "size"), [(11, None), (8, 3), (11, 0), (-1, 1), (0, -1), (2**70, 1)]
)
def test_a_range_outside_the_object_is_an_error(store, seed, offset, size):
    seed("blob", 10)
    with pytest.raises(gs.OutOfRange, match="10 bytes"):
        store.read("blob", offset=offset, size=size)


def test_out_of_range_leaves_the_buffer_untouched(store, seed, memory):
    seed("blob", 10)
    out = memory.empty(8)
    with pytest.raises(gs.OutOfRange):
        store.read_into("blob", out, offset=3)
    with pytest.raises(gs.OutOfRange, match="range 1"):
        store.read_ranges("blob", [0, 7], [4, 4], out=out)
    assert memory.to_bytes(out) == b"\xee" * 8


@given(offset=positions, size=positions, skew=skews, in_step=st.booleans(), chunk=chunk_sizes)
def test_read_into_is_exact_at_any_alignment(
    store, seed, memory, set_piece_bytes, offset, size, skew, in_step, chunk
):
    payload = seed("blob", SIZE)
    set_piece_bytes(chunk)
    guarded = memory.empty(size + 8192, offset % 4096 if in_step else skew)
    assert store.read_into("blob", guarded[4096:-4096], offset=offset).nbytes == size
    guard = b"\xee" * 4096
    assert memory.to_bytes(guarded) == guard + payload[offset : offset + size] + guard


@given(offset=positions, cuts=st.lists(positions, max_size=6), chunk=chunk_sizes)
def test_a_list_of_buffers_is_filled_in_turn(
    store, seed, memory, set_piece_bytes, offset, cuts, chunk
):
    payload = seed("blob", SIZE)
    set_piece_bytes(chunk)
    outs = [memory.empty(b - a) for a, b in pairwise(sorted([0, *cuts]))]
    store.read_into("blob", outs, offset=offset)
    assert b"".join(map(memory.to_bytes, outs)) == payload[offset : offset + max(cuts, default=0)]


@given(
    ranges=st.lists(st.tuples(positions, st.integers(0, 300) | positions), max_size=8),
    short=st.sampled_from([0, 17, 150]),
    cut=st.none() | st.floats(0, 1),
    chunk=chunk_sizes,
)
def test_read_ranges_packs_in_the_order_asked(
    store, seed, memory, set_piece_bytes, ranges, short, cut, chunk
):
    payload = seed("blob", SIZE)
    set_piece_bytes(chunk)
    rng = np.random.default_rng(len(ranges))
    ranges = ranges + [(rng.integers(SIZE - 99), rng.integers(100)) for _ in range(short)]
    ranges += [(SIZE - 5, 5)] * (short > 0)
    offsets, sizes = [at for at, _ in ranges], [n for _, n in ranges]
    if cut is None:
        outs = [store.read_ranges("blob", offsets, sizes)]
    else:
        first = int(sum(sizes) * cut)
        outs = [memory.empty(first, 3), memory.empty(sum(sizes) - first)]
        assert store.read_ranges("blob", offsets, sizes, out=outs) is outs
    assert b"".join(map(memory.to_bytes, outs)) == packed(payload, offsets, sizes)


@pytest.mark.parametrize(("step", "size"), [(4096, 4096), (1, 4096), (1, 7), (4096, 600_000)])
def test_many_ranges_of_one_size(store, seed, memory, step, size):
    payload = seed("blob", 16 * MIB)
    count = min(2500, 12 * MIB // size)
    offsets = np.random.default_rng(0).integers(0, 15 * MIB // step, count) * step
    assert memory.to_bytes(store.read_ranges("blob", offsets, size)) == packed(
        payload, offsets, size
    )


@pytest.mark.parametrize(
    ("offsets", "sizes", "error"),
    [
        ([0.5], [1], TypeError),
        ([True], [1], TypeError),
        ([2**70], [1], TypeError),
        ([0, 1], [1], ValueError),
        ([[0]], [[1]], ValueError),
        ([-1], [1], gs.OutOfRange),
        ([1], [-1], gs.OutOfRange),
        ([2**62], [2**62], gs.OutOfRange),
        (np.array([2**64 - 1], "u8"), [2], gs.OutOfRange),
    ],
)
@pytest.mark.on("fs-host")
def test_bad_ranges_are_refused(store, seed, offsets, sizes, error):
    seed("blob", 10)
    with pytest.raises(error):
        store.read_ranges("blob", offsets, sizes)


def test_out_must_fit_the_ranges(store, seed, memory):
    seed("blob", 10)
    with pytest.raises(ValueError, match="out has 5 bytes, but the ranges have 4"):
        store.read_ranges("blob", [0, 5], 2, out=memory.empty(5))


def test_read_many_keeps_the_order(store, seed, memory, transfers):
    payloads = {
        f"d/{n}": seed(f"d/{n}", size, n) for n, size in enumerate([5, 0, 3 * MIB] + [99] * 40)
    }
    paths = [*reversed(payloads), "d/0"]
    arrays = store.read_many(iter(paths))
    assert [memory.to_bytes(array) for array in arrays] == [payloads[path] for path in paths]
    assert len(transfers) == len(paths)
    assert store.read_many([]) == []


def test_read_many_names_the_path_that_failed(store, seed):
    seed("here", 5)
    with pytest.raises(gs.NotFound, match="gone"):
        store.read_many(["here"] * 20 + ["gone"])
    with pytest.raises(TypeError, match="not one path"):
        store.read_many("here")


def test_results_own_their_memory(store, seed, memory, backend):
    payload = seed("blob", 100_000)
    array = store.read("blob")
    array[:3] = memory.of(b"abc")
    others = [store.read("blob") for _ in range(3)]
    store.close()
    gc.collect()
    assert memory.to_bytes(array) == b"abc" + payload[3:]
    assert [memory.to_bytes(other) for other in others] == [payload] * 3
    assert backend.contents() == {"blob": payload}


@pytest.mark.parametrize(
    ("path", "error", "builtin", "code"),
    [
        ("gone", gs.NotFound, FileNotFoundError, errno.ENOENT),
        ("d", gs.IsADirectory, IsADirectoryError, errno.EISDIR),
        ("d/f/", gs.IsADirectory, IsADirectoryError, errno.EISDIR),
        ("d/f/g", gs.NotADirectory, NotADirectoryError, errno.ENOTDIR),
        ("../f", gs.InvalidPath, ValueError, errno.EINVAL),
    ],
)
def test_errors_say_what_failed(store, setup, seed, path, error, builtin, code):
    flat = {"s3": ["d/f/g"], "http": ["d", "d/f/g"]}  # They know less of directories.
    if path in flat.get(setup.service, ()):
        error, builtin, code = gs.NotFound, FileNotFoundError, errno.ENOENT
    seed("d/f", 1)
    with pytest.raises(error) as caught:
        store.read(path)
    assert isinstance(caught.value, builtin)
    assert (caught.value.operation, caught.value.path, caught.value.errno) == ("read", path, code)
    assert str(caught.value) == f"read {path!r}: {caught.value.cause}"
