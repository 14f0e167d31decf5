"""The eviction policy: which entries a tier protects. Memory and disk follow the same rule.

For objects it is a segmented LRU: an entry is on probation until it is used again, and a scan only
replaces others that are. What comes back after its eviction is judged by its earlier arrivals,
which a table of slots remembers until another entry takes the slot.

Arrays are never protected, so for them it is a plain LRU: a conversation that has ended was used
often, and one that has just begun only once. Of a batch the first counts as the newest, since the
tail of a prefix is of no use without its head.
"""

from __future__ import annotations

from typing import NamedTuple

PROTECTED_SHARE = 0.8
# On disk, the names of arrays begin so.
ARRAY_PREFIX = "t"

_BYTES_PER_SLOT = 32 << 10


class Arrivals(NamedTuple):
    """The last two times at which an entry came into the tier. 0 means never."""

    last: int = 0
    earlier: int = 0


def slots(budget_bytes: int) -> int:
    return budget_bytes // _BYTES_PER_SLOT + 1


def earns_protection(arrivals: Arrivals, spare_bytes: float, idle_since: int) -> bool:
    """Whether an entry that arrives now is protected.

    However epochs are shuffled, nothing is wanted three times between two uses of another part of
    the same data. So the part of a large data set that was protected first stays, and gives hits,
    until something else is wanted instead.

    Args:
        spare_bytes: What would be left of the protected share with this entry in it.
        idle_since: The last use of the protected entry that it would displace.
    """
    return bool(arrivals.last) and (spare_bytes >= 0 or arrivals.earlier > idle_since)
