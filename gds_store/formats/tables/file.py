"""The interface of a table's file, whichever its format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gds_store.errors import FormatError, StoreError, Unsupported
from gds_store.formats.tables.filters import Filter
from gds_store.formats.tables.forms import Form
from gds_store.memory import host
from gds_store.memory.allocators import Allocator, Array
from gds_store.memory.regions import Memory, host_memory
from gds_store.store.handle import Handle
from gds_store.system import PAGE_BYTES

Held = list[tuple[int, host.Bytes]]  # offsets in order, and the bytes from there on

# For ranges of this length on average, a copy and new memory cost more than two more pages do.
_LONG_BYTES = 1 << 20


class Group(NamedTuple):
    """A row group or a record batch. `nbytes` is about what the wanted columns take in memory."""

    number: int
    rows: int
    nbytes: int


class TableFile(ABC):
    """One file of a table. Its names are those of `schema`, in which a struct is one field."""

    handle: Handle
    schema: Any

    @abstractmethod
    def groups(self, names: list[str], filter: Filter | None) -> list[Group]:
        """Those in which a row may pass the filter."""

    @abstractmethod
    def read(
        self, numbers: list[int], names: list[str], direct: dict[str, Form], to_gpu: bool
    ) -> list[dict[str, Any]]:
        """For each group by name, a chunked array; or for those of `direct` perhaps an `InFile`."""


class _ArrowPool(Allocator):
    """Whole pages from pyarrow's pool. It uses them again, and the kernel would clear new ones."""

    def _empty(self, nbytes: int) -> tuple[Array, Memory]:
        block = np.frombuffer(pa.allocate_buffer(nbytes + PAGE_BYTES), np.uint8)
        array = block[-block.ctypes.data % PAGE_BYTES :][:nbytes]
        return array, host_memory(array.data)


def fetch(handle: Handle, ranges: Iterable[tuple[int, int]]) -> Held:
    """Bytes that pyarrow is expected to ask for, in one transfer. Ranges that touch become one.

    They are cut to the file, since it is for pyarrow to say whether one past the end is damage.
    """
    starts: list[int] = []
    ends: list[int] = []
    for offset, nbytes in sorted(ranges):
        end = min(offset + nbytes, handle.size)
        if not 0 <= offset < end:
            continue
        if ends and offset <= ends[-1]:
            ends[-1] = max(ends[-1], end)
        else:
            starts.append(offset)
            ends.append(end)
    if not starts:
        return []
    sizes = [end - start for start, end in zip(starts, ends, strict=True)]
    if sum(sizes) < _LONG_BYTES * len(sizes):
        return list(zip(starts, handle.read_list(starts, sizes), strict=True))
    return list(zip(starts, _read_as_pages(handle, starts, ends), strict=True))


def _read_as_pages(handle: Handle, starts: list[int], ends: list[int]) -> list[host.Bytes]:
    """Each range is read with the rest of its pages, so that O_DIRECT needs no staging for it."""
    firsts = [start - start % PAGE_BYTES for start in starts]
    lasts = [min(end + -end % PAGE_BYTES, handle.size) for end in ends]
    arrays = handle.read_list(firsts, np.subtract(lasts, firsts), _ArrowPool())
    places = zip(arrays, firsts, starts, ends, strict=True)
    return [array[start - first : end - first] for array, first, start, end in places]


@contextmanager
def translating(name: str) -> Iterator[None]:
    """pyarrow's errors become ours, and all of them name the file."""
    try:
        yield
    except StoreError as error:
        error.path = error.filename = name
        raise
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, EOFError, UnicodeDecodeError) as error:
        is_limit = isinstance(error, pa.ArrowNotImplementedError | pa.ArrowCapacityError)
        if is_limit or "offset overflow" in str(error):  # 2 GiB of strings within one list column
            raise Unsupported(f"pyarrow cannot read it ({_brief(error)})", path=name) from error
        cause = f"the table is truncated or damaged ({_brief(error)})"
        raise FormatError(cause, path=name) from error


def _brief(error: Exception) -> str:
    return str(error).strip()[:200]
