"""A loopback HTTP server that serves files or stands before another, and misbehaves on cue."""

import hashlib
import http.client
import re
import ssl
import threading
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def range(self):
        match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", ""))
        return match and (int(match[1]), int(match[2]) + 1)


@dataclass
class Response:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    cut_at: int | None = None  # The connection is closed after so many bytes of the body.
    early: bytes = b""  # It is sent ahead of the status.


def chunked(response):
    body = response.body and b"%x\r\n%s\r\n" % (len(response.body), response.body)
    headers = response.headers | {"Content-Length": None, "Transfer-Encoding": "chunked"}
    return replace(response, headers=headers, body=body + b"0\r\n\r\n")


def files(root):
    """Serves a folder, with ranges and ETags."""
    cache = {}

    def answer(request):
        path = root / unquote(request.target.partition("?")[0]).lstrip("/")
        if not path.is_file():
            return Response(404)
        data = path.read_bytes() if path.stat().st_size < 1 << 20 else None
        if data is None:
            stamp = path, path.stat().st_mtime_ns
            data = cache.get(stamp) or cache.setdefault(stamp, path.read_bytes())
        etag = hashlib.md5(data[:4096] + data[-4096:]).hexdigest()
        headers = {"ETag": f'"{etag}"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        if not request.range:
            return Response(200, headers, data)
        start, end = request.range[0], min(request.range[1], len(data))
        if start >= len(data):
            return Response(416, {"Content-Range": f"bytes */{len(data)}"})
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        return Response(206, headers, data[start:end])

    return answer


def forward(endpoint):
    """Passes requests on as they are, Host included, so that their signatures hold."""

    def answer(request):
        with closing(http.client.HTTPConnection(endpoint.removeprefix("http://"))) as connection:
            connection.request(
                request.method, request.target, request.body or None, request.headers
            )
            response = connection.getresponse()
            headers = {k: v for k, v in response.getheaders() if k.lower() not in _HOP_BY_HOP}
            if length := headers.pop("content-length", None):  # as Garage spells it
                headers["Content-Length"] = length
            return Response(response.status, headers, response.read())

    return answer


_HOP_BY_HOP = ("connection", "transfer-encoding")


class Server(ThreadingHTTPServer):
    """`fault(request, answer)` may be set. It returns a response, or None to hang up."""

    request_queue_size = 256

    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls.certificate, tls.key)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.answer, self.requests = answer, []
        self.fault = lambda request, answer: answer(request)
        self.ended = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.ended.set()
        self.shutdown()
        self.server_close()

    def stall(self, request, answer):
        self.ended.wait(60)

    def fail_second_part(self, fault):
        """An upload's second part gets this status or a "stall". Gives the error to expect."""

        def fail(request, answer):
            if "partNumber=2" not in request.target:
                return answer(request)
            return self.stall(request, answer) if fault == "stall" else Response(int(fault))

        self.fault = fail
        return {"403": PermissionError, "stall": TimeoutError}.get(fault, ConnectionError)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 5

    def handle(self):
        with suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def serve(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        request = Request(self.command, self.path, headers, body)
        self.server.requests.append(request)
        response = self.server.fault(request, self.server.answer)
        request.body = b""
        self.close_connection = response is None or response.cut_at is not None
        if response is not None:
            self.wfile.write(response.early)
            self.send_response_only(response.status)
            for name, value in ({"Content-Length": len(response.body)} | response.headers).items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else response.body[: response.cut_at])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def log_message(self, *arguments):
        pass
