"""nvCOMP's batched decompression, by its C library."""

from __future__ import annotations

import ctypes
import functools
import importlib
from typing import Any, Literal, TypeAlias

import numpy as np

from gds_store.formats.chunks.gpu.lane import Lane, Spans, Unusable

Codec: TypeAlias = Literal["LZ4", "Zstd", "Deflate"]

# The signatures below are those of this major release.
_LIBRARY = "libnvcomp.so.6"
# Not the default, which may be a hardware engine that reports success whatever it gets.
_CUDA_BACKEND = 2


class _Options(ctypes.Structure):
    """Those of each codec. Zeros in the rest ask for nothing."""

    _fields_ = (("backend", ctypes.c_int), ("rest", ctypes.c_char * 60))


class _Alignments(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in ("input", "output", "temp"))


_SIZE, _POINTER = ctypes.c_size_t, ctypes.c_void_p
_SIGNATURES: dict[str, list[Any]] = {
    "GetRequiredAlignments": [_Options, _POINTER],
    "GetTempSize": [_SIZE, _SIZE, _Options, _POINTER, _SIZE, _POINTER],
    "Async": [*[_POINTER] * 4, _SIZE, _POINTER, _SIZE, _POINTER, _Options, _POINTER, _POINTER],
}
_OPTIONS = _Options(_CUDA_BACKEND)


@functools.cache
def library() -> ctypes.CDLL | None:
    """That of the wheel, or else the system's."""
    try:
        wheel = importlib.import_module("nvidia.libnvcomp")
        if wheel.__version__.startswith("6."):
            return wheel.load_library()  # type: ignore[no-any-return]
    except (ImportError, OSError):
        pass
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError:
        return None


def _call(codec: Codec, verb: str, *arguments: object) -> None:
    name = f"nvcompBatched{codec}Decompress{verb}"
    function = getattr(library(), name)
    function.argtypes = _SIGNATURES[verb]
    if status := function(*arguments):
        raise Unusable(f"{name} failed with status {status}")


def decompress(lane: Lane, codec: Codec, source: Spans, target: Spans) -> Any:
    """Whether each source made exactly its target's bytes. Damage is undefined but for LZ4."""
    is_right = (source.sizes > 0) & (target.sizes > 0)
    source, target = source[is_right], target[is_right]
    if not (count := len(source)):
        return is_right
    alignments, temp_bytes, stream = _Alignments(), _SIZE(), lane.stream.ptr
    _call(codec, "GetRequiredAlignments", _OPTIONS, ctypes.byref(alignments))
    if alignments.output > 1 or alignments.input > 16:
        raise Unusable(f"this nvCOMP needs a stricter alignment for {codec} than release 6.0")
    if (source.starts % alignments.input).any():
        unaligned, source = source, lane.spans(source.owners, source.sizes)
        lane.copy(unaligned, source.starts)

    largest, total = int(target.sizes.max()), int(target.sizes.sum())
    _call(codec, "GetTempSize", count, largest, _OPTIONS, ctypes.byref(temp_bytes), total, stream)
    temp, _ = lane.empty(temp_bytes.value)
    # A size of 8 bytes for each, and then a status of 4. Unless they are written, they fail.
    results = np.full(3 * count, -1, np.int32)
    (sources, sizes, targets, rooms, made), memory = lane.upload(
        source.starts, source.sizes, target.starts, target.sizes, results
    )
    arrays = sources, sizes, rooms, made, count, temp, temp_bytes.value, targets
    _call(codec, "Async", *arrays, _OPTIONS, made + 8 * count, stream)
    results = lane.download(memory, np.int32)
    made_bytes, statuses = results[: 2 * count].view(np.int64), results[2 * count :]
    is_right[is_right.copy()] = (made_bytes == target.sizes) & (statuses == 0)
    return is_right
