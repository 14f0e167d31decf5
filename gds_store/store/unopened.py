"""A read that saves the round trip which opens an object, as its range and its memory are known."""

from __future__ import annotations

import operator
from contextlib import closing, suppress

from gds_store.errors import Changed, Operation
from gds_store.memory.regions import Memory
from gds_store.paths import StrPath, to_readable_key
from gds_store.ranges import Ranges
from gds_store.routes.choice import Choice
from gds_store.routes.router import Router
from gds_store.services.contract import Service

_MOST_OFFSET = 1 << 62


def read_unopened(
    service: Service, router: Router, path: StrPath, offset: int, out: Memory
) -> tuple[int, Choice] | None:
    """As `Router.read`; or None, if the object has to be opened after all."""
    # Each region is a transfer of its own, which could find another version.
    if len(out.regions) > 1 or not 0 <= (offset := operator.index(offset)) < _MOST_OFFSET:
        return None
    with Operation("read_into", path):
        if reader := service.presumed_reader(to_readable_key(path), offset, out.nbytes):
            # The object may be missing or too short, which only its opening can put into words.
            with suppress(Changed), closing(reader):
                return router.read(reader, Ranges.one(offset, out.nbytes), out)
    return None
