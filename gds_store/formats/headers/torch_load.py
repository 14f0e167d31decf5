"""`torch.load` on our own file object, and its tensors as the sources of reads."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, Self

from gds_store import extras
from gds_store.errors import FormatError, StoreError
from gds_store.formats.headers import quoted
from gds_store.ranges import Int64s
from gds_store.store.handle import Handle
from gds_store.store.raw_file import RawFile

ON_HOST = "torch.load reads the file on the host"
_REASON = re.compile(r"(?:.*WeightsUnpickler error:)?\s*(.*?)(\. |\n|$)", re.DOTALL).match


def pytorch() -> Any:
    try:
        return sys.modules.get("torch") or importlib.import_module("torch")
    except ImportError as error:
        raise FormatError("it is a PyTorch file", fix="Install PyTorch to read it.") from error


def check_release() -> None:
    extras.check_release(pytorch(), "reading a PyTorch file")


def load(handle: Handle, start: int, size: int) -> Any:
    """The object that is saved in this stretch of a file, on the host."""
    staged = handle.via_host(ON_HOST, to_gpu=False)
    torch, file = pytorch(), _File(staged, start, size)
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except Exception as error:  # A damaged pickle fails in any way.
        raise file.failure or refusal(error) from error


def refusal(error: Exception, what: str = "its pickle") -> FormatError:
    """Our error for what PyTorch's `weights_only` loader has raised."""
    reason = (found[1][:200] if (found := _REASON(str(error))) else "") or type(error).__name__
    return FormatError(
        f"PyTorch's weights_only loader refuses {what} ({reason})",
        fix="If you trust the file, allow its classes by torch.serialization.safe_globals.",
    )


class _File(RawFile):
    """A file that ends at the storage's first error, which PyTorch's C++ would not pass on."""

    def readinto(self, buffer: Any, /) -> int:
        with suppress(StoreError):
            return 0 if self.failure else super().readinto(buffer)
        return 0


class Loaded:
    """A storage in host memory, which is read as a compressed member is."""

    def __init__(self, storage: Any) -> None:
        torch = pytorch()
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()

    @contextmanager
    def opened(self, handle: Handle) -> Iterator[Self]:
        yield self

    def fetch(self, offsets: Int64s, nbytes: int, out: memoryview) -> None:
        """Pack ranges of one size in `out`."""
        for index, offset in enumerate(offsets.tolist()):
            out[index * nbytes : (index + 1) * nbytes] = self._bytes[offset : offset + nbytes].data

    def verify(self) -> None:
        """PyTorch has checked what it checks."""


class Special:
    """A tensor that only PyTorch can hold, such as a sparse or a quantized one."""

    def __init__(self, name: str, tensor: Any) -> None:
        self._name, self.tensor = name, tensor

    def opened(self, handle: Handle | None = None) -> NoReturn:
        raise TypeError(
            f"{quoted(self._name)} is sparse, quantized, nested, sharded, without data or of a "
            'dtype of PyTorch\'s own; load it whole with framework="torch", '
            "or leave it out by select"
        )
