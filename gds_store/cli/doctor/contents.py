"""The doctor's finding on a file: what share of its bytes reaches a GPU undecoded, and why."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, NamedTuple

from rich.filesize import decimal

from gds_store.cli.doctor.timeout import with_timeout
from gds_store.cli.locations import errors_as, locate
from gds_store.errors import StoreError

_MOST_NAMES = 3


class Way(NamedTuple):
    """The arrays or columns that go one way for one reason, and the bytes that they take."""

    undecoded: bool
    why: str
    nbytes: int
    names: list[str]


class Finding(NamedTuple):
    """Where `share` is None, `problem` says why it is unknown."""

    format: str | None
    share: float | None
    ways: list[Way]
    problem: str | None = None

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"ways": [way._asdict() for way in self.ways]}


def examine_contents(
    path: str, options: dict[str, str], decode: str, has_gpu: bool
) -> Finding | None:
    """None for a path that holds nothing in a format that we parse."""
    try:
        return with_timeout(find, path, options, decode, has_gpu)
    except StoreError as error:
        return Finding(None, None, [], ". ".join(filter(None, (error.cause, error.fix))))
    except ImportError as error:
        return Finding(None, None, [], str(error))


def find(path: str, options: dict[str, str], decode: str, has_gpu: bool) -> Finding | None:
    """Without a GPU, it answers as for a machine that has one, and has nvCOMP."""
    from gds_store.formats.chunks.array import BY_NVCOMP
    from gds_store.formats.chunks.gpu import nvcomp
    from gds_store.formats.undecoded import contents_of

    location = locate(path, options)
    with errors_as(location.label):
        if not (contents := contents_of(location.store, location.path, decode)):
            return None
    groups = defaultdict(list)
    for portion in contents.portions:
        way = portion.is_undecoded, portion.why
        if portion.why == BY_NVCOMP and not has_gpu:
            way = True, f"{BY_NVCOMP}, given the extra nvcomp"
        elif portion.why == BY_NVCOMP and not nvcomp.library():
            way = (
                False,
                "the GPU would decompress its chunks, but the extra nvcomp is not installed",
            )
        groups[way].append(portion)
    ways = [
        Way(*key, sum(each.nbytes for each in some), [each.name for each in some if each.name])
        for key, some in groups.items()
    ]
    share = sum(way.nbytes for way in ways if way.undecoded) / (
        sum(way.nbytes for way in ways) or 1
    )
    return Finding(contents.format, share, sorted(ways, key=lambda way: -way.nbytes))


def rows(finding: Finding, has_gpu: bool) -> list[tuple[str, str]]:
    """Topics and texts, for people."""
    if finding.share is None:
        return [("undecoded", f"unknown: {finding.problem}")]
    if not (total := sum(way.nbytes for way in finding.ways)):
        return [("format", f"{finding.format}, with no data")]
    verb = "reaches the GPU" if has_gpu else "would reach a GPU"
    share = f"{_percent(finding.share)} of {decimal(total)} of data {verb} as it is stored"
    found = [("format", str(finding.format)), ("undecoded", share)]
    for undecoded, why, nbytes, names in finding.ways:
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        which = f" ({', '.join(names[:_MOST_NAMES])}{more})" if names else ""
        way = "undecoded" if undecoded else "by the host"
        found.append(("", f"{decimal(nbytes)} {way}{which}: {why}"))
    return found


def _percent(share: float) -> str:
    """Only all is 100%, and only nothing is 0%."""
    return "under 0.1%" if 0 < share < 0.001 else f"{math.floor(1000 * share) / 10:g}%"
