"""Copies within a bucket, which the server makes by itself."""

from __future__ import annotations

from typing import Any

from gds_store.runtime.workers import and_finally, for_each
from gds_store.services.s3 import options
from gds_store.services.s3.bucket import Answer, Bucket
from gds_store.services.s3.multipart import Upload, require_etag

# S3's limits
_MOST_WHOLE_BYTES = 5 << 30
_MOST_PARTS = 10_000
_PART_BYTES = 256 << 20
_PARTS_IN_FLIGHT = 32
_SLOWEST_BYTES_PER_SECOND = 1 << 20
# A copy of one request keeps these by itself.
_KEPT = ("CacheControl", "ContentDisposition", "ContentEncoding", "ContentLanguage", "ContentType")


def copy(bucket: Bucket, source: str, head: Answer, target: str) -> None:
    """`head` describes the source."""
    customer_key = options.customer_key(bucket.options)
    parameters: dict[str, Any] = {f"CopySource{name}": v for name, v in customer_key.items()}
    parameters |= customer_key | {"Key": target}
    parameters["CopySource"] = {"Bucket": bucket.name, "Key": source}
    if (size := head["ContentLength"]) <= _MOST_WHOLE_BYTES:
        parameters |= options.new_object(bucket.options)
        bucket.call("copy_object", require_etag, seconds=_seconds(bucket, size), **parameters)
    else:
        upload = Upload(bucket, target)
        and_finally(lambda: _copy_parts(bucket, upload, head, parameters), upload.abort)


def _copy_parts(bucket: Bucket, upload: Upload, head: Answer, parameters: dict[str, Any]) -> None:
    size = head["ContentLength"]
    part_bytes = max(_PART_BYTES, -(-size // _MOST_PARTS))
    upload.begin(head["Metadata"], **{name: head[name] for name in _KEPT if name in head})
    etags: dict[int, str] = {}

    def copy_part(start: int) -> None:
        number = start // part_bytes + 1
        answer = bucket.call(
            "upload_part_copy",
            require_etag,
            seconds=_seconds(bucket, part_bytes),
            UploadId=upload.id,
            PartNumber=number,
            CopySourceRange=f"bytes={start}-{min(start + part_bytes, size) - 1}",
            CopySourceIfMatch=head["ETag"],
            **parameters,
        )
        etags[number] = answer["CopyPartResult"]["ETag"]

    for_each(copy_part, range(0, size, part_bytes), _PARTS_IN_FLIGHT)
    parts = [{"PartNumber": number, "ETag": etag} for number, etag in sorted(etags.items())]
    upload.complete(parts, if_not_exists=False)


def _seconds(bucket: Bucket, nbytes: int) -> float:
    """A server may be silent while it copies. Each time limit takes a client, so there are few."""
    seconds = bucket.timeout_seconds
    while seconds < nbytes / _SLOWEST_BYTES_PER_SECOND:
        seconds *= 4
    return seconds
