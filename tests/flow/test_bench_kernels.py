"""The experiments' CUDA kernels compile for real GPUs, and agree with NumPy."""

import math

import numpy as np
import pytest

import gds_store as gs
from bench import kernels

each_workload = pytest.mark.parametrize("workload", kernels.WORKLOADS, ids=lambda w: w.title[:5])


@each_workload
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_it_compiles(cupy, workload, architecture):
    nvrtc = cupy.cuda.nvrtc
    program = nvrtc.createProgram(workload.source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch={architecture}"])
        assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
    finally:
        nvrtc.destroyProgram(program)


@each_workload
def test_it_agrees_with_numpy(cupy, workload):
    items = workload._replace(shape=(19, 19)).items(5)
    flow = gs.Flow.from_iter(items).map_gpu(
        workload.kernel, batching=gs.batching.Fixed(3), devices=["cuda:0"]
    )
    expected = [workload.reference(*item) for item in items]
    np.testing.assert_allclose(flow.collect(), expected, rtol=1e-5, atol=1e-6, strict=True)


def test_sgemm_takes_any_shapes_and_more_pairs_than_its_grid(cupy, monkeypatch):
    monkeypatch.setattr(kernels, "_MAX_GRID_DEPTH", 2)
    rng = np.random.default_rng(0)
    a, b = rng.random((3, 17, 35), np.float32), rng.random((3, 35, 5), np.float32)
    np.testing.assert_allclose(kernels.sgemm(cupy.asarray(a), cupy.asarray(b)).get(), a @ b, 1e-5)


@pytest.mark.parametrize(("spot", "strike", "years"), [(1, 1, 1), (2, 0.7, 0.5), (0.6, 1.5, 2)])
def test_black_scholes_is_the_formula(spot, strike, years):
    rate, sigma = kernels.RATE, kernels.VOLATILITY
    d1 = (math.log(spot / strike) + (rate + sigma**2 / 2) * years) / (sigma * math.sqrt(years))
    n1, n2 = (math.erfc(-d / math.sqrt(2)) / 2 for d in (d1, d1 - sigma * math.sqrt(years)))
    price = kernels.black_scholes(*np.float32([[spot], [strike], [years]]))
    assert price[0] == pytest.approx(spot * n1 - strike * math.exp(-rate * years) * n2, abs=1e-6)
