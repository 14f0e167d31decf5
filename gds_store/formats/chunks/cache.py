"""The decoded chunks that were read in part, which the next read is likely to want again."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Hashable

from gds_store.memory.host import Bytes
from gds_store.runtime.process import fork_safe_lock

CACHE_BYTES = 128 << 20  # for all arrays of the process together
ENTRY_BYTES = 512  # what an entry takes beside its items

_lock = fork_safe_lock()


class _Ledger:
    """The sizes of all arrays' entries, from the one that was used longest ago."""

    def __init__(self) -> None:
        self.sizes: OrderedDict[tuple[weakref.ref[ChunkCache], Hashable], int] = OrderedDict()
        self.nbytes = 0


_ledger = _Ledger()


class ChunkCache:
    """One array's share. It is freed with the array, and a pickled copy is empty."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[object, Bytes]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return ChunkCache, ()

    def __contains__(self, key: Hashable) -> bool:
        """In any version."""
        return key in self._entries

    def get(self, key: Hashable, version: object) -> Bytes | None:
        with _lock:
            if not (entry := self._entries.get(key)) or entry[0] != version:
                return None
            _ledger.sizes.move_to_end((weakref.ref(self), key))
            return entry[1]

    def put(self, key: Hashable, version: object, items: Bytes) -> None:
        sizes, name, nbytes = _ledger.sizes, (weakref.ref(self), key), len(items) + ENTRY_BYTES
        with _lock:
            _ledger.nbytes += nbytes - sizes.get(name, 0)
            sizes[name] = nbytes
            sizes.move_to_end(name)
            self._entries[key] = version, items
            while sizes and _ledger.nbytes > CACHE_BYTES:
                (holder, oldest), nbytes = next(iter(sizes.items()))
                if cache := holder():
                    cache.forget(oldest)
                del sizes[holder, oldest]
                _ledger.nbytes -= nbytes

    def forget(self, key: Hashable) -> None:
        self._entries.pop(key, None)
