"""Ranges of an object in a bucket, by a URL that the bucket's own client signs.

Such clients hand over each range as new `bytes`, and check no more than its length. libcurl
receives straight into place without the GIL, and every answer is checked.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from typing import TypeAlias

from gds_store.errors import StoreError, Unreachable
from gds_store.services.contract import Metadata, Reader
from gds_store.services.http.responses import Contradiction, Validators

VALID_SECONDS = 3600
# A URL ends with the temporary credentials that signed it, which are renewed 10 minutes ahead.
_USED_SECONDS = 300

# Gives the URL, its headers and the time limit.
Sign: TypeAlias = Callable[[], tuple[str, Mapping[str, str], float | None]]


class SignedReads:
    """Of the version that has this size and strong ETag.

    Attributes:
        failed: It has given up, so the object may have been replaced.
    """

    def __init__(self, sign: Sign, metadata: Metadata) -> None:
        self.failed = False
        self._sign = sign
        self._version = Validators(metadata.size, metadata.etag)
        self._signed: tuple[Reader, float] | None = None
        self._lock = threading.RLock()

    def read(self, offset: int, out: memoryview) -> bool:
        """False if it is up to the bucket's own client: a bucket may refuse signed URLs."""
        try:
            if not self.failed:
                self._reader().read(offset, out)
                return True
        except (StoreError, OSError, RuntimeError) as error:
            pause = isinstance(error, Unreachable) and error.retry_after_seconds
            if pause or isinstance(error, Contradiction):
                raise
            self.failed = True
        return False

    def _reader(self) -> Reader:
        from gds_store.services.http.link import Link
        from gds_store.services.http.reader import HttpReader  # It loads ssl.
        from gds_store.services.http.resource import Limits

        with self._lock:
            if not self._signed or time.monotonic() > self._signed[1]:
                url, headers, seconds = self._sign()
                reader = HttpReader(Link(url, headers, Limits(1, seconds)), self._version)
                self._signed = reader, time.monotonic() + _USED_SECONDS
            return self._signed[0]
