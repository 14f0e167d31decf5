"""File headers: their description of an array, and the checks that all formats share."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gds_store.errors import FormatError

NAMELESS = ""  # the array of a file that holds just one, with no name
MAX_NESTING = 64
MAX_AXES = 64  # as in NumPy

# A tensor takes three, and at least 50 bytes. Each costs 64 bytes once parsed.
_FEW_CONTAINERS, _LEAST_BYTES_PER_CONTAINER = 100_000, 16
_MARKS_AT_ONCE = 1 << 20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGES = np.zeros(256, np.int8)
_DEPTH_CHANGES[list(b"[{")], _DEPTH_CHANGES[list(b"]}")] = 1, -1


class Stored(NamedTuple):
    """An array in a file.

    Attributes:
        offset: Of its first byte; in a compressed member, among the bytes once expanded.
        fortran: Its first axis is the one that varies fastest.
        packed: The format's name for items smaller than a byte. `dtype` and `shape` are then
            those of the bytes that hold them.
        checksum: A CRC-32 as it stands before the array's bytes, and after them.
        strides: In bytes, if it is a view that lies in neither order.
    """

    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool = False
    packed: str | None = None
    checksum: tuple[int, int] | None = None
    strides: tuple[int, ...] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Header(NamedTuple):
    """A file's tensors by name, what else it says, and the way to those that are compressed.

    Attributes:
        nests: In a pickle, the dicts, lists and tuples that hold tensors, by their names.
    """

    tensors: dict[str, Stored]
    metadata: dict[str, Any]
    compressed: dict[str, Any]
    nests: Mapping[str, Any] = {}


def checked_shape(shape: object, item_bytes: int) -> tuple[int, ...]:
    """A header's shape, if an array can have it."""
    if isinstance(shape, list | tuple) and len(shape) <= MAX_AXES:
        nbytes = item_bytes or 1
        for length in shape:
            if type(length) is not int or length < 0:
                break
            nbytes *= length or 1  # An empty array has strides too.
            if nbytes >> 63:
                break
        else:
            return tuple(shape)
    raise FormatError(f"no array can have the shape {quoted(shape)}")


def parse_json(
    text: bytes, what: str, object_hook: Callable[[dict[str, Any]], object] | None = None
) -> dict[str, Any]:
    """A JSON object in UTF-8. `what` names it in errors."""
    depth, containers = _structure(text)
    if depth > MAX_NESTING:
        raise FormatError(f"{what} is nested deeper than the limit of {MAX_NESTING} levels")
    if containers > _FEW_CONTAINERS + len(text) // _LEAST_BYTES_PER_CONTAINER:
        raise FormatError(
            f"{what} has {containers} lists and objects, more than tensors could need"
        )
    try:
        parsed = json.loads(text.decode(), object_hook=object_hook)
    except ValueError as error:
        raise FormatError(f"{what} is not valid JSON ({error})") from error
    if not isinstance(parsed, dict):
        raise FormatError(f"{what} is not a JSON object")
    return parsed


def _structure(text: bytes) -> tuple[int, int]:
    """The depth and the count of lists and objects. The parser would recurse, and allocate each."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    depth, deepest, containers, was_in_string = 0, 0, 0, False
    for first in range(0, len(marks), _MARKS_AT_ONCE):
        some = marks[first : first + _MARKS_AT_ONCE]
        in_string = np.logical_xor.accumulate(some == ord('"')) ^ was_in_string
        changes = _DEPTH_CHANGES[some[~in_string]]
        deepest = max(deepest, depth + int(changes.cumsum().max(initial=0)))
        containers += int((changes > 0).sum())
        depth, was_in_string = depth + int(changes.sum()), in_string[-1]
    return deepest, containers


def quoted(value: object) -> str:
    """A value from a file, short enough for a message."""
    try:
        text = repr(value)
    except ValueError:  # an integer of thousands of digits
        return "..."
    return text if len(text) <= 200 else f"{text[:200]}..."


def truncated(what: str, needed_bytes: int, found_bytes: int) -> FormatError:
    return FormatError(
        f"the file is truncated: {what} needs {needed_bytes} bytes, and there are {found_bytes}",
        fix="Download or copy it again.",
    )


def listed(names: Sequence[str]) -> str:
    """The first few of many names."""
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(map(quoted, names[:5])) + more or "none"
