"""As much of S3 as it takes to stage what no real server here will do on cue."""

import base64
import hashlib
import re
from dataclasses import replace
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import google_crc32c

import gds_store as gs
from tests import servers
from tests.servers import Response

LOGIN = {"access_key_id": "KEY", "secret_access_key": "dummy-secret"}


def xml(tag, **fields):
    return f"<{tag}>{''.join(f'<{n}>{v}</{n}>' for n, v in fields.items())}</{tag}>"


def error(status, code, headers=None, **fields):
    return Response(
        status, headers or {}, xml("Error", Code=code, Message="No.", **fields).encode()
    )


def query(request):
    return dict(parse_qsl(urlsplit(request.target).query, keep_blank_values=True))


def scope(request):
    """The access key, the region and the service of its signature."""
    found = re.search(r"Credential=([^/]*)/\d+/([^/]*)/([^/]*)/", request.headers["authorization"])
    return found.groups()


def kind(request):
    """Such as "GET", "list", "begin" or "part"."""
    names, method = query(request), request.method
    if "uploadId" in names:
        return {"PUT": "part", "POST": "complete", "DELETE": "abort"}[method]
    kinds = {"list-type": "list", "uploads": "begin", "delete": "delete", "session": "session"}
    return next((kinds[name] for name in names if name in kinds), method)


class MockS3(servers.Server):
    """One bucket, of any name, in path style. It checks checksums, and no signatures."""

    def __init__(self, tls=None):
        super().__init__(lambda request: getattr(self, f"_{kind(request).lower()}")(request), tls)
        self.objects, self.metadata, self.uploads = {}, {}, {}

    def store(self, url="s3://bucket", attempts=None, **options):
        options = LOGIN | {"endpoint": self.url} | options
        layers = [gs.layers.Retry(attempts=attempts)] if attempts else []
        return gs.Store(url, options=options, device="cpu", layers=layers)

    def kinds(self):
        return [kind(request) for request in self.requests]

    def fail(self, what, fault, times=1):
        """`fault(request, answer)` takes the first requests of one kind."""
        left = [fault] * times

        def choose(request, answer):
            due = kind(request) == what and left and left.pop()
            return due(request, answer) if due else answer(request)

        self.fault = choose

    def _key(self, request):
        return unquote(urlsplit(request.target).path).split("/", 2)[-1]

    def _get(self, request):
        if (data := self.objects.get(key := self._key(request))) is None:
            return error(404, "NoSuchKey")
        headers = {"ETag": _etag(data)} | self.metadata.get(key, {})
        if not request.range:
            return Response(200, headers, data)
        first, end = request.range[0], min(request.range[1], len(data))
        if first >= end:
            return error(416, "InvalidRange", {"Content-Range": f"bytes */{len(data)}"})
        headers["Content-Range"] = f"bytes {first}-{end - 1}/{len(data)}"
        return Response(206, headers, data[first:end])

    _head = _get

    def _list(self, request):
        prefix, rows = query(request).get("prefix", ""), {}
        for key in sorted(key for key in self.objects if key.startswith(prefix)):
            head, slash, _ = key[len(prefix) :].partition("/")
            if slash and "delimiter" in query(request):
                rows[head] = xml("CommonPrefixes", Prefix=escape(f"{prefix}{head}/"))
            else:
                rows[key] = xml("Contents", Key=escape(key), Size=len(self.objects[key]))
        body = f"<ListBucketResult><Name>b</Name>{''.join(rows.values())}</ListBucketResult>"
        return Response(200, {}, body.encode())

    def _publish(self, request, data, headers):
        key = self._key(request)
        if "if-none-match" in request.headers and key in self.objects:
            return error(412, "PreconditionFailed")
        self.objects[key] = data
        self.metadata[key] = {n: v for n, v in headers.items() if n.startswith("x-amz-meta-")}
        return Response(200, {"ETag": _etag(data)})

    def _put(self, request):
        return _bad_digest(request) or self._publish(request, request.body, request.headers)

    def _begin(self, request):
        self.uploads[upload := f"id+/={len(self.requests)}"] = request.headers, {}
        return Response(200, {}, xml("InitiateMultipartUploadResult", UploadId=upload).encode())

    def _part(self, request):
        if not (upload := self.uploads.get(query(request)["uploadId"])):
            return error(404, "NoSuchUpload")
        upload[1][int(query(request)["partNumber"])] = request.body
        return _bad_digest(request) or Response(200, {"ETag": '"part"'})

    def _complete(self, request):
        if not (upload := self.uploads.get(query(request)["uploadId"])):
            return error(404, "NoSuchUpload")
        headers, parts = upload
        numbers = re.findall(rb"<PartNumber>(\d+)", request.body)
        answer = self._publish(request, b"".join(parts[int(n)] for n in numbers), headers)
        if answer.status != 200:
            return answer
        self._abort(request)
        return replace(answer, body=xml("CompleteMultipartUploadResult", ETag="1").encode())

    def _abort(self, request):
        found = self.uploads.pop(query(request)["uploadId"], None)
        return Response(204) if found else error(404, "NoSuchUpload")

    def _delete(self, request):
        if request.method == "DELETE":
            self.objects.pop(self._key(request), None)
            return Response(204)
        for key in re.findall(r"<Key>(.*?)</Key>", request.body.decode()):
            self.objects.pop(key, None)
        return Response(200, {}, b"<DeleteResult/>")

    def _session(self, request):
        keys = {"AccessKeyId": "SESSION", "SecretAccessKey": "s", "SessionToken": "session-token"}
        found = xml("Credentials", **keys, Expiration="2099-01-01T00:00:00Z")
        return Response(200, {}, f"<CreateSessionResult>{found}</CreateSessionResult>".encode())


def _etag(data):
    return f'"{hashlib.md5(data[:4096] + data[-4096:]).hexdigest()}"'


def _bad_digest(request):
    found = base64.b64encode(google_crc32c.value(request.body).to_bytes(4)).decode()
    if request.headers.get("x-amz-checksum-crc32c", found) != found:
        return error(400, "BadDigest")
    return None
