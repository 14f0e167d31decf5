"""cuFile's own count of how it served reads, which is the only proof of DMA.

The calls go through ctypes, because cuda-bindings reads the statistics by the layout of the cuFile
that it was built for, and that layout moved between releases.
"""

from __future__ import annotations

import ctypes
import os
import struct
from typing import NamedTuple

from gds_store.errors import Unsupported

# CUfileStatsLevel3_t in cufile.h: totals, whose size depends on the release, then the number of
# GPUs and a record for each of 16.
_TOTALS_BYTES = {(1, 19): 1136, (1, 15): 1024}
_GPU_COUNT = struct.Struct("I4x")
_GPU_RECORD = struct.Struct("48x4Q168x")  # total, P2PDMA, nvidia-fs and POSIX reads
_MAX_GPUS = 16
_ROOM_FOR_ANY_RELEASE_BYTES = 1 << 20


class Reads(NamedTuple):
    """The number of cuFile's reads that went each way, over all GPUs."""

    p2pdma: int
    nvidia_fs: int
    posix: int


def cufile_version() -> tuple[int, int]:
    """The major and minor version of the cuFile that this process has loaded."""
    number = ctypes.c_int()
    _call("cuFileGetVersion", ctypes.byref(number))
    return number.value // 1000, number.value % 1000 // 10


def start_counting() -> None:
    """Make the loaded cuFile count reads for each GPU."""
    if (version := cufile_version()) < min(_TOTALS_BYTES):
        raise Unsupported("cuFile {}.{} has no statistics; they came with 1.15".format(*version))
    _call("cuFileDriverOpen")
    _call("cuFileSetStatsLevel", 3)
    _call("cuFileStatsStart")


def stop_counting() -> None:
    """cuFile 1.20 crashes at exit without this."""
    try:
        _call("cuFileStatsStop")
    finally:
        _call("cuFileSetStatsLevel", 0)


def counted_reads() -> Reads:
    """The reads since `start_counting`."""
    statistics = ctypes.create_string_buffer(_ROOM_FOR_ANY_RELEASE_BYTES)
    _call("cuFileGetStatsL3", statistics)
    return parse_statistics(statistics.raw, cufile_version())


def parse_statistics(raw: bytes, version: tuple[int, int]) -> Reads:
    """The reads in the level 3 statistics of cuFile 1.15 or later.

    Raises:
        Unsupported: The numbers make no sense, as when a later release has moved them again.
    """
    start = next(size for since, size in _TOTALS_BYTES.items() if version >= since)
    (gpus,) = _GPU_COUNT.unpack_from(raw, start)
    records = raw[start + _GPU_COUNT.size :][: _MAX_GPUS * _GPU_RECORD.size]
    total, *ways = map(sum, zip(*_GPU_RECORD.iter_unpack(records), strict=True))
    if not 0 < gpus <= _MAX_GPUS or bool(total) != any(ways):
        raise Unsupported("the statistics of cuFile {}.{} are in no known form".format(*version))
    return Reads(*ways)


def _call(name: str, *arguments: object) -> None:
    # Only KvikIO's copy of the library has counted anything, so never load another.
    function = getattr(ctypes.CDLL("libcufile.so.0", mode=os.RTLD_NOLOAD), name, None)
    if function is None:
        raise Unsupported(f"this cuFile has no {name}")
    # CUfileError_t is two ints, returned in one register, and ctypes reads the first.
    if code := function(*arguments):
        raise Unsupported(f"{name} failed with cuFile error {code}")
