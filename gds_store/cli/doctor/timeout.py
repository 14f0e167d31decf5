"""A timeout for calls to storage that may never answer, such as a dead network mount."""

from __future__ import annotations

import errno
import pickle
import sys
from collections.abc import Callable
from subprocess import DEVNULL, PIPE, TimeoutExpired
from typing import ParamSpec, TypeVar, cast

from gds_store.cli.doctor.child import interpreter
from gds_store.errors import StorageFailure

SECONDS = 30.0

_P = ParamSpec("_P")
_T = TypeVar("_T")


def with_timeout(function: Callable[_P, _T], *arguments: _P.args, **keywords: _P.kwargs) -> _T:
    """Return or raise what a module-level function does, in a process of its own.

    A thread would not do: one that is stuck in the kernel can keep its process from ending.

    Raises:
        StorageFailure: It took longer than `SECONDS`, or its process died.
    """
    program, call = f"from {__name__} import _serve; _serve()", (function, arguments, keywords)
    try:
        with interpreter([program], {}, stdin=PIPE, stdout=PIPE, stderr=DEVNULL) as child:
            answer, _ = child.communicate(pickle.dumps(call), SECONDS)
    except TimeoutExpired:
        cause, fix = f"it gave no answer for {SECONDS:g} s", "Check that its server is up."
        raise StorageFailure(cause, fix=fix, errno=errno.ETIMEDOUT) from None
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
