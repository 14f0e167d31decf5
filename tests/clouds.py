"""Mocks of Google's and Azure's object stores, as `answer` functions for `servers.Server`.

Neither maker has an emulator that we can run, so each mock was tried with the maker's Python SDK.
"""

import base64
import gzip
import itertools
import json
import re
from dataclasses import dataclass, field
from html import escape
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.servers import Response

DATE = "Thu, 01 Jan 2026 00:00:00 GMT"
AZURE_KEY = base64.b64encode(b"the key of the mock").decode()
_XML_NAMESPACE = "http://s3.amazonaws.com/doc/2006-03-01/"
_generations = itertools.count(1)


@dataclass
class Blob:
    data: bytes
    encoding: str | None = None
    is_folder: bool = False
    generation: int = field(default_factory=lambda: next(_generations))


def _ranged(request, data, headers):
    wanted = request.headers.get("x-ms-range") or request.headers.get("range")
    if not wanted:
        return Response(200, headers, data)
    first, last = wanted.removeprefix("bytes=").split("-")
    start, end = int(first), min(int(last or len(data)) + 1, len(data))
    if start >= len(data):
        return Response(416, {"Content-Range": f"bytes */{len(data)}"})
    told = {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}
    return Response(206, headers | told, data[start:end])


def _listing(blobs, query):
    """The names of the blobs, and the common prefixes."""
    prefix, names, prefixes = query.get("prefix", ""), [], set()
    for name in sorted(name for name in list(blobs) if name.startswith(prefix)):
        first, slash, _ = name[len(prefix) :].partition("/")
        if query.get("delimiter") and (slash or blobs[name].is_folder):
            prefixes.add(f"{prefix}{first}/")
        else:
            names.append(name)
    return names, sorted(prefixes)


class Google:
    """The bucket "box", by the JSON API and by the XML API, whose ETags differ."""

    def __init__(self):
        self.blobs, self._parts = {}, {}

    def __call__(self, request):
        url = urlsplit(request.target)
        path, query = unquote(url.path), dict(parse_qsl(url.query, True))
        if path == "/storage/v1/b/box/o":
            names, prefixes = _listing(self.blobs, query)
            return self._json({"items": list(map(self._describe, names)), "prefixes": prefixes})
        if path == "/upload/storage/v1/b/box/o":
            if query.get("ifGenerationMatch") == "0" and query["name"] in self.blobs:
                return self._error(412)
            self.blobs[query["name"]] = Blob(request.body)
            return self._json(self._describe(query["name"]))
        match = re.fullmatch("(?s)(?:/download)?(/storage/v1/b/box/o|/box)/(.*)", path)
        if match and ("uploads" in query or "uploadId" in query):
            return self._multipart(request, match[2], query)
        if not match or not (blob := self.blobs.get(name := match[2])):
            return self._error(404)
        etag = f'"{blob.generation:032x}"' if match[1] == "/box" else self._describe(name)["etag"]
        if request.headers.get("if-match", etag) != etag:
            return self._error(412)
        if request.method == "DELETE":
            del self.blobs[name]
            return Response(204)
        if match[1] != "/box" and query.get("alt") != "media":
            return self._json(self._describe(name))
        headers = {"ETag": etag, "x-goog-generation": blob.generation}
        headers["x-goog-stored-content-encoding"] = blob.encoding or "identity"
        if blob.encoding and "gzip" not in request.headers.get("accept-encoding", ""):
            return Response(200, headers, gzip.decompress(blob.data))
        return _ranged(request, blob.data, headers | {"Content-Encoding": blob.encoding})

    def _multipart(self, request, name, query):
        if "uploads" in query:
            self._parts[name], root = {}, "InitiateMultipartUploadResult"
            body = f'<{root} xmlns="{_XML_NAMESPACE}"><UploadId>1</UploadId></{root}>'
            return Response(200, {}, body.encode())
        if request.method == "PUT":
            self._parts[name][query["partNumber"]] = request.body
            return Response(200, {"ETag": '"part"'})
        numbers = re.findall("<PartNumber>(.*?)<", request.body.decode())
        self.blobs[name] = Blob(b"".join(self._parts[name][number] for number in numbers))
        return Response(200, {}, b"<CompleteMultipartUploadResult/>")

    def _describe(self, name):
        blob = self.blobs[name]
        told = {"name": name, "size": str(len(blob.data)), "updated": "2026-01-01T00:00:00Z"}
        told |= {"generation": str(blob.generation), "etag": f"C{blob.generation}EAE="}
        return told | ({"contentEncoding": blob.encoding} if blob.encoding else {})

    def _json(self, value, status=200):
        return Response(status, {"Content-Type": "application/json"}, json.dumps(value).encode())

    def _error(self, status):
        return self._json({"error": {"code": status, "message": "no", "errors": []}}, status)


class Azure:
    """The container "box". A copy stays pending for `pending_looks` HEADs of its target."""

    def __init__(self):
        self.blobs, self.pending_looks = {}, 0
        self._blocks, self._copies = {}, {}

    def __call__(self, request):
        url = urlsplit(request.target)
        _, container, name = (*unquote(url.path).split("/", 2), "")[:3]
        query = dict(parse_qsl(url.query, True))
        if container != "box" or url.query.startswith("?"):
            return self._error(400, "InvalidUri")
        if query.get("comp") == "list":
            return self._list(query)
        if request.method == "PUT":
            return self._put(request, name, query)
        if name in self._copies and request.method == "HEAD":
            self._go_on_copying(name)
        if not (blob := self.blobs.get(name)):
            return self._error(404, "BlobNotFound")
        if request.method == "DELETE":
            if blob.is_folder and any(other.startswith(f"{name}/") for other in list(self.blobs)):
                return self._error(409, "DirectoryIsNotEmpty")
            del self.blobs[name]
            return Response(202)
        headers = self._headers(blob) | {"Content-Encoding": blob.encoding}
        if request.headers.get("if-match", headers["ETag"]) != headers["ETag"]:
            return self._error(412, "ConditionNotMet")
        headers["x-ms-meta-hdi_isfolder"] = "true" if blob.is_folder else None
        headers["x-ms-copy-status"] = "pending" if name in self._copies else None
        return _ranged(request, blob.data, headers | {"x-ms-blob-type": "BlockBlob"})

    def _put(self, request, name, query):
        if query.get("comp") == "block":
            self._blocks[query["blockid"]] = request.body
            return Response(201)
        if request.headers.get("if-none-match") == "*" and name in self.blobs:
            return self._error(409, "BlobAlreadyExists")
        if source := request.headers.get("x-ms-copy-source"):
            self.blobs[name] = Blob(b"")
            self._copies[name] = unquote(urlsplit(source).path).removeprefix("/box/")
            self._go_on_copying(name)
            status = "pending" if name in self._copies else "success"
            return Response(202, self._headers(self.blobs[name]) | {"x-ms-copy-status": status})
        data = request.body
        if query.get("comp") == "blocklist":
            data = b"".join(map(self._blocks.pop, re.findall("<Latest>(.*?)<", data.decode())))
        self.blobs[name] = Blob(data)
        return Response(201, self._headers(self.blobs[name]))

    def _go_on_copying(self, name):
        if self.pending_looks:
            self.pending_looks -= 1
        elif source := self.blobs.get(self._copies.pop(name)):
            self.blobs[name] = Blob(source.data)

    def _list(self, query):
        names, prefixes = _listing(self.blobs, query)
        rows = [f"<BlobPrefix><Name>{escape(name)}</Name></BlobPrefix>" for name in prefixes]
        rows += [
            f"<Blob><Name>{escape(name)}</Name><Properties><Last-Modified>{DATE}</Last-Modified>"
            f"<Etag>0x{self.blobs[name].generation}</Etag><Content-Type>x</Content-Type>"
            f"<Content-Length>{len(self.blobs[name].data)}</Content-Length><Content-MD5/>"
            "<BlobType>BlockBlob</BlobType></Properties></Blob>"
            for name in names
        ]
        body = (
            f"<EnumerationResults><Blobs>{''.join(rows)}</Blobs><NextMarker/></EnumerationResults>"
        )
        return Response(200, {"Content-Type": "application/xml"}, body.encode())

    def _headers(self, blob):
        return {"ETag": f'"0x{blob.generation}"', "Last-Modified": DATE}

    def _error(self, status, code):
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        return Response(status, {"x-ms-error-code": code, "Content-Type": "application/xml"}, body)
