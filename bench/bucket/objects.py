"""The objects of the modelled bucket, and as much of S3's protocol as its clients need.

Any bucket's name and any signature will do. Uploads stay in memory. Their checksums are tested
by `audit`, so that hashing takes no core away from a client that is being timed.
"""

from __future__ import annotations

import base64
import hashlib
import itertools
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from email.utils import format_datetime
from html import escape, unescape
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import google_crc32c

from bench.bucket.connection import FileRange, Piece, Request, Response

_LONG_AGO = datetime(2026, 1, 1, tzinfo=UTC)


class Object(NamedTuple):
    """`uploads` are the requests that brought its bytes."""

    etag: str
    pieces: Sequence[Piece]
    uploads: Sequence[Request] = ()
    modified: datetime = _LONG_AGO

    @property
    def size(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)

    def cut(self, start: int, end: int) -> Iterator[Piece]:
        for piece in self.pieces:
            first, last = max(start, 0), min(end, piece.nbytes)
            if first < last and isinstance(piece, FileRange):
                yield FileRange(piece.path, piece.offset + first, last - first)
            elif first < last and isinstance(piece, memoryview):
                yield piece[first:last]
            start, end = start - piece.nbytes, end - piece.nbytes


class Objects:
    """It begins with the files under a folder, which it never changes."""

    def __init__(self, folder: Path) -> None:
        self._tags = (f'"{number:032x}"' for number in itertools.count(1))
        self._parts: dict[str, dict[int, Request]] = {}
        self._objects = {
            str(path.relative_to(folder)): Object(
                next(self._tags), [FileRange(path, 0, path.stat().st_size)]
            )
            for path in sorted(folder.rglob("*"))
            if path.is_file()
        }

    def answer(self, request: Request) -> Response:
        if "uploads" in request.query or "uploadId" in request.query:
            return self._multipart(request)
        match request.method:
            case "GET" | "HEAD":
                return self._get(request) if request.key else self._list(request.query)
            case "PUT" if source := request.headers.get("x-amz-copy-source"):
                if not (found := self._objects.get(unquote(source).lstrip("/").partition("/")[2])):
                    return _error(404, "NoSuchKey")
                self._objects[request.key] = found._replace(modified=datetime.now(UTC))
                return _xml("CopyObjectResult", _tags(ETag=found.etag))
            case "PUT":
                return self._publish(request, [request])
            case "DELETE":
                self._objects.pop(request.key, None)
                return Response(204)
            case "POST" if "delete" in request.query:
                keys = _texts("Key", request)
                for key in keys:
                    self._objects.pop(key, None)
                return _xml("DeleteResult", *(f"<Deleted>{_tags(Key=k)}</Deleted>" for k in keys))
        return _error(501, "NotImplemented")

    def clear(self) -> None:
        self._objects.clear()

    def audit(self, key: str) -> dict[str, object]:
        """Of an uploaded object: its CRC-32, and whether each request had a true checksum."""
        found, crc = self._objects[key], 0
        for view in (view for upload in found.uploads for view in upload.body):
            crc = zlib.crc32(view, crc)
        return {"crc32": crc, "checksummed": all(map(_has_true_checksum, found.uploads))}

    def _get(self, request: Request) -> Response:
        if not (found := self._objects.get(request.key)):
            return _error(404, "NoSuchKey")
        if request.headers.get("if-match", found.etag).strip('"') != found.etag.strip('"'):
            return _error(412, "PreconditionFailed")
        size, headers = found.size, {"ETag": found.etag, "Accept-Ranges": "bytes"}
        headers["Last-Modified"] = format_datetime(found.modified, usegmt=True)
        if request.headers.get("if-none-match") == found.etag:
            return Response(304, headers)
        if not (wanted := request.headers.get("range")):
            return Response(200, headers, found.pieces)
        first, _, last = wanted.removeprefix("bytes=").partition("-")
        start = int(first) if first else max(size - int(last), 0)
        end = min(int(last) + 1, size) if first and last else size
        if start >= size:
            return _error(416, "InvalidRange")
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        return Response(206, headers, list(found.cut(start, end)))

    def _list(self, query: dict[str, str]) -> Response:
        prefix, most = query.get("prefix", ""), int(query.get("max-keys", 1000))
        names = set()
        for key in self._objects:
            if key.startswith(prefix):
                end = key.find("/", len(prefix)) if query.get("delimiter") else -1
                names.add((key, False) if end < 0 else (key[: end + 1], True))
        after = query.get("continuation-token") or query.get("start-after", "")
        left = sorted(name for name in names if name[0] > after)
        rows = [_tags(IsTruncated=str(len(left) > most).lower(), KeyCount=len(left[:most]))]
        if len(left) > most:
            rows.append(_tags(NextContinuationToken=left[most - 1][0]))
        for name, is_prefix in sorted(left[:most], key=lambda row: row[1]):
            if is_prefix:
                rows.append(f"<CommonPrefixes>{_tags(Prefix=name)}</CommonPrefixes>")
            else:
                found = self._objects[name]
                modified = f"{found.modified:%Y-%m-%dT%H:%M:%S.%f}Z"
                told = _tags(Key=name, Size=found.size, ETag=found.etag, LastModified=modified)
                rows.append(f"<Contents>{told}</Contents>")
        return _xml("ListBucketResult", *rows)

    def _multipart(self, request: Request) -> Response:
        if request.method == "POST" and "uploads" in request.query:
            self._parts[name := next(self._tags).strip('"')] = {}
            return _xml("InitiateMultipartUploadResult", _tags(Key=request.key, UploadId=name))
        if request.method == "GET" or "x-amz-copy-source" in request.headers:
            return _error(501, "NotImplemented")
        if (parts := self._parts.get(name := request.query["uploadId"])) is None:
            return _error(404, "NoSuchUpload")
        if request.method == "PUT":
            parts[int(request.query["partNumber"])] = request
            return Response(200, {"ETag": next(self._tags), **_checksums(request)})
        del self._parts[name]
        if request.method == "DELETE":
            return Response(204)
        numbers = list(map(int, _texts("PartNumber", request)))
        if not parts.keys() >= set(numbers):
            return _error(400, "InvalidPart")
        response = self._publish(request, [parts[number] for number in numbers])
        if etag := response.headers.get("ETag"):
            return _xml("CompleteMultipartUploadResult", _tags(Key=request.key, ETag=etag))
        return response

    def _publish(self, request: Request, uploads: Sequence[Request]) -> Response:
        if request.headers.get("if-none-match") == "*" and request.key in self._objects:
            return _error(412, "PreconditionFailed")
        etag, pieces = next(self._tags), [view for upload in uploads for view in upload.body]
        self._objects[request.key] = Object(etag, pieces, uploads, datetime.now(UTC))
        return Response(200, {"ETag": etag, **_checksums(request)})


def _checksums(request: Request) -> dict[str, str]:
    names = ("x-amz-checksum-crc32", "x-amz-checksum-crc32c", "x-amz-checksum-sha256")
    return {name: request.headers[name] for name in names if name in request.headers}


def _has_true_checksum(upload: Request) -> bool:
    data = b"".join(upload.body)
    digests: dict[str, Callable[[], bytes]] = {
        "content-md5": lambda: hashlib.md5(data).digest(),
        "x-amz-checksum-crc32": lambda: zlib.crc32(data).to_bytes(4),
        "x-amz-checksum-crc32c": lambda: google_crc32c.value(data).to_bytes(4),
        "x-amz-checksum-sha256": lambda: hashlib.sha256(data).digest(),
    }
    sent = digests.keys() & upload.headers.keys()
    return bool(sent) and all(base64.b64decode(upload.headers[n]) == digests[n]() for n in sent)


def _texts(tag: str, request: Request) -> list[str]:
    found = re.findall(f"<{tag}>(.*?)</{tag}>", b"".join(request.body).decode(), re.DOTALL)
    return list(map(unescape, found))


def _tags(**values: object) -> str:
    return "".join(f"<{tag}>{escape(str(value), False)}</{tag}>" for tag, value in values.items())


def _xml(root: str, *children: str, status: int = 200) -> Response:
    text = f'<?xml version="1.0" encoding="UTF-8"?>\n<{root}>{"".join(children)}</{root}>'
    return Response(status, {"Content-Type": "application/xml"}, [memoryview(text.encode())])


def _error(status: int, code: str) -> Response:
    return _xml("Error", _tags(Code=code, Message=code), status=status)
