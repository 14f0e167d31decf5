"""Every verb under real signals, across a fork, and with few descriptors. Each has a process."""

import contextlib
import gc
import json
import os
import random
import resource
import signal
import sys
import time
import warnings

import numpy as np

import gds_store as gs
from tests.campaign import holdings
from tests.support import MIB, noise, packed

PAYLOAD = noise(3 * MIB)
TABLE = np.frombuffer(PAYLOAD, "u1").reshape(-1, 1024)[:600]


def prepared(url, options, device, cache):
    """A store that holds what `verbs` reads."""
    budgets = {"host_bytes": 2 * MIB, "disk": cache, "disk_bytes": 16 * MIB}
    store = gs.Store(
        url, options=options, device=device, layers=[gs.layers.Cache(**budgets)] if cache else []
    )
    if not url.startswith("http"):
        store.write("blob", PAYLOAD)
        gs.save((store, "model.safetensors"), {"a": TABLE, "b": TABLE}, shard_bytes=TABLE.nbytes)
    return store


def verbs(store, writable):
    """Each says whether its result was right."""
    tensors = gs.TensorCache(host_bytes=2 * MIB)

    def through_a_file():
        with store.open("blob") as file:
            return file.read(5) + file.read_array(9).tobytes() == PAYLOAD[:14]

    def write_a_file():
        with store.open("file", "wb") as file:
            file.write(PAYLOAD)
        return store.stat("file").size == len(PAYLOAD)

    def put_and_get():
        for key in "abcd":
            tensors.put(key, TABLE)
        return tensors.get("d").tobytes() == TABLE.tobytes()

    def save(**options):
        gs.save((store, "saved.safetensors"), {"a": TABLE[:9], "b": TABLE[:9]}, **options)
        return list(gs.load((store, "saved.safetensors"))) == ["a", "b"]

    offsets, chunks = (
        range(0, 3 * MIB, 70_001),
        gs.Flow.from_chunks((store, "blob"), chunk_bytes=MIB),
    )
    reading = {
        "read": lambda: store.read("blob").tobytes() == PAYLOAD,
        "short read": lambda: store.read("blob", size=9).tobytes() == PAYLOAD[:9],
        "ranges": lambda: (
            store.read_ranges("blob", offsets, 9).tobytes() == packed(PAYLOAD, offsets, 9)
        ),
        "many": lambda: {a.tobytes() for a in store.read_many(["blob"] * 2)} == {PAYLOAD},
        "file": through_a_file,
        "stat": lambda: store.stat("blob").size == len(PAYLOAD),
        "flow": lambda: chunks.map(len, workers=2).collect() == [MIB] * 3,
        "tensors": put_and_get,
    }
    writing = {
        "write": lambda: store.write("copy", PAYLOAD).nbytes == len(PAYLOAD),
        "write a file": write_a_file,
        "copy, delete": lambda: (store.copy("blob", "c"), store.delete("c"), not store.exists("c"))[
            -1
        ],
        "list": lambda: "blob" in [entry.path for entry in store.list()],
        "load": lambda: gs.load((store, "model.safetensors"))["b"].tobytes() == TABLE.tobytes(),
        "save": save,
        "save shards": lambda: save(shard_bytes=1),
    }
    return reading | writing if writable else reading


def _files_held():
    gc.collect()
    return [to for to in holdings.descriptors() if to.startswith("/") and "sqlite" not in to]


def _require_sound(calls, held):
    assert [name for name, call in calls.items() if not call()] == []
    assert not holdings.taken()
    assert _files_held() == held


def signals(strikes, seed, url, *where):
    def strike(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    calls = verbs(prepared(url, *where), not url.startswith("http"))
    armed, rng, landed = [], random.Random(seed), 0
    sys.unraisablehook = lambda _: None  # A signal may land in a finaliser.
    warnings.simplefilter("ignore", ResourceWarning)
    signal.signal(signal.SIGALRM, strike)
    assert all(call() for call in calls.values())
    held = _files_held()
    for name, call in calls.items():
        began = time.perf_counter()
        assert call(), name
        seconds = time.perf_counter() - began
        for _ in range(strikes):
            try:
                armed.append(True)
                signal.setitimer(signal.ITIMER_REAL, 1e-6 + rng.random() * seconds)
                right = call()
                armed.clear()
                assert right, name
            except KeyboardInterrupt:
                landed += 1
        assert _files_held() == held, name
    _require_sound(calls, held)
    return landed


def few_descriptors(spares, url, *where):
    calls = verbs(prepared(url, *where), not url.startswith("http"))
    assert all(call() for call in calls.values())
    held, limits, refused = _files_held(), resource.getrlimit(resource.RLIMIT_NOFILE), 0
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    for spare in spares:
        for name, call in calls.items():
            taken = []
            with contextlib.suppress(OSError):
                while True:
                    taken.append(os.dup(0))
            for fd in taken[:spare]:
                os.close(fd)
            try:
                assert call(), name
            except gs.StoreError as error:
                assert "open files" in str(error), (name, error)  # noqa: PT017
                refused += 1
            for fd in taken[spare:]:
                os.close(fd)
    _require_sound(calls, held)
    return refused


def forks(url, *where):
    """Parent and child use the same open objects. Each gets right bytes, or an error at once."""
    store, writable = prepared(url, *where), not url.startswith("http")
    calls, file = verbs(store, writable), store.open("blob")
    flow = iter(gs.Flow.from_chunks((store, "blob"), chunk_bytes=MIB // 4).map(len, workers=2))
    file.read(1), next(flow)
    calls["open file"] = lambda: file.read_ranges([MIB], 2 * MIB).tobytes() == PAYLOAD[MIB:]
    calls["running flow"] = lambda: sum(flow) == len(PAYLOAD) - MIB // 4
    if writable:
        array, draft = gs.open_array((store, "model.safetensors"), name="a"), store.open("d", "wb")
        entries, future = store.list(), store.write("later", PAYLOAD, wait=False)
        calls["lazy array"] = lambda: array[3].tobytes() == TABLE[3].tobytes()
        calls["listing"] = lambda: "blob" in [entry.path for entry in entries]
        calls["open writer"] = lambda: (
            draft.write(b"x"),
            draft.close(),
            store.stat("d").size == 1,
        )[-1]
        calls["future"] = lambda: future.result().nbytes == len(PAYLOAD)
    warnings.simplefilter("ignore")
    if not (child := os.fork()):
        signal.alarm(60)
        for name, call in calls.items():
            print("the child is at", name, file=sys.stderr, flush=True)
            with contextlib.suppress(gs.StoreError, ValueError):
                if not call():
                    os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert [name for name, call in calls.items() if not call()] == []
    return len(calls)


if __name__ == "__main__":
    name, *arguments = json.loads(sys.argv[1])
    print(globals()[name](*arguments))
