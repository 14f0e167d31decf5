"""How the chunks of an array were encoded, as plain values."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from gds_store.formats.arrays.cf import Decoding


@dataclass(frozen=True)
class Zstd:
    """Zstandard frames. With `checksum`, the metadata says that each ends in one."""

    checksum: bool = False


@dataclass(frozen=True)
class Deflate:
    """A Deflate stream in zlib's frame, which ends in Adler-32, or gzip's, which has CRC-32."""

    framing: Literal["zlib", "gzip"]


@dataclass(frozen=True)
class Lz4:
    """LZ4 blocks: those of HDF5's filter 32004, or the one that numcodecs puts after a length."""

    framing: Literal["hdf5", "numcodecs"]


@dataclass(frozen=True)
class Blosc:
    """A frame of Blosc 1. Its own header decides; `compressor` is what the metadata names."""

    compressor: str


@dataclass(frozen=True)
class BitshuffleLz4:
    """HDF5's filter 32008 with LZ4."""

    item_bytes: int


@dataclass(frozen=True)
class Shuffle:
    """The first bytes of all items, then the second, and so on. Bytes left over stay at the end."""

    item_bytes: int


@dataclass(frozen=True)
class Crc32c:
    """A CRC-32C after the bytes, little-endian."""


@dataclass(frozen=True)
class Fletcher32:
    """HDF5's Fletcher-32 after the bytes."""


Compression: TypeAlias = Zstd | Deflate | Lz4 | Blosc | BitshuffleLz4
Checksum: TypeAlias = Crc32c | Fletcher32
Step: TypeAlias = Compression | Checksum | Shuffle

CHECKSUM_BYTES = 4


def proved(steps: list[Step | None]) -> tuple[Step, ...] | None:
    """The steps, if each is known, and nothing but checksums follows a compression."""
    first = next((i for i, step in enumerate(steps) if isinstance(step, Compression)), len(steps))
    if None in steps or not all(isinstance(step, Checksum) for step in steps[first + 1 :]):
        return None
    return tuple(filter(None, steps))


@dataclass(frozen=True, eq=False)
class Encoding:
    """The way from a chunk's values to its stored bytes. Chunks at the edges are whole too.

    Attributes:
        steps: In the order in which the writer took them. Only checksums follow a `Compression`.
        dtype: Of the stored items, with their byte order.
        shape: Of a chunk.
        order: The axes, from the one that varies slowest in a chunk's bytes.
        fill: The bytes of the stored item of which a missing chunk consists.
        scaling: CF's way from the stored items, and the fill, to the values.
    """

    steps: tuple[Step, ...]
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    order: tuple[int, ...]
    fill: bytes
    scaling: Decoding | None = None

    @property
    def nbytes(self) -> int:
        """Of a chunk's stored items."""
        return math.prod(self.shape) * self.dtype.itemsize

    def taken(self, skipped: int) -> tuple[Step, ...]:
        """The steps of a chunk that has skipped step `i` if bit `i` is set."""
        if not skipped:
            return self.steps
        return tuple(step for i, step in enumerate(self.steps) if not skipped >> i & 1)
