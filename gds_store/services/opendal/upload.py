"""The writer of one object through OpenDAL."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

from gds_store.errors import AlreadyExists, Changed
from gds_store.runtime.workers import check_cancelled
from gds_store.services.contract import Writer
from gds_store.transfer.plans import Plan, Tuning

T = TypeVar("T")

_MIB = 1 << 20
_LEAST_PART_BYTES = 5 * _MIB
# The parts of an object whose size is not known at the start leave room for so much.
_UNSIZED_BYTES = 140 << 30


class Client(Protocol):
    """The part of a service that a writer needs."""

    most_parts: int

    @property
    def can(self) -> Any: ...
    @property
    def uploading(self) -> Any: ...
    def call(self, work: Callable[[], T]) -> T: ...
    def put(self, key: str, data: bytes, conditions: Mapping[str, Any]) -> None: ...


class ObjectWriter(Writer):
    """A writer by one request if the object fits into a part, and else by concurrent parts.

    OpenDAL's file commits when it is closed and cannot abort, so after a failure it is dropped.
    """

    note = "uploaded in order, through OpenDAL"

    def __init__(self, service: Client, key: str, if_not_exists: bool, nbytes: int | None) -> None:
        self._service = service
        self._key = key
        self._conditions: dict[str, Any] = {"if_not_exists": True} if if_not_exists else {}
        # Google's resumable uploads take only round sizes.
        mebibytes = -(-(_UNSIZED_BYTES if nbytes is None else nbytes) // service.most_parts // _MIB)
        self._part_bytes = max(_LEAST_PART_BYTES, mebibytes * _MIB)
        self._tuning = Tuning()
        self._held: list[bytes] = []
        self._total_bytes = 0
        self._file: Any = None

    def plan(self, offset: int, nbytes: int, tuning: Tuning) -> Plan:
        self._tuning = tuning
        return super().plan(offset, nbytes, tuning)

    def write(self, data: memoryview) -> None:
        self._held.append(bytes(data))  # OpenDAL misreads any other buffer.
        self._total_bytes += len(data)
        if self._total_bytes > self._part_bytes and self._service.can.write_can_multi:
            self._call(self._send)

    def _send(self) -> None:
        if self._file is None:
            fitting = max(2, self._tuning.staging_bytes // self._part_bytes)
            concurrent = min(fitting, self._tuning.threads or fitting)
            self._file = self._service.uploading.open(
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
