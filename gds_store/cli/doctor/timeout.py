"""A timeout for calls to storage that may never answer, such as a dead network mount."""

from __future__ import annotations

import errno
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import ParamSpec, TypeVar, cast

from gds_store.errors import StorageFailure

SECONDS = 30.0
_KILL_SECONDS = 2.0

_P = ParamSpec("_P")
_T = TypeVar("_T")


def with_timeout(function: Callable[_P, _T], *arguments: _P.args, **keywords: _P.kwargs) -> _T:
    """Return or raise what a module-level function does, in a process of its own.

    A thread would not do: one that is stuck in the kernel can keep its process from ending.

    Raises:
        StorageFailure: It took longer than `SECONDS`, or its process died.
    """
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    try:
        answer, _ = child.communicate(pickle.dumps((function, arguments, keywords)), SECONDS)
    except subprocess.TimeoutExpired:
        cause, fix = f"it gave no answer for {SECONDS:g} s", "Check that its server is up."
        raise StorageFailure(cause, fix=fix, errno=errno.ETIMEDOUT) from None
    finally:
        child.kill()
        with suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=_KILL_SECONDS)
    if child.returncode:
        raise StorageFailure(f"the process that looked at it ended with status {child.returncode}")
    result, error = pickle.loads(answer)
    if error is not None:
        raise error
    return cast(_T, result)


def _serve() -> None:
    function, arguments, keywords = pickle.load(sys.stdin.buffer)
    try:
        answer = pickle.dumps((function(*arguments, **keywords), None))
    except Exception as error:
        answer = pickle.dumps((None, error))
    sys.stdout.buffer.write(answer)
