"""The queue of arrays on their way to a remote tier, and the threads that send them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import partial
from time import monotonic
from typing import NamedTuple, TypeAlias

from gds_store.cache.arrays import remote_format
from gds_store.cache.arrays.descriptions import Description
from gds_store.cache.arrays.remote_changes import Changes
from gds_store.cache.arrays.remote_format import Key, Value
from gds_store.cache.arrays.remote_health import Breaker, lock, log
from gds_store.cache.arrays.remote_objects import Objects
from gds_store.memory.host import Bytes
from gds_store.runtime.futures import submit
from gds_store.runtime.pool import Latch, ThreadPool
from gds_store.runtime.process import per_process

# It gives a key's array from the local tiers, if they still hold it.
ReadBack: TypeAlias = Callable[[Key], tuple[Description, Bytes] | None]

# The most for the copies that wait or fly, and as much again for what is read back.
QUEUE_BYTES = 256 << 20
_QUEUE_ARRAYS = 1 << 16
THREADS = 64

_pool = per_process(partial(ThreadPool, "gds-upload", 4 * THREADS))


class Upload(NamedTuple):
    """One put. `source` is a copy of the array, or else the means to read it back."""

    key: Key
    time: int
    nbytes: int
    source: Value | ReadBack


class Uploads:
    """One process's uploads. Those of one name go in order, and only the latest waits.

    Attributes:
        dropped: How many arrays were given up.
    """

    def __init__(self, objects: Objects, changes: Changes) -> None:
        self.breaker = Breaker(f"uploads to {objects}")
        self.sent = self.sent_bytes = self.dropped = 0
        self._objects, self._changes = objects, changes
        self._waiting: OrderedDict[str, Upload] = OrderedDict()
        self._flying: dict[str, tuple[Upload, Latch]] = {}
        # Indexed by whether they are copies.
        self._bytes = [0, 0]
        self._workers: set[object] = set()
        self._has_warned = False

    def __len__(self) -> int:
        return len(self._waiting) + len(self._flying)

    def has_room(self, nbytes: int) -> bool:
        """Whether a copy of this size may join. An empty queue takes any."""
        return not self._bytes[True] or self._bytes[True] + nbytes <= QUEUE_BYTES

    def copies(self, names: Iterable[str] | None = None) -> dict[str, tuple[Key, Value]]:
        """The latest arrays that it holds, of these names or of all."""
        found = {}
        with lock:
            for name in [*self._waiting, *self._flying] if names is None else names:
                upload = self._waiting.get(name) or self._flying.get(name, [None])[0]
                is_latest = upload and self._changes.is_latest(name, upload.time)
                if upload and is_latest and isinstance(upload.source, Value):
                    found[name] = upload.key, upload.source
        return found

    def add(self, name: str, upload: Upload) -> None:
        with lock:
            if not self._changes.is_latest(name, upload.time):
                return
            self._remove(name)
            if len(self._waiting) < _QUEUE_ARRAYS:
                self._waiting[name] = upload
                self._bytes[True] += upload.nbytes * isinstance(upload.source, Value)
                return
        self.drop(1)

    def drop(self, count: int) -> None:
        with lock:
            self.dropped += count
            warns, self._has_warned = not self._has_warned, True
        if warns:
            cause = self.breaker.error or "they are put faster than it takes them"
            log.warning("some arrays are not uploaded to %s: %s", self._objects, cause)

    def withdraw(self, names: Iterable[str] | None = None) -> list[Latch]:
        """Give up those that wait, of these names or of all. Returns the ends of those that fly."""
        with lock:
            names = [*self._waiting, *self._flying] if names is None else list(names)
            for name in names:
                self._remove(name)
            return [self._flying[name][1] for name in names if name in self._flying]

    def start(self, *, insist: bool = False) -> None:
        """Have threads send what waits. After a failure one goes first, once the pause is over."""
        with lock:
            count = min(len(self._waiting), THREADS - len(self._workers))
            if is_retry := bool(self.breaker.error):
                count = int(bool(count) and not self._workers and (insist or self.breaker.admits()))
        for _ in range(count):
            submit(partial(self._work, is_retry), label="an upload", pool=_pool())

    def wait_for_room(self, nbytes: int) -> bool:
        """As `has_room`, but it waits for that unless uploads are failing."""
        while not (fits := self.has_room(nbytes)) and not self.breaker.error:
            self._wait_a_little()
        return fits

    def finish(self) -> None:
        """Send all that has been put. Failing storage gets one more try, and then it is dropped."""
        with lock:
            failures, now = self.breaker.failures, self._changes.now()

        def is_pending() -> bool:
            with lock:
                flying = (upload for upload, _ in self._flying.values())
                return any(u.time < now for each in (flying, self._waiting.values()) for u in each)

        while is_pending():
            if self.breaker.error and self.breaker.failures > failures and not self._workers:
                with lock:
                    count = len(self._waiting)
                    self.withdraw()
                return self.drop(count) if count else None
            self._wait_a_little(insist=self.breaker.failures == failures)
        return None

    def _wait_a_little(self, *, insist: bool = False) -> None:
        self.start(insist=insist)
        with lock:
            landed = next((end for _, end in self._flying.values()), None) or Latch()
        landed.wait(0.01)

    def _remove(self, name: str) -> None:
        if (upload := self._waiting.pop(name, None)) and isinstance(upload.source, Value):
            self._bytes[True] -= upload.nbytes

    def _work(self, is_retry: bool) -> None:
        # A thread counts itself, so that Ctrl-C in `start` cannot leave one counted for ever.
        with lock:
            if len(self._workers) >= (1 if is_retry else THREADS):
                return
            self._workers.add(me := object())
        while name := self._take(me, is_retry):
            upload, landed = self._flying[name]
            try:
                self._send(name, upload, is_retry)
            finally:
                with lock:
                    del self._flying[name]
                    self._bytes[isinstance(upload.source, Value)] -= upload.nbytes
                landed.set()
            if is_retry and not self.breaker.error:
                self.start()
            is_retry = False

    def _take(self, worker: object, is_retry: bool) -> str | None:
        """The next name to send. With none the worker leaves, and the rest is left to others."""
        with lock:
            free = (item for item in self._waiting.items() if item[0] not in self._flying)
            name, upload = next(free, ("", None))
            if upload and (is_retry or not self.breaker.error):
                is_copy, read_bytes = isinstance(upload.source, Value), self._bytes[False]
                if is_copy or not read_bytes or read_bytes + upload.nbytes <= QUEUE_BYTES:
                    self._bytes[False] += upload.nbytes * (not is_copy)
                    self._flying[name] = self._waiting.pop(name), Latch()
                    return name
            self._workers.discard(worker)
            return None

    def _send(self, name: str, upload: Upload, is_retry: bool) -> None:
        started, value = monotonic(), upload.source
        try:
            if not isinstance(value, Value):
                if not (found := value(upload.key)):
                    return self.drop(1)
                value = Value(*found, upload.time)
            self._objects.write(name, remote_format.encode(upload.key, value))
        except Exception as error:
            self.breaker.failed(error, started, was_retry=is_retry)
            return self.drop(1)
        self.breaker.succeeded()
        with lock:
            self._changes.confirm(name, upload.time)
            self.sent += 1
            self.sent_bytes += len(value.data)
        return None
