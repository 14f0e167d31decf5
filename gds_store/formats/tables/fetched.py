"""A file for pyarrow whose bytes have been fetched beforehand, in one batch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from gds_store.errors import FormatError, StoreError
from gds_store.formats.headers import truncated
from gds_store.memory import host
from gds_store.store.handle import Handle
from gds_store.store.raw_file import RawFile

Held = list[tuple[int, host.Bytes]]  # offsets in order, and the bytes from there on


def fetch(file: Handle, ranges: Iterable[tuple[int, int]], detour: str | None = None) -> Held:
    """Ranges that touch are held as one."""
    spans: list[list[int]] = []
    for offset, nbytes in sorted(ranges):
        if offset < 0 or nbytes < 0 or offset + nbytes > file.size:
            raise truncated("its data", offset + nbytes, file.size)
        if spans and offset <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], offset + nbytes)
        else:
            spans.append([offset, offset + nbytes])
    if not spans:
        return []
    starts, ends = np.array(spans).T
    datas = (file.via_host(detour) if detour else file).read_list(starts, ends - starts)
    return list(zip(starts.tolist(), datas, strict=True))


class Fetched(RawFile):
    """What is not held is read when it is asked for."""

    def __init__(self, file: Handle, held: Held) -> None:
        super().__init__(file, held=held)
        self.file = file

    def read_buffer(self, nbytes: int) -> Any:
        offset = self.tell()
        self.seek(offset + (nbytes := max(min(nbytes, self.size - offset), 0)))
        data = self.known(offset)[:nbytes]
        return data if len(data) == nbytes else self.missing(offset, nbytes)

    def read(self, nbytes: int | None = -1, /) -> Any:
        return self.read_buffer(self.size if nbytes is None or nbytes < 0 else nbytes)

    def missing(self, offset: int, nbytes: int) -> host.Bytes:
        return fetch(self.file, [(offset, nbytes)])[0][1]


@contextmanager
def translating(file: Handle) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        error.path = error.filename = error.path or file.path
        raise
    except (pa.ArrowException, OSError, EOFError, UnicodeDecodeError) as error:
        cause = f"the table is truncated or damaged ({str(error).strip()[:200]})"
        raise FormatError(cause, path=file.path) from error
