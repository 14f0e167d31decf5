"""The cuFile double, called directly: registration, errors, short counts and statistics."""

import ctypes
import errno
import os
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


def call(name, handle, array, file_offset=0):
    """cuFileRead or cuFileWrite through ctypes, which keeps errno."""
    function = getattr(ctypes.CDLL("libcufile.so.0", use_errno=True), name)
    function.argtypes, function.restype = [ctypes.c_ssize_t] * 5, ctypes.c_ssize_t
    return function(handle, array.data.ptr, array.nbytes, file_offset, 0)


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


def test_a_system_error_is_left_in_errno(data_path, zeros):
    with opened(data_path, os.O_RDONLY) as fd, registered(fd) as handle:
        assert (call("cuFileWrite", handle, zeros(1)), ctypes.get_errno()) == (-1, errno.EBADF)


def test_injected_errors_take_cufiles_two_forms(handle, zeros):
    simgpu.fail("cuFileWrite", errno.ENOSPC)
    assert (call("cuFileWrite", handle, zeros(1)), ctypes.get_errno()) == (-1, errno.ENOSPC)
    simgpu.fail("cuFileRead", 5030)
    assert call("cuFileRead", handle, zeros(1)) == -5030


def test_short_counts(handle, data, data_path, zeros, contents):
    array = zeros(10)
    assert simgpu.short_counts(3) == 0
    assert call("cuFileRead", handle, array) == 3
    assert contents(array) == data[:3].tobytes() + bytes(7)
    assert call("cuFileWrite", handle, array, data.size) == 3
    assert data_path.stat().st_size == data.size + 3
    assert simgpu.short_counts(0) == 3
    assert call("cuFileRead", handle, array) == 10


@pytest.mark.parametrize("mode", MODES)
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


def test_statistics_count_only_while_started(handle, statistics, zeros):
    array = zeros(100)
    simgpu.fail("cuFileRead", errno.EIO)
    for _ in range(2):
        call("cuFileRead", handle, array)
    cufile.stats_stop()
    call("cuFileRead", handle, array)
    first, second = cufile.StatsLevel1(), cufile.StatsLevel2()
    cufile.get_stats_l1(first.ptr)
    cufile.get_stats_l2(second.ptr)
    for totals in (first, second.basic):
        assert (totals.read_ops.ok, totals.read_ops.err, totals.read_bytes) == (1, 1, 100)
    cufile.stats_reset()
    assert statistics().detailed.basic.read_bytes == 0


def test_statistics_above_the_level_are_refused(statistics):
    cufile.set_stats_level(2)
    with pytest.raises(cufile.cuFileError, match="INVALID_VALUE"):
        statistics()
