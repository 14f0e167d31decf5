"""Injected faults, and the controls' answers to bad arguments."""

import ctypes

import pytest

simgpu = pytest.importorskip("simgpu", reason="needs the simulated GPU: tests/simgpu/run")
cp = pytest.importorskip("cupy")


def outcomes(driver, calls):
    return [driver.cuDriverGetVersion(ctypes.byref(ctypes.c_int())) for _ in range(calls)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [999, 0, 0, 0]),
        ({"skip": 1, "times": 2}, [0, 999, 999, 0]),
        ({"skip": 1, "times": -1}, [0, 999, 999, 999]),
        ({"times": 0}, [0, 0, 0, 0]),
    ],
)
def test_fail_picks_the_calls(driver, options, expected):
    simgpu.fail("cuDriverGetVersion", 999, **options)
    assert outcomes(driver, 4) == expected


def test_reset_drops_faults_and_keeps_counts(driver):
    before = simgpu.count("cuDriverGetVersion")
    simgpu.fail("cuDriverGetVersion", 999, times=-1)
    assert outcomes(driver, 1) == [999]
    simgpu.reset()
    assert outcomes(driver, 1) == [0]
    assert simgpu.count("cuDriverGetVersion") == before + 2


def test_a_driver_fault_reaches_cupy():
    simgpu.fail("cuMemAlloc_v2", 2)
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="MemoryAllocation: out of memory"):
        cp.cuda.runtime.malloc(1)


def test_errors_have_the_names_of_the_header(driver):
    name = ctypes.c_char_p()
    assert driver.cuGetErrorName(100, ctypes.byref(name)) == 0
    assert name.value == b"CUDA_ERROR_NO_DEVICE"
    assert driver.cuGetErrorName(12345, ctypes.byref(name)) == 1
    assert name.value is None


@pytest.mark.parametrize(
    ("control", "arguments", "message"),
    [
        ("fail", ("cuMisspelt", 1), "no function"),
        ("fail", ("cuInit", 1, -1), "at least"),
        ("count", ("cudaMalloc",), "no function"),
        ("cufile_mode", ("dma",), "one of"),
        ("short_counts", (-1,), "negative"),
    ],
)
def test_bad_arguments_are_refused(control, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(simgpu, control)(*arguments)
