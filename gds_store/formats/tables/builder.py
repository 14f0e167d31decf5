"""Puts pieces together as a table, on its device."""

from __future__ import annotations

import math
import threading
from typing import Any

import numpy as np

from gds_store.formats.arrays.catalog import Entry
from gds_store.formats.arrays.destinations import Maker, Place
from gds_store.formats.arrays.index import part_of
from gds_store.formats.arrays.read import Read, carry_out
from gds_store.formats.headers import Stored
from gds_store.formats.tables.columns import Coder, Column
from gds_store.formats.tables.scan import Scan
from gds_store.formats.tables.table import Table
from gds_store.memory.borrow import borrow


class Builder:
    """Make it on the thread whose streams are meant. Any threads may then `put` at once."""

    def __init__(self, scan: Scan, rows: int, maker: Maker) -> None:
        self._scan, self._rows, self._maker = scan, rows, maker
        self._kinds, self._places = {}, {}
        self._valid: dict[str, np.ndarray[Any, Any]] = {}
        self._lock = threading.Lock()
        self._reads: list[Read] = []
        self._unclean: set[str] = set()
        for name, form in scan.forms.items():
            dtype = form.rich if maker.is_numpy else form.plain
            stored = Stored(0, dtype, (rows, *form.inner))
            try:
                self._kinds[name] = maker.kind(stored)
            except (TypeError, ValueError) as error:
                raise type(error)(f"column {name!r}: {error}") from None
            flat = maker.empty_for(stored, self._kinds[name]).flat
            # Times are written as the integers that they are.
            plain = np.dtype(np.int64) if dtype.kind in "mM" else dtype
            self._places[name] = Place(flat, plain)
        borrow([place.flat for place in self._places.values()], writable=True).wait()

    def put(self, first: int, name: str, column: Column) -> None:
        """Rows from number `first` on. Strings must have their table's codes."""
        values, valid, _ = column
        shape = values.stored.shape if isinstance(values, Entry) else values.shape
        if valid is not None and not valid.all():
            with self._lock:
                if name not in self._valid:
                    self._valid[name] = np.ones(self._rows, bool)
            self._valid[name][first : first + shape[0]] = valid
        if not math.prod(shape):
            return
        place = part_of(self._places[name], [self._rows, *shape[1:]], 0, first, shape[0])
        if isinstance(values, Entry):
            self._reads.append(Read(values, None, place))
            self._unclean.update([name] if valid is not None else [])
        else:
            place.put(values)

    def finish(self, coders: dict[str, Coder]) -> Table:
        carry_out(self._reads)
        maker, valid, columns = self._maker, {}, {}
        kind = maker.kind(Stored(0, np.dtype(bool), ()))
        for name, form in self._scan.forms.items():
            if (mask := self._valid.get(name)) is not None:
                (place := maker.empty(kind, mask.shape)).put(mask)
                if name in self._unclean:
                    _zero_nulls(self._places[name], place, self._rows)
                valid[name] = maker.finish(place, kind, mask.shape)
            shape = self._rows, *form.inner
            columns[name] = maker.finish(self._places[name], self._kinds[name], shape)
        categories = {name: coder.categories for name, coder in coders.items()}
        return Table(columns, valid, categories, self._scan.types)


def coders_for(scan: Scan) -> dict[str, Coder]:
    return {name: Coder() for name, form in scan.forms.items() if form.is_coded}


def _zero_nulls(column: Place, mask: Place, rows: int) -> None:
    """A file may hold anything there."""
    (values,), (flags,) = (borrow(place.flat, writable=True).regions for place in (column, mask))
    words = f"u{column.dtype.itemsize}"
    views: list[Any] = [values.views[0], flags.views[0]]
    if not (gpu := values.gpu):
        np.asarray(views[0]).view(words).reshape(rows, -1)[~np.asarray(views[1]).view(bool)] = 0
        return
    cupy = gpu.cuda.cupy
    with gpu.current():
        items = cupy.asarray(views[0]).view(words).reshape(rows, -1)
        items *= cupy.asarray(views[1]).reshape(rows, 1)
        cupy.cuda.get_current_stream().synchronize()
