"""The data plane, built from native/. Import it as `gds_store.core`, which gives it its errors.

Views are buffers of host memory, or objects with an `address` and `nbytes` on a GPU. Parts are
the rows of `Ranges.parts`. Contexts and streams are the driver's handles. A call gives up the GIL
unless it is a matter of microseconds, and returns or raises only once nothing is in flight.
"""

import enum
from collections.abc import Callable, Iterable, Sequence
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
    INHERITED = ...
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

    def open_to_read(self, fd: int, context: int, /) -> None:
        """Register it now, and raise `GdsUnavailable` if cuFile refuses."""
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
    """An extent is a file's registration, its descriptor and its parts."""

def move_blocks(
    directory: str,
    names: list[str],
    trailers: list[bytes],
    views: list[Any],
    parts: NDArray[np.int64],
    bounds: list[int],
    ring: Ring | None,
    write: bool,
    cufile: bool,
    verify: bool,
    access: Access,
    seal: int,
    workers: int,
    staging_bytes: int,
) -> list[int]:
    """Read or write a file for the parts between each two bounds. See blocks.h.

    Returns an errno or 0 for each, and EBADMSG for one that does not hold what it should.
    """

def create_files(directory: str, names: list[str], /) -> None: ...
def file_sizes(directory: str, names: list[str], workers: int, /) -> list[int]:
    """-1 for each that is missing."""

def extend_crc32c(before: int, data: bytes, /) -> int:
    """Go on from the checksum of the bytes before these, which is 0 for none."""

def fill(
    views: list[Any], data: NDArray[np.uint8], ring: Ring | None, staging_bytes: int, /
) -> None:
    """`move` for one short buffer on the host."""

def unshuffle(source: memoryview, target: memoryview, item_bytes: int, /) -> None:
    """Interleave the planes of bytes of `source` in `target`. Bytes left over stay at the end."""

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

class Network:
    """What the URLs of one server share. `addresses` are entries for CURLOPT_RESOLVE."""

    def __init__(
        self,
        server: str,
        proxy: str,
        no_proxy: str,
        ca_file: str,
        ca_folder: str,
        verifies: bool,
        addresses: list[str],
        /,
    ) -> None: ...

class Target:
    """Where requests go, for so many seconds. Reports name it by its number."""

    def __init__(
        self, network: Network, url: str, headers: list[str], seconds: float, number: int, /
    ) -> None: ...

class Fault(enum.Enum):
    NONE = ...
    EXPIRED = ...
    CURL = ...
    STATUS = ...
    SENSELESS_RANGE = ...
    NO_LENGTH = ...
    OTHER_RANGE = ...
    REPLACED = ...
    OTHER_SIZE = ...
    OTHER_ENCODING = ...
    TOO_LONG = ...
    TOO_SHORT = ...
    UNWANTED = ...

class Answer:
    """A response. An object's bytes in it lie from `first` to `end`, of `size`."""

    status: int
    head: str
    body: bytes
    first: int
    end: int | None
    size: int | None
    ranged: bool
    encoding: str
    def compare(self, validators: object, /) -> Fault: ...

class Report:
    """News of a request. One that has `ended` with a fault is held until `Job.repeat`."""

    request: int
    target: int
    ended: bool
    fault: Fault
    code: int
    words: str
    progress: int
    answer: Answer | None
    def take_bytes(self) -> NDArray[np.uint8] | None: ...

class Job:
    """Requests that run in the background. Either limit is 0 for none. See remote_job.h."""

    unfinished: int
    def __init__(
        self, library: str, cores: int, most_in_flight: int, timeout_seconds: float, /
    ) -> None: ...
    def fetch(
        self,
        target: Target,
        version: object,
        learns: bool,
        views: Sequence[Any],
        ring: Ring | None,
        staging_bytes: int,
        parts: NDArray[np.int64],
        bounds: list[int],
    ) -> int:
        """A GET for the parts between each two bounds. Only failures are reported.

        If it `learns`, the first answer of at least the version's size fixes the version.
        """
    def collect(
        self, target: Target, offset: int, nbytes: int, most_bytes: int, streams: bool, /
    ) -> int:
        """A GET into new memory. With no `nbytes` it is of the whole object."""
    def send(
        self,
        target: Target,
        method: str,
        views: Sequence[Any],
        ring: Ring | None,
        staging_bytes: int,
    ) -> int: ...
    def repeat(self, request: int, target: Target | None) -> None:
        """Send a held request again, or with no target give it up."""
    def wait(self, seconds: float, most_running: int | None) -> list[Report]: ...
    def close(self) -> None:
        """End all requests. Nothing touches their memory after it."""

def environment_values(names: Sequence[str], /) -> bytes:
    """Something that changes whenever one of these variables does."""

def crc32c(
    bodies: Sequence[Sequence[Any]], ring: Ring | None, staging_bytes: int, workers: int
) -> list[int]:
    """The checksum of each list of views."""

class Level:
    """How many requests a server gets at once. For tests; see remote_level.h."""

    value: int
    def observe(
        self, bytes_per_second: float, in_flight: float, in_body: float, was_limiting: bool, /
    ) -> None: ...
    def push_back(self) -> None: ...

class Hedging:
    """When a request gets a second one. For tests, likewise."""

    def count_request(self) -> None: ...
    def count_wait(self, sent_at: float, seconds: float, /) -> None: ...
    def count_body(self, nbytes: int, seconds: float, /) -> None: ...
    def is_late(self, nbytes: int, seconds: float, silent_seconds: float, /) -> bool: ...
    def is_prompt_since(self, sent_at: float, /) -> bool: ...
    def spend(self, late: int, /) -> bool: ...
