"""The caller's current GPU and streams, carried over to the threads that work for it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gds_store.memory import cuda, pytorch


class Caller:
    """The GPU and the streams, CuPy's and PyTorch's, that are current where it is made.

    Threads that adopt it queue their work on the very same streams, which orders it without a
    wait. It creates no context, and loads no library.
    """

    def __init__(self, *, hand_over: bool = True) -> None:
        self._thread = threading.get_ident()
        self._gpu = _current_gpu()
        if self._gpu:
            streams = self._gpu.cuda.cupy.cuda
            self._stream = streams.get_current_stream()
            self._per_thread = self._stream.ptr == streams.Stream.ptds.ptr
        self._torch_stream = pytorch.current_stream()
        if hand_over:
            self.hand_over()

    @property
    def is_here(self) -> bool:
        return threading.get_ident() == self._thread

    @contextmanager
    def adopted(self) -> Iterator[None]:
        """A block in which this thread has the caller's GPU and streams."""
        with ExitStack() as stack:
            if self._gpu:
                # Not `with`, which would turn the CUDA errors of a user's iterable into ours.
                current = self._gpu.current()
                current.__enter__()
                stack.callback(current.__exit__, None, None, None)
                stack.enter_context(self._stream)
            if self._torch_stream is not None:
                stack.enter_context(pytorch.adopted(self._torch_stream, select=not self._gpu))
            thread = threading.get_ident()
            try:
                yield
            finally:
                # The collector may end the block on another thread, whose streams must stay.
                if threading.get_ident() != thread:
                    stack.pop_all()

    def hand_over(self) -> None:
        """Call it before another thread gets what this one made."""
        # The per-thread default stream is the only one that threads cannot share.
        if self._gpu and self._per_thread:
            with self._gpu.current():
                self._stream.synchronize()


def _current_gpu() -> cuda.Gpu | None:
    """None also if the thread has no context yet: then it is no different from a new thread."""
    loaded = cuda.probe() if "cupy" in sys.modules else None
    if isinstance(loaded, cuda.Cuda) and loaded.call(loaded.contexts.ctxGetCurrent):
        return loaded.gpu()
    return None
