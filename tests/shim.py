"""Runs a function in a process where it can watch and fail the core's calls of libc."""

import ctypes
import os
import shutil
from contextlib import contextmanager

import pytest

from tests import support
from tests.campaign import faults

READS = ("pread", "pread64", "preadv", "preadv64", "preadv2", "preadv64v2")
WRITES = ("pwritev", "pwritev64")
_HOOK = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p, ctypes.c_long)
_hooks = []  # Another thread may still be about to call one.


@pytest.fixture(scope="session")
def shim_library(tmp_path_factory):
    if not shutil.which("gcc"):
        support.lacking("gcc")
    return faults.build_shim(tmp_path_factory.mktemp("shim"))


@pytest.fixture
def shimmed(shim_library, request):
    """`shimmed(function, *arguments)` for a function of the test's module, and plain arguments."""

    def run(function, *arguments):
        plain = [os.fspath(a) if isinstance(a, os.PathLike) else a for a in arguments]
        code = (
            f"import runpy; runpy.run_path({str(request.path)!r})[{function.__name__!r}](*{plain})"
        )
        support.python(code, LD_PRELOAD=str(shim_library))

    return run


@contextmanager
def intercepted(names, answer=lambda first_argument: 0, *, expected=True):
    """`answer` gives 0 or None to let a call pass, an errno, or a negative cap on its bytes.

    It yields the first argument of each call so far, and insists that there is one in the end.
    """
    calls, errors = [], []

    def hook(name, first_argument):
        if name.decode() not in names:
            return 0
        calls.append(first_argument)
        try:
            return answer(first_argument) or 0
        except BaseException as error:
            errors.append(error)
            return 0

    _hooks.append(_HOOK(hook))
    intercept = ctypes.PyDLL(None).shim_intercept
    intercept(_hooks[-1])
    try:
        yield calls
    finally:
        intercept(None)
    assert not errors
    assert bool(calls) == expected, f"the core called {names} {len(calls)} times"
