"""The interface of a service. Paths are keys as `paths.to_key` gives; memory is the host's.

A service raises the library's errors or plain `OSError`s, which the store translates. A
`ConnectionError` or a `TimeoutError` is a fault that may pass.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator

from gds_store.errors import Unsupported
from gds_store.services.hooks import ReaderHooks, ServiceHooks, WriterHooks
from gds_store.services.metadata import Entry, Metadata

__all__ = ["Entry", "Metadata", "Reader", "Service", "Writer"]


class Reader(ReaderHooks):
    """One version of one object. A subclass sets `size` and implements `read`."""

    size: int

    def read(self, offset: int, out: memoryview) -> None:
        """Fill all of `out` with bytes that lie within the object. Threads call it at once.

        Raises:
            Changed: This version is gone.
        """
        raise NotImplementedError

    def verify(self) -> None:
        """After each transfer: raise `Changed` if `read` may have mixed two versions."""

    def version_tag(self) -> str | None:
        """For a cache: a text that no other content of this object ever has, if there is one."""
        return None

    def close(self) -> None:
        """Let go of the version. Called once."""


class Writer(WriterHooks):
    """A new version of one object, which nobody sees before it is committed."""

    note = ""

    def write(self, data: memoryview) -> None:
        """Take the next bytes. The memory is reused after the call."""
        raise NotImplementedError

    @abstractmethod
    def commit(self) -> None:
        """Publish all that was written."""

    def close(self) -> None:
        """Discard whatever is not committed. Called once, after a commit too."""


class Service(ServiceHooks[Reader]):
    """A tree of objects. It is thread-safe and picklable, and its `repr` shows no secret.

    Attributes:
        remote: Its calls cross a network, so a store retries them unless told how to.
    """

    remote = False

    @abstractmethod
    def stat(self, key: str) -> Metadata: ...

    @abstractmethod
    def reader(self, key: str) -> Reader: ...

    def identity(self, key: str) -> str | None:
        """For a cache: a text that means this object in any process, and ends in its path.

        It holds no secret. Without one, what a store has cached is of no use to any other.
        """
        return None

    def credentials_tag(self) -> str | None:
        """For a cache: a text that differs between credentials, and gives none of them away.

        Without one, no other store may take this one's word that an object is current.
        """
        return None

    def list(self, key: str, recursive: bool) -> Iterator[Entry]:
        raise Unsupported("this service cannot list")

    def delete(self, key: str, recursive: bool) -> None:
        """What is missing counts as deleted."""
        raise Unsupported("this service cannot delete")

    def writer(self, key: str, *, if_not_exists: bool, durable: bool, nbytes: int | None) -> Writer:
        """`nbytes` is the size of the new object, if that is known."""
        raise Unsupported("this service is read-only")

    def limited(self, attempts: int, timeout_seconds: float) -> Service:
        """The same service, whose client gives up on a stalled request after so long.

        `Retry` calls this. It cannot repeat a part of a write, which is up to the service.
        """
        return self

    def appender(self, key: str) -> tuple[Writer, int]:
        """A writer whose bytes join the end of the object at once, and the object's size."""
        raise Unsupported("this service cannot append")

    def create_dir(self, key: str) -> None:
        raise Unsupported("this service has no directories")

    def rename(self, source: str, target: str) -> None:
        raise Unsupported("this service cannot rename")

    def copy(self, source: str, target: str) -> None:
        raise Unsupported("this service cannot copy")
