"""nvCOMP's double is as strict as the real one may be."""

import ctypes
import zlib
from importlib import metadata

import numpy as np
import pytest

simgpu = pytest.importorskip("simgpu", reason="needs the simulated GPU: tests/simgpu/run")

DATA = bytes(range(50)) * 4
DEFLATED = zlib.compress(DATA, wbits=-15)
RAW_ZSTD = bytes.fromhex("28b52ffd0000") + (len(DATA) << 3 | 1).to_bytes(3, "little") + DATA


class Options(ctypes.Structure):
    _fields_ = (("backend", ctypes.c_int), ("reserved", ctypes.c_char * 60))


def decompress(codec, stored, *, skip=0, backend=2, temp_bytes=600, on_host=False):
    """The status and the bytes."""
    import cupy

    source = cupy.asarray(np.frombuffer(bytes(skip) + stored, "u1"))
    target, temp = cupy.zeros(len(DATA), "u1"), cupy.empty(1024, "u1")
    rows = np.array([source.data.ptr + skip, len(stored), len(DATA), 0, target.data.ptr, 99])
    table = cupy.asarray(rows)
    at = [(rows.ctypes.data if on_host else table.data.ptr) + 8 * i for i in range(6)]
    words = map(ctypes.c_size_t, (*at[:4], 1, temp.data.ptr, temp_bytes, at[4]))
    call = getattr(ctypes.CDLL("libnvcomp.so.6"), f"nvcompBatched{codec}DecompressAsync")
    assert call(*words, Options(backend), ctypes.c_size_t(at[5]), None) == 0
    cupy.cuda.Stream.null.synchronize()
    return int(table.get()[5]), target.get().tobytes()


def test_it_decodes():
    assert decompress("Deflate", DEFLATED) == decompress("Zstd", RAW_ZSTD, skip=1) == (0, DATA)


@pytest.mark.parametrize(
    ("codec", "stored", "options"),
    [
        ("Deflate", DEFLATED, {"skip": 2}),
        ("Deflate", DEFLATED, {"on_host": True}),
        ("Zstd", RAW_ZSTD, {"temp_bytes": 599}),
    ],
    ids=["misaligned", "host pointers", "little temporary space"],
)
def test_a_broken_rule_is_a_fault(codec, stored, options):
    with pytest.raises(Exception, match="cudaErrorIllegalAddress"):
        decompress(codec, stored, **options)


def test_only_lz4_on_cuda_reports_damage():
    before = simgpu.undefined_chunks()
    assert decompress("LZ4", b"\xff" * 9)[0] == 12
    for codec, backend in ("LZ4", 0), ("Zstd", 2), ("Deflate", 2):
        assert decompress(codec, b"\xff" * 9, backend=backend) == (0, b"\xa5" * len(DATA))
    assert simgpu.undefined_chunks() == before + 3


@pytest.mark.parametrize("codec", ["LZ4", "Zstd", "Deflate"])
def test_it_asks_for_what_the_real_library_does(codec):
    """The calls are the product's own, so the real library shows that it takes them."""
    from gds_store.formats.chunks.gpu.nvcomp import _OPTIONS, _SIGNATURES
    from gds_store.memory import cuda

    wheel = metadata.distribution("nvidia-libnvcomp-cu13")
    # The double first, or its name would mean the real one from now on.
    paths = "libnvcomp.so.6", str(wheel.locate_file("nvidia/libnvcomp/lib64/libnvcomp.so.6"))
    double, real = map(ctypes.CDLL, paths)
    assert hasattr(double, "simUndefinedChunks") > hasattr(real, "simUndefinedChunks")
    found = []
    for library in double, real:
        alignments, temp, total = (ctypes.c_size_t * 3)(), ctypes.c_size_t(), 128 << 20
        for verb, *arguments in [
            ("GetRequiredAlignments", _OPTIONS, alignments),
            ("GetTempSize", 128, 1 << 20, _OPTIONS, ctypes.byref(temp), total, None),
        ]:
            call = getattr(library, f"nvcompBatched{codec}Decompress{verb}")
            call.argtypes = _SIGNATURES[verb]
            with cuda.load().gpu().current():
                assert call(*arguments) == 0
        found.append([*alignments, round(temp.value / total)])
    assert found[0] == found[1]
