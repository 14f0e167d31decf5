"""Device memory, and pinned memory with its life cycle."""

import ctypes
import mmap
import signal

import pytest

simgpu = pytest.importorskip("simgpu", reason="needs the simulated GPU: tests/simgpu/run")
cp = pytest.importorskip("cupy")

runtime = cp.cuda.runtime
SIZE = 1 << 16


def address_of(pages):
    return ctypes.addressof(ctypes.c_char.from_buffer(pages))


@pytest.fixture
def registered():
    """The address of registered host memory, with as much unregistered memory after it."""
    with mmap.mmap(-1, 2 * SIZE) as pages:
        runtime.hostRegister(address_of(pages), SIZE, 0)
        yield address_of(pages)
        runtime.hostUnregister(address_of(pages))


def test_the_host_cannot_read_device_memory(python):
    child = python("""
import ctypes, cupy, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
array = cupy.zeros(8)
print(array.get()[0], flush=True)
ctypes.string_at(array.data.ptr, 8)
""")
    assert (child.stdout, child.returncode) == ("0.0\n", -signal.SIGSEGV)


def test_allocations_are_dirty_and_accounted_for():
    before = simgpu.live_bytes()
    address = runtime.malloc(100)
    assert simgpu.live_bytes() == before + 100
    assert all(simgpu.peek(address, 100))
    runtime.free(address)
    assert simgpu.live_bytes() == before
    with pytest.raises(ValueError, match="not within"):
        simgpu.peek(address, 100)


def test_a_device_fills_up():
    with pytest.raises(MemoryError):
        cp.empty(5 << 30, "u1")


def test_dlpack_and_cuda_array_interface(data):
    array = cp.asarray(data[:4096])

    class Foreign:
        __cuda_array_interface__ = array.__cuda_array_interface__

    assert array.__dlpack_device__() == (2, 0)  # kDLCUDA, device 0
    for view in (cp.from_dlpack(array), cp.asarray(Foreign())):
        assert view.data.ptr == array.data.ptr
        cp.testing.assert_array_equal(view, data[:4096])


def test_registrations_cannot_overlap(registered):
    with pytest.raises(runtime.CUDARuntimeError, match="AlreadyRegistered"):
        runtime.hostRegister(registered + SIZE - 4096, 8192, 0)


def test_a_copy_cannot_leave_its_registration(registered, zeros):
    with pytest.raises(runtime.CUDARuntimeError, match="InvalidValue"):
        zeros(SIZE).data.copy_from_host_async(registered + 1, SIZE)


@pytest.mark.parametrize("copy", ["copy_from_host_async", "copy_to_host_async"])
@pytest.mark.parametrize("loss", ["unregistered", "registered again", "unmapped"])
def test_losing_host_memory_under_a_queued_copy_is_a_fault(zeros, hold, capfd, copy, loss):
    # Another mapping may take the place of this one, but fills the hole from its top.
    pages = mmap.mmap(-1, 1 << 30)
    array, stream, address = zeros(SIZE), cp.cuda.Stream(non_blocking=True), address_of(pages)
    before = simgpu.stale_copies()
    runtime.hostRegister(address, SIZE, 0)
    with hold(stream):
        getattr(array.data, copy)(address, SIZE, stream)
        if loss == "unmapped":
            pages.close()
        else:
            runtime.hostUnregister(address)
        if loss == "registered again":
            runtime.hostRegister(address, SIZE, 0)
    try:
        with pytest.raises(runtime.CUDARuntimeError, match="IllegalAddress"):
            stream.synchronize()
    finally:
        if loss != "unregistered":
            runtime.hostUnregister(address)
    assert simgpu.stale_copies() == before + 1
    assert "under a queued copy" in capfd.readouterr().err
