"""Ctrl-C may strike between any two steps. Here it strikes before each function, in turn."""

import itertools
import sys

import pytest

from tests.campaign import holdings
from tests.support import MIB, python


def interrupted(call, at):
    """Whether the call was still running when Python entered its function number `at`."""
    entries = itertools.count()

    def strike(frame, event, argument):
        ours = "gds_store" in frame.f_code.co_filename and frame.f_code.co_name != "__del__"
        resumed = frame.f_code.co_flags & 0x20  # A generator may be resumed by the collector.
        if ours and not resumed and next(entries) == at:
            raise KeyboardInterrupt

    sys.settrace(strike)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("route", ["host", "bounce"])
@pytest.mark.parametrize("verb", ["read", "ranges", "write"])
def test_nothing_stays_held_or_running(make_setup, set_piece_bytes, route, verb):
    setup = make_setup("direct", route)
    set_piece_bytes(8192)
    payload, store = setup.seed("blob", 40_000), setup.open_store(threads=4, staging_bytes=8 * MIB)
    out = setup.memory.of(payload, skew=1)
    call = {
        "read": lambda: store.read_into("blob", out),
        "ranges": lambda: store.read_ranges("blob", range(0, 40_000, 999), 9),
        "write": lambda: store.write("blob", out, durable=False),
    }[verb]
    call()
    for at in itertools.count():
        if not interrupted(call, at):
            break
        assert not holdings.taken(), at
        assert store.read("blob", device="cpu").tobytes() == payload
    assert at > 30
    assert setup.memory.to_bytes(out) == payload


def test_a_daemon_thread_in_the_core_does_not_spoil_the_exit(tmp_path):
    code = """
        import sys, threading, time, gds_store as gs
        store = gs.Store(sys.argv[1], device="cpu")
        store.write("blob", bytes(4 << 20), durable=False)

        def read():
            while True:
                store.read("blob"), store.read_many(["blob"]), store.read("blob", size=1)

        for _ in range(4):
            threading.Thread(target=read, daemon=True).start()
        time.sleep(0.2)
        print("done")
    """
    assert python(code, tmp_path) == "done"
