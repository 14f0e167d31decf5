"""A transfer waits for the work that is still using its memory, and for no other."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import gds_store as gs
from tests.support import noise, optional, python

SIZE = 70_000
WAYS = ["current", "argument", "handle", "per-thread", "interface", "no-stream", "dlpack", "aio"]
SPIN = """
extern "C" __global__ void spin(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {}
}
"""


@pytest.fixture(params=["bounce", "cufile"])
def setup(request, make_setup):
    return make_setup("fs", request.param)


@pytest.fixture
def fill_late(cupy):
    """Queues on the current stream a kernel that sets an array to 7, a good while from now."""

    def fill(array):
        if simgpu := sys.modules.get("simgpu"):
            previous = simgpu.delay(150_000)
            array += 7
            simgpu.delay(previous)
        else:
            spin((1,), (1,), (cupy.int64(300_000_000),))
            array += 7

    spin = cupy.RawKernel(SPIN, "spin")
    fill(cupy.zeros(SIZE, "u1"))  # Loading a kernel can wait for the whole device.
    cupy.cuda.runtime.deviceSynchronize()
    return fill


class Interface:
    def __init__(self, array, **changes):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


class Capsule:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def race(cupy, fill_late, way, store, verb):
    """Calls a verb on an array that a kernel has yet to write."""
    array = cupy.zeros(SIZE, "u1")
    cupy.cuda.runtime.deviceSynchronize()
    call = getattr(store, verb)
    stream = (
        cupy.cuda.Stream(ptds=True) if way == "per-thread" else cupy.cuda.Stream(non_blocking=True)
    )
    with stream:
        fill_late(array)
        if way == "current":
            call("blob", array)
        elif way == "dlpack":
            call("blob", Capsule(array))
        elif way == "no-stream":
            call("blob", Interface(array, stream=None))
        elif way in ("aio", "per-thread"):
            later = getattr(store.aio, verb)("blob", array)
    if way in ("aio", "per-thread"):
        asyncio.run(later)
    elif way in ("argument", "handle"):
        call("blob", array, stream=stream if way == "argument" else stream.ptr)
    elif way == "interface":
        call("blob", Interface(array, stream=stream.ptr))
    stream.synchronize()
    return array


@pytest.mark.parametrize("way", WAYS)
def test_a_write_waits_for_the_kernel(setup, cupy, fill_late, way):
    race(cupy, fill_late, way, setup.open_store(), "write")
    assert setup.backend.contents() == {"blob": b"\7" * SIZE}


@pytest.mark.parametrize("way", WAYS)
def test_a_read_waits_for_the_kernel(setup, cupy, fill_late, way):
    payload = setup.seed("blob", SIZE)
    assert race(cupy, fill_late, way, setup.open_store(), "read_into").tobytes() == payload


@pytest.mark.parametrize("verb", ["read", "read_many", "aio"])
def test_fresh_memory_waits_for_its_last_user(setup, cupy, fill_late, verb):
    payload, store = setup.seed("blob", SIZE), setup.open_store()
    with cupy.cuda.Stream(non_blocking=True):
        dropped = cupy.empty(SIZE, "u1")
        address = dropped.data.ptr
        fill_late(dropped)
        del dropped
        if verb == "read_many":
            arrays = store.read_many(["blob"] * 4)
        else:
            arrays = [store.read("blob") if verb == "read" else asyncio.run(store.aio.read("blob"))]
        assert address in [array.data.ptr for array in arrays]
        assert {array.tobytes() for array in arrays} == {payload}


def test_other_streams_are_not_waited_for(setup, cupy):
    payload, store = setup.seed("blob", SIZE), setup.open_store()
    out, busy, release = store.read("blob"), cupy.cuda.Stream(non_blocking=True), threading.Event()
    busy.launch_host_func(lambda _: release.wait(20), None)
    try:
        store.read_into("blob", out)
        assert not busy.done
    finally:
        release.set()
        busy.synchronize()
    assert out.tobytes() == payload


def test_pytorchs_current_stream_is_waited_for(setup, cupy):
    torch = optional("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    tensor = torch.zeros(SIZE, dtype=torch.uint8, device="cuda").add_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(300_000_000)
        setup.open_store().write("first", tensor.add_(7))
        torch.cuda._sleep(300_000_000)
        tensor.add_(1)
    setup.open_store().write("second", tensor, stream=stream)
    assert setup.backend.contents() == {"first": b"\7" * SIZE, "second": b"\10" * SIZE}


def test_a_stream_must_be_one(cupy):
    with pytest.raises(TypeError, match="stream must be"):
        gs.Store("memory://").write("f", cupy.empty(1), stream="default")


def test_any_gpu_from_any_thread(two_gpus, setup, cupy):
    payload, store = setup.seed("blob", 5 << 20), setup.open_store()

    def work(n):
        current, wanted = n % 2, n // 2 % 2
        cupy.cuda.runtime.setDevice(current)
        named, default = store.read("blob", device=f"cuda:{wanted}"), store.read("blob")
        store.write(f"copy{n}", [named, default], durable=False)
        return (named.device.id, default.device.id, cupy.cuda.runtime.getDevice())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [(0, 0, 0), (0, 1, 1), (1, 0, 0), (1, 1, 1)]
    assert all(setup.backend.contents()[f"copy{n}"] == payload * 2 for n in range(4))


def test_no_context_appears_on_a_gpu_that_is_not_used(simgpu, tmp_path):
    (tmp_path / "blob").write_bytes(noise(9 << 20))
    code = """
        import asyncio, sys, simgpu, gds_store
        store = gds_store.Store(sys.argv[1], device="cuda:1", page_cache="bypass")
        print(sorted(simgpu.active_devices()))
        arrays = [store.read("blob"), *store.read_many(["blob"] * 3)]
        asyncio.run(store.aio.write("copy", arrays))
        gds_store.Store(sys.argv[1], gds="never").read_into("blob", arrays[0])
        print(sorted(simgpu.active_devices()))
    """
    # In a process that is no rank, cuFile itself makes a context on every GPU.
    assert python(code, tmp_path, LOCAL_RANK="1").splitlines() == ["[]", "[1]"]
