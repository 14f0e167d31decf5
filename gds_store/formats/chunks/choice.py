"""The choice between the host and a GPU for decoding chunks, and the reason for it."""

from __future__ import annotations

from gds_store.errors import Unsupported
from gds_store.formats.chunks.batch import Decoder
from gds_store.formats.chunks.encoding import (
    BitshuffleLz4,
    Blosc,
    Compression,
    Encoding,
)
from gds_store.formats.chunks.gpu import nvcomp, trial
from gds_store.formats.chunks.gpu.blocks import BLOSC_COMPRESSORS
from gds_store.formats.chunks.gpu.decoder import MAX_SCRATCH_BYTES, GpuDecoder, chunks_at_once
from gds_store.formats.chunks.gpu.items import conversion
from gds_store.formats.chunks.gpu.steps import unguarded
from gds_store.memory.cuda import Gpu

# The kernels count a chunk's bytes, and twice as many stored ones, in 32 bits.
MAX_CHUNK_BYTES = 1 << 30
# Below this, the GPU's launches and waits outweigh the host's work.
WORTHWHILE_BYTES = 4 << 20
# A GPU takes far longer than a core for one compressed stream, and gains by doing all at once.
WORTHWHILE_STREAMS = 128
# About what Blosc and bitshuffle put into a stream, at most.
_BLOCK_BYTES = 64 << 10


def needs_nvcomp(encoding: Encoding) -> bool:
    return any(isinstance(step, Compression) for step in encoding.steps)


def why_host(
    encoding: Encoding, count: int, decode: str, requires_gds: bool = False, is_slight: bool = False
) -> str | None:
    """Why the host decodes so many chunks for a GPU that has nvCOMP, or None if the GPU does.

    Args:
        is_slight: The read takes so little of them that the host would keep them for the next, or
            fetch just that little. A GPU fetches and decodes all of them each time.
    """
    if decode == "host":
        return 'decode="host"'
    if lack := _no_decoder(encoding):
        return lack
    if decode == "gpu":
        return None
    if codec := unguarded(encoding.steps):
        return (
            f"a GPU may not notice damage in {codec}, and no checksum covers the stored bytes "
            '(decode="gpu" is for files that you trust)'
        )
    return None if requires_gds else _no_gain(encoding, count, is_slight)


def decoder_for(
    encoding: Encoding, count: int, decode: str, gpu: Gpu, requires_gds: bool, is_slight: bool
) -> Decoder | str:
    """The GPU's decoder, or why the host decodes.

    Raises:
        Unsupported: `decode` is "gpu", and this one has no decoder that works.
    """
    why = why_host(encoding, count, decode, requires_gds, is_slight)
    if not why and needs_nvcomp(encoding) and not nvcomp.library():
        extra = "nvcomp" if gpu.cuda.driver.major_version > 12 else "nvcomp-cuda12"
        why = f'nvCOMP 6 is not installed (pip install "gds-store[{extra}]")'
    why = why or trial.failure(gpu, encoding.steps)
    if why and decode == "gpu":
        raise Unsupported(f"the GPU cannot decode the chunks: {why}", fix='Use decode="auto".')
    return why or GpuDecoder(gpu, is_demanded=decode == "gpu")


def _no_decoder(encoding: Encoding) -> str | None:
    for step in encoding.steps:
        if isinstance(step, Blosc) and step.compressor not in BLOSC_COMPRESSORS:
            return f"no GPU decoder reads Blosc with {step.compressor}"
    if encoding.nbytes > MAX_CHUNK_BYTES:
        return f"a GPU decodes no chunk of over {MAX_CHUNK_BYTES >> 30} GiB"
    if not conversion(encoding.dtype, encoding.scaling):
        return f"no kernel makes these values from items of {encoding.dtype}"
    return None


def _no_gain(encoding: Encoding, count: int, is_slight: bool) -> str | None:
    if count * encoding.nbytes < WORTHWHILE_BYTES:
        return "the read is too small for decoding on the GPU to pay"
    if is_slight:
        return "the read takes too little of its chunks for decoding on the GPU to pay"
    if not needs_nvcomp(encoding):
        return None
    has_blocks = any(isinstance(step, Blosc | BitshuffleLz4) for step in encoding.steps)
    streams = -(-encoding.nbytes // _BLOCK_BYTES) if has_blocks else 1
    if streams * count < WORTHWHILE_STREAMS:
        return "the read has too few chunks for decoding on the GPU to pay"
    if streams * chunks_at_once(encoding, MAX_SCRATCH_BYTES) < WORTHWHILE_STREAMS:
        return "the chunks are too large for a GPU to decode many at once"
    return None
