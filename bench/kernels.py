"""Three kernels of rising intensity, each in CUDA C and in NumPy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import gds_store as gs

Floats = NDArray[np.float32]

RATE, VOLATILITY = 0.02, 0.3
TILE = 16
_MAX_GRID_DEPTH = 65535

VECTOR_ADD = """
extern "C" __global__ void vector_add(const float* a, const float* b, float* out, long long n) {
    long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i < n) out[i] = a[i] + b[i];
}
"""

# NumPy has no erf, so both sides take the normal distribution from one polynomial.
_TAIL = (0.31938153, -0.356563782, 1.781477937, -1.821255978, 1.330274429)
_TAIL_SCALE = 0.2316419
_DENSITY_AT_0 = float(1 / np.sqrt(2 * np.pi))

BLACK_SCHOLES = f"""
__device__ float normal_cdf(float x) {{
    const float terms[] = {{{", ".join(f"{term}f" for term in _TAIL)}}};
    float k = 1.0f / (1.0f + {_TAIL_SCALE}f * fabsf(x)), sum = 0.0f;
    for (int i = {len(_TAIL) - 1}; i >= 0; --i) sum = (sum + terms[i]) * k;
    float tail = {_DENSITY_AT_0}f * expf(-0.5f * x * x) * sum;
    return x > 0.0f ? 1.0f - tail : tail;
}}

extern "C" __global__ void black_scholes(
    const float* spot, const float* strike, const float* years, float* out, long long n
) {{
    long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i >= n) return;
    float spread = {VOLATILITY}f * sqrtf(years[i]);
    float discounted = strike[i] * expf(-{RATE}f * years[i]);
    float d = logf(spot[i] / discounted) / spread + 0.5f * spread;
    out[i] = spot[i] * normal_cdf(d) - discounted * normal_cdf(d - spread);
}}
"""

SGEMM = f"""
#define TILE {TILE}

// A block makes one tile of the product of each pair that its place on the grid's z axis gives it.
extern "C" __global__ void sgemm(
    const float* a, const float* b, float* out, int pairs, int rows, int inner, int columns
) {{
    __shared__ float left[TILE][TILE], right[TILE][TILE];
    int x = threadIdx.x, y = threadIdx.y;
    int row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
    for (long long pair = blockIdx.z; pair < pairs; pair += gridDim.z) {{
        float sum = 0.0f;
        for (int k = 0; k < inner; k += TILE) {{
            bool in_a = row < rows && k + x < inner, in_b = column < columns && k + y < inner;
            left[y][x] = in_a ? a[(pair * rows + row) * inner + k + x] : 0.0f;
            right[y][x] = in_b ? b[(pair * inner + k + y) * columns + column] : 0.0f;
            __syncthreads();
            for (int i = 0; i < TILE; ++i) sum += left[y][i] * right[i][x];
            __syncthreads();
        }}
        if (row < rows && column < columns) out[(pair * rows + row) * columns + column] = sum;
    }}
}}
"""


def _normal_cdf(x: Floats) -> Any:
    k, total = 1 / (1 + _TAIL_SCALE * np.abs(x)), np.zeros_like(x)
    for term in reversed(_TAIL):
        total += term
        total *= k
    total *= _DENSITY_AT_0 * np.exp(-0.5 * x * x)
    return np.where(x > 0, 1 - total, total)


def black_scholes(spot: Floats, strike: Floats, years: Floats) -> Any:
    """The prices of European calls."""
    spread, discounted = VOLATILITY * np.sqrt(years), strike * np.exp(-RATE * years)
    d = np.log(spot / discounted) / spread + 0.5 * spread
    return spot * _normal_cdf(d) - discounted * _normal_cdf(d - spread)


@functools.cache
def _raw_sgemm() -> Any:
    import cupy

    return cupy.RawKernel(SGEMM, "sgemm")


def sgemm(a: Any, b: Any) -> Any:
    """The product of each pair of float32 matrices, on the GPU."""
    (pairs, rows, inner), columns = a.shape, b.shape[2]
    out = np.empty_like(a, shape=(pairs, rows, columns))
    grid = -(-columns // TILE), -(-rows // TILE), min(pairs, _MAX_GRID_DEPTH)
    _raw_sgemm()(grid, (TILE, TILE), (a, b, out, *map(np.int32, (pairs, rows, inner, columns))))
    return out


class Workload(NamedTuple):
    """An item is a tuple of `arguments` arrays of one shape, and `reference` gives its result."""

    title: str
    source: str
    kernel: gs.Kernel
    reference: Callable[..., Any]
    arguments: int
    shape: tuple[int, ...]

    def items(self, count: int) -> list[tuple[Floats, ...]]:
        size = count, self.arguments, *self.shape
        return list(map(tuple, np.random.default_rng(0).uniform(0.5, 2, size).astype(np.float32)))


WORKLOADS = [
    Workload(
        "vector add, 1,024 values",
        VECTOR_ADD,
        gs.Kernel.from_cuda(VECTOR_ADD, "vector_add", cpu=np.add),
        np.add,
        2,
        (1024,),
    ),
    Workload(
        "Black-Scholes, 1,024 options",
        BLACK_SCHOLES,
        gs.Kernel.from_cuda(BLACK_SCHOLES, "black_scholes", cpu=black_scholes),
        black_scholes,
        3,
        (1024,),
    ),
    Workload("SGEMM, 128 x 128", SGEMM, gs.Kernel(sgemm, np.matmul), np.matmul, 2, (128, 128)),
]
