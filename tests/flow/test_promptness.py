import sqlite3
import threading
import weakref
from contextlib import closing

import gds_store as gs


def test_map_hands_on_its_results_while_the_source_is_quiet():
    more = threading.Event()

    def source():
        yield from (-1, -2, -3)
        assert more.wait(30)
        yield -4

    results = iter(gs.Flow.from_iter(source()).map(abs, workers=4))
    assert [next(results) for _ in range(3)] == [1, 2, 3]
    more.set()
    assert list(results) == [4]


def test_a_cursor_of_sqlite_stays_on_its_thread():
    with closing(sqlite3.connect(":memory:")) as database:
        flow = gs.Flow.from_iter(database.execute("SELECT 1, 2"))
        assert flow.map(sum, workers=2).collect() == [3]


def test_an_input_lives_until_its_workers_stream_is_done_with_it(cupy, simgpu):
    streams_were_idle = []

    class Item:
        array = None

    def produce():
        for _ in range(3):
            (item := Item()).array = cupy.zeros(64, "u1")
            yield item
            del item

    def work(item):
        previous = simgpu.delay(50_000)
        result = item.array.copy()
        simgpu.delay(previous)
        (done := cupy.cuda.Event()).record()
        weakref.finalize(item, lambda: streams_were_idle.append(done.done))
        return result

    with cupy.cuda.Stream.ptds:
        gs.Flow.from_iter(produce()).map(work, workers=2).collect()
    assert streams_were_idle == [True] * 3
