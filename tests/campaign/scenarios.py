"""The reads and writes into which errors are injected, each with its right result."""

import shutil

import fsspec
import numpy as np
import safetensors.numpy

import gds_store as gs
from gds_store.services.fs import drafts
from tests import support
from tests.campaign.rig import ALL, HOST, PLAIN, SCENARIOS, Scenario, flat, scenario

__all__ = ["SCENARIOS"]

_EVENT_LOOP = ("epoll_wait", "send", "recv")  # Zarr waits for ever once its loop has died.


@scenario(ALL)
def read_small(rig):
    return rig.reading(lambda: rig.store.read("f", offset=5, size=3000), rig.old[5:3005])


@scenario(ALL, ("use", "bypass"))
def read(rig):
    return rig.reading(lambda: rig.store.read("f"))


@scenario(("host", "auto"))
def read_uncached(rig):
    return rig.reading(
        lambda: rig.store.read("f"), prepare=lambda: support.drop_from_cache(rig.file)
    )


@scenario(ALL, ("bypass",))
def read_into(rig):
    blank = rig.array(bytes(rig.size - 9))
    out = rig.array(bytes(rig.size - 9), skew=3)

    def act():
        rig.store.read_into("f", out, offset=9)
        return out

    def clear():
        if rig.route == "host":
            out[:] = blank
        else:
            out.data.copy_from_device(blank.data, out.nbytes)

    return rig.reading(act, rig.old[9:], prepare=clear)


@scenario(PLAIN, ("use", "bypass"))
def read_ranges(rig):
    offsets, sizes = rig.random.integers(rig.size - 900, size=600), rig.random.integers(1, 900, 600)
    expected = support.packed(rig.old, offsets, sizes)
    return rig.reading(lambda: rig.store.read_ranges("f", offsets, sizes), expected)


@scenario(PLAIN)
def read_many(rig):
    return Scenario(
        lambda: rig.store.read_many(["f"] * 3), lambda got: list(map(flat, got)) == [rig.old] * 3
    )


@scenario(PLAIN)
def read_file(rig):
    def act():
        with rig.store.open("f") as file:
            return file.read(10), file.read_array()

    return Scenario(act, lambda got: got[0] + flat(got[1]) == rig.old)


@scenario(ALL, ("use", "bypass"))
def write(rig):
    data = rig.array(rig.new, skew=1)
    return rig.replacing(lambda: rig.store.write("f", data))


@scenario(("host", "cufile"))
def write_named(rig):
    drafts._open_unnamed = lambda directory: None  # as on a network file system
    return write(rig)


@scenario(("auto",), ("bypass",))
def write_aligned(rig):
    data = rig.array(rig.new)
    return rig.replacing(lambda: rig.store.write("f", data))


@scenario(ALL)
def create(rig):
    data, file = rig.array(rig.new[:5000]), rig.folder / "a/b/f"
    return Scenario(
        lambda: rig.store.write("a/b/f", data, if_not_exists=True),
        lambda _: file.read_bytes() == rig.new[:5000],
        prepare=lambda: shutil.rmtree(rig.folder / "a", ignore_errors=True),
        is_intact=lambda: not file.exists() or file.read_bytes() == rig.new[:5000],
    )


@scenario(PLAIN)
def write_file(rig):
    rest = rig.array(rig.new[10:])

    def act():
        with rig.store.open("f", "wb") as file:
            file.write(rig.new[:10])
            file.write(rest)

    return rig.replacing(act)


@scenario(HOST)
def append(rig):
    def act():
        with rig.store.open("f", "ab") as file:
            file.write(rig.new[:20000])

    whole = rig.old + rig.new[:20000]
    return rig.replacing(act, whole)._replace(
        is_intact=lambda: (
            (now := rig.file.read_bytes()).startswith(rig.old) and whole.startswith(now)
        )
    )


@scenario(HOST)
def copy(rig):
    (rig.folder / "g").write_bytes(rig.new)
    return rig.replacing(lambda: rig.store.copy("g", "f"))


@scenario(HOST)
def rename(rig):
    source, moving = rig.folder / "g", rig.replacing(lambda: rig.store.rename("g", "f"))
    return moving._replace(
        prepare=lambda: (moving.prepare(), source.write_bytes(rig.new)),
        is_right=lambda result: moving.is_right(result) and not source.exists(),
        is_intact=lambda: rig.file.read_bytes() == (rig.old if source.exists() else rig.new),
    )


@scenario(HOST)
def listing(rig):
    support.Folder(rig.folder).put("d/g", b"x")
    (rig.folder / "link").symlink_to("f")
    return Scenario(
        lambda: sorted(entry.path for entry in rig.store.list(recursive=True)),
        lambda paths: paths == ["d", "d/g", "f", "link"],
    )


@scenario(HOST)
def delete(rig):
    return Scenario(
        lambda: rig.store.delete("d", recursive=True),
        lambda _: not (rig.folder / "d").exists(),
        prepare=lambda: support.Folder(rig.folder).put("d/e/g", b"x"),
    )


@scenario(PLAIN)
def http(rig):
    from gds_store.services import retry

    retry._FIRST_PAUSE_SECONDS = 0.001
    store, size = gs.Store(rig.url, **rig.options), 100_000
    return rig.reading(lambda: store.read("f", size=size), rig.old[:size])


def _cached(rig, *, filled):
    """The origin is memory, so every system call that fails is the cache's."""
    origin, disk = support.Tree(), rig.folder / "cache"
    origin.url.identity = lambda key: f"origin {key}"  # Without one, nothing goes to the disk.
    origin.put("f", rig.old)
    cache = gs.layers.Cache(disk=disk, disk_bytes=1 << 30)
    store = gs.Store(origin.url, layers=[cache], **rig.options)

    def prepare():
        if filled:
            cache.prefetch(store, "f")
            assert cache.stats().disk.held_bytes >= rig.size
        else:
            shutil.rmtree(disk, ignore_errors=True)
        cache.close()

    survives = () if rig.route == "cufile" else ("system", "cuFile")
    return rig.reading(
        lambda: store.read("f"), prepare=prepare, let_go=cache.close, survives=survives
    )


@scenario(ALL)
def cache_miss(rig):
    return _cached(rig, filled=False)


@scenario((*ALL, "auto"), ("bypass",))
def cache_hit(rig):
    return _cached(rig, filled=True)


@scenario(("host", "bounce", "cufile"))
def tensor_cache(rig):
    """An array may be lost, but what comes back is the last that was put."""
    gds = "require" if rig.route == "cufile" else "never"
    cache = gs.TensorCache(disk=rig.folder / "tensors", disk_bytes=8 * rig.size, gds=gds)
    old, new = ({"large": payload, "small": payload[:5000]} for payload in (rig.old, rig.new))
    arrays = {key: rig.array(payload) for key, payload in new.items()}

    def act():
        cache.put_many(arrays)
        return cache.get_many(arrays)

    def are_among(found, *versions):
        pairs = zip(new, found, strict=True)
        return all(got is None or flat(got) in [v[key] for v in versions] for key, got in pairs)

    return Scenario(
        act,
        lambda found: are_among(found, new),
        prepare=lambda: cache.put_many(old),
        is_intact=lambda: are_among(cache.get_many(new, device="cpu"), old, new),
    )


def _as_arrays(tensors):
    return {name: np.frombuffer(payload, "u1") for name, payload in tensors.items()}


def _as_bytes(tensors):
    return {name: flat(array) for name, array in tensors.items()}


@scenario(ALL)
def load(rig):
    tensors = rig.tensors(rig.old)
    safetensors.numpy.save_file(_as_arrays(tensors), rig.folder / "m.safetensors")
    return Scenario(
        lambda: gs.load((rig.store, "m.safetensors")), lambda got: _as_bytes(got) == tensors
    )


@scenario(PLAIN)
def load_npz(rig):
    tensors = rig.tensors(rig.old[:300_000])
    np.savez_compressed(rig.folder / "m.npz", **_as_arrays(tensors))
    return Scenario(lambda: gs.load((rig.store, "m.npz")), lambda got: _as_bytes(got) == tensors)


def _saving(rig, size, **options):
    old, new = rig.tensors(rig.old[:size]), rig.tensors(rig.new[:size])
    arrays = {name: rig.array(payload) for name, payload in new.items()}
    target = rig.folder / "run/m.safetensors"

    def saved():
        return _as_bytes(gs.load(target, device="cpu"))

    def act():
        if future := gs.save((rig.store, "run/m.safetensors"), arrays, **options):
            future.result()

    return Scenario(
        act,
        lambda _: saved() == new,
        prepare=lambda: gs.save(target, _as_arrays(old), shard_bytes=options.get("shard_bytes")),
        is_intact=lambda: saved() in (old, new),
    )


@scenario(ALL)
def save(rig):
    return _saving(rig, 300_000)


@scenario(PLAIN)
def save_shards(rig):
    return _saving(rig, 30_000, shard_bytes=20_000)


@scenario(PLAIN)
def save_later(rig):
    return _saving(rig, 30_000, wait=False)


@scenario(PLAIN)
def fsspec_read(rig):
    files = fsspec.filesystem("gds", device=rig.options["device"], skip_instance_cache=True)
    return rig.reading(lambda: files.cat_array(str(rig.file), -9000), rig.old[-9000:])


@scenario(PLAIN)
def fsspec_write(rig):
    rig.new = rig.new[:100_000]  # too little for cuFile
    files, data = fsspec.filesystem("gds"), rig.array(rig.new)

    def act():
        with files.open(str(rig.file), "wb") as file:
            file.write(data)

    return rig.replacing(act)


def _operator(rig):
    from gds_store.adapters import opendal

    return opendal.Operator("gds", root=str(rig.folder))


@scenario(PLAIN)
def opendal_read(rig):
    operator = _operator(rig)
    return rig.reading(lambda: operator.read_array("f", device=rig.options["device"]))


@scenario(PLAIN)
def opendal_write(rig):
    new = rig.new[:100_000]  # too little for cuFile
    operator, data = _operator(rig), rig.array(new)
    return rig.replacing(lambda: operator.write("f", data), new)


def _zarr_array(rig):
    import zarr
    from gds_store.adapters.zarr import GdsStore

    store, size = GdsStore(rig.folder / "z"), 50_000
    array = zarr.create_array(store, shape=size, chunks=size, dtype="u1", compressors=None)
    array[:] = np.frombuffer(rig.old[:size], "u1")
    rig.file, rig.old, rig.new = rig.folder / "z/c/0", rig.old[:size], rig.new[:size]
    return array


@scenario(HOST)
def zarr_read(rig):
    array = _zarr_array(rig)
    return rig.reading(lambda: array[:], foreign=_EVENT_LOOP)


@scenario(HOST)
def zarr_write(rig):
    array = _zarr_array(rig)
    return rig.replacing(
        lambda: array.__setitem__(..., np.frombuffer(rig.new, "u1")), foreign=_EVENT_LOOP
    )


@scenario(HOST)
def torch_rows(rig):
    from gds_store.adapters.torch import ArrayDataset

    rows = np.frombuffer(rig.old[:40_000], "u1").reshape(40, 1000)
    np.save(rig.folder / "rows.npy", rows)
    return rig.reading(
        lambda: ArrayDataset(gs.open_array((rig.store, "rows.npy")))[[7, 3, 30]],
        rows[[7, 3, 30]].tobytes(),
    )
