"""The last tier of a `TensorCache`: an object for each array, in storage that machines share."""

from __future__ import annotations

import copy as copying
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, TypeAlias, TypeVar

from gds_store.cache.arrays import remote_format
from gds_store.cache.arrays.descriptions import Description
from gds_store.cache.arrays.remote_changes import Changes
from gds_store.cache.arrays.remote_format import HEADER_BYTES, Key, Value, name_of
from gds_store.cache.arrays.remote_health import Breaker, lock, log
from gds_store.cache.arrays.remote_objects import Objects
from gds_store.cache.arrays.remote_stats import RemoteStats
from gds_store.cache.arrays.remote_uploads import ReadBack, Upload, Uploads
from gds_store.errors import FormatError, InvalidPath, NotADirectory, Unsupported
from gds_store.memory import host
from gds_store.memory.copies import copy
from gds_store.memory.regions import Memory, host_memory
from gds_store.runtime.pool import Latch
from gds_store.runtime.process import per_process
from gds_store.runtime.workers import and_finally
from gds_store.services.s3.failures import NoSuchBucket
from gds_store.store.locations import Location

T = TypeVar("T")

Item: TypeAlias = tuple[Key, Description, Memory]

_MOST_DAMAGED = 1 << 14


class _Get(NamedTuple):
    """A get under way.

    Attributes:
        unchanged: Its names that nobody has put or deleted since it began.
        fills: The ends of its puts to the local tiers.
    """

    unchanged: set[str]
    fills: list[Latch]


class _State:
    """What a forked child must not share with its parent."""

    def __init__(self, objects: Objects, changes: Changes) -> None:
        self.uploads = Uploads(objects, changes)
        self.reads = Breaker(f"reads of {objects}")
        self.gets: dict[int, _Get] = {}
        # Their headers may look sound, and a look-up must not promise them again.
        self.damaged_names: set[str] = set()
        self.hits = self.hit_bytes = self.damaged = 0


class RemoteTier:
    """The tier, whose verbs wrap those of the local tiers so as to keep them in order.

    `put`, `get` and `contains` never raise for the storage. `delete`, `clear` and `keys` do.

    Raises:
        StoreError: The location cannot be one, such as a file or a bucket that does not exist.
    """

    def __init__(self, location: Location) -> None:
        self.__setstate__((Objects(location), Changes()))
        started = monotonic()
        try:
            self._objects.probe()
        except (InvalidPath, NoSuchBucket, NotADirectory, Unsupported):
            raise
        except OSError as error:
            self._state().reads.failed(error, started, was_retry=False)

    def __getstate__(self) -> tuple[Objects, Changes]:
        with lock:
            return self._objects, copying.deepcopy(self._changes)

    def __setstate__(self, state: tuple[Objects, Changes]) -> None:
        self._objects, self._changes = state
        self._state = per_process(partial(_State, *state))

    def __repr__(self) -> str:
        return repr(self._objects)

    def put(
        self, items: Sequence[Item], locally: Callable[[], object], read_back: ReadBack | None
    ) -> None:
        """Put them locally, and queue their uploads.

        What the queue has no room for is read back at its turn. Without local tiers it waits.
        """
        names, uploads = [name_of(key) for key, *_ in items], self._state().uploads
        time, _ = self._begin_change(names)
        locally()
        for name, (key, description, source) in zip(names, items, strict=True):
            nbytes = source.nbytes
            if uploads.has_room(nbytes) if read_back else uploads.wait_for_room(nbytes):
                copy(source, host_memory((data := host.empty(nbytes)).data))
                uploads.add(name, Upload(key, time, nbytes, Value(description, data, time)))
            elif read_back:
                uploads.add(name, Upload(key, time, nbytes, read_back))
            else:
                uploads.drop(1)
        uploads.start()

    def get(
        self,
        keys: Iterable[Key],
        serve: Callable[[list[Item]], object],
        fill: Callable[[list[Item]], object],
    ) -> None:
        """Give the hits to `serve`, some at a time and once for each key.

        `fill` puts them in the local tiers. It gets none that has been put or deleted meanwhile.
        """
        wanted, state = {name_of(key): key for key in keys}, self._state()
        get = _Get(set(wanted), [])

        def items(values: dict[str, Value]) -> list[Item]:
            return [(wanted[n], v.description, host_memory(v.data.data)) for n, v in values.items()]

        def deliver(values: dict[str, Value]) -> None:
            serve(items(values))
            with lock:
                state.hits += len(values)
                state.hit_bytes += sum(len(value.data) for value in values.values())
                get.fills.append(filled := Latch())
                current = {name: v for name, v in values.items() if name in get.unchanged}
            fill(items(current))
            filled.set()

        def run() -> None:
            with lock:
                state.gets[id(get)] = get
                queued = state.uploads.copies(wanted)
            if queued:
                deliver({name: value for name, (_, value) in queued.items()})
            names = [name for name in wanted if name not in queued]
            times = self._current(names)
            while names and (found := self._try(partial(self._objects.read, names))):
                names = [name for name in names if name not in found]
                deliver({n: v for n, v in self._decoded(found).items() if v.time in times[n]})
                del found  # before the next round's memory is taken

        def end() -> None:
            with lock:
                state.gets.pop(id(get), None)
            for filled in get.fills:
                filled.set()

        and_finally(run, end)

    def contains(self, keys: Iterable[Key]) -> list[bool]:
        """Whether each has an object with a sound header. Only a get sees damage behind that."""
        names, state = list(map(name_of, keys)), self._state()
        held = set(state.uploads.copies(names))
        if rest := list(set(names) - held - state.damaged_names):
            times = self._current(rest)
            heads = self._try(partial(self._objects.heads, rest, lambda _: HEADER_BYTES))
            for name, (head, size) in (heads or {}).items():
                with suppress(FormatError):
                    if remote_format.check_header(name, head, size)[1] in times[name]:
                        held.add(name)
        return [name in held for name in names]

    def keys(self) -> set[Key]:
        """From a listing. Only the objects of long keys, and those in doubt, are looked into."""
        keys = {key for key, _ in self._state().uploads.copies().values()}
        names = set(self._objects.names()) - self._state().damaged_names
        times = self._current(names)
        doubted = {name for name in names if name[3] == "h" or 0 not in times[name]}
        starts = {}
        for name, (head, size) in self._objects.heads([*doubted], lambda _: HEADER_BYTES).items():
            with suppress(FormatError):
                start, time = remote_format.check_header(name, head, size)
                if time in times[name]:
                    starts[name] = start
        for name, (head, _) in self._objects.heads([*starts], starts.__getitem__).items():
            with suppress(FormatError):
                keys.add(remote_format.key_of(name, head))
        return keys | {k for n in names - doubted if (k := remote_format.key_in(n)) is not None}

    def delete(self, keys: Iterable[Key], locally: Callable[[], object]) -> None:
        """If the storage fails, this cache still never serves them again."""
        names = list(map(name_of, keys))
        time, flying = self._begin_change(names)
        locally()
        for landed in flying:
            landed.wait()
        self._objects.delete(names)
        with lock:
            for name in names:
                self._changes.confirm(name, time)

    def clear(self, locally: Callable[[], object]) -> None:
        """As `delete`, of every machine's arrays."""
        time, flying = self._begin_change(None)
        locally()
        for landed in flying:
            landed.wait()
        self._objects.delete(self._objects.names())
        with lock:
            self._changes.confirm_clear(time)

    def close(self) -> None:
        """Finish the uploads."""
        self._state().uploads.finish()

    def stats(self) -> RemoteStats:
        state = self._state()
        uploads, reads, writes = state.uploads, state.reads, state.uploads.breaker
        with lock:
            return RemoteStats(
                *(state.hits, state.hit_bytes, uploads.sent, uploads.sent_bytes),
                *(len(uploads), uploads.dropped, state.damaged, reads.failures + writes.failures),
                reads.error or writes.error or None,
            )

    def _begin_change(self, names: Collection[str] | None) -> tuple[int, list[Latch]]:
        """Of these names or of all. Returns its time, and the ends of their earlier uploads.

        From here no get puts an older array of theirs in the local tiers.
        """
        state, fills = self._state(), []
        with lock:
            time = self._changes.begin(names or ())
            if names is None:
                self._changes.cleared = time
            for get in state.gets.values():
                if names is None or not get.unchanged.isdisjoint(names):
                    get.unchanged.difference_update(set(get.unchanged) if names is None else names)
                    fills += get.fills
            state.damaged_names.difference_update(names or ())
            flying = state.uploads.withdraw(names)
        for filled in fills:
            filled.wait()
        return time, flying

    def _current(self, names: Iterable[str]) -> dict[str, range]:
        with lock:
            return self._changes.current(names)

    def _try(self, read: Callable[[], T]) -> T | None:
        """None if it fails, or reads are paused."""
        breaker = self._state().reads
        with lock:
            if not breaker.admits():
                return None
            started, is_retry = monotonic(), bool(breaker.error)
        try:
            found = read()
        except Exception as error:  # A user's service may raise anything.
            breaker.failed(error, started, was_retry=is_retry)
            return None
        breaker.succeeded()
        return found

    def _decoded(self, found: dict[str, Any]) -> dict[str, Value]:
        """Those that exist and are whole."""
        state, values = self._state(), {}
        for name, stored in found.items():
            try:
                if stored is not None:
                    values[name] = remote_format.decode(name, stored)
            except FormatError as error:
                log.warning("%s in %s counts as a miss: %s", name, self, error)
                with lock:
                    state.damaged += 1
                    if len(state.damaged_names) >= _MOST_DAMAGED:
                        state.damaged_names.clear()
                    state.damaged_names.add(name)
        with lock:
            state.damaged_names.difference_update(values)
        return values
