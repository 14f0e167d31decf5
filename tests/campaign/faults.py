"""Lists the system, CUDA and cuFile calls that some work makes, and fails any one of them."""

import ctypes
import errno
import functools
import itertools
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

SHORT_COUNT = -1
# These cannot fail when they are used rightly, or do not return as other calls do.
_LEFT_ALONE = re.compile(
    r"get(pid|ppid|tid|e?[ug]id|rusage|random|timeofday|cpu)|(rt_)?sig.*|clock_.*|sched_.*|futex.*"
    r"|times?|uname|umask|nanosleep|munmap|mremap|brk|exit.*|v?fork|clone.*|exec.*|.*prctl"
    r"|cuDriverGetVersion|cuGetError.*|cuGetProcAddress"
)
# Functions of libc that make system calls under other names.
_OTHERS = (
    *("opendir", "fdopendir", "readdir", "send", "recv", "pread", "pwrite", "posix_fadvise"),
    *("posix_fallocate", "pthread_create", "futimens", "__xstat", "__lxstat", "__fxstat"),
)
# What each may meet besides EIO. A lie, such as ENOENT of a file that is there, is no fault.
_ALSO = {
    r"open.*|socket": (errno.EMFILE, errno.EACCES),
    r"p?read(v?|v?64.*)": (SHORT_COUNT, errno.EINTR, errno.EINVAL),
    r"p?write.*": (SHORT_COUNT, errno.ENOSPC, errno.EINVAL),
    r"fsync|(link|rename|mkdir|fallocate).*": (errno.ENOSPC,),
    r"io_submit": (SHORT_COUNT, errno.EAGAIN),
    r"io_getevents": (errno.EINTR,),
    r"send|recv": (SHORT_COUNT, errno.ECONNRESET),
    r"connect": (errno.ECONNREFUSED,),
    r"cuFile(Read|Write)": (errno.EIO, errno.ENOSPC),
    r"cuMem(Alloc|HostRegister|HostAlloc)": (2,),  # CUDA_ERROR_OUT_OF_MEMORY
}
_CUDA_ERROR_UNKNOWN, _CU_FILE_INTERNAL_ERROR = 999, 5030


class Fault(NamedTuple):
    call: str
    skip: int
    code: int
    lasting: bool = False

    @property
    def family(self):
        return {"cuFile": "cuFile", "cu": "CUDA", "": "system"}[
            re.match("cuFile|cu(?=[A-Z])|", self.call)[0]
        ]


def faults_at(call, skip):
    """The ways in which one call can fail. The first is its usual error, once."""
    usual = {"cuFile": _CU_FILE_INTERNAL_ERROR, "CUDA": _CUDA_ERROR_UNKNOWN, "system": errno.EIO}
    first = Fault(call, skip, usual[Fault(call, skip, 0).family])
    others = (code for kind, codes in _ALSO.items() if re.fullmatch(kind, call) for code in codes)
    return [first, first._replace(lasting=True), *(first._replace(code=code) for code in others)]


def build_shim(folder):
    """Compiles shim.c for every system call in the kernel's headers, and returns the library."""
    macros = _output("gcc", "-dM", "-E", "-include", "sys/syscall.h", "-xc", "/dev/null")
    numbers = dict(re.findall(r"#define __NR_(\w+) (\d+)", macros))
    libc, lines = ctypes.CDLL("libc.so.6"), {}
    for stem, suffix in itertools.product([*numbers, *_OTHERS], ("", "64", "64v2")):
        name = stem + suffix
        line = f"CALL({name}, {numbers.get(name, -1)})\n"
        if _LEFT_ALONE.fullmatch(stem):
            continue
        if hasattr(libc, name):
            lines[name] = line
        elif name in numbers:
            lines[name] = f"#ifndef ONLY_IN_LIBC\n{line}#endif\n"
    (folder / "calls.h").write_text("".join(lines.values()))
    source, library = Path(__file__).with_name("shim.c"), folder / "shim.so"
    _output("gcc", "-shared", "-fPIC", f"-I{folder}", source, "-o", library, "-ldl")
    return library


def _output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


class Injector:
    """For a process that has the shim preloaded. `simgpu` is None where there is no simulator."""

    def __init__(self, simgpu):
        self._simgpu = simgpu
        self._shim = ctypes.PyDLL(None)
        self._shim.shim_name.restype = ctypes.c_char_p
        names = (self._shim.shim_name(ctypes.c_long(index)) for index in itertools.count())
        self._system_calls = [name.decode() for name in itertools.takewhile(bool, names)]
        self._device_calls = _exports(Path(simgpu._hook.BUILD, "lib")) if simgpu else []

    def observe(self, work):
        """How often `work` makes each call."""
        before = {name: self._simgpu.count(name) for name in self._device_calls}
        self._start(-1, 0, 0, False)
        try:
            work()
        finally:
            self._shim.shim_stop()
        made = {name: self._simgpu.count(name) - count for name, count in before.items()}
        for index, name in enumerate(self._system_calls):
            made[name] = self._shim.shim_count(ctypes.c_long(index))
        return {name: count for name, count in made.items() if count}

    def inject(self, fault, work):
        """The result of `work` or its exception, and whether it came as far as the fault."""
        if fault.family == "system":
            self._start(self._system_calls.index(fault.call), *fault[1:])
        else:
            before = self._simgpu.count(fault.call)
            self._simgpu.fail(fault.call, fault.code, fault.skip, -1 if fault.lasting else 1)
        try:
            outcome = work()
        except Exception as error:
            outcome = error
        if fault.family == "system":
            return outcome, self._shim.shim_stop() > 0
        self._simgpu.reset()
        return outcome, self._simgpu.count(fault.call) - before > fault.skip

    def _start(self, *words):
        self._shim.shim_start(*map(ctypes.c_long, words))


@functools.cache
def _exports(folder):
    symbols = _output(
        "nm", "-D", "--defined-only", folder / "libcuda.so.1", folder / "libcufile.so.0"
    )
    names = set(re.findall(r" T (cu[A-Z][A-Za-z0-9]*)(?:_v\d)?\b", symbols))
    return sorted(name for name in names if not _LEFT_ALONE.fullmatch(name))
