"""The data plane, built from native/. Import it as `gds_store.core`, which gives it its errors.

Views are buffers of host memory, or objects with an `address` and `nbytes` on a GPU. Parts are
the rows of `Ranges.parts`. Contexts and streams are the driver's handles. A call gives up the GIL
unless it is a matter of microseconds, and returns or raises only once nothing is in flight.
"""

import enum
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

RELAXED_CAPTURE: int
SLOT_BYTES: int

class Cause(enum.Enum):
    SYSTEM = ...
    IRREGULAR = ...
    SIZELESS = ...
    SHRANK = ...
    MODIFIED = ...
    CUDA = ...
    PINNING = ...
    CAPTURED = ...
    CURL = ...
    CUFILE = ...
    NAMELESS = ...
    STOPPED = ...

class Access(enum.Enum):
    BUFFERED = ...
    DIRECT = ...
    DIRECT_UNLESS_CACHED = ...

def install_hooks(
    translate: Callable[[Cause, int, str], BaseException], check_cancelled: Callable[[], None], /
) -> None: ...

class Registration:
    """A file as cuFile knows it, from its first transfer until it is closed."""

    def close(self) -> None: ...

class ReusedMemory:
    """While it lives, cuFile may keep this device memory registered. It keeps `owner` alive."""

    def __init__(self, address: int, nbytes: int, owner: object, /) -> None: ...

class File:
    """One version of a regular file, open for reading. Close it only when no call uses it."""

    fd: int
    size: int
    device: int
    inode: int
    modified_ns: int
    changed_ns: int
    registration: Registration
    def __init__(self, path: str, /) -> None: ...
    def close(self) -> None: ...
    def refresh(self) -> None:
        """Take the file as it is now for the version."""
    def verify(self) -> None:
        """Raise `Changed` if it has been modified in place, or was invalidated."""
    def invalidate(self) -> None: ...
    def holds(self, offset: int, /) -> bool:
        """Whether the page cache has the byte."""
    def holds_all(self, parts: NDArray[np.int64], /) -> bool:
        """By 2 to 16 samples."""
    def can_look(self) -> bool:
        """Whether `holds` leaves the page cache as it is. If not, a miss fetches the page."""

def open_files(paths: Iterable[str], /) -> list[File | int]:
    """An errno for each that does not open."""

def open_or_read(
    path: str, offset: int, size: int | None, most_bytes: int
) -> NDArray[np.uint8] | File:
    """The range if it is short and lies within the file, and otherwise the open file."""

def read_files(
    directory: str, names: Iterable[str], most_bytes: int, workers: int, /
) -> list[NDArray[np.uint8] | None]:
    """None for each that is too long, or fails in any way."""

def move(
    extents: list[tuple[File | int | list[Any], NDArray[np.int64], Access, bool]],
    views: list[Any],
    ring: Ring | None,
    write: bool,
    workers: int,
    piece_bytes: int,
    staging_bytes: int,
) -> int:
    """Move bytes between the views, which are on the ring's GPU or the host, and the extents.

    An extent is a place (a file to read, a descriptor to write, or views on the host), its parts,
    its access, and whether a failure only invalidates the file. Returns the errno with which
    O_DIRECT was refused, or 0. Long runs of pinned memory are copied with no slot between.
    """

def move_by_cufile(
    extents: list[tuple[Registration, int, NDArray[np.int64]]],
    views: list[Any],
    context: int,
    write: bool,
    workers: int,
    piece_bytes: int,
    /,
) -> None:
    """An extent is a file's registration, its descriptor and its parts, which may be empty."""

def fill(
    views: list[Any], data: NDArray[np.uint8], ring: Ring | None, staging_bytes: int, /
) -> None:
    """`move` for one short buffer on the host."""

def encode_strings(
    offsets: memoryview,
    data: memoryview,
    codes: memoryview,
    slots: memoryview,
    known_offsets: memoryview,
    known_data: memoryview,
    count: int,
    /,
) -> int:
    """Fill the int32 `codes` with each string's place among the `count` known ones.

    New strings are appended, and the new count is returned. Offsets are int64, and must be valid.
    `slots` is a hash table: a power of two of 8-byte items, at first zeros. It and the known
    strings must have room even if all strings are new.
    """

def rehash_strings(old_slots: memoryview, new_slots: memoryview, /) -> None:
    """Move the hash table of `encode_strings` into a larger one of zeros."""

def aio_workers() -> int:
    """How many workers can have Linux AIO at a time; 0 if the system refuses it."""

def taken() -> int:
    """How many staging buffers and AIO contexts are out, or waited for."""

def exchange_context(context: int, /) -> int:
    """Make it the thread's, and return the one that was."""

def exchange_capture_mode(mode: int, /) -> int:
    """Set how the thread's calls bear on graph captures, and return how they did."""

def wait_for_stream(context: int, stream: int, /) -> None: ...

class Pinned:
    """New host memory that every GPU can copy by itself. A forked child does not have it."""

    address: int
    def __init__(self, context: int, nbytes: int, numa_node: int, /) -> None: ...

class Mark:
    """The work that a stream holds now. Any thread may wait for it later."""

    def __init__(self, context: int, stream: int, /) -> None: ...
    def has_passed(self) -> bool: ...
    def wait(self) -> None: ...

class Ring:
    """The pinned slots, the streams and the workers of one GPU. Keep it until it is closed."""

    pinned_bytes: int
    taken: int
    def __init__(self, context: int, settings: object, numa_node: int, cpus: list[int], /) -> None:
        """`settings` is a `memory.rings.Settings`. A node of -1, or no CPUs, means any."""
    def close(self) -> None: ...
    def copy(
        self, to: list[Any], source: list[Any], parts: NDArray[np.int64], source_context: int, /
    ) -> None:
        """From any GPU to this one."""
    def lend(
        self,
        views: list[Any],
        write: bool,
        staging_bytes: int,
        work: Callable[[memoryview], object],
        /,
    ) -> None:
        """Have `work` fill a slot that then fills the views; or, to write, the other way round."""

class Response:
    """The answer to a GET. One thread at a time may use it."""

    status: int
    header_lines: list[bytes]
    def __init__(
        self,
        url: str,
        headers: list[str],
        timeout_seconds: float,
        library: str,
        server: str,
        proxy: str,
        no_proxy: str,
        ca_file: str,
        ca_folder: str,
        /,
    ) -> None: ...
    def read(self, out: memoryview, /) -> int:
        """The next bytes of the body. They fill `out`, unless the body ends as it should."""
    def close(self) -> None: ...
