"""cuFile, called directly. These run on the double and on NVIDIA's, to keep the two alike."""

import ctypes
import errno
import os
import resource
import signal
from contextlib import contextmanager

import pytest

simgpu = pytest.importorskip("simgpu", reason="needs the simulated GPU: tests/simgpu/run")
cp = pytest.importorskip("cupy")
cufile = pytest.importorskip("cuda.bindings.cufile")

pytestmark = pytest.mark.usefixtures("gds")

MODES = ("nvfs", "p2p", "posix")


@contextmanager
def opened(path, flags):
    fd = os.open(path, flags, 0o600)
    try:
        yield fd
    finally:
        os.close(fd)


@contextmanager
def registered(fd):
    description = cufile.Descr()
    description.type = cufile.FileHandleType.OPAQUE_FD
    description.handle.fd = fd
    handle = cufile.handle_register(description.ptr)
    try:
        yield handle
    finally:
        cufile.handle_deregister(handle)


def call(name, handle, array, file_offset=0, nbytes=None):
    """cuFileRead or cuFileWrite through ctypes. Gives the count, or the errno negated."""
    function = getattr(ctypes.CDLL("libcufile.so.0", use_errno=True), name)
    function.argtypes, function.restype = [ctypes.c_ssize_t] * 5, ctypes.c_ssize_t
    count = function(handle, array.data.ptr, nbytes or array.nbytes, file_offset, 0)
    return -ctypes.get_errno() if count == -1 else count


@pytest.fixture
def handle(data_path):
    with opened(data_path, os.O_RDWR) as fd, registered(fd) as handle:
        yield handle


@pytest.fixture
def statistics():
    """Starts the statistics afresh, and gives a function that reads them at level 3."""

    def read():
        stats = cufile.StatsLevel3()
        cufile.get_stats_l3(stats.ptr)
        return stats

    cufile.driver_open()
    cufile.set_stats_level(3)
    cufile.stats_reset()
    cufile.stats_start()
    yield read
    cufile.stats_stop()
    cufile.set_stats_level(0)


@pytest.mark.parametrize(
    ("name", "flags", "error"),
    [
        ("data", os.O_WRONLY | os.O_APPEND, "INVALID_FILE_OPEN_FLAG"),
        ("data", os.O_NOFOLLOW, "INVALID_FILE_OPEN_FLAG"),
        ("data", os.O_NONBLOCK, "INVALID_FILE_OPEN_FLAG"),
        (".", os.O_RDWR | os.O_TMPFILE, "INVALID_FILE_OPEN_FLAG"),
        (".", os.O_RDONLY, "INVALID_FILE_TYPE"),
    ],
)
def test_unfit_descriptors_are_refused(data_path, name, flags, error):
    with (
        opened(data_path.parent / name, flags) as fd,
        pytest.raises(cufile.cuFileError, match=error),
        registered(fd),
    ):
        pass


def test_a_descriptor_has_one_handle_at_a_time(data_path, zeros):
    with opened(data_path, os.O_RDONLY) as fd:
        with (
            registered(fd) as handle,
            pytest.raises(cufile.cuFileError, match="ALREADY_REGISTERED"),
            registered(fd),
        ):
            pass
        assert call("cuFileRead", handle, zeros(1)) == -5027
        with registered(fd) as handle:
            assert call("cuFileRead", handle, zeros(1)) == 1


def test_a_file_that_has_lost_its_name_cannot_be_registered(data_path, handle, zeros):
    with opened(data_path, os.O_RDONLY | os.O_DIRECT) as fd:
        data_path.unlink()
        with pytest.raises(cufile.cuFileError, match="GETNEWFD_FAILED"), registered(fd):
            pass
    assert call("cuFileRead", handle, zeros(100), 7) == 100


def test_a_read_stops_at_the_end(handle, data, zeros):
    assert [call("cuFileRead", handle, zeros(9000), data.size + n) for n in (-10, 5000)] == [10, 0]


def test_a_file_for_reading_takes_no_write(data_path, zeros):
    with opened(data_path, os.O_RDONLY) as fd, registered(fd) as handle:
        assert call("cuFileWrite", handle, zeros(1)) == -5019


def test_the_cause_of_a_failed_write_is_lost(handle, zeros):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    assert handler == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, limits[1]))
    try:
        assert call("cuFileWrite", handle, zeros(4096), 1 << 30) == -errno.EPERM
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_registered_buffer_bounds_its_transfers(handle, zeros):
    address = (array := zeros(8192)).data.ptr
    cufile.buf_register(address, 4096, 0)
    with pytest.raises(cufile.cuFileError, match="ALREADY_REGISTERED"):
        cufile.buf_register(address, 4096, 0)
    assert [call("cuFileRead", handle, array, 0, n) for n in (4096, 8192)] == [4096, -5017]
    cufile.buf_deregister(address)
    with pytest.raises(cufile.cuFileError, match="NOT_REGISTERED"):
        cufile.buf_deregister(address)


def test_injected_errors_are_left_in_errno(handle, zeros):
    simgpu.fail("cuFileWrite", errno.ENOSPC)
    simgpu.fail("cuFileRead", 5030)
    assert call("cuFileWrite", handle, zeros(1)) == -errno.ENOSPC
    assert call("cuFileRead", handle, zeros(1)) == -5030


OPEN = """
import ctypes, os, simgpu
library = ctypes.CDLL("libcufile.so.0")
ctypes.CDLL("libcuda.so.1").cuInit(0)
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("LATER", "0,1")
print(library.cuFileDriverOpen(), *simgpu.active_devices())
"""


@pytest.mark.parametrize(
    ("variables", "contexts"),
    [
        ({}, "0 1"),
        ({"CUFILE_VISIBLE_DEVICES": "1"}, "1"),
        ({"CUFILE_VISIBLE_DEVICES": "7", "LATER": "7,5"}, "0"),
        ({"CUFILE_VISIBLE_DEVICES": "1", "LATER": "GPU-51,GPU-52"}, "0 1"),
    ],
)
def test_the_driver_makes_a_context_on_each_gpu_that_it_sees(python, variables, contexts):
    assert python(OPEN, **variables).stdout.splitlines()[-1] == f"0 {contexts}"


def test_a_trailing_comma_keeps_the_driver_shut(python, tmp_path):
    (tmp_path / "cufile.json").write_text('{"properties": {"allow_compat_mode": true,}}')
    said = python(OPEN, CUFILE_ENV_PATH_JSON=str(tmp_path / "cufile.json")).stdout
    assert said.splitlines()[-1] == "5002"


def test_statistics_left_on_crash_the_exit(python, data_path):
    code = f"""{OPEN}
import cupy, kvikio
out = cupy.empty(4096, "u1")
library.cuFileSetStatsLevel(3); library.cuFileStatsStart()
with kvikio.CuFile("{data_path}") as file: file.raw_read(out)
"""
    assert python(code).returncode == -signal.SIGSEGV
    assert not python(code + "library.cuFileStatsStop(); library.cuFileSetStatsLevel(0)").returncode


@pytest.mark.parametrize("claimed", [False, True])
def test_the_properties_name_a_dma_path_only_by_the_control(claimed):
    cufile.driver_open()
    simgpu.claim_dma(claimed)
    library, words = ctypes.CDLL("libcufile.so.0"), (ctypes.c_uint32 * 64)()
    assert (library.cuFileDriverGetProperties(words), bool(words[6])) == (0, claimed)
    flags = ctypes.c_int(7)
    assert (library.cuFileDriverGetP2PFlags(4, ctypes.byref(flags)), flags.value) == (0, 0)


def test_short_counts(handle, data, data_path, zeros, contents):
    array = zeros(10)
    assert simgpu.short_counts(3) == 0
    assert call("cuFileRead", handle, array) == 3
    assert contents(array) == data[:3].tobytes() + bytes(7)
    assert call("cuFileWrite", handle, array, data.size) == 3
    assert data_path.stat().st_size == data.size + 3
    assert simgpu.short_counts(0) == 3
    assert call("cuFileRead", handle, array) == 10


@pytest.mark.parametrize("mode", ["posix"] if simgpu.real_cufile() else MODES)
def test_statistics_show_the_mode_for_each_gpu(mode, handle, statistics, zeros):
    with cp.cuda.Device(1):
        array = zeros(4096)
    simgpu.cufile_mode(mode)
    for name in ("cuFileRead", "cuFileRead", "cuFileWrite"):
        assert call(name, handle, array) == 4096
    stats = statistics()
    idle, used = stats.per_gpu_stats[0], stats.per_gpu_stats[1]
    assert (stats.num_gpus, idle.n_total_reads, used.n_total_reads) == (2, 0, 2)
    for way in MODES:
        counts = getattr(used, f"n_{way}_reads"), getattr(used, f"n_{way}_writes")
        assert counts == ((2, 1) if way == mode else (0, 0))


def test_statistics_count_from_their_last_start(handle, statistics, zeros):
    array = zeros(100)
    call("cuFileRead", handle, array)
    cufile.stats_stop()
    call("cuFileRead", handle, array)
    assert cufile.get_stats_level() == 0
    with pytest.raises(cufile.cuFileError, match="INTERNAL_ERROR"):
        cufile.stats_start()
    cufile.set_stats_level(3)
    cufile.stats_start()
    call("cuFileRead", handle, array)
    first, second = cufile.StatsLevel1(), cufile.StatsLevel2()
    cufile.get_stats_l1(first.ptr)
    cufile.get_stats_l2(second.ptr)
    for totals in (first, second.basic):
        assert (totals.read_ops.ok, totals.read_bytes) == (1, 100)
    cufile.stats_reset()
    assert statistics().detailed.basic.read_bytes == 0


def test_statistics_above_the_level_are_refused(statistics):
    cufile.set_stats_level(2)
    with pytest.raises(cufile.cuFileError, match="INVALID_VALUE"):
        statistics()
