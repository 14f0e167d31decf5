"""The strings that a column's codes stand for."""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gds_store import core
from gds_store.errors import Unsupported
from gds_store.memory import host

_MOST_CODES = (1 << 31) - 1
_LEAST_SLOTS = 64
_GROWTH, _MOST_SPARE_BYTES = 16, 1 << 30


class _Strings(NamedTuple):
    """Arrow's layout of large strings, with room to grow. `null` is the code of None."""

    length: int
    offsets: np.ndarray[Any, Any]
    data: host.Bytes
    null: int | None = None

    @property
    def data_bytes(self) -> int:
        return int(self.offsets[self.length])


class Categories(Sequence[Any]):
    """A list of strings, in the order in which they came. An array of codes gives an array of them.

    They stay in Arrow's layout, as Python's objects would cost far more than reading them did.
    Threads may read it while it grows.

    Attributes:
        is_fixed: The user has given them, so they do not depend on the data.
        is_ordered: The files say that their order has a meaning, as that of sizes has.
        is_order_lost: The files disagree on that order.
        metadata: That of an ordered column's field, which is where Polars has an Enum's order.

    Args:
        rows: About how many strings are to come, which bounds the room that it makes ahead.
    """

    def __init__(self, kind: Any, rows: int = 0) -> None:
        self._kind, self._rows = kind, rows
        self.is_fixed = self.is_ordered = self.is_order_lost = False
        self.metadata: Any = None
        self._strings = _Strings(0, np.zeros(1, np.int64), host.empty(0))
        self._slots = np.zeros(_LEAST_SLOTS, np.uint64)
        self._lock = threading.Lock()

    @staticmethod
    def fixed(kind: Any, words: Sequence[str | bytes | None]) -> Categories:
        categories = Categories(kind)
        for is_null, run in itertools.groupby(words, lambda word: word is None):
            if is_null:
                categories.code_for(None)
            else:
                categories.encode(pa.array([*run], pa.large_binary()))
        categories.is_fixed = True
        return categories

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is for reading, so it leaves out the hash table and the spare room."""
        length, offsets, data, null = strings = self._strings
        kept = _Strings(length, offsets[: length + 1], data[: strings.data_bytes], null)
        flags = {name: value for name, value in vars(self).items() if name.startswith("is_")}
        return Categories, (self._kind,), {"_strings": kept, "metadata": self.metadata, **flags}

    def __len__(self) -> int:
        return self._strings.length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.decode(np.arange(*index.indices(len(self)))).to_pylist()
        if not getattr(index, "ndim", 0):
            code = range(len(self))[int(index) if hasattr(index, "ndim") else index]
            return self.decode(np.array([code]))[0].as_py()
        codes = np.array(index.tolist(), np.int64)
        used, places = np.unique(codes, return_inverse=True)
        words = np.fromiter(self.decode(used).to_pylist(), object, len(used))
        return words[places].reshape(codes.shape)

    def __iter__(self) -> Iterator[Any]:
        yield from self[:]

    def __contains__(self, value: object) -> bool:
        return self._find(value) is not None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | Categories):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        return repr(self[:]) if len(self) <= 20 else f"{repr(self[:20])[:-1]}, ...]"

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        """The code of a string, or of None."""
        code = self._find(value)
        if code is None or code not in range(len(self))[start:stop]:
            raise ValueError(f"{value!r} is not among the categories")
        return code

    def encode(self, words: Any) -> np.ndarray[Any, Any]:
        """The int32 codes of a pyarrow array without nulls. New strings are added."""
        words = words.cast(pa.large_binary())
        codes = host.empty(4 * len(words)).view(np.int32)
        if not len(words):
            return codes
        _, offset_buffer, data = words.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(words) + 1, 8 * words.offset)
        with self._lock:
            known = self._reserve(len(words), int(offsets[-1] - offsets[0]))
            length = core.encode_strings(
                offsets.data,
                memoryview(data or b""),
                codes.data,
                self._slots.data,
                known.offsets.data,
                known.data.data,
                known.length,
            )
            self._strings = known._replace(length=length)
        return codes

    def as_bytes(self) -> Any:
        """A pyarrow array of all, which is null for None."""
        codes = np.arange(len(self))
        return _arrow(self._strings).take(pa.array(codes, mask=codes == self._strings.null))

    def code_for(self, word: str | bytes | None) -> int:
        """It is added if it is new."""
        if word is not None:
            return int(self.encode(pa.array([word], pa.large_binary()))[0])
        with self._lock:
            if (code := self._strings.null) is None:
                known = self._reserve(1, 0)
                code = known.length
                known.offsets[code + 1] = known.offsets[code]
                self._strings = known._replace(length=code + 1, null=code)
        return code

    def decode(self, codes: np.ndarray[Any, Any], nulls: Any = None) -> Any:
        """A pyarrow array of the column's type. It is null for None, and where `nulls` is true."""
        strings = self._strings
        if strings.null is not None:
            nulls = (codes == strings.null) | (False if nulls is None else nulls)
        words = _arrow(strings).take(pa.array(codes, mask=nulls))
        if isinstance(self._kind, pa.BaseExtensionType):
            return self._kind.wrap_array(words.cast(self._kind.storage_type))
        return words.cast(self._kind)

    def as_ordered(self, codes: np.ndarray[Any, Any], nulls: Any) -> Any:
        """As `decode`, but a dictionary array, which keeps their order."""
        every = np.arange(len(self))
        if (null := self._strings.null) is not None:  # pandas takes no null for a category.
            nulls = (codes == null) | (False if nulls is None else nulls)
            every, codes = every[every != null], codes - (codes > null)
        indices = pa.array(codes, pa.int32(), mask=nulls)
        return pa.DictionaryArray.from_arrays(indices, self.decode(every), ordered=True)

    def _find(self, value: object) -> int | None:
        strings = self._strings
        if value is None:
            return strings.null
        if not isinstance(value, str | bytes):
            words = self[:]
            return words.index(value) if value in words else None
        equal = pc.equal(_arrow(strings), pa.scalar(value, pa.large_binary()))
        codes = pc.indices_nonzero(equal).to_pylist()
        return next((code for code in codes if code != strings.null), None)

    def _reserve(self, count: int, nbytes: int) -> _Strings:
        """The strings, with room for so many more."""
        known = self._strings
        if (length := known.length + count) > _MOST_CODES:
            cause = f"a column may have {_MOST_CODES:,} distinct strings, and this one has more"
            raise Unsupported(cause, fix="Leave it out of columns.")
        # Growing is as dear as encoding, so it makes room for many more.
        ahead = max(min(_GROWTH * known.length, self._rows) / length, 1)
        if 3 * length > 2 * len(self._slots):
            slots = _zeros(1 << int(1.5 * length * ahead).bit_length(), np.uint64)
            core.rehash_strings(self._slots.data, slots.data)
            self._slots = slots
        return known._replace(
            offsets=_grown(known.offsets, known.length + 1, count, ahead),
            data=_grown(known.data, known.data_bytes, nbytes, ahead),
        )


def _grown(array: np.ndarray[Any, Any], used: int, more: int, ahead: float) -> np.ndarray[Any, Any]:
    if used + more <= len(array):
        return array
    # Pages that are never touched cost nothing, but the system refuses a mapping beyond its memory.
    spare = min(int((ahead - 1) * (used + more)), _MOST_SPARE_BYTES // array.itemsize)
    larger = _zeros(2 * (used + more) + spare, array.dtype)
    larger[:used] = array[:used]
    return larger


def _zeros(count: int, dtype: Any) -> np.ndarray[Any, Any]:
    nbytes = count * np.dtype(dtype).itemsize
    if nbytes < host.HUGE_PAGE_BYTES:
        return np.zeros(count, dtype)
    return np.ndarray(count, dtype, host.huge_pages(nbytes))  # A new mapping is zeros.


def _arrow(strings: _Strings) -> Any:
    buffers = [None, pa.py_buffer(strings.offsets), pa.py_buffer(strings.data)]
    return pa.Array.from_buffers(pa.large_binary(), strings.length, buffers)
