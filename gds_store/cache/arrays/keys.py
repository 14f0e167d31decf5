"""The keys of arrays, as the memory tiers and the disk know them."""

from __future__ import annotations

from collections.abc import Iterable
from hashlib import sha256
from typing import TypeAlias

# That of the memory tiers: the user's key, by itself in a tuple.
Key: TypeAlias = tuple[str | bytes]

PREFIX = "t"

_BYTES = b"\xff"  # No text begins with it in UTF-8.


def key_of(key: str | bytes) -> Key:
    if not isinstance(key, str | bytes):
        raise TypeError(f"a key must be a str or bytes, not {type(key).__name__}")
    return (key,)


def keys_of(keys: Iterable[str | bytes]) -> list[Key]:
    if isinstance(keys, str | bytes):
        raise TypeError("keys must be a collection of keys, not one key")
    return [(key,) if type(key) in (str, bytes) else key_of(key) for key in keys]


def encode(key: Key) -> bytes:
    (given,) = key
    return _BYTES + given if isinstance(given, bytes) else given.encode(errors="surrogatepass")


def decode(stored: bytes) -> Key:
    return (stored[1:] if stored.startswith(_BYTES) else stored.decode(errors="surrogatepass"),)


def name_of(stored: bytes) -> str:
    """That of the entry on the disk."""
    return PREFIX + sha256(stored).hexdigest()[:40]
