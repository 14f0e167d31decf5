"""Reading and writing one object through OpenDAL."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from gds_store.errors import (
    AlreadyExists,
    Changed,
    NotFound,
    OutOfRange,
    StorageFailure,
    Unreachable,
)
from gds_store.memory import host
from gds_store.runtime.workers import check_cancelled
from gds_store.services.contract import Metadata, Reader, Writer
from gds_store.services.http.responses import Contradiction
from gds_store.services.http.signed import SignedReads
from gds_store.services.identities import strong

_SIGNED_FROM_BYTES = 16 << 20
_PART_BYTES = 8 << 20
# S3 takes 10,000 parts, so this is what limits an object whose size is not known at the start.
_UNSIZED_PART_BYTES = 16 << 20
_MOST_PARTS = 9000
_UPLOAD_BYTES = 64 << 20
PARTS_IN_FLIGHT = _UPLOAD_BYTES // _PART_BYTES


T = TypeVar("T")


class Client(Protocol):
    """What an object needs of its service."""

    @property
    def can(self) -> Any: ...
    @property
    def operator(self) -> Any: ...
    @property
    def persistent(self) -> Any: ...
    def call(self, work: Callable[[], T]) -> T: ...
    def put(self, key: str, data: bytes, conditions: Mapping[str, Any]) -> None: ...
    def stat_file(self, key: str) -> Metadata: ...
    def signed_reads(self, key: str, metadata: Metadata) -> SignedReads | None: ...


class ObjectReader(Reader):
    """Pins the ETag where the service can, and otherwise looks again after each transfer."""

    def __init__(self, service: Client, key: str, metadata: Metadata) -> None:
        self.size = metadata.size
        self._service = service
        self._key = key
        self._metadata = metadata
        self._etag = self.version_tag() if service.can.read_with_if_match else None
        self._signed = service.signed_reads(key, metadata) if self._etag else None
        if not self.size:  # No read would ever put that to the test.
            self._read_unsigned(0, memoryview(bytearray()))

    def version_tag(self) -> str | None:
        return strong(self._metadata.etag)

    def read(self, offset: int, out: memoryview) -> None:
        # Signing takes about as long as a small object does, whose length alone says it all.
        small = len(out) == self.size < _SIGNED_FROM_BYTES
        if small or not (self._signed and self._signed.read(offset, out)):
            self._read_unsigned(offset, out)

    def _read_unsigned(self, offset: int, out: memoryview) -> None:
        # The last range is left open, so that an object shows if it is longer than it was said.
        size = None if offset + len(out) == self.size else len(out)
        try:
            data = self._service.call(
                lambda: self._service.operator.read(
                    self._key, offset=offset or None, size=size, if_match=self._etag
                )
            )
        except (Changed, NotFound, OutOfRange):
            raise Changed("the object was replaced or deleted while it was read") from None
        except StorageFailure as failure:
            if not isinstance(failure, TimeoutError):
                self.verify()
            raise
        if len(data) != len(out):
            self.verify()
            fault = Unreachable if len(data) < len(out) else Contradiction
            raise fault(f"the service sent {len(data)} bytes, where it had told of {len(out)}")
        host.copy(out, memoryview(data))

    def verify(self) -> None:
        if self._etag is None or (self._signed and self._signed.failed):
            with suppress(NotFound):
                if self._service.stat_file(self._key) == self._metadata:
                    return
            raise Changed("the object was replaced or deleted while it was read")


class ObjectWriter(Writer):
    """One request for an object that fits into a part, and concurrent parts for a larger one.

    OpenDAL's file commits when it is closed and cannot abort, so after a failure it is dropped.
    """

    note = "uploaded in order"

    def __init__(self, service: Client, key: str, if_not_exists: bool, nbytes: int | None) -> None:
        self._service = service
        self._key = key
        self._conditions: dict[str, Any] = {"if_not_exists": True} if if_not_exists else {}
        self._part_bytes = (
            _UNSIZED_PART_BYTES if nbytes is None else max(_PART_BYTES, nbytes // _MOST_PARTS)
        )
        self._held: list[bytes] = []
        self._total_bytes = 0
        self._file: Any = None

    def write(self, data: memoryview) -> None:
        self._held.append(bytes(data))  # OpenDAL misreads any other buffer.
        self._total_bytes += len(data)
        if self._total_bytes > self._part_bytes and self._service.can.write_can_multi:
            self._call(self._send)

    def _send(self) -> None:
        if self._file is None:
            concurrent = max(2, _UPLOAD_BYTES // self._part_bytes)
            self._file = self._service.persistent.open(
                self._key, "wb", chunk=self._part_bytes, concurrent=concurrent, **self._conditions
            )
        while self._held:
            check_cancelled()
            self._file.write(self._held.pop(0))

    def commit(self) -> None:
        if self._file is None:
            self._call(lambda: self._service.put(self._key, b"".join(self._held), self._conditions))
        else:
            self._call(self._file.close)

    def close(self) -> None:
        self._file, self._held = None, []

    def _call(self, work: Callable[[], object]) -> None:
        try:
            self._service.call(work)
        except Changed:
            raise AlreadyExists("it exists already") from None
