"""PyTorch's current GPU and streams, which need not be the CUDA runtime's or CuPy's.

PyTorch puts off selecting a GPU that has no context yet, and its own blocks select the previous
one as they end, which makes a context there. So nothing here enters a block that changes nothing.
"""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any


class _ThreadState(threading.local):
    index: int | None = None


_thread = _ThreadState()


def _imported() -> Any:
    """PyTorch if the program has it. Another thread may be in the midst of importing it."""
    return importlib.import_module("torch") if sys.modules.get("torch") else None


def current_index() -> int | None:
    """The GPU that PyTorch means by "cuda", or None if it has not used CUDA."""
    torch = _imported()
    if not (torch and torch.cuda.is_initialized()):
        return None
    return int(torch.cuda.current_device()) if _thread.index is None else _thread.index


def current_stream(index: int | None = None) -> Any:
    """That of a GPU, by default the current one; None if PyTorch has not used CUDA."""
    if (current := current_index()) is None:
        return None
    return sys.modules["torch"].cuda.current_stream(current if index is None else index)


def on_stream(stream: Any) -> AbstractContextManager[Any]:
    """A block in which this is the current stream of its GPU."""
    streams = sys.modules["torch"].cuda
    is_current = streams.current_stream(stream.device.index) == stream
    return nullcontext() if is_current else streams.stream(stream)


def on_handle(handle: int, index: int) -> AbstractContextManager[Any] | None:
    """As `on_stream`, for a stream that lives for good. None without a PyTorch that has CUDA."""
    torch = _imported()
    if not (torch and torch.cuda.is_available()):
        return None
    return on_stream(torch.cuda.ExternalStream(handle, device=index))


@contextmanager
def adopted(stream: Any, *, select: bool) -> Iterator[None]:
    """A block in which this thread has another's stream, and makes its tensors on that GPU.

    Args:
        select: Make that GPU the runtime's too. Otherwise the thread is to be on CuPy's.
    """
    streams, index = sys.modules["torch"].cuda, stream.device.index
    differs = select and streams.current_device() != index
    with streams.device(index) if differs else nullcontext(), on_stream(stream):
        before, _thread.index = _thread.index, index
        try:
            yield
        finally:
            _thread.index = before
