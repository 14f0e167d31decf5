"""What one transfer finds in the tiers, and its account of where the bytes came from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import chain

from gds_store.errors import GdsUnavailable
from gds_store.layers.cache.blocks import Wanted, covering
from gds_store.layers.cache.folder import Entry
from gds_store.layers.cache.objects import CachedObject
from gds_store.layers.cache.tiers import MISS
from gds_store.services.fs.reader import FileReader
from gds_store.services.holdings import total_bytes

_PLACES = {MISS: "the origin, as the cache missed"} | {
    tier: f"the cache's {tier} tier" for tier in ("device", "host", "disk")
}


class Lookup:
    """Several threads use it at once.

    Attributes:
        entries: By block, the files of the disk tier that it has come across.
        lifted: By block, where this transfer took it from to put it into a higher tier.
        notes: By tier, how it was read.
    """

    def __init__(self, cached: CachedObject) -> None:
        self.entries: dict[int, Entry] = {}
        self.lifted: dict[int, str] = {}
        self.notes: dict[str, str] = {}
        self._cached = cached
        self._failed: set[Entry] = set()
        self._served: list[tuple[str, int, int]] = []

    def search_disk(self, blocks: Iterable[int]) -> None:
        self.entries.update(self._cached.on_disk(blocks))

    def entry(self, block: int) -> Entry | None:
        entry = self.entries.get(block)
        return None if self._failed and entry in self._failed else entry

    def tier_of(self, block: int) -> str:
        """Where a read into host memory would find it."""
        tiers, key = self._cached.tiers, self._cached.key(block)
        if tiers.host.peek(key):
            return "host"
        if tiers.device.peek(key):
            return "device"
        return "disk" if self.entry(block) else MISS

    def by_entry(self, wanted: Wanted) -> dict[Entry, Wanted]:
        found: dict[Entry, Wanted] = {}
        for block, parts in wanted.items():
            if entry := self.entry(block):
                found.setdefault(entry, {})[block] = parts
        return found

    def read_entry(self, entry: Entry, read: Callable[[FileReader], object]) -> bool:
        """Call `read` with the file. False if that is gone or damaged, before or meanwhile."""
        disk = self._cached.tiers.disk
        assert disk
        if file := disk.open(entry):
            with closing(file):
                try:
                    try:
                        read(file)
                    except GdsUnavailable:
                        file.verify()  # cuFile cannot tell a file that shrank from its own fault.
                        raise
                    file.verify()
                    return True
                except OSError:
                    disk.drop(entry)
        self._failed.add(entry)
        return False

    def record(self, tier: str, wanted: Wanted) -> None:
        """A block that this very transfer brought here counts for where it came from."""
        if self.lifted:
            for block, parts in wanted.items():
                self._served.append((self.lifted.get(block, tier), 1, total_bytes(parts)))
        elif wanted:
            self._served.append((tier, len(wanted), total_bytes(chain(*wanted.values()))))

    def record_span(self, tier: str, offset: int, nbytes: int) -> None:
        if nbytes:
            self._served.append((tier, len(covering(offset, nbytes)), nbytes))

    def note(self) -> str:
        served: Counter[str] = Counter()
        for tier, _, nbytes in self._served:
            served[tier] += nbytes
        return " and ".join(
            (f"{nbytes} bytes " if len(served) > 1 else "")
            + f"from {_PLACES[tier]}"
            + (f" ({how})" if (how := self.notes.get(tier)) else "")
            for tier, nbytes in served.most_common()
        )

    def count_hits(self) -> None:
        for tier, blocks, nbytes in self._served:
            if tier != MISS:
                self._cached.tiers.count(tier, blocks, nbytes)
