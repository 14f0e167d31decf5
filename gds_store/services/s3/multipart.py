"""The calls that begin, complete and abort an upload in parts."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from gds_store.errors import (
    AlreadyExists,
    Changed,
    NotFound,
    PermissionDenied,
    StoreError,
    Unreachable,
)
from gds_store.runtime.process import Process
from gds_store.runtime.threads import run_in_thread
from gds_store.runtime.workers import shielded
from gds_store.services.retry import repeat
from gds_store.services.s3 import failures, options
from gds_store.services.s3.bucket import CLEANUP_SECONDS, Answer, Bucket

# The name of an object's metadata that tells one write from any other, even of the same bytes.
MARK = "gds-store-write"

log = logging.getLogger("gds_store")


def new_mark() -> str:
    return os.urandom(16).hex()


def bears_mark(bucket: Bucket, key: str, mark: str) -> bool | None:
    """Whether a request whose answer was lost has made this object. Its retry is then refused.

    None if no object is to be seen.
    """
    with suppress(NotFound, PermissionDenied):
        found = {name.lower(): value for name, value in bucket.head(key)["Metadata"].items()}
        return bool(found.get(MARK) == mark)
    return None


class Upload:
    """One upload in parts, from its beginning to its end."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self.id = ""
        self.etag: str | None = None
        self._bucket = bucket
        self._key = key
        self._mark = new_mark()
        self._process = Process()
        self._lock = threading.Lock()
        self._ended = False

    def begin(self, metadata: Mapping[str, str], **parameters: Any) -> None:
        given = self._bucket.options
        parameters |= options.new_object(given) | options.customer_key(given)
        parameters |= {"Key": self._key, "Metadata": {**metadata, MARK: self._mark}}

        def create() -> None:
            # Ctrl-C leaves this running, and `abort` then waits for the id.
            with self._lock:
                if not self._ended:
                    answer = self._bucket.call("create_multipart_upload", _require_id, **parameters)
                    self.id = answer["UploadId"]

        run_in_thread(create)

    def complete(self, parts: Sequence[Mapping[str, Any]], *, if_not_exists: bool) -> None:
        parameters: dict[str, Any] = {"Key": self._key, "UploadId": self.id}
        parameters |= {"MultipartUpload": {"Parts": parts}}
        parameters |= options.customer_key(self._bucket.options)
        if if_not_exists:
            parameters["IfNoneMatch"] = "*"
        try:
            answer = self._bucket.call("complete_multipart_upload", require_etag, **parameters)
            self.etag = answer["ETag"]
        except (Changed, failures.NoSuchUpload) as error:
            if not (is_ours := bears_mark(self._bucket, self._key, self._mark)):
                # At AWS an upload does not outlive the status 409 that a close race ends in.
                if isinstance(error, Changed) or (if_not_exists and is_ours is False):
                    raise AlreadyExists("it exists already") from None
                raise
        self._ended = True

    def abort(self) -> None:
        """Unless it is completed. Its parts would stay, unseen but billed."""
        if self._ended or not self._process.is_current:
            return
        self._ended = True
        try:
            shielded(self._abort)
        except failures.NoSuchUpload:
            pass
        except StoreError as error:
            log.warning("the parts of %r stay in the bucket: %s", self._key, error)

    def _abort(self) -> None:
        if self._lock.acquire(timeout=CLEANUP_SECONDS):
            self._lock.release()
        if self.id:
            parameters = {"Key": self._key, "UploadId": self.id}
            abort = partial(self._bucket.call_once, "abort_multipart_upload", CLEANUP_SECONDS)
            repeat(lambda: abort(**parameters), min(2, self._bucket.limits.attempts))


def _require_id(answer: Answer) -> None:
    if not answer.get("UploadId"):
        raise Unreachable("the server began no upload, though it reported success")


def require_etag(answer: Answer) -> None:
    result = answer.get("CopyObjectResult") or answer.get("CopyPartResult") or answer
    if not result.get("ETag"):
        raise Unreachable("the server reported success, but named no ETag")
