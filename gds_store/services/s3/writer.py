"""A new object in a bucket: one PUT if it is small, and otherwise an upload in parts."""

from __future__ import annotations

from urllib.parse import quote

from gds_store.errors import AlreadyExists, Changed
from gds_store.services.http.resource import Resource
from gds_store.services.http.upload import MultipartWriter, Part
from gds_store.services.s3.bucket import Bucket
from gds_store.services.s3.multipart import MARK, Upload, bears_mark, new_mark
from gds_store.services.s3.objects import Put


class S3Writer(MultipartWriter):
    """A writer of one object in a bucket."""

    def __init__(
        self,
        bucket: Bucket,
        key: str,
        if_not_exists: bool,
        nbytes: int | None,
        content_type: str | None = None,
    ) -> None:
        super().__init__(nbytes)
        self._bucket = bucket
        self._key = key
        self._content_type = content_type
        self._mark = new_mark() if if_not_exists else None
        self._upload = Upload(bucket, key)

    def whole(self, crc32c: str) -> Resource:
        headers = {"if-none-match": "*", f"x-amz-meta-{MARK}": self._mark} if self._mark else {}
        if self._content_type:
            headers["content-type"] = self._content_type
        return Put(self._bucket, self._key, crc32c, headers)

    def begin(self) -> None:
        checksum = {"ChecksumAlgorithm": "CRC32C"} if self._bucket.sends_checksums else {}
        described = {"ContentType": self._content_type} if self._content_type else {}
        self._upload.begin({}, **checksum, **described)

    def part(self, number: int, crc32c: str) -> Resource:
        query = f"partNumber={number}&uploadId={quote(self._upload.id, safe='~')}"
        return Put(self._bucket, self._key, crc32c, {}, query)

    def complete(self, parts: list[Part]) -> None:
        described = [{"PartNumber": part.number, "ETag": part.etag} for part in parts]
        if self._bucket.sends_checksums:
            for description, part in zip(described, parts, strict=True):
                description["ChecksumCRC32C"] = part.crc32c
        self._upload.complete(described, if_not_exists=bool(self._mark))

    def etag(self) -> str | None:
        return self.answer.headers.get("etag") if self.answer else self._upload.etag

    def abort(self) -> None:
        self._upload.abort()

    def commit(self) -> None:
        try:
            super().commit()
        except Changed:  # The condition of the one PUT failed.
            if not (self._mark and bears_mark(self._bucket, self._key, self._mark)):
                raise AlreadyExists("it exists already") from None
