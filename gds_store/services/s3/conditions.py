"""A trial of a server's conditional writes. Some servers ignore If-None-Match without a word."""

from __future__ import annotations

from contextlib import closing, suppress

from gds_store.errors import AlreadyExists, PermissionDenied, StoreError, Unsupported
from gds_store.runtime.workers import and_finally
from gds_store.services.s3.bucket import CLEANUP_SECONDS, Bucket
from gds_store.services.s3.writer import S3Writer

# Always the same, so that keys without the right to delete leave one object and no more.
PROBE = ".gds-store-probe"
# Two would do, unless someone deletes the folder between them.
_WRITES = 3


def require(bucket: Bucket, key: str) -> None:
    """Raise if this server would let a write with `if_not_exists` replace an object."""
    if bucket.honours_conditions is None:
        folder, slash, _ = key.rpartition("/")
        with suppress(PermissionDenied):  # Keys may be good for one name alone.
            bucket.honours_conditions = _refuses_a_second_write(bucket, folder + slash + PROBE)
    if bucket.honours_conditions is False:
        raise Unsupported("this server ignores the condition that an object must not exist yet")


def _refuses_a_second_write(bucket: Bucket, probe: str) -> bool:
    is_ours = False

    def write_until_refused() -> bool:
        nonlocal is_ours
        for _ in range(_WRITES):
            try:
                with closing(S3Writer(bucket, probe, True, 0)) as writer:
                    writer.commit()
            except AlreadyExists:
                return True
            is_ours = True
        return False

    def delete() -> None:
        if is_ours:  # Deleting another's would make its trial fail.
            with suppress(StoreError):
                bucket.call_once("delete_object", CLEANUP_SECONDS, Key=probe)

    return and_finally(write_until_refused, delete)
