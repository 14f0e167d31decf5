"""The header of a .npy file."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable

import numpy as np

from gds_store.errors import FormatError
from gds_store.formats.headers import Stored, checked_shape, truncated

MAX_HEADER_BYTES = 256 << 10  # NumPy's own default is 10,000

_MAGIC = b"\x93NUMPY"
_PREAMBLE_BYTES = {b"\x01\x00": 10, b"\x02\x00": 12, b"\x03\x00": 12}


def read_header(read: Callable[[int, int], bytes], file_bytes: int) -> Stored:
    """The array of a file, given a way to `read(offset, nbytes)` it."""
    preamble = read(0, 12)
    if not preamble.startswith(_MAGIC):
        raise FormatError("it is not a .npy array")
    if len(preamble) < 12:
        raise truncated("its header", 12, file_bytes)
    version = preamble[6:8]
    if not (first := _PREAMBLE_BYTES.get(version)):
        raise FormatError(f"version {version[0]}.{version[1]} of .npy is unknown")
    header_bytes = int.from_bytes(preamble[8:first], "little")
    if header_bytes > MAX_HEADER_BYTES:
        raise FormatError(
            f"the header claims {header_bytes} bytes, past the limit of {MAX_HEADER_BYTES}"
        )
    if (start := first + header_bytes) > file_bytes:
        raise truncated("its header", start, file_bytes)
    stored = _parse(read(first, header_bytes), start, is_utf8=version[0] == 3)
    if start + stored.nbytes > file_bytes:
        raise truncated("its data", start + stored.nbytes, file_bytes)
    return stored


@functools.lru_cache(maxsize=16)  # The members of an archive are mostly alike.
def _parse(header: bytes, start: int, *, is_utf8: bool) -> Stored:
    try:
        if is_utf8:  # NumPy's public parser takes Latin-1 alone, but understands escapes.
            header = header.decode().encode("ascii", "backslashreplace")
        framed = io.BytesIO(len(header).to_bytes(4, "little") + header)
        shape, fortran, dtype = np.lib.format.read_array_header_2_0(framed, len(header))
    except Exception as error:  # Python's tokenizer and parser have errors of many kinds.
        detail = str(error)[:200] or "it is nested too deeply"
        raise FormatError(f"the .npy header cannot be parsed ({detail})") from error
    if dtype.hasobject:
        raise FormatError(
            "the array holds Python objects, and nothing is ever unpickled",
            fix="If you trust the file, use numpy.load with allow_pickle=True.",
        )
    if dtype.shape:
        raise FormatError(f"no array can have the dtype {dtype}")
    shape = checked_shape(shape, dtype.itemsize)
    return Stored(start, dtype, shape, fortran and len(shape) > 1)
