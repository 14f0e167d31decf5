"""Changes to one object take effect in the order of their calls, whichever way they come."""

import asyncio
import os
import random
import signal
import threading
import time
from concurrent.futures import wait

import fsspec
import numpy as np
import pytest
from gds_store.adapters import opendal
from gds_store.adapters.zarr import GdsStore as ZarrStore
from zarr.core.buffer import cpu

import gds_store as gs
from gds_store.runtime import order
from gds_store.runtime.workers import MAX_THREADS
from gds_store.services import identities
from gds_store.services.fs.service import FsService
from gds_store.services.memory import MemoryService
from gds_store.store.order import WriteOrder
from tests.support import Gate, watched


@pytest.fixture
def gate():
    yield (gate := Gate())
    gate.opened.set()


def soon(gate):
    assert gate.reached.wait(30)
    threading.Timer(0.03, gate.opened.set).start()


def by_file(store, key):
    with store.open(key, "wb") as file:
        file.write(b"new")


async def by_async_file(store, key):
    async with await store.aio.open(key, "wb") as file:
        await file.write(b"new")


# Each is given a store of the folder above "d", and that folder. It leaves "d/k" new or missing.
LATER = {
    "write": lambda store, root: store.write("d/k", b"new"),
    "future": lambda store, root: store.write("d/k", b"new", wait=False).result(),
    "through a link": lambda store, root: store.write("link/k", b"new"),
    "file": lambda store, root: by_file(store, "d/k"),
    "copy": lambda store, root: store.copy("new", "d/k"),
    "rename": lambda store, root: store.rename("new", "d/k"),
    "aio": lambda store, root: asyncio.run(store.aio.write("d/k", b"new")),
    "aio file": lambda store, root: asyncio.run(by_async_file(store, "d/k")),
    "save": lambda store, root: gs.save(f"file://{root}/d/k", np.frombuffer(b"new", "u1")),
    "fsspec": lambda store, root: fsspec.filesystem("gds").pipe_file(f"{root}/d/k", b"new"),
    "opendal": lambda store, root: opendal.Operator("fs", root=str(root)).write("d/k", b"new"),
    "delete": lambda store, root: store.delete("d/k"),
    "delete the folder": lambda store, root: store.delete("d", recursive=True),
    "delete by aio": lambda store, root: asyncio.run(store.aio.delete("d", recursive=True)),
    "delete by moving the folder": lambda store, root: store.rename("d", "e"),
}


@pytest.mark.parametrize("later", LATER)
@pytest.mark.parametrize("earlier", ["write", "save"])
def test_a_pending_call_does_not_undo_a_later_one(tmp_path, gate, earlier, later):
    (tmp_path / "d").mkdir()
    (tmp_path / "link").symlink_to("d")
    (tmp_path / "new").write_bytes(b"new")
    held = gs.Store(tmp_path / "d", layers=watched(gate))
    if earlier == "write":
        future = held.write("k", b"old", wait=False)
    else:
        future = gs.save((held, "k"), np.ones(3), wait=False)
    soon(gate)
    LATER[later](gs.Store(tmp_path), tmp_path)
    assert gate.opened.is_set()
    future.result()
    if later.startswith("delete"):
        assert not (tmp_path / "d/k").exists()
    else:
        assert (tmp_path / "d/k").read_bytes().endswith(b"new")


def test_two_roots_in_a_bucket_share_the_order(s3, gate):
    held = gs.Store(f"{s3.url.rstrip('/')}/d", options=s3.options, layers=watched(gate))
    store = gs.Store(s3.url, options=s3.options)
    future = held.write("k", b"old", wait=False)
    store.write("k", b"unrelated")
    soon(gate)
    store.write("d/k", b"new")
    future.result()
    assert store.read("d/k", device="cpu").tobytes() == b"new"


def test_the_settings_that_reach_a_bucket_are_no_part_of_an_objects_place():
    def places(root, key, **settings):
        service = MemoryService()
        service.identity = lambda key: f"{identities.site('s3', settings)}{root}/{key}"
        return WriteOrder(service).places(key)

    plain = places("bucket", "d/k")
    assert plain == places("bucket/d", "k", region="eu-west-1", profile="other")
    assert plain == places("d", "k", bucket="bucket", endpoint="http://[::1]:9")
    assert not plain & places("other", "d/k")


class Nameless(FsService):
    def identity(self, key):
        return None


def test_a_service_that_does_not_say_where_it_is_keeps_the_order_with_those_that_do(tmp_path, gate):
    future = gs.Store(tmp_path, layers=watched(gate)).write("d/k", b"old", wait=False)
    soon(gate)
    gs.Store(Nameless(str(tmp_path / "d"))).write("k", b"new")
    future.result()
    assert (tmp_path / "d/k").read_bytes() == b"new"


@pytest.mark.parametrize("adapter", ["opendal", "zarr"])
def test_the_adapters_async_verbs_keep_the_order(tmp_path, gate, adapter):
    async def main():
        if adapter == "opendal":
            operator = opendal.AsyncOperator("fs", root=str(tmp_path))
            calls = operator.write("k", bytes(1 << 20)), operator.delete("k")
            calls += operator.delete("j"), operator.write("j", b"new")
        else:
            store, value = ZarrStore(str(tmp_path)), cpu.Buffer.from_bytes(b"new")
            store.delete_sync = lambda key: (time.sleep(0.05), ZarrStore.delete_sync(store, key))
            calls = (
                store.set("k", value),
                store.delete("k"),
                store.delete("j"),
                store.set("j", value),
            )
        await asyncio.gather(*calls)

    held = gs.Store(tmp_path, layers=watched(gate))
    futures = [held.write(key, b"old", wait=False) for key in "jk"]
    soon(gate)
    asyncio.run(main())
    assert not wait(futures, 30).not_done
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"j": b"new"}


def test_the_calls_of_an_async_file_keep_their_order(tmp_path):
    async def main(store):
        file = await store.aio.open("k", "wb")
        await asyncio.gather(*map(file.write, pieces), file.close())
        file = await store.aio.open("k")
        return await asyncio.gather(*(file.read(len(piece)) for piece in pieces), file.close())

    pieces = [bytes([n]) * (1 << 20 if n % 20 == 0 else 9) for n in range(100)]
    assert asyncio.run(main(gs.Store(tmp_path))) == [*pieces, None]


def test_callbacks_that_wait_for_a_later_write_leave_it_a_thread(gate):
    held, store = gs.Store("memory://", layers=watched(gate)), gs.Store("memory://")
    futures = [held.write(str(n), b"", wait=False) for n in range(MAX_THREADS + 9)]
    for future in futures:
        future.add_done_callback(lambda _: store.write("status", b"new"))
    futures.append(store.write("status", b"old", wait=False))
    gate.opened.set()
    assert not wait(futures, 10).not_done


def test_writes_that_wait_for_an_earlier_one_leave_it_a_thread(gate):
    def report(transfer):
        reporting.release()
        store.write("status", b"new")

    service, reporting = MemoryService(), threading.Semaphore(0)
    store, reported = gs.Store(service), gs.Store(service, on_transfer=report)
    futures = [gs.Store(service, layers=watched(gate)).write("status", b"old", wait=False)]
    futures.append(store.write("status", b"old", wait=False))
    futures += [reported.write(str(n), b"", wait=False) for n in range(MAX_THREADS + 3)]
    assert all(reporting.acquire(timeout=10) for _ in range(MAX_THREADS - 1))
    gate.opened.set()
    assert not wait(futures, 10).not_done
    assert store.read("status", device="cpu").tobytes() == b"new"


def test_a_signal_handler_may_wait_for_a_background_save_of_what_it_interrupts(tmp_path):
    def handler(_):
        gs.save(tmp_path / "k", np.array(2), wait=False).result(10)

    gs.save((gs.Store(tmp_path, layers=watched(handler)), "k"), np.array(1))
    assert np.load(tmp_path / "k") == 2


def test_a_save_does_not_give_way_to_one_that_only_has_its_name(tmp_path):
    def handler(_):
        gs.save((gs.Store(folder), "b/k"), np.array(2))

    folder = Nameless(str(tmp_path))
    gs.save((gs.Store(folder, layers=watched(handler)), "a/k"), np.array(1))
    assert [np.load(tmp_path / name / "k") for name in "ab"] == [1, 2]


def test_other_objects_and_the_making_of_their_folder_do_not_wait(tmp_path, gate):
    future = gs.Store(tmp_path, layers=watched(gate)).write("d/k", b"held", wait=False)
    store = gs.Store(tmp_path)
    store.create_dir("d")
    store.write("d/kk", b"1")
    store.write("k", b"2", wait=False).result()
    store.rename("k", "e/k")
    store.delete("e", recursive=True)
    assert not future.done()
    gate.opened.set()
    future.result()


def test_a_sharded_save_is_not_stuck_behind_the_deletion_that_waits_for_it(tmp_path, gate):
    async def delete():
        soon(gate)
        await gs.Store(tmp_path).aio.delete("d", recursive=True)

    held, tensors = gs.Store(tmp_path, layers=watched(gate)), {"a": np.ones(9), "b": np.ones(9)}
    future = gs.save((held, "d/m"), tensors, shard_bytes=1, wait=False)
    asyncio.run(asyncio.wait_for(delete(), 30))
    assert (future.result(), os.listdir(tmp_path)) == (None, [])


def test_a_call_that_gives_up_keeps_later_ones_behind_earlier_ones(tmp_path, gate):
    first = gs.Store(tmp_path, layers=watched(gate)).write("k", b"first", wait=False)
    store = gs.Store(tmp_path)
    assert all(store.write("k", b"no", wait=False).cancel() for _ in range(2000))
    threading.Timer(0.03, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        gs.save(tmp_path / "k", np.ones(3))
    last = store.write("k", b"last", wait=False)
    assert not wait([last], 0.03).done
    gate.opened.set()
    assert not wait([first, last], 30).not_done
    assert (tmp_path / "k").read_bytes() == b"last"


def test_each_of_many_writes_to_one_path_waits_for_one_other(gate):
    store = gs.Store("memory://", layers=watched(gate))
    futures = [store.write("d/k", b"%d" % n, wait=False) for n in range(300)]
    assert max(len(future.turn.earlier) for future in futures) == 1
    gate.opened.set()
    futures[-1].result()
    assert store.read("d/k", device="cpu").tobytes() == b"299"


@pytest.mark.parametrize("seed", range(8))
def test_calls_started_together_end_as_if_made_one_by_one(seed):
    rng, files = random.Random(seed), ["a/x", "a/y", "a/b/x", "c/x", "x"]

    def draw(number):
        file, other = rng.sample(files, 2)
        folder, target = rng.choice(["a", "a/b"]), rng.choice(["c", "d"])
        moves = [("copy", file, other), ("rename", file, other), ("rename", folder, target)]
        return rng.choice([("write", file, b"%d" % number)] * 4 + moves + [("delete", folder)])

    def call(store, verb, *arguments):
        return getattr(store, verb)(*arguments, **({"recursive": True} if verb == "delete" else {}))

    def contents(store):
        found = [entry.path for entry in store.list(recursive=True) if not entry.metadata.is_dir]
        return {path: store.read(path, device="cpu").tobytes() for path in found}

    async def together(store):
        started = [call(store.aio, *step) for step in steps]
        return [
            isinstance(r, OSError) for r in await asyncio.gather(*started, return_exceptions=True)
        ]

    steps, plain, failed = [draw(number) for number in range(40)], gs.Store("memory://"), []
    for step in steps:
        try:
            call(plain, *step)
            failed.append(False)
        except OSError:
            failed.append(True)
    slow = gs.Store("memory://", layers=watched(lambda _: time.sleep(rng.random() / 500)))
    assert asyncio.run(together(slow)) == failed
    assert contents(slow) == contents(plain)


def test_nothing_is_remembered_of_finished_writes(tmp_path):
    gs.save(tmp_path / "d/k.npy", np.ones(3))
    gs.Store(tmp_path).write("d/k", b"", wait=False).result()
    assert not [place for place in [*order.pending, *order._below] if tmp_path.name in place]
