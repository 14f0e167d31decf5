"""The main job, for a fresh install: `python trial.py ROUTE...` in a folder that it may write."""

import os
import sys
from pathlib import Path

import numpy as np

import gds_store as gs

DOUBLE = """
__global__ void twice(const float* x, float* out, long long n) {
    long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i < n) out[i] = 2 * x[i];
}
"""


def try_route(route: str) -> None:
    transfers: list[gs.Transfer] = []
    store = gs.Store(
        ".",
        device="cpu" if route == "host" else "cuda",
        gds="require" if route == "cufile" else "never",
        on_transfer=transfers.append,
    )
    expected = np.arange(4096, dtype=np.float32).reshape(4, -1)
    gs.save((store, "first.safetensors"), {"x": expected})
    gs.save((store, "second.npy"), gs.load((store, "first.safetensors"))["x"] + 1)
    kernel = gs.Kernel.from_cuda(DOUBLE, "twice", cpu=lambda x: 2 * x)
    rows = gs.Flow.from_rows(gs.open_array((store, "second.npy")), rows=2)
    rows.map_gpu(kernel, devices=["cpu" if route == "host" else "cuda"]).write((store, "doubled"))

    assert Path("doubled").read_bytes() == (2 * (expected + 1)).tobytes()
    assert {transfer.route for transfer in transfers} - {"host"} == {route} - {"host"}
    print(f"{route}: the right bytes, as user {os.getuid()}")


for name in sys.argv[1:]:
    try_route(name)
