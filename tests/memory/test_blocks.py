"""The pools of host blocks use memory again, and keep little of it."""

import weakref

import numpy as np
import pytest

from gds_store.memory.blocks import BlockPool, CachePool
from tests.support import MIB


@pytest.mark.parametrize("kind", [BlockPool, CachePool])
@pytest.mark.parametrize("budget", [4 * MIB, 64 * MIB])
@pytest.mark.parametrize("view_of", [lambda a: a[10:], lambda a: np.frombuffer(a.data[10:], "u1")])
def test_freed_memory_is_used_again_but_not_while_it_is_viewed(kind, budget, view_of):
    pool = kind(budget)
    view = view_of(pool.take(MIB))
    view[:], address = 7, view.ctypes.data - 10
    for _ in range(3):
        others = [pool.take(MIB) for _ in range(3)]
        assert not any(np.shares_memory(view, other) for other in others)
    del others
    assert (view == 7).all()
    del view
    again = pool.take(MIB)
    assert (again.ctypes.data, again[-1]) == (address, 7)


def block_behind(array):
    return weakref.ref(array.base.obj)


def test_blocks_of_sizes_that_do_not_come_again_are_not_kept():
    pool = BlockPool(64 * MIB)
    blocks = [block_behind(pool.take(nbytes)) for nbytes in range(MIB, 9 * MIB, MIB + 1)]
    assert [block() is not None for block in blocks] == [False] * 7 + [True]


def test_no_more_is_spare_than_the_bound():
    pool = BlockPool(2 * MIB, spare_blocks=1)
    blocks = list(map(block_behind, [pool.take(MIB) for _ in range(8)]))
    in_use = pool.take(MIB)
    assert sum(block() is not None for block in blocks) == 3 + 1
    pool.clear()
    assert [block() is in_use.base.obj for block in blocks if block() is not None] == [True]
