"""What the soak's threads, tasks and children do. Each chore checks every byte that it gets."""

import asyncio
import itertools
import os
import threading
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import fsspec
import numpy as np
import zarr
from gds_store.adapters import opendal
from gds_store.adapters.zarr import GdsStore

import gds_store as gs
from gds_store.services.fsspec.service import FsspecService
from gds_store.services.memory import MemoryService
from tests.campaign.rig import ROUTES, flat, memory_of
from tests.support import MIB, drop_from_cache, noise, packed

FIXED_BYTES = 5 * MIB + 333
ROW_BYTES = 1000


class Place(NamedTuple):
    name: str
    service: str
    route: str
    store: gs.Store


class World:
    """Every service by every route, bare and under layers. Each holds "fixed" and "rows.npy"."""

    def __init__(self, folder, site, s3, routes, seed, torch):
        self.folder, self.routes, self.torch = folder, routes, torch
        self.fixed = noise(FIXED_BYTES, seed)
        self.rows = np.frombuffer(self.fixed[: 500 * ROW_BYTES], "u1").reshape(-1, ROW_BYTES)
        self.moved = Counter()
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.Lock()))
        tiers = {"device_bytes": 8 * MIB * ("bounce" in routes), "host_bytes": 8 * MIB}
        # The budgets are too small, so that the tiers evict all the time.
        self.cache = gs.layers.Cache(**tiers, disk=folder / "cache", disk_bytes=40 * MIB)
        self.tensors = gs.TensorCache(**tiers, disk=folder / "tensors", disk_bytes=16 * MIB)
        self._in_fsspec = fsspec.filesystem("memory")
        services = {
            "fs": (folder / "data", {}),
            "direct": (folder / "data", {"page_cache": "bypass"}),
            "memory": (MemoryService(), {}),
            "fsspec": (FsspecService(self._in_fsspec, "/soak"), {}),
            "s3": (s3["url"], {"options": s3["options"]}),
            "http": (f"{site}/data", {}),
        }
        patient = gs.layers.Retry(timeout_seconds=120)
        stacks = {"bare": [patient], "layered": [patient, self.cache, gs.layers.Metrics()]}
        self.places = []
        for service, route, stack in itertools.product(services, routes, stacks):
            url, options = services[service]
            local = service in ("fs", "direct")
            if route != "cufile" or local:
                layers = [] if local and stack == "bare" else stacks[stack]
                options = ROUTES[route] | options | {"layers": layers, "on_transfer": self._note}
                name = f"{service}-{route}-{stack}"
                self.places.append(Place(name, service, route, gs.Store(url, **options)))
        for place in self.places:
            if place.name.endswith("host-bare") and place.service != "http":
                place.store.write("fixed", self.fixed)
                place.store.write("contested", self.version(0))
                gs.save((place.store, "rows.npy"), self.rows)

    def _note(self, transfer):
        with self._lock:
            self.moved[transfer.route] += transfer.nbytes

    def empty_memory(self):
        """Drops what the caches and the services in memory hold by right."""
        self.cache.close()
        self.tensors.close()
        for path in self._in_fsspec.glob("/soak/*-*"):
            self._in_fsspec.rm(path, recursive=True)
        store = next(place.store for place in self.places if place.name == "memory-host-bare")
        for path in [entry.path for entry in store.list() if "-" in entry.path]:
            store.delete(path, recursive=True)

    def version(self, number):
        """Bytes that tell from their first four what the rest must be."""
        return number.to_bytes(4) + self.fixed[number : number + 1000 + number % 300_000]

    def span(self, pick, most=FIXED_BYTES):
        """An offset and a size, which is as likely to have any number of digits."""
        size = int(most ** pick.random())
        return pick.randint(0, FIXED_BYTES - size), size

    def some(self, pick, most=FIXED_BYTES):
        offset, size = self.span(pick, most)
        return self.fixed[offset : offset + size]


def array_of(place, payload):
    return memory_of(place.route).of(payload)


def same(got, expected):
    """Returns how many bytes it checked."""
    assert (got if isinstance(got, bytes) else flat(got)) == expected, "wrong bytes"
    return len(expected)


def read(world, place, pick, own):
    offset, size = world.span(pick)
    return same(place.store.read("fixed", offset=offset, size=size), world.fixed[offset:][:size])


def read_cold(world, place, pick, own):
    drop_from_cache(world.folder / "data/fixed")
    return same(place.store.read("fixed"), world.fixed)


def read_ranges(world, place, pick, own):
    count = pick.choice((1, 5, 300 if place.service in ("fs", "direct") else 20))
    offsets, sizes = zip(*(world.span(pick, 20_000) for _ in range(count)), strict=True)
    out = array_of(place, bytes(sum(sizes)))
    place.store.read_ranges("fixed", offsets, sizes, out=out)
    return same(out, packed(world.fixed, offsets, sizes))


def read_file(world, place, pick, own):
    offset, size = world.span(pick, MIB)
    with place.store.open("fixed") as file:
        file.seek(offset)
        got = file.read(size // 2) + flat(file.read_array(size - size // 2))
    return same(got, world.fixed[offset : offset + size])


def fail(world, place, pick, own):
    """Errors must not leak either."""
    for error, path in ((gs.NotFound, "missing"), (gs.OutOfRange, "fixed")):
        with suppress(error):
            place.store.read(path, offset=FIXED_BYTES, size=1)
            raise AssertionError(f"no {error.__name__}")
    return 0


def read_rows(world, place, pick, own):
    chosen = pick.choices(range(len(world.rows)), k=8)
    rows = gs.open_array((place.store, "rows.npy"), device="cpu" if world.torch else None)
    if world.torch:
        rows = world.torch.ArrayDataset(rows)
    return same(rows[chosen], world.rows[chosen].tobytes())


def flow(world, place, pick, own):
    chunks = gs.Flow.from_chunks((place.store, "fixed"), chunk_bytes=MIB).map(flat, workers=2)
    if pick.random() < 0.5:  # It is dropped half way.
        return same(next(iter(chunks)), world.fixed[:MIB])
    return same(b"".join(chunks.collect()), world.fixed)


def offload(world, place, pick, own):
    rows = gs.Flow.from_rows(gs.open_array((place.store, "rows.npy")), rows=100)
    results = rows.map_gpu(gs.Kernel(gpu=lambda batch: batch.copy(), cpu=np.copy)).collect()
    return same(b"".join(map(flat, results)), world.rows.tobytes())


def write(world, place, pick, own):
    payload, store = world.some(pick), place.store
    store.write(own, array_of(place, payload), durable=pick.random() < 0.2)
    if place.service == "fsspec":  # It cannot copy.
        return same(store.read(own), payload)
    store.copy(own, f"{own}.copy")
    checked = sum(same(got, payload) for got in store.read_many([own, f"{own}.copy"]))
    store.delete(f"{own}.copy")
    return checked


def write_file(world, place, pick, own):
    parts = [world.some(pick, 2 * MIB) for _ in range(3)]
    with place.store.open(own, "wb") as file:
        for part in parts:
            file.write(array_of(place, part))
    with suppress(ZeroDivisionError), place.store.open(own, "wb") as file:
        file.write(array_of(place, parts[0]))
        raise ZeroDivisionError
    return same(place.store.read(own), b"".join(parts))


def contest(world, place, pick, own):
    place.store.write("contested", array_of(place, world.version(pick.randrange(4 * MIB))))
    with suppress(gs.Changed):
        got = flat(place.store.read("contested"))
        return same(got, world.version(int.from_bytes(got[:4])))
    return 0


def checkpoint(world, place, pick, own):
    tensors = {name: world.some(pick, MIB) for name in "abc"}
    arrays = {name: array_of(place, payload) for name, payload in tensors.items()}
    target = place.store, f"{own}.run/model.safetensors"
    options = {"shard_bytes": pick.choice((None, 10_000)), "wait": pick.random() < 0.5}
    if future := gs.save(target, arrays, **options):
        future.result()
    loaded = gs.load(target)
    return sum(same(loaded[name], payload) for name, payload in tensors.items())


def tensor_cache(world, place, pick, own):
    payload = world.some(pick, MIB)
    world.tensors.put(own, array_of(place, payload))
    got = world.tensors.get(own, device=ROUTES[place.route]["device"])
    return 0 if got is None else same(got, payload)


def adapters(world, place, pick, own):
    payload, root = world.some(pick, MIB), world.folder / "data"
    device = ROUTES[place.route]["device"]
    files, operator = fsspec.filesystem("gds"), opendal.Operator("gds", root=str(root))
    files.pipe_file(f"{root}/{own}", array_of(place, payload))
    same(operator.read_array(own, device=device), payload)
    operator.write(own, array_of(place, payload[::-1]))
    return len(payload) + same(files.cat_array(f"{root}/{own}", device=device), payload[::-1])


def zarr_array(world, place, pick, own):
    values = np.frombuffer(world.some(pick, 100_000), "u1")
    store = GdsStore(world.folder / f"data/{own}.zarr")
    options = {"chunks": (30_000,), "compressors": None, "overwrite": True}
    return same(zarr.create_array(store, data=values, **options)[:], values.tobytes())


READING = (read, read_cold, read_ranges, read_file, fail, read_rows, flow, offload)
WRITING = (write, write_file, contest, checkpoint, tensor_cache, adapters, zarr_array)


def chores_of(place):
    return READING if place.service == "http" else (*READING, *WRITING)


async def cancelling(world, place, pick, own):
    """A read and a write, each cancelled at some moment. Returns bytes and cancellations."""

    async def finished(work):
        task = asyncio.ensure_future(work)
        await asyncio.wait([task], timeout=pick.choice((0, 0.001, 0.02, 0.2, None)))
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        return not task.cancelled()

    store, (offset, size) = place.store.aio, world.span(pick)
    out = array_of(place, bytes(size))
    ended = [await finished(store.read_into("fixed", out, offset=offset))]
    after = flat(out)
    checked = same(after, world.fixed[offset : offset + size]) if ended[0] else 0
    if place.service != "http":
        old, new = world.some(pick, 1000), world.some(pick)
        await store.write(own, old)
        ended.append(await finished(store.write(own, array_of(place, new))))
        got = flat(await store.read(own))
        checked += same(got, old if got == old and not ended[1] else new)
    assert flat(out) == after, "the buffer changed after its call had ended"
    return checked, ended.count(False)


def in_child(world, pick, own):
    """Host I/O works, whatever the parent's threads held at the fork. A GPU refuses at once."""
    works = [p for p in world.places if p.route == "host" and p.service != "fsspec"]
    for chore in (read, read_ranges, flow, write, checkpoint, tensor_cache):
        place = pick.choice([p for p in works if chore in chores_of(p)])
        chore(world, place, pick, own)
    if not (on_gpu := [p for p in world.places if p.route != "host"]):
        return
    place = pick.choice(on_gpu)
    try:
        place.store.read("fixed", size=1)
    except (gs.DeviceError, gs.Unsupported) as error:
        if "spawn" not in str(error):
            raise
    else:
        raise AssertionError(f"{place.name} did not refuse")
