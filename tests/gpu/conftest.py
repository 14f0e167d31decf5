"""The tests of PyTorch and JAX on "cuda". Their bodies run on "cpu" too, so that they cannot rot.

Values are made and compared on the host, so few of them need a framework's compiled kernels.
"""

import pytest

from tests.support import optional


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: is worth most on a real GPU; make gpu-report runs it")


@pytest.fixture
def torch():
    return optional("torch")


@pytest.fixture(params=["cpu", "cuda"])
def device(request, torch):
    """A device of PyTorch's."""
    if request.param == "cuda":
        request.getfixturevalue("cupy")
        if not torch.cuda.is_available():
            pytest.skip("needs a build of PyTorch that can use the GPU")
    return request.param
