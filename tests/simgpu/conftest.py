"""Fixtures for the tests of the simulator, which skip themselves where it is not running."""

import ctypes
import os
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _initial_controls():
    import simgpu

    simgpu.reset()
    yield
    simgpu.reset()


@pytest.fixture
def gds():
    import simgpu

    if not simgpu.gds_enabled():
        pytest.skip("needs the machine of tests/simgpu/run --gds")


@pytest.fixture(scope="session")
def data():
    return np.random.default_rng(0).integers(0, 256, 3_000_123, dtype="u1")


@pytest.fixture
def data_path(tmp_path, data):
    data.tofile(tmp_path / "data")
    return tmp_path / "data"


@pytest.fixture
def zeros():
    """Makes cleared device buffers that no stream is still working on."""
    import cupy

    def make(size):
        array = cupy.zeros(size, "u1")
        cupy.cuda.runtime.deviceSynchronize()
        return array

    return make


@pytest.fixture
def contents():
    """Gives the bytes now in a device array, without waiting for any stream."""
    import simgpu

    return lambda array: simgpu.peek(array.data.ptr, array.nbytes)


@pytest.fixture
def calls():
    """Gives the number of calls of a function since the last time it was asked."""
    import simgpu

    seen = {}

    def since(name):
        before, seen[name] = seen.get(name, 0), simgpu.count(name)
        return seen[name] - before

    return since


@pytest.fixture
def driver():
    """The driver through ctypes, with the context of device 0 current."""
    import cupy

    cupy.cuda.runtime.setDevice(0)
    return ctypes.CDLL("libcuda.so.1")


@pytest.fixture
def python():
    """Runs code in a new interpreter, with more environment variables."""

    def run(code, **variables):
        return subprocess.run(
            [sys.executable, "-c", code],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run


@pytest.fixture
def hold():
    """Gives a context manager during which a stream gets no further."""

    @contextmanager
    def held(stream):
        release, passed = threading.Event(), threading.Event()

        def wait(_):
            release.wait(60)
            passed.set()

        stream.launch_host_func(wait, None)
        try:
            yield
        finally:
            release.set()
            passed.wait(60)

    return held
