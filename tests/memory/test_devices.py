"""What happens where the GPU, its driver or CuPy is missing, and after a fork."""

import pytest

import gds_store as gs
from tests.support import MIB, noise, python

ATTEMPTS = """
import sys, warnings, gds_store
from pathlib import Path
{prelude}
store = gds_store.Store("memory://")
store.write("f", b"x")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print(*{{type(store.read("f")).__module__ for _ in range(3)}}, len(caught))
for explicit in (store.read, gds_store.Store):
    try:
        explicit("f", device="cuda")
    except gds_store.DeviceError as error:
        print(error)
"""
NO_DRIVER = """
gds_store.memory.driver._LIBRARY = "libcuda.so.missing"
gds_store.system.ROOT = Path(sys.argv[1])
"""


def attempt(prelude, *arguments, **variables):
    auto, first, second = python(
        ATTEMPTS.format(prelude=prelude), *arguments, **variables
    ).splitlines()
    assert first == second
    return auto, first


def test_a_machine_without_a_gpu_uses_the_host_quietly(tmp_path):
    auto, error = attempt(NO_DRIVER, tmp_path)
    assert auto == "numpy 0"
    assert "no NVIDIA GPU and no driver" in error


def test_a_gpu_without_a_driver_warns_once(tmp_path):
    (card := tmp_path / "sys/bus/pci/devices/0000:3b:00.0").mkdir(parents=True)
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    auto, error = attempt(NO_DRIVER, tmp_path)
    assert auto == "numpy 1"
    assert "GPU but no driver" in error
    assert "Install NVIDIA's driver" in error


def test_a_driver_without_a_visible_gpu(cupy):
    auto, error = attempt("", CUDA_VISIBLE_DEVICES="")
    assert auto == "numpy 0"
    assert "finds no GPU. Check CUDA_VISIBLE_DEVICES" in error


def test_a_gpu_without_cupy_warns_once(cupy):
    auto, error = attempt('sys.modules["cupy"] = None')
    assert auto == "numpy 1"
    assert "CuPy is not installed" in error
    assert "pip install cupy-cuda1" in error


def test_a_gpu_that_is_not_there(cupy):
    with pytest.raises(gs.DeviceError, match="no cuda:99"):
        gs.Store("memory://", device="cuda:99")


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cuda:x", "CUDA", -1])
def test_a_device_must_be_well_spelt(device):
    with pytest.raises(ValueError, match="device must be"):
        gs.Store("memory://", device=device)


def test_host_io_works_in_a_forked_child(tmp_path):
    (tmp_path / "blob").write_bytes(noise(9 * MIB))
    code = """
        import os, sys, gds_store
        def work():
            for url, page_cache in [(folder, "bypass"), (folder, "use"), ("memory://", "auto")]:
                store = gds_store.Store(url, device="cpu", page_cache=page_cache, threads=4)
                store.write("copy", payload)
                assert store.read("copy", offset=1).tobytes() == payload[1:]
                assert store.read_ranges("copy", range(0, 9000, 9), 1).tobytes() == payload[:9000:9]
        folder = sys.argv[1]
        payload = open(folder + "/blob", "rb").read()
        work()
        if not os.fork():
            sys.exit(work())
        print(os.wait()[1])
        work()
    """
    assert python(code, tmp_path) == "0"


@pytest.mark.parametrize(
    "first_use", ['array = store.read("f")', "import cupy; array = cupy.empty(1)"]
)
def test_cuda_in_a_forked_child_raises_at_once(cupy, first_use):
    code = f"""
        import os, gds_store
        store = gds_store.Store("memory://")
        store.write("f", b"x")
        {first_use}
        if not os.fork():
            for call in (lambda: store.read("f", device="cuda"), lambda: store.write("g", array)):
                try:
                    call()
                except gds_store.DeviceError as error:
                    print('"spawn"' in str(error))
            print(type(store.read("f")).__module__, flush=True)
            os._exit(0)
        print(os.wait()[1], store.read("f").tolist())
    """
    assert python(code).splitlines() == ["True", "True", "numpy", "0 [120]"]


def test_a_forked_child_exits_cleanly_without_its_parents_ring(cupy):
    code = """
        import os, sys, gds_store
        store = gds_store.Store("memory://")
        store.write("f", bytes(32 << 20))
        store.read("f")
        if not os.fork():
            kept = [[n] for n in range(500_000)], store.read("f", device="cpu")
            sys.exit()
        print(os.wait()[1])
    """
    assert python(code) == "0"
