"""The name and the bytes of an array in the remote tier, as docs/tensor-cache.md gives them."""

from __future__ import annotations

import hashlib
import json
import re
import struct
from typing import NamedTuple, TypeAlias

import xxhash

from gds_store.cache.arrays.descriptions import Description
from gds_store.errors import FormatError
from gds_store.memory import dtypes
from gds_store.memory.arrays import Layout
from gds_store.memory.host import Bytes

Key: TypeAlias = str | bytes

# A later format gets another folder, so that two releases never replace each other's objects.
FOLDER = "gds-tensors-1"

_MAGIC, _VERSION = b"GDSARRAY", 1
# The magic, the version, where the array begins and ends, when it was put, and the name's hash.
_FIELDS = struct.Struct("<8sIIQQ16s")
HEADER_BYTES = _FIELDS.size + 16
# In hexadecimal it still fits the name of a file.
_LONGEST_KEY_BYTES = 112
_NAME = re.compile(r"[0-9a-f]{2}/([sb](?:[0-9a-f]{2})*|h[0-9a-f]{64})").fullmatch


class Value(NamedTuple):
    """An array on the host, and the time of its put in nanoseconds since 1970."""

    description: Description
    data: Bytes
    time: int


def name_of(key: Key) -> str:
    """Its path below `FOLDER`. A short key is spelt out, so that a listing tells it."""
    text = _spell(key)
    if len(text) > 1 + 2 * _LONGEST_KEY_BYTES:
        text = "h" + hashlib.sha256(text.encode()).hexdigest()
    return _in_folder(text)


def is_name(name: str) -> bool:
    """Whether `name_of` could have made it."""
    return bool(_NAME(name)) and name == _in_folder(name[3:])


def key_in(name: str) -> Key | None:
    """None if the name is a hash, so that only the object tells its key."""
    return None if name[3] == "h" else _unspell(name[3:])


def encode(key: Key, value: Value) -> list[memoryview]:
    """The object, in pieces."""
    description, (dtype, shape) = value.description, value.description.layout
    fields = {
        "key": _spell(key),
        "dtype": dtypes.to_text(dtype),
        "shape": shape,
        "framework": description.framework,
        "gpu": description.device != "cpu",
    }
    text = json.dumps(fields).encode()
    text += b" " * (-len(text) % HEADER_BYTES)
    start, binding = HEADER_BYTES + len(text), _binding(name_of(key))
    header = _FIELDS.pack(_MAGIC, _VERSION, start, start + len(value.data), value.time, binding)
    return [memoryview(header + _checksum(header, text, value.data.data) + text), value.data.data]


def check_header(name: str, head: Bytes, size: int) -> tuple[int, int]:
    """Where the array begins and when it was put, by the first bytes of an object of this size.

    Raises:
        FormatError: It is cut, or is not that name's array.
    """
    if len(head) < HEADER_BYTES:
        raise FormatError("it is too short to hold an array")
    magic, version, start, end, time, binding = _FIELDS.unpack_from(head.data)
    if (magic, version) != (_MAGIC, _VERSION):
        raise FormatError("it is no array of this format")
    if binding != _binding(name):
        raise FormatError("it holds the array of another key")
    if end != size:
        raise FormatError(f"it has {size} bytes, and should have {end}")
    return start, time


def decode(name: str, stored: Bytes) -> Value:
    """Raises `FormatError` unless it is that name's array, whole. The data is a view."""
    start, time = check_header(name, stored, len(stored))
    view = stored.data
    if view[_FIELDS.size : HEADER_BYTES] != _checksum(view[: _FIELDS.size], view[HEADER_BYTES:]):
        raise FormatError("it does not match its checksum")
    try:
        fields = json.loads(bytes(view[HEADER_BYTES:start]))
        layout = Layout(dtypes.from_text(fields["dtype"]), tuple(fields["shape"]))
        description = Description(layout, fields["framework"], "auto" if fields["gpu"] else "cpu")
        is_plain = (
            not layout.dtype.hasobject
            and all(type(length) is int and length >= 0 for length in layout.shape)
            and layout.nbytes == len(stored) - start
            and description.framework in (None, "torch", "jax")
        )
    except (LookupError, SyntaxError, TypeError, ValueError) as error:
        raise FormatError(f"its description cannot be read ({error})") from None
    if not is_plain:
        raise FormatError("its description does not fit its bytes")
    return Value(description, stored[start:], time)


def key_of(name: str, head: Bytes) -> Key:
    """The key in the bytes that precede the array. Raises `FormatError` if it is not the name's."""
    try:
        if name_of(key := _unspell(json.loads(head[HEADER_BYTES:].tobytes())["key"])) == name:
            return key
    except (LookupError, TypeError, ValueError):
        pass
    raise FormatError("it does not tell its key")


def _spell(key: Key) -> str:
    if isinstance(key, str):
        return "s" + key.encode(errors="surrogatepass").hex()
    return "b" + key.hex()


def _unspell(text: str) -> Key:
    key = bytes.fromhex(text[1:])
    return key.decode(errors="surrogatepass") if text[0] == "s" else key


def _in_folder(text: str) -> str:
    return f"{hashlib.sha256(text.encode()).hexdigest()[:2]}/{text}"


def _binding(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()[:16]


def _checksum(*pieces: bytes | memoryview) -> bytes:
    digest = xxhash.xxh3_128()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()
