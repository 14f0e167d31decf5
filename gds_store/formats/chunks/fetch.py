"""The stored bytes of chunks, read into host memory in few transfers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from gds_store import system
from gds_store.errors import FormatError
from gds_store.formats.chunks.batch import ABSENT, Chunk, Extent
from gds_store.memory.allocators import NUMPY, Pooled
from gds_store.memory.blocks import BlockPool
from gds_store.memory.host import Bytes
from gds_store.paths import StrPath
from gds_store.runtime.workers import MAX_THREADS, for_each
from gds_store.store.engine import Transfer
from gds_store.store.handle import Handle

pool = BlockPool(32 << 20, 2 * system.cores())
POOLED = Pooled(pool)


def most_stored_bytes(nbytes: int) -> int:
    """No codec that we know makes more of so many bytes."""
    return 8 * nbytes + (1 << 20)


def fetch(file: Handle, chunks: Sequence[Chunk], most_bytes: int | None) -> list[Bytes | None]:
    """None is for a missing chunk. The transfers have the route and reason of `file.staging`.

    Raises:
        FormatError: One has more than `most_bytes`.
    """
    found: list[Bytes | None] = [None] * len(chunks)
    paths: dict[int, str] = {}
    extents: dict[Handle, dict[int, Extent]] = {}
    for number, (_, stored, _, _) in enumerate(chunks):
        if isinstance(stored, str):
            paths[number] = stored
        elif stored and not stored.nbytes:
            found[number] = pool.take(0)
        elif stored:
            extents.setdefault(stored.file, {})[number] = stored

    def read_extents(holder: Handle, some: dict[int, Extent]) -> None:
        _, offsets, sizes, _ = zip(*some.values(), strict=True)
        if most_bytes is not None and max(sizes) > most_bytes:
            cause = (
                f"a chunk is damaged: it claims {max(sizes)} stored bytes, more than it may have"
            )
            raise FormatError(cause, path=holder.path)
        datas = staged_as(file, holder).read_list(offsets, sizes, POOLED)
        for number, data in zip(some, datas, strict=True):
            found[number] = data

    def read_object(number: int) -> None:
        with suppress(*ABSENT), Handle(file.store, paths[number]) as holder:
            read_extents(holder, {number: Extent(holder, 0, holder.size)})

    missing: set[StrPath] = set()
    datas = _read_short(file, [*paths.values()], missing) if paths else []
    jobs: list[Callable[[], None]] = [partial(read_extents, *each) for each in extents.items()]
    for (number, path), data in zip(paths.items(), datas, strict=True):
        found[number] = data
        if data is None and path not in missing:
            jobs.append(partial(read_object, number))
    for_each(lambda job: job(), jobs, min(len(jobs), MAX_THREADS) if file.store.remote else 1)
    return found


def staged_as(file: Handle, other: Handle) -> Handle:
    """The other handle, with the route and the reason that `via_host` has given the first."""
    if not (staging := file.staging):
        return other
    return other.via_host(staging.reason, to_gpu=staging.route != "host")


def _read_short(file: Handle, paths: list[str], missing: set[StrPath]) -> list[Bytes | None]:
    """They move in one call, and are reported as one transfer."""
    if not (report := file.store.settings.on_transfer):
        return file.store.read_short(NUMPY, paths, missing=missing)
    each: list[Transfer] = []
    datas = file.store.variant(on_transfer=each.append).read_short(NUMPY, paths, missing=missing)
    if each:
        _, seconds, *how = each[-1]
        report(Transfer(sum(transfer.nbytes for transfer in each), seconds, *(file.staging or how)))
    return datas
