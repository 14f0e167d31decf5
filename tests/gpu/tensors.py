"""Making and comparing tensors, holding up streams, and running a test's body in a new process."""

import ctypes
import json
import os
from pathlib import Path

import numpy as np
import pytest

from tests.support import optional, python


def random(*shape, dtype="float32", seed=0):
    torch = optional("torch")
    values = np.random.default_rng([seed, *shape]).uniform(0, 100, shape)
    return torch.from_numpy(values).to(getattr(torch, dtype))


def floats(tensor):
    return tensor.view(optional("torch").float32)


def assert_same(found, expected, device):
    """For a tensor, or a mapping of them. `expected` is on the host."""
    if hasattr(expected, "keys"):
        assert found.keys() == expected.keys()
        for name in expected:
            assert_same(found[name], expected[name], device)
    else:
        assert (found.device.type, found.dtype) == (device, expected.dtype)
        assert optional("torch").equal(found.cpu(), expected)


def needs_a_card(device, what):
    if device == "cuda" and "SIMGPU_TORCH" in os.environ:
        pytest.skip(f"the simulated GPU has no {what}")


def hold_up(device, seconds=0.2):
    """Delays what PyTorch's current stream gets from now on. It takes no kernel, and no GIL."""
    if device == "cuda":
        stream = ctypes.c_void_p(optional("torch").cuda.current_stream().cuda_stream)
        sleep = ctypes.CDLL(None).usleep, ctypes.c_void_p(int(seconds * 1e6))
        assert ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(stream, *sleep) == 0


def in_new_process(function, *arguments, **variables):
    """For what a process can set only once. The arguments arrive as strings."""
    module = f"tests.gpu.{Path(function.__code__.co_filename).stem}"
    call = f"{function.__name__}(*{json.dumps(list(map(str, arguments)))})"
    code = f"from {module} import {function.__name__}; {call}; print('done')"
    assert python(code, **variables).splitlines().count("done") == 1
