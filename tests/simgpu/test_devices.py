"""Devices, and the calls that do or do not make a context on them."""

import pytest

simgpu = pytest.importorskip("simgpu", reason="needs the simulated GPU: tests/simgpu/run")
cp = pytest.importorskip("cupy")

DRIVER = """
import ctypes, os, simgpu
cuda = ctypes.CDLL("libcuda.so.1")
"""


def test_queries_make_no_context(python):
    child = python("""
import simgpu
from cupy.cuda import runtime
print(runtime.getDevice(), runtime.getDeviceCount(), runtime.pointerGetAttributes(4096).type)
runtime.getDeviceProperties(1), runtime.deviceGetAttribute(75, 1), runtime.deviceGetPCIBusId(1)
print(simgpu.active_devices())
runtime.setDevice(1)
runtime.malloc(1)
print(runtime.getDevice(), simgpu.active_devices())
""")
    assert child.stdout == "0 2 0\nset()\n1 {1}\n", child.stderr


def test_a_primary_context_is_active_while_retained(python):
    child = python(f"""{DRIVER}
def show():
    flags, active = ctypes.c_uint(), ctypes.c_int()
    cuda.cuDevicePrimaryCtxGetState(1, ctypes.byref(flags), ctypes.byref(active))
    print(active.value, simgpu.active_devices())

cuda.cuInit(0)
show()
cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 1)
show()
cuda.cuDevicePrimaryCtxRelease(1)
show()
""")
    assert child.stdout == "0 set()\n1 {1}\n0 set()\n", child.stderr


@pytest.mark.parametrize(
    ("visible", "expected"),
    [("", "100"), ("-1", "100"), ("1", "0 27"), ("1,0", "0 27 17"), ("0,5,1", "0 17")],
)
def test_visible_devices(python, visible, expected):
    code = f"""{DRIVER}
print(cuda.cuInit(0))
count, bus_id = ctypes.c_int(), ctypes.create_string_buffer(16)
cuda.cuDeviceGetCount(ctypes.byref(count))
for device in range(count.value):
    cuda.cuDeviceGetPCIBusId(bus_id, 16, device)
    print(bus_id.value.decode().split(":")[1])
"""
    assert python(code, CUDA_VISIBLE_DEVICES=visible).stdout.split() == expected.split()


def test_cupy_reports_that_no_device_is_visible(python):
    child = python("import cupy; cupy.cuda.runtime.getDeviceCount()", CUDA_VISIBLE_DEVICES="")
    assert "cudaErrorNoDevice" in child.stderr


def test_a_forked_child_cannot_use_cuda(python):
    child = python(f"""{DRIVER}
cuda.cuInit(0)
if os.fork():
    os.wait()
print(cuda.cuInit(0))
""")
    assert child.stdout == "3\n0\n"


def test_devices_have_different_uuids():
    assert len({cp.cuda.runtime.getDeviceProperties(device)["uuid"] for device in (0, 1)}) == 2


def test_arrays_belong_to_one_device(data):
    with cp.cuda.Device(1):
        array = cp.asarray(data[:4096])
        cp.testing.assert_array_equal(array + 1, data[:4096] + 1)
    assert cp.cuda.runtime.pointerGetAttributes(array.data.ptr).device == 1
    with pytest.raises(ValueError, match="device"):
        array + 1
    moved = cp.asarray(array)
    assert moved.device.id == 0
    cp.testing.assert_array_equal(moved, data[:4096])
