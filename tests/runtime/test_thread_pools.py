"""Futures bear Ctrl-C, slow neighbours, forks, and a process that may start no thread."""

import asyncio
import itertools
import os
import pickle
import sys
import threading
from concurrent.futures import wait

import pytest

import gds_store as gs
from gds_store.runtime import futures
from gds_store.runtime.pool import Latch, Task, ThreadPool
from gds_store.runtime.process import Process, per_process
from gds_store.runtime.workers import MAX_THREADS, Cancelled, Scope, check_cancelled, shielded
from gds_store.services.memory import MemoryService
from tests.support import Gate, python, watched


class Fence(Latch):
    stream = "one"

    def has_passed(self):
        return self.is_set


def interrupted(call, at):
    """Whether it got as far as step `at`. A step is an entry to a function, or a call's return."""
    steps = itertools.count()

    def strike(frame, event, argument):
        is_generator = frame.f_code.co_flags & 0x20  # The collector may resume one.
        is_foreign_finalizer = "weakref" in frame.f_code.co_filename
        counts = event in ("call", "c_return") and not (is_generator or is_foreign_finalizer)
        if counts and next(steps) == at:
            raise KeyboardInterrupt

    try:
        sys.setprofile(strike)
        call()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    return False


@pytest.mark.parametrize("fenced", [False, True])
def test_ctrl_c_at_any_step_of_a_future_wedges_nothing(fenced):
    for at in itertools.count():
        pool, fence, gate, log = ThreadPool("test", 1), Fence(), Latch(), []
        options = {"places": [("folder", at)], "fences": [fence] * fenced}
        first = futures.submit(lambda gate=gate, log=log: gate.wait() and log.append(1), **options)

        def use(pool=pool, options=options):
            futures.submit(tuple, pool=pool, **options).done()
            futures.submit(tuple, pool=pool, **options).cancel()

        was_struck = interrupted(use, at)
        last = futures.submit(lambda log=log: log.append(2), pool=pool, **options)
        fence.set()
        gate.set()
        assert not wait([first, last], 10).not_done, at
        assert log == [1, 2], at
        pool.close()
        if not was_struck:
            break
    assert at > 50


class Far(MemoryService):
    remote = True


def test_stalled_remote_calls_hold_up_no_local_ones(tmp_path):
    service = Far()
    gs.Store(service).write("f", b"abc")
    far, near = gs.Store(service, device="cpu", layers=watched(gate := Gate())), gs.Store(tmp_path)
    many = range(MAX_THREADS + 1)

    async def main():
        stalled = [far.read_into("f", bytearray(3), wait=False) for _ in many]
        stalled += [far.write(str(n), b"x", wait=False) for n in many]
        tasks = [asyncio.create_task(far.aio.read("f")) for _ in many]
        await asyncio.sleep(0)
        try:
            await asyncio.wait_for(near.aio.write("f", b"xyz"), 10)
            assert await asyncio.wait_for(near.aio.exists("f"), 10)
            assert near.write("g", b"x", wait=False).result(10).nbytes == 1
            assert near.read_into("f", bytearray(3), wait=False).result(10).nbytes == 3
            assert not any(future.done() for future in [*stalled, *tasks])
        finally:
            gate.opened.set()
        await asyncio.gather(*tasks, *map(asyncio.wrap_future, stalled))

    asyncio.run(main())


def test_calls_that_wait_for_a_write_leave_it_a_thread():
    store, fence = gs.Store("memory://"), Fence()
    write = futures.submit(tuple, fences=[fence], places=store.engine.order.places("k"))
    waiting = [futures.submit(lambda: store.delete("k")) for _ in range(MAX_THREADS)]
    fence.set()
    assert not wait([write, *waiting], 10).not_done


@pytest.mark.parametrize("refused", ["_thread.start_new_thread", "threading.Thread.start"])
def test_work_is_done_though_threads_are_refused(monkeypatch, refused):
    def refuse(*arguments):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(refused, refuse)
    pool = ThreadPool("test", 2)
    workers = {pool.run(Task(threading.get_ident)).result()}
    workers.add(futures.submit(threading.get_ident, pool=pool, places=[("k",)]).result(10))
    pool.close()
    assert (threading.get_ident() in workers) == refused.startswith("_thread")


def test_a_callback_that_raises_costs_no_thread(caplog):
    def callback(future):
        raise asyncio.CancelledError

    pool, gate = ThreadPool("test", 1), Latch()
    futures.submit(gate.wait, pool=pool).add_done_callback(callback)
    gate.set()
    assert futures.submit(tuple, pool=pool).result(10) == ()
    assert "a callback raised" in caplog.text
    pool.close()


def test_a_fence_that_fails_fails_its_call():
    (fence := Fence()).wait = lambda: 1 / 0
    assert isinstance(futures.submit(tuple, fences=[fence]).exception(10), ZeroDivisionError)


def test_a_shielded_clean_up_outlasts_a_cancellation():
    def work():
        scope.cancelled = True
        shielded(lambda: log.append(check_cancelled()))
        check_cancelled()

    scope, log = Scope(), []
    with pytest.raises(Cancelled):
        scope.run(work)
    assert log == [None]


def test_a_pickled_copy_has_a_value_of_its_own():
    (values := per_process(list))().append(1)
    assert (values(), pickle.loads(pickle.dumps(values))()) == ([1], [])
    assert (Process().is_current, Process().pid) == (True, os.getpid())


def test_a_forked_child_makes_its_own_value_and_gets_no_held_lock():
    code = """
        import os, threading, time
        from gds_store.runtime.process import Process, fork_safe_lock, per_process
        values, lock = per_process(list), fork_safe_lock()
        parent, holding = Process(), threading.Event()

        def change():
            with lock:
                holding.set(), time.sleep(0.05), shared.append(1)

        values().append(shared := [])
        threading.Thread(target=change).start()
        holding.wait()
        if not os.fork():
            print(values(), shared, lock.acquire(timeout=5), parent.is_current, flush=True)
            os._exit(0)
        os.wait()
    """
    assert python(code) == "[] [1] True False"
