"""The read-ahead's windows: the right bytes, few fetches and bounded memory."""

import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gds_store.store.read_ahead import ReadAhead

DATA = np.random.default_rng(0).integers(0, 256, 1 << 16, "u1")
LEAST, MOST = 256, 8192


class File:
    def __init__(self, size=DATA.size, least=LEAST, most=MOST):
        self.size, self.most, self.ahead = size, most, ReadAhead(least, most)
        self.fetched, self.windows = [], []

    def fetch(self, offset, nbytes):
        assert 0 <= offset < offset + nbytes <= self.size
        self.fetched.append(nbytes)
        self.windows.append(weakref.ref(window := DATA[offset : offset + nbytes].copy()))
        return window

    def read(self, offset, nbytes):
        data = self.ahead.read(offset, nbytes, self.size, self.fetch)
        if data is None:
            data = self.fetch(offset, nbytes)
        assert data.tobytes() == DATA[offset : offset + nbytes].tobytes()

    def held_bytes(self):
        return sum(len(window()) for window in self.windows if window() is not None)


@given(st.data(), st.integers(1, 3000), st.sampled_from([(1, 64), (16, 512), (100, 100)]))
def test_any_reads_give_the_right_bytes_in_bounded_memory(data, size, bounds):
    file, offset = File(size, *bounds), 0
    for _ in range(40):
        offset = (offset + data.draw(st.integers(-50, 50) | st.integers(0, size))) % size
        file.read(offset, data.draw(st.integers(1, min(size - offset, 150))))
        assert file.held_bytes() <= 2 * file.most


@pytest.mark.parametrize("step", [1, -1], ids=["forward", "backward"])
def test_a_scan_fetches_each_byte_once(step):
    file = File()
    for offset in range(0, file.size - 100, 100)[::step]:
        file.read(offset, 100)
    assert sum(file.fetched) <= file.size
    assert len(file.fetched) <= 2 * file.size / MOST


def test_many_cursors_keep_a_window_each():
    file = File(most=2 * LEAST * 20)
    for offset in range(0, LEAST, 16):
        for cursor in range(20):
            file.read(3000 * cursor + offset, 16)
    assert len(file.fetched) == 20


@pytest.mark.parametrize(("offset", "nbytes"), [(995, 10), (1000, 1), (2000, 1), (5, 0)])
def test_a_read_past_the_end_or_of_nothing_is_left_to_the_caller(offset, nbytes):
    file = File(1000)
    assert file.ahead.read(offset, nbytes, file.size, file.fetch) is None
    assert not file.fetched


def test_records_that_are_read_from_their_ends_are_fetched_once():
    """As PyTorch reads the ZIP archives in a file of a distributed checkpoint."""
    file, record = File(), 512
    for start in range(0, file.size, record):
        file.read(start, 8)
        file.read(start + record - 22, 22)
        file.read(start + 30, record - 60)
    assert sum(file.fetched) < 1.01 * file.size
    assert len(file.fetched) <= 2 * file.size / MOST


def test_an_index_stays_while_what_it_points_to_is_read():
    file = File()
    for number, offset in enumerate(np.random.default_rng(1).permutation(range(9000, 60000, 3000))):
        file.read(8 * number, 8)
        file.read(int(offset), 100)
    assert len(file.fetched) == 1 + 17
