"""The work and the memory of a TensorCache, counted at two sizes."""

import gc
import sqlite3
import tracemalloc
from collections import Counter

import gds_store as gs

SIZES = 300, 3000


def blocks(name, count):
    return {f"{name}/{number}": b"x" for number in range(count)}


def work_of_the_index(folder, held, monkeypatch):
    """Statements, and steps of SQLite's machine, for batches of 100 in a full folder."""
    work, connect = Counter(), sqlite3.connect

    def counting(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(lambda text: work.update(["statements"]))
        connection.set_progress_handler(lambda: work.update(["steps"]), 100)
        return connection

    budget_bytes = (128 << 10) + held * 4864
    with gs.TensorCache(disk=folder, disk_bytes=budget_bytes) as cache:
        cache.put_many(blocks("old", held))
        cache.put_many(blocks("settling", 100))  # The directory's growth is paid for now.
    with monkeypatch.context() as patch, cache:
        patch.setattr(sqlite3, "connect", counting)
        cache.put_many(new := blocks("new", 100))
        with cache.pinned(new):
            assert all(cache.contains_many(new))
            assert all(found is not None for found in cache.get_many(new))
    assert len(cache.keys()) < held + 50
    return work


def test_a_batch_takes_a_few_statements_however_much_the_folder_holds(tmp_path, monkeypatch):
    small, large = (work_of_the_index(tmp_path / str(n), n, monkeypatch) for n in SIZES)
    assert large["statements"] < 100
    assert 0 < large["steps"] < 1.2 * small["steps"]


def bytes_per_block(held):
    cache, arrays = gs.TensorCache(host_bytes=1 << 30), blocks("held", held)
    cache.put("first", b"x")
    tracemalloc.start()
    try:
        cache.put_many(arrays)
        gc.collect()
        return tracemalloc.get_traced_memory()[0] / held
    finally:
        tracemalloc.stop()


def test_memory_is_linear_and_within_what_the_budget_counts():
    small, large = map(bytes_per_block, SIZES)
    assert large < min(1.3 * small, 2048)
