"""The trial of known chunks that each codec passes on a GPU before it is trusted there."""

from __future__ import annotations

import base64
import dataclasses
import functools
import json
from importlib import resources

import numpy as np

from gds_store.formats.arrays.cf import Decoding
from gds_store.formats.arrays.selection import Axis
from gds_store.formats.chunks.encoding import BitshuffleLz4, Blosc, Checksum, Shuffle, Step, Zstd
from gds_store.formats.chunks.gpu.items import Move, conversion, place
from gds_store.formats.chunks.gpu.lane import Lane, Spans, Unusable, on_lane
from gds_store.formats.chunks.gpu.steps import undo
from gds_store.formats.chunks.gpu.streams import Oversized
from gds_store.memory.cuda import Gpu

# Two whole blocks of 8 KiB, and a short one.
ITEMS = (np.arange(8200) // 3 % 29 * 1237 - 9000).astype(">i2")
_SCALING = Decoding(np.dtype("i2"), np.dtype("f8"), [-9000.0], np.float64(0.1), np.float64(273.15))


def failure(gpu: Gpu, steps: tuple[Step, ...]) -> str | None:
    """Why this GPU cannot be trusted with these steps. Each is tried once."""
    if not steps:
        return _failure(gpu, None)
    return next(filter(None, (_failure(gpu, _tried(step)) for step in steps)), None)


def _tried(step: Step) -> Step:
    """The step whose trial stands for this one's."""
    if isinstance(step, Shuffle | BitshuffleLz4):
        return dataclasses.replace(step, item_bytes=ITEMS.itemsize)
    if isinstance(step, Zstd):
        return Zstd(checksum=True)
    return Blosc("lz4") if step == Blosc("lz4hc") else step


def known_chunks(step: Step | None) -> list[bytes]:
    """`ITEMS` as the step's own library wrote them. Of a checksum, known.json has just that."""
    if step is None:
        return [ITEMS.tobytes()]
    if isinstance(step, Shuffle):
        return [ITEMS.view(np.uint8).reshape(-1, ITEMS.itemsize).T.tobytes()]
    known = json.loads(resources.files(__package__).joinpath("known.json").read_text())
    head = ITEMS.tobytes() if isinstance(step, Checksum) else b""
    return [head + base64.b64decode(text) for text in known[repr(step)]]


@functools.cache
def _failure(gpu: Gpu, step: Step | None) -> str | None:
    try:
        if on_lane(gpu, functools.partial(_passes, step=step)):
            return None
    except Unusable as error:
        return error.cause
    except Oversized:
        pass
    return f"cuda:{gpu.index} gets wrong values from known chunks" + (f" of {step}" if step else "")


def _passes(lane: Lane, step: Step | None) -> bool:
    # Two of each, back to back as in a file, so that some are not aligned.
    chunks = 2 * known_chunks(step)
    count = len(chunks)
    if isinstance(step, Checksum):
        chunks.append(b"\xff" + chunks[0][1:])
    sizes = np.array([*map(len, chunks)])
    (address,), _ = lane.upload(np.frombuffer(b"".join(chunks), np.uint8))
    stored = Spans(np.arange(len(chunks)), address + sizes.cumsum() - sizes, sizes)
    decoded = undo(lane, (step,) if step else (), stored, ITEMS.nbytes)
    if sorted(decoded.owners.tolist()) != [*range(count)]:
        return False

    expected = np.tile(ITEMS, count).astype(_SCALING.dtype)
    _SCALING.apply(np, expected)
    target, memory = lane.empty(expected.nbytes)
    how = conversion(ITEMS.dtype, _SCALING)
    assert how
    of, to = ([Axis(ITEMS.size, array.itemsize)] for array in (ITEMS, expected))
    starts = enumerate(decoded.starts.tolist())
    place(lane, how, [Move(at, of, target + i * expected.nbytes // count, to) for i, at in starts])
    return bool(lane.download(memory).tobytes() == expected.tobytes())
