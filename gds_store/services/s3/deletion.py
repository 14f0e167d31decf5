"""The deletion of all that lies under a prefix, a page of the listing at a time."""

from __future__ import annotations

import re

from gds_store.services.s3 import failures
from gds_store.services.s3.bucket import Answer, Bucket

_BATCH_KEYS = 1000
_unfit_for_xml = re.compile("[\x00-\x1f\ufffe\uffff]").search


def delete_prefix(bucket: Bucket, prefix: str) -> None:
    markers = []
    for page in bucket.pages(prefix):
        keys = [item["Key"] for item in page.get("Contents", ())]
        markers += [key for key in keys if key.endswith("/")]
        _delete(bucket, [key for key in keys if not key.endswith("/")])
    # A server that keeps real directories removes only empty ones.
    _delete(bucket, sorted(markers, reverse=True))


def _delete(bucket: Bucket, keys: list[str]) -> None:
    for key in filter(_unfit_for_xml, keys):
        bucket.call("delete_object", Key=key)
    objects = [{"Key": key} for key in keys if not _unfit_for_xml(key)]
    for first in range(0, len(objects), _BATCH_KEYS):
        batch = {"Objects": objects[first : first + _BATCH_KEYS], "Quiet": True}
        bucket.call("delete_objects", _check_each, Delete=batch)


def _check_each(answer: Answer) -> None:
    """The status is 200 even if no key was deleted."""
    for error in answer.get("Errors", ()):
        if (code := error.get("Code") or "Error") != "NoSuchKey":
            message = f"{error.get('Key')!r}: {error.get('Message', '')}"
            raise failures.refusal(200, {}, code, message)
