"""Whatever the core waits for, Python goes on meanwhile, and Ctrl-C or a cancellation ends it."""

import ctypes
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from gds_store import core
from gds_store.runtime import workers
from tests import servers
from tests.core.places import Host
from tests.support import MIB, Gate, noise

PAYLOAD = noise(3 * MIB)


@contextmanager
def blocked_stream(gpu):
    stream, gate = ctypes.c_void_p(), Gate()
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(gate)
    gpu.call("cuStreamCreate", ctypes.byref(stream), 1)
    gpu.call("cuLaunchHostFunc", stream, callback, None)
    try:
        yield stream.value
    finally:
        gate.opened.set()
        gpu.call("cuStreamSynchronize", stream)


@contextmanager
def stalled_borrowers(gpu, ring, count):
    gate = Gate()
    with ThreadPoolExecutor(count) as pool:
        loans = [pool.submit(ring.lend, [gpu.empty(1)], False, 1, gate) for _ in range(count)]
        assert gate.reached.wait(30)
        try:
            yield gate
        finally:
            gate.opened.set()
    assert [loan.result() for loan in loans] == [None] * count


@pytest.fixture(params=["stream", "slot", "headers", "body"])
def endless(request):
    """A call of the core's that does not return by itself."""
    if request.param == "stream":
        gpu = request.getfixturevalue("gpu")
        with blocked_stream(gpu) as stream:
            yield lambda: core.wait_for_stream(gpu.context, stream)
    elif request.param == "slot":
        gpu = request.getfixturevalue("gpu")
        with stalled_borrowers(gpu, ring := gpu.new_ring(), 1):
            yield lambda: ring.lend([gpu.empty(1)], False, 1, len)
        assert not ring.taken
    else:
        from gds_store.services.http import body, link, resource

        with servers.Server(lambda _: servers.Response(200, {"Content-Length": 9}, b"1")) as site:
            if request.param == "headers":
                site.fault = site.stall
            yield lambda: body.Body(link.Link(site.url, {}, resource.Limits())).next_piece()


def test_ctrl_c_ends_a_wait(endless):
    main = threading.get_ident()
    # The timer needs the GIL to fire.
    timer = threading.Timer(0.1, signal.pthread_kill, (main, signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        timer.start(), endless()
    signal.signal(signal.SIGINT, previous)


def test_a_cancellation_ends_a_wait(endless):
    scope = workers.Scope()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(scope.run, endless)
        time.sleep(0.1)
        assert not future.done()
        scope.cancelled = True
        assert isinstance(future.exception(4), workers.Cancelled)


def test_a_mark_ignores_later_work(gpu):
    mark = core.Mark(gpu.context, 0)
    with blocked_stream(gpu) as stream:
        later = core.Mark(gpu.context, stream)
        mark.wait()
        assert gpu.library.cuStreamQuery(ctypes.c_void_p(stream)) == 600
    later.wait()


def test_stalled_requests_leave_slots_for_other_transfers(gpu):
    ring, views = gpu.new_ring(), [gpu.empty(len(PAYLOAD))]
    memory = Host()
    memory.ring = ring
    with stalled_borrowers(gpu, ring, 4) as gate:
        memory.move([([PAYLOAD], [(0, 0, len(PAYLOAD))])], views, staging=1)
        assert (gate.calls, ring.pinned_bytes) == (1, 2 * core.SLOT_BYTES)
    assert gpu.to_bytes(views) == PAYLOAD


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_has_workers_of_its_own():
    def works():
        views = [bytearray(len(PAYLOAD))]
        Host().move([([PAYLOAD], [(0, 0, len(PAYLOAD))])], views)
        return views[0] == PAYLOAD

    assert works()
    if not (child := os.fork()):
        os._exit(0 if works() else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_signal_handler_may_want_what_its_thread_is_waiting_for(gpu):
    ring, calls = gpu.new_ring(), []

    def borrow(name):
        ring.lend([gpu.empty(1)], False, 1, lambda _: calls.append(name))

    previous = signal.signal(signal.SIGUSR1, lambda *_: (gate.opened.set(), borrow("handler")))
    with stalled_borrowers(gpu, ring, 1) as gate:
        threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
        borrow("outer")
    signal.signal(signal.SIGUSR1, previous)
    assert calls == ["handler", "outer"]
