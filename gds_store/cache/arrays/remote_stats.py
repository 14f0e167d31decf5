"""The statistics of a remote tier, and those of a `TensorCache`, which include them."""

from __future__ import annotations

from typing import NamedTuple

from gds_store.cache.tiers import Stats


class RemoteStats(NamedTuple):
    """What one process has seen of a remote tier. All is zero for a cache without one.

    Attributes:
        hits: How many arrays it has served.
        hit_bytes: How many bytes it has served.
        uploads: How many arrays it has taken.
        uploaded_bytes: How many bytes it has taken.
        pending: How many uploads wait or are under way.
        dropped: How many arrays were put, and will not be uploaded.
        damaged: How often a get has met a damaged or foreign object.
        failures: How many reads, look-ups and uploads have failed.
        error: Why the latest read or upload failed; None once they work again.
    """

    hits: int = 0
    hit_bytes: int = 0
    uploads: int = 0
    uploaded_bytes: int = 0
    pending: int = 0
    dropped: int = 0
    damaged: int = 0
    failures: int = 0
    error: str | None = None


class TensorStats(Stats):
    """A `Stats`, with the attribute `remote` beside its five items."""

    remote = RemoteStats()

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, remote={self.remote})"
