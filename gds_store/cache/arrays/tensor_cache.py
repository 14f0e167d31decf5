"""A key-value cache of arrays, on the tiers of `layers.Cache`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Literal, Self, TypeVar, overload

from gds_store.cache.arrays import sources
from gds_store.cache.arrays.keys import Key, key_of, keys_of
from gds_store.cache.arrays.local import LocalCache
from gds_store.cache.arrays.remote_stats import TensorStats
from gds_store.cache.arrays.sources import Put
from gds_store.cache.arrays.targets import Out, check_target, outs_of
from gds_store.cache.tiers import MISS, Tiers
from gds_store.memory.allocators import Array
from gds_store.memory.caller import Caller
from gds_store.memory.rows import fences_of, marked
from gds_store.paths import StrPath
from gds_store.runtime import order
from gds_store.runtime.futures import submit

if TYPE_CHECKING:
    from gds_store.cache.arrays.remote import RemoteTier
    from gds_store.cache.arrays.remote_cache import SharedCache
    from gds_store.store.locations import Location

T = TypeVar("T")
K = TypeVar("K", bound=str | bytes)


class TensorCache:
    """Arrays by key, within a budget of bytes for each tier. It is thread-safe.

    A key is a str or bytes, and `"a"` is not `b"a"`. Any array that is not pinned may be evicted
    at any time, and one that fits no tier is not kept. A pickled copy shares the disk, and starts
    with empty memory.

    Args:
        device_bytes: The budget in GPU memory.
        host_bytes: The budget in host memory.
        disk: A folder that is new, empty or a cache. The user's processes may share it.
        disk_bytes: The budget of that folder.
        remote: A last tier, which machines share: a URL, a folder or a `(store, path)` pair. It has
            no budget. Uploads go on in the background, and a failure to read is a miss.
        verify: Check every hit on the disk against its checksum. Without it, only a file that was
            written to since, or before the last reboot, is checked.
        gds: As for `Store`. Checksums are computed on the host, so "auto" takes cuFile only for
            reads that need none.

    Raises:
        FormatError: The folder holds something else, or a cache of a newer format.
        StoreError: `remote` cannot be a tier, as a file or a bucket that does not exist cannot.
    """

    def __init__(
        self,
        *,
        device_bytes: int = 0,
        host_bytes: int = 0,
        disk: StrPath | None = None,
        disk_bytes: int = 0,
        remote: Location | None = None,
        verify: bool = True,
        gds: Literal["auto", "never", "require"] = "auto",
    ) -> None:
        if gds not in ("auto", "never", "require"):
            raise ValueError(f'gds must be "auto", "never" or "require", not {gds!r}')
        if not isinstance(verify, bool):
            raise TypeError(f"verify must be a bool, not {type(verify).__name__}")
        if remote is not None and gds == "require":
            raise ValueError('a remote tier goes through the host, which gds="require" forbids')
        self._local = LocalCache(Tiers(device_bytes, host_bytes, disk, disk_bytes), gds, verify)
        self._all: LocalCache | SharedCache = self._local
        self._remote: RemoteTier | None = None
        self._is_only_remote = False
        if remote is not None:
            # They load the clients of remote storage.
            from gds_store.cache.arrays.remote import RemoteTier
            from gds_store.cache.arrays.remote_cache import SharedCache

            self._remote = RemoteTier(remote)
            self._all = SharedCache(self._local, self._remote)
            self._is_only_remote = not self._all.has_local

    def __repr__(self) -> str:
        remote = f", remote={self._remote}" if self._remote else ""
        return f"TensorCache({self._local.tiers}{remote})"

    def put(self, key: str | bytes, array: object) -> None:
        """Keep a copy of an array of any library, in place of whatever had this key.

        It may be strided, or a list of pieces, which are joined along their first axis.
        """
        put = Put(key_of(key), sources.describe(array), sources.buffer_of(array))
        if order.pending:
            order.wait([(self, put.key)])
        self._put([[put]])

    @overload
    def put_many(self, mapping: Mapping[K, object], *, wait: Literal[True] = True) -> None: ...
    @overload
    def put_many(self, mapping: Mapping[K, object], *, wait: Literal[False]) -> Future[None]: ...
    def put_many(self, mapping: Mapping[K, object], *, wait: bool = True) -> Future[None] | None:
        """`put` each. If a key or an array is of the wrong type, nothing is put.

        With `wait=False` it returns a future at once. The copies then follow the work that the
        arrays' streams hold now; leave the arrays alone until it is done.
        """
        if not hasattr(mapping, "items"):
            raise TypeError(f"put_many takes a mapping, not {type(mapping).__name__}")
        keys, values = keys_of(mapping), list(mapping.values())
        described = list(map(sources.describe, values))
        places, batches = ((self, key) for key in keys), sources.batches(described)
        if wait:
            order.wait(places)
            self._put(
                [*map(Put, keys[some], described[some], map(sources.buffer_of, values[some]))]
                for some in batches
            )
            return None
        buffers = marked(list(map(sources.buffer_of, values)))
        puts = list(map(Put, keys, described, buffers))
        work = _as_here(partial(self._put, [puts[some] for some in batches]))
        return submit(
            work, remote=self._is_only_remote, fences=fences_of(buffers), places=list(places)
        )

    def get(
        self, key: str | bytes, *, out: object = None, device: str | None = None
    ) -> Array | None:
        """A copy of the array that the caller owns, or `out` filled with it; None on a miss.

        The copy has the dtype, the shape and the framework of what was put, and without `device`
        its device too. `out` may be strided, or a list of arrays that are its pieces along the
        first axis, as the blocks of a paged attention cache are. A damaged array is a miss, after
        which `out` may hold any bytes.

        Raises:
            ValueError: `out` has neither that dtype and shape, nor is it that many plain bytes.
        """
        check_target(out, device)
        return self._get([key_of(key)], [None if out is None else Out.of(out)], device)[0]

    @overload
    def get_many(
        self,
        keys: Iterable[str | bytes],
        *,
        out: Sequence[object] | Array | None = None,
        device: str | None = None,
        wait: Literal[True] = True,
    ) -> list[Array | None]: ...
    @overload
    def get_many(
        self,
        keys: Iterable[str | bytes],
        *,
        out: Sequence[object] | Array | None = None,
        device: str | None = None,
        wait: Literal[False],
    ) -> Future[list[Array | None]]: ...
    def get_many(
        self,
        keys: Iterable[str | bytes],
        *,
        out: Sequence[object] | Array | None = None,
        device: str | None = None,
        wait: bool = True,
    ) -> list[Array | None] | Future[list[Array | None]]:
        """`get` each, in order. `out` has an item for each key, or is an array with a row for each.

        With `wait=False` it returns a future at once. The copies then follow the work that the
        streams of `out` hold now, and own it until the future is done.
        """
        wanted = keys_of(keys)
        check_target(out, device)
        outs = outs_of(out, len(wanted))
        if wait:
            return self._get(wanted, outs, device)
        given = list(filter(None, outs))
        buffers = marked([one.buffer for one in given])
        for one, buffer in zip(given, buffers, strict=True):
            one.buffer = buffer
        work = _as_here(partial(self._get, wanted, outs, device))
        return submit(work, remote=bool(self._remote), fences=fences_of(buffers))

    def __contains__(self, key: str | bytes) -> bool:
        return self.contains_many([key])[0]

    def contains_many(self, keys: Iterable[str | bytes]) -> list[bool]:
        """Whether each is there. It is no use, and reads no array, so damage may not show."""
        return self._all.contains(keys_of(keys))

    def pinned(self, keys: Iterable[str | bytes]) -> AbstractContextManager[list[bool]]:
        """A block in which no process evicts these arrays. It gives whether each is local.

        A key that is put meanwhile is pinned too. `put`, `delete` and `clear` work as ever. Pins
        nest, and any thread may leave the block.
        """
        return self._local.pinned(keys_of(keys))

    def keys(self) -> list[str | bytes]:
        """All keys, in no order, but for those of arrays that release 0.2 wrote to the disk."""
        return [key for (key,) in self._all.keys()]  # noqa: SIM118 (It is no dict.)

    def delete(self, key: str | bytes) -> None:
        """Remove it from every tier. What is missing counts as deleted."""
        wanted = key_of(key)
        order.wait([(self, wanted)])
        self._all.delete(wanted)

    def clear(self) -> None:
        """Remove all arrays. Objects that a `layers.Cache` keeps in the same folder stay."""
        order.wait([(self,)])
        self._all.clear()

    def stats(self) -> TensorStats:
        """Hits and bytes for `device`, `host`, `disk` and `remote`, and the `misses`."""
        stats = TensorStats(*self._local.tiers.stats())
        if self._remote:
            stats.remote = self._remote.stats()
        return stats

    def routes(self) -> dict[str, int]:
        """The bytes that went to or from the disk by each of "host", "bounce" and "cufile"."""
        return self._local.routes()

    def close(self) -> None:
        """Finish the uploads, and let go of memory and the disk's index. It may be used again."""
        order.wait([(self,)])
        if self._remote:
            self._remote.close()
        self._local.tiers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _put(self, batches: Iterable[Sequence[Put]]) -> None:
        for puts in batches:
            self._all.put(puts)

    def _get(
        self, keys: list[Key], outs: Sequence[Out | None], device: str | None
    ) -> list[Array | None]:
        targets = self._all.get(keys, outs, device)
        if misses := targets.count(None):
            self._local.tiers.count(MISS, misses, 0)
        return [target and target.finish() for target in targets]


def _as_here(work: Callable[[], T]) -> Callable[[], T]:
    """New arrays are made on the calling thread's GPU and stream."""
    return Caller(hand_over=False).adopted()(work)
