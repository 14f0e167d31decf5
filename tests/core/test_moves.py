import errno
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gds_store as gs
from gds_store import core
from gds_store.core import Access
from tests.core.places import packed_parts, parts_of
from tests.support import MIB, drop_from_cache, noise, open_descriptors

PAYLOAD = noise(5 * MIB + 77)
WHOLE = [(0, 0, len(PAYLOAD))]

near_pages = st.builds(lambda n, d: max(4096 * n + d, 0), st.integers(0, 400), st.integers(-1, 1))
lengths = st.one_of(near_pages, st.integers(0, 9000))
shapes = {
    "skew": st.sampled_from([0, 0, 1, 4095]),
    "cuts": st.lists(st.floats(0, 1), max_size=3),
    "workers": st.integers(1, 5),
    "piece_bytes": st.sampled_from([4096, 65536, MIB, 4 * MIB, 16 * MIB]),
}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "blob").write_bytes(PAYLOAD)
    drop_from_cache(tmp_path / "blob")
    with closing(core.File(str(tmp_path / "blob"))) as file:
        yield file


def bounds(nbytes, cuts):
    return list(pairwise([0, *sorted(int(cut * nbytes) for cut in cuts), nbytes]))


@pytest.mark.parametrize("source", [*Access, "memory"])
@given(ranges=st.lists(st.tuples(lengths, lengths), max_size=8), **shapes)
def test_any_ranges_reach_any_views(memory, file, source, ranges, skew, cuts, **options):
    expected = b"".join(PAYLOAD[offset : offset + size] for offset, size in ranges)
    views = [memory.empty(end - start, skew) for start, end in bounds(len(expected), cuts)]
    parts = packed_parts(ranges)
    if source == "memory":
        extents = [([PAYLOAD[:5000], PAYLOAD[5000:]], parts)]
    else:
        extents = [(file, parts[::2], source), (file, parts[1::2], source)]
    memory.move(extents, views, **options)
    assert memory.to_bytes(views) == expected


@pytest.mark.parametrize("access", [Access.BUFFERED, Access.DIRECT])
@given(offset=lengths, size=lengths, **shapes)
def test_any_views_reach_a_file(memory, tmp_path, access, offset, size, skew, cuts, **options):
    views = [memory.of(PAYLOAD[start:end], skew) for start, end in bounds(size, cuts)]
    (tmp_path / "out").write_bytes(before := b"\7" * (offset + size + 9))
    with open(tmp_path / "out", "r+b") as out:
        memory.move([(out.fileno(), [(0, offset, size)], access)], views, write=True, **options)
        assert out.read() == before[:offset] + PAYLOAD[:size] + before[-9:]


@pytest.mark.parametrize("access", [Access.BUFFERED, Access.DIRECT])
def test_thousands_of_short_ranges_and_the_ragged_end(memory, file, access):
    offsets = [*np.random.default_rng(0).integers(0, 5 * MIB, 5000), len(PAYLOAD) - 50]
    views = [memory.empty(50 * len(offsets))]
    memory.move([(file, packed_parts([(at, 50) for at in offsets]), access)], views)
    assert memory.to_bytes(views) == b"".join(PAYLOAD[at : at + 50] for at in offsets)


def test_threads_share_too_little_staging(memory, file, tmp_path):
    def round_trip(n):
        views, access = [memory.empty(len(PAYLOAD), n % 2)], list(Access)[n % 2]
        memory.move([(file, WHOLE, access)], views, staging=1)
        with open(tmp_path / str(n), "w+b") as out:
            memory.move([(out.fileno(), WHOLE, access)], views, write=True, staging=1)
            return out.read() == PAYLOAD

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(round_trip, range(12)))


@pytest.mark.parametrize("access", list(Access))
def test_a_file_that_shrank_is_an_error_and_leaks_nothing(memory, file, tmp_path, access):
    os.truncate(tmp_path / "blob", 2 * MIB + 5)
    views, before = [memory.empty(len(PAYLOAD))], open_descriptors()
    with pytest.raises(gs.Changed, match="shrank"):
        memory.move([(file, WHOLE, access)], views)
    assert open_descriptors() <= before


def test_an_expendable_file_is_spoilt_instead(file, tmp_path):
    os.truncate(tmp_path / "blob", 0)
    extent = file, parts_of([(0, 0, 9)]), Access.BUFFERED, True
    core.move([extent], [bytearray(9)], None, False, 1, MIB, MIB)
    file.refresh()
    with pytest.raises(gs.Changed):
        file.verify()


def test_the_systems_error_comes_through(memory):
    with open("/dev/full", "wb") as full, pytest.raises(OSError, match="No space") as caught:
        memory.move([(full.fileno(), WHOLE)], [memory.of(PAYLOAD)], write=True)
    assert caught.value.errno == errno.ENOSPC


@pytest.mark.parametrize("part", [(1, 0, 10), (0, 1, 10), (-1, 0, 2), (0, -1, 2), (2**62, 0, 1)])
def test_a_part_outside_its_memory_is_refused(memory, part):
    with pytest.raises(IndexError, match="outside its memory"):
        memory.move([([bytes(10)], [part])], [memory.empty(10)])


def test_copies_join_views_that_are_cut_differently(gpu):
    sources = [gpu.of(PAYLOAD[:1000]), gpu.of(PAYLOAD[1000:])]
    views = [gpu.empty(n) for n in (1, 998, 2, 3, len(PAYLOAD) - 1004)]
    gpu.ring.copy(views, sources, parts_of(WHOLE), gpu.context)
    assert gpu.to_bytes(views) == PAYLOAD


def test_a_lent_slot_works_both_ways_and_comes_back_after_an_error(gpu):
    views, seen = [gpu.empty(10), gpu.empty(990)], []
    gpu.ring.lend(views, False, MIB, lambda slot: slot.__setitem__(slice(None), PAYLOAD[:1000]))
    gpu.ring.lend(views, True, MIB, lambda slot: seen.append(bytes(slot)))
    with pytest.raises(ZeroDivisionError):
        gpu.ring.lend(views, False, MIB, lambda slot: 1 / 0)
    assert seen == [gpu.to_bytes(views)] == [PAYLOAD[:1000]]


@pytest.mark.parametrize("function", ["cuMemcpyBatchAsync", "cuEventRecord", "cuEventQuery"])
def test_after_a_cuda_failure_the_ring_still_works(gpu, simgpu, file, function):
    views = [gpu.empty(len(PAYLOAD))]
    simgpu.fail(function, 700, skip=1)
    with pytest.raises(gs.DeviceError, match="ILLEGAL_ADDRESS"):
        gpu.move([(file, WHOLE)], views)
    gpu.move([(file, WHOLE)], views)
    assert gpu.to_bytes(views) == PAYLOAD


def test_many_files_in_one_call(tmp_path):
    sizes = [0, 1, 4096, 70_000, 100_001] * 40
    for n, size in enumerate(sizes):
        (tmp_path / str(n)).write_bytes(PAYLOAD[n : n + size])
    os.mkfifo(tmp_path / "pipe")
    names = [*map(str, range(len(sizes))), "pipe", "gone", "."]
    found = core.read_files(str(tmp_path), names, 100_000, 4)
    expected = [PAYLOAD[n : n + size] if size <= 100_000 else None for n, size in enumerate(sizes)]
    assert [None if a is None else a.tobytes() for a in found] == [*expected, None, None, None]


@pytest.mark.parametrize(("offset", "size"), [(0, None), (0, 101), (len(PAYLOAD), 1), (2**63, 0)])
def test_a_read_in_one_call_leaves_the_rest_to_python(file, tmp_path, offset, size):
    path = str(tmp_path / "blob")
    assert core.open_or_read(path, len(PAYLOAD) - 100, None, 100).tobytes() == PAYLOAD[-100:]
    assert core.open_or_read(path, offset, size, 100).size == file.size
