"""The real KvikIO on the doubles, by its cuFile branch and by its POSIX branch."""

import errno

import pytest

simgpu = pytest.importorskip("simgpu", reason="needs the simulated GPU: tests/simgpu/run")
cp = pytest.importorskip("cupy")
kvikio = pytest.importorskip("kvikio")
defaults = pytest.importorskip("kvikio.defaults")

TASK_BYTES = 1 << 20
HOST_COPY = "cuMemcpyBatchAsync"  # how KvikIO moves bytes when it does not use cuFile


@pytest.fixture(params=["cufile", "posix"])
def by_cufile(request):
    """Puts KvikIO on one branch, and says whether it is cuFile's."""
    if request.param == "cufile":
        request.getfixturevalue("gds")
    mode = kvikio.CompatMode.AUTO if request.param == "cufile" else kvikio.CompatMode.ON
    with defaults.set("compat_mode", mode):
        yield request.param == "cufile"


@pytest.mark.parametrize("device", [0, 1])
def test_read_and_write(by_cufile, device, data, data_path, zeros, contents, calls):
    tasks = -(-data.size // TASK_BYTES)
    with cp.cuda.Device(device):
        array = zeros(data.size)
    names = ("cuFileRead", "cuFileWrite", HOST_COPY)
    for name in names:
        calls(name)
    with kvikio.CuFile(data_path) as file:
        assert file.read(array, task_size=TASK_BYTES) == data.size
    with kvikio.CuFile(data_path.with_name("copy"), "w") as file:
        assert file.write(array, task_size=TASK_BYTES) == data.size
    assert contents(array) == data_path.with_name("copy").read_bytes() == data.tobytes()
    assert [*map(calls, names)] == ([tasks, tasks, 0] if by_cufile else [0, 0, 2 * tasks])


@pytest.mark.usefixtures("gds")
def test_a_stream_read_waits_its_turn(data, data_path, zeros, contents, hold):
    array, stream = zeros(TASK_BYTES), cp.cuda.Stream(non_blocking=True)
    with (
        defaults.set("compat_mode", kvikio.CompatMode.OFF),
        kvikio.CuFile(data_path) as file,
    ):
        with hold(stream):
            future = file.raw_read_async(array, stream.ptr, file_offset=13)
            assert not any(contents(array))
        assert future.check_bytes_done() == TASK_BYTES
    assert contents(array) == data[13 : 13 + TASK_BYTES].tobytes()


def test_a_fault_fails_one_read(by_cufile, data_path, zeros):
    array = zeros(TASK_BYTES)
    simgpu.fail(*(("cuFileRead", errno.EIO) if by_cufile else (HOST_COPY, 700)), skip=1)
    with kvikio.CuFile(data_path) as file:
        assert file.read(array) == TASK_BYTES
        with pytest.raises(RuntimeError):
            file.read(array)
        assert file.read(array) == TASK_BYTES


@pytest.mark.usefixtures("gds")
@pytest.mark.parametrize("code", [5027, 5030])
def test_auto_hides_a_failed_registration(code, data, data_path, zeros, contents):
    array, before = zeros(TASK_BYTES), simgpu.count("cuFileRead")
    simgpu.fail("cuFileHandleRegister", code, times=-1)
    with (
        defaults.set("compat_mode", kvikio.CompatMode.AUTO),
        kvikio.CuFile(data_path) as file,
    ):
        file.read(array)
    assert contents(array) == data[:TASK_BYTES].tobytes()
    assert simgpu.count("cuFileRead") == before
    with defaults.set("compat_mode", kvikio.CompatMode.OFF), pytest.raises(RuntimeError):
        kvikio.CuFile(data_path)


def test_auto_takes_cufile_though_it_has_no_dma_path(python, data_path):
    code = f"""
import cupy, kvikio, simgpu
with kvikio.CuFile({str(data_path)!r}) as file:
    print(file.read(cupy.empty(1 << 20, "u1")), simgpu.count("cuFileRead"))
"""
    assert python(code, SIMGPU_CLAIM_DMA="0", KVIKIO_COMPAT_MODE="AUTO").stdout == "1048576 1\n"
