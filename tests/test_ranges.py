"""However ranges are cut, each byte keeps its position and its offset."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gds_store.ranges import ranges_within

pairs = st.lists(st.tuples(st.integers(0, 50), st.integers(0, 30)), max_size=6)
ranges = pairs.map(lambda found: ranges_within(80, *np.array(found, int).reshape(-1, 2).T))


def offsets_by_position(ranges):
    found = {at + i: offset + i for at, offset, n in ranges.parts.tolist() for i in range(n)}
    assert len(found) == ranges.nbytes == ranges.parts[:, 2].sum()
    assert ranges.parts[:, 2].all()
    return found


@given(ranges.filter(lambda ranges: ranges.nbytes), st.lists(st.integers(0, 200), max_size=5))
def test_split(ranges, positions):
    split = ranges.split(positions)
    assert offsets_by_position(split) == offsets_by_position(ranges)
    assert not any(at < cut < at + n for at, _, n in split.parts for cut in positions)


@given(ranges, st.integers(1, 20))
def test_cut(ranges, piece_bytes):
    cut = ranges.cut(piece_bytes)
    assert offsets_by_position(cut) == offsets_by_position(ranges)
    assert (cut.parts[:, 2] <= piece_bytes).all()


@given(ranges, st.integers(0, 100), st.integers(1, 100))
def test_window(ranges, start, nbytes):
    whole = offsets_by_position(ranges)
    expected = {at - start: offset for at, offset in whole.items() if 0 <= at - start < nbytes}
    assert offsets_by_position(ranges.window(start, nbytes)) == expected
