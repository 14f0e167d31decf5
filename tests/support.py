"""What the tests share: data, the two kinds of memory, and ways behind a store's back."""

import importlib
import os
import subprocess
import sys
import textwrap
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import gds_store as gs
from gds_store.services import memory as memory_service

REPOSITORY = Path(__file__).parents[1]
MIB = 1 << 20


def noise(size, seed=0):
    return np.random.default_rng([seed, size]).bytes(size)


def packed(payload, offsets, sizes):
    sizes = np.broadcast_to(sizes, len(offsets))
    return b"".join(payload[at : at + n] for at, n in zip(offsets, sizes, strict=True))


def drop_from_cache(path):
    fd = os.open(path, os.O_RDONLY)
    os.fsync(fd)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(fd)


def open_descriptors():
    """The count may fall at any time, as an earlier test's connections close."""
    return len(os.listdir("/proc/self/fd"))


def threads_named(name):
    """The kernel's ids of this process's threads of that name."""
    found = set()
    for task in os.listdir("/proc/self/task"):
        with suppress(OSError):  # It has ended.
            if Path(f"/proc/self/task/{task}/comm").read_text() == f"{name}\n":
                found.add(int(task))
    return found


def core_threads(name="gds-core"):
    return len(threads_named(name))


def python_command(code, *arguments):
    # By default the collector takes a third of the time in which PyTorch is imported.
    program = f"import gc; gc.set_threshold(50_000)\n{textwrap.dedent(code)}"
    return [sys.executable, "-c", program, *map(str, arguments)]


def python(code, *arguments, **variables):
    """Runs code in a new interpreter, which must end cleanly, and returns what it printed."""
    result = subprocess.run(
        python_command(code, *arguments),
        env=os.environ | variables,
        cwd=REPOSITORY,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    assert "Exception ignored" not in result.stderr, result.stderr
    return result.stdout.strip()


def example(name, *arguments, **variables):
    """Runs a program of examples/, and returns what it printed."""
    code = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    return python(code, REPOSITORY / "examples" / name, *arguments, **variables)


def lacking(what):
    """Skips a test for want of something that `make test` fetches. In CI that is a failure."""
    if os.environ.get("CI"):
        pytest.fail(f"needs {what}")
    pytest.skip(f"needs {what}", allow_module_level=True)


def optional(module):
    if module == "netCDF4":
        # It sets HDF5_PLUGIN_PATH, and h5py would take its Blosc, with which it cannot write.
        with suppress(ModuleNotFoundError):
            importlib.import_module("hdf5plugin")
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        return lacking(f"{module}, which is not installed")


class HostMemory:
    device = "cpu"
    array_type = np.ndarray

    def of(self, payload, skew=0):
        """An array of these bytes whose address is `skew` past the start of a page."""
        block = np.empty(len(payload) + 8192, "u1")
        start = -block.ctypes.data % 4096 + skew
        array = block[start : start + len(payload)]
        array[:] = np.frombuffer(payload, "u1")
        return array

    def empty(self, size, skew=0):
        return self.of(b"\xee" * size, skew)

    def to_bytes(self, array):
        assert isinstance(array, self.array_type)
        return array.tobytes()


class DeviceMemory(HostMemory):
    device = "cuda"

    def __init__(self, cupy):
        self.cupy = cupy
        self.array_type = cupy.ndarray

    def of(self, payload, skew=0):
        block = self.cupy.empty(len(payload) + 8192, "u1")
        start = -block.data.ptr % 4096 + skew
        array = block[start : start + len(payload)]
        array.set(np.frombuffer(payload, "u1"))
        return array


class Folder:
    def __init__(self, root):
        self.url = self.root = root

    def put(self, path, payload):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_bytes(payload)

    def contents(self):
        """Every file, hidden ones too."""
        files = (path for path in self.root.rglob("*") if path.is_file())
        return {str(path.relative_to(self.root)): path.read_bytes() for path in files}


class Tree:
    def __init__(self):
        self.url = memory_service.MemoryService()

    def put(self, path, payload):
        *parents, name = path.split("/")
        directory = self.url._root
        for parent in parents:
            directory = directory.setdefault(parent, {})
        directory[name] = memory_service._version([np.frombuffer(payload, "u1")])

    def contents(self, directory=None, prefix=""):
        found = {}
        for name, node in (self.url._root if directory is None else directory).items():
            if isinstance(node, dict):
                found |= self.contents(node, f"{prefix}{name}/")
            else:
                found[prefix + name] = b"".join(block.tobytes() for block in node.blocks)
        return found


class Watched(gs.layers.Layer):
    """Calls `before(n)` ahead of each read and write of the service, n being the bytes so far."""

    def __init__(self, before):
        self.before, self.moved, self.lock = before, 0, threading.Lock()

    def around(self, call, proceed):
        if call.operation in ("read", "write"):
            with self.lock:
                moved, self.moved = self.moved, self.moved + call.nbytes
            self.before(moved)
        return proceed()


def watched(before):
    return [Watched(before)]


class Site(Folder):
    """A folder behind an HTTP server."""

    def __init__(self, root, server):
        self.root, self.url = root, server.url


class Gate:
    """Holds up every caller until it is opened."""

    def __init__(self):
        self.reached, self.opened, self.calls = threading.Event(), threading.Event(), 0

    def __call__(self, _):
        self.calls += 1
        self.reached.set()
        assert self.opened.wait(30)
