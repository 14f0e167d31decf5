import asyncio
import contextlib
import inspect

import pytest

import gds_store as gs
from tests.support import MIB, Gate, noise, watched

gated = pytest.mark.on("fs-host", "direct-bounce", "memory-host", "s3-bounce")


def test_aio_has_every_verb_with_the_same_parameters():
    aio = type(gs.Store("memory://").aio)
    verbs = {name for name in vars(gs.Store) if name[0] != "_"} - {"aio", "close"}
    assert {name for name in vars(aio) if name[0] != "_"} == verbs
    for verb in verbs:
        ours, theirs = (inspect.signature(getattr(c, verb)).parameters for c in (aio, gs.Store))
        assert ours == {name: value for name, value in theirs.items() if name != "wait"}


def test_the_verbs_work(store, memory, setup, backend):
    payload = noise(70_000)

    async def main(aio):
        assert (await aio.write("d/a", memory.of(payload))).route == setup.route
        await aio.copy("d/a", "d/b")
        await (aio.copy if setup.service == "s3" else aio.rename)("d/b", "c")
        await aio.delete("d/b")
        await aio.create_dir("e")
        assert (await aio.stat("c")).size == len(payload)
        assert (await aio.explain("c")).route == setup.route
        assert sorted(entry.path for entry in await aio.list()) == ["c", "d", "e"]
        assert [entry.path async for entry in aio.list("d", recursive=True)] == ["d/a"]

        out = memory.empty(3)
        part, ranges, many, _ = await asyncio.gather(
            aio.read("c", offset=1, size=2),
            aio.read_ranges("c", [9, 0], 1),
            aio.read_many(["c", "d/a"]),
            aio.read_into("c", out, offset=5),
        )
        got = [memory.to_bytes(array) for array in (part, ranges, *many, out)]
        assert got == [payload[1:3], payload[9::-9], payload, payload, payload[5:8]]

        await aio.delete("d", recursive=True)
        assert not await aio.exists("d")
        with pytest.raises(gs.NotFound):
            await aio.read("d/a")

    asyncio.run(main(store.aio))
    assert backend.contents() == {"c": payload}


def test_files_work(store, memory, backend):
    async def main(aio):
        async with await aio.open("f", "wb") as file:
            await file.write(b"01234")
            await file.flush()
            await file.write(memory.of(b"56789"))
        with contextlib.suppress(KeyError):
            async with await aio.open("f", "wb") as file:
                await file.write(b"lost")
                raise KeyError
        async with await aio.open("f") as file:
            out = memory.empty(2)
            assert (await file.seek(1), await file.read(2), await file.readinto(out)) == (
                1,
                b"12",
                2,
            )
            rest, picked = await file.read_array(), await file.read_ranges([9, 0], 1)
            assert list(map(memory.to_bytes, (out, rest, picked))) == [b"34", b"56789", b"90"]
            assert await file.tell() == 10
        assert file.closed

    asyncio.run(main(store.aio))
    assert backend.contents() == {"f": b"0123456789"}


async def cancel_at(gate, call):
    task = asyncio.ensure_future(call)
    await asyncio.to_thread(gate.reached.wait)
    for _ in range(3):
        task.cancel()
        await asyncio.sleep(0.01)
    assert not task.done()
    gate.opened.set()
    with pytest.raises(asyncio.CancelledError):
        await task


@gated
def test_a_cancelled_read_stops_before_the_task_ends(setup, seed, memory, set_piece_bytes):
    set_piece_bytes(4096)
    seed("blob", 2 * MIB)
    gate, out = Gate(), memory.empty(2 * MIB)
    store = setup.open_store(layers=watched(gate), threads=4)
    asyncio.run(cancel_at(gate, store.aio.read_into("blob", out)))
    assert gate.calls <= 16
    assert memory.to_bytes(out)[16 * 4096 :] == b"\xee" * (2 * MIB - 16 * 4096)


@gated
def test_a_cancelled_write_is_discarded(setup, seed, memory, backend):
    old, gate = seed("blob", 5), Gate()
    store = setup.open_store(layers=watched(gate))
    asyncio.run(cancel_at(gate, store.aio.write("blob", memory.of(b"new"))))
    assert backend.contents() == {"blob": old}


@pytest.mark.on("memory-host")
def test_a_call_that_is_still_queued_is_cancelled_at_once(setup, backend):
    store = setup.open_store(layers=watched(gate := Gate()))
    earlier = store.write("f", b"earlier", wait=False)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(store.aio.write("f", b"x"), 0.01))
    assert not earlier.done()
    gate.opened.set()
    store.copy("f", "g")
    assert backend.contents() == {"f": b"earlier", "g": b"earlier"}
