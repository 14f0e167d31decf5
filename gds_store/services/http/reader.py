"""Reads one version of the object behind a URL."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from typing import TypeAlias
from urllib.parse import urljoin, urlsplit

from gds_store.errors import Changed, NotFound, StorageFailure, StoreError, Unsupported
from gds_store.services.contract import Reader
from gds_store.services.hooks import by_requests
from gds_store.services.http import curl
from gds_store.services.http.responses import STEP_BYTES, Body, Contradiction, Version, headers_of
from gds_store.services.identities import strong
from gds_store.transfer.plans import Plans, Remote, Request

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_COMPRESSIONS = ("gzip", "x-gzip", "deflate", "br", "zstd")
_COMPRESSED_SUFFIXES = ("gz", ".gzip", ".br", ".zst", ".zstd")

_Target: TypeAlias = tuple[str, Mapping[str, str]]


class Link:
    """A URL. It remembers where its redirects led, for as long as that place answers."""

    def __init__(self, url: str, headers: Mapping[str, str], timeout_seconds: float | None) -> None:
        self.host, self.path = urlsplit(url)[1:3]
        self._start: _Target = url, {"Accept-Encoding": "identity", **headers}
        self._timeout_seconds = timeout_seconds
        self._last: _Target = self._start

    def get(self, offset: int = 0, nbytes: int | None = None) -> Body:
        wanted = {} if nbytes is None else {"Range": f"bytes={offset}-{offset + nbytes - 1}"}
        if (last := self._last)[0] != self._start[0]:
            try:
                return self._follow(*last, wanted)
            except StoreError as error:  # A signed place expires.
                if isinstance(error, ConnectionError | Contradiction):
                    raise
        return self._follow(*self._start, wanted)

    def _follow(self, url: str, headers: Mapping[str, str], wanted: dict[str, str]) -> Body:
        for _ in range(_MOST_REDIRECTS + 1):
            response = curl.get(url, {**headers, **wanted}, self._timeout_seconds)
            told = headers_of(response)
            if response.status not in _REDIRECTS or "location" not in told:
                body, self._last = Body(response, told), (url, headers)
                return body
            response.close()
            location = told["location"].encode("latin-1").decode(errors="surrogateescape")
            try:
                origin, url = urlsplit(url)[:2], urljoin(url, location)
            except ValueError:
                raise StorageFailure(f"{self.host} redirects to an invalid URL") from None
            if urlsplit(url)[:2] != origin:  # Credentials are for one server.
                headers = {"Accept-Encoding": "identity"}
        raise StorageFailure(f"{self.host} redirects too often")


def open_link(link: Link) -> HttpReader | Downloaded:
    """A presigned URL refuses HEAD, so this asks for the first byte."""
    with curl.translating(link.host):
        with link.get(0, 1) as probe:
            _refuse_compressed(link, (probe.version.encoding or "").lower())
            if probe.version.size is None and not probe.ranged:
                return Downloaded(probe)
            if probe.end == 1 and not probe.position:
                probe.fill(memoryview(bytearray(1)))  # so that the connection can be used again
        # A size of one byte may be the object's, or just that of what was asked for.
        if (probe.version.size or 0) > 1 and probe.end:
            return HttpReader(link, probe.version, probe.ranged)
        with link.get() as whole:
            if whole.end is None:
                return Downloaded(whole)
            if whole.position or whole.end != whole.version.size:
                raise Contradiction("the server sent a part, when it was asked for the whole")
            return HttpReader(link, whole.version, probe.ranged and bool(probe.end))


def _refuse_compressed(link: Link, encoding: str) -> None:
    if encoding in _COMPRESSIONS and not link.path.lower().endswith(_COMPRESSED_SUFFIXES):
        raise Unsupported(
            f"{link.host} sends Content-Encoding: {encoding}, so its bytes are not the file's",
            fix="Have the server send the file as it is, or download it with curl --compressed.",
        )


class HttpReader(Reader):
    """Every response must be of the version that the first one was."""

    def __init__(self, link: Link, version: Version, ranged: bool) -> None:
        self.seen = version
        self.size = version.metadata().size
        self._link = link
        self._ranged = ranged
        # From a server that ignores ranges, the rest of a body is what the next read wants.
        self._unfinished: dict[int, Body] = {}  # by process

    def version_tag(self) -> str | None:
        return strong(self.seen.etag)

    def locate(self, request: Request) -> Plans:
        if self._ranged:
            yield from super().locate(request)
        else:
            how = "one stream, as the server ignores ranges"
            yield by_requests(Remote(self.read), request, how)._replace(workers=1)

    def read(self, offset: int, out: memoryview) -> None:
        with curl.translating(self._link.host):
            while out:
                body = self._body_at(offset, len(out))
                try:
                    self.seen.require_same(body.version)
                    end = self.size if body.end is None else body.end
                    if not body.position <= offset < end <= self.size:
                        raise Contradiction("the server sent another range than the one asked for")
                    body.skip_to(offset)
                    body.fill(out[: end - offset])
                except BaseException:
                    body.close()
                    raise
                offset, out = body.position, out[body.position - offset :]
                if offset == end or self._unfinished.setdefault(os.getpid(), body) is not body:
                    body.close()

    def close(self) -> None:
        if body := self._unfinished.pop(os.getpid(), None):
            body.close()

    def _body_at(self, offset: int, nbytes: int) -> Body:
        if body := self._unfinished.pop(os.getpid(), None):
            if not self._ranged and body.position <= offset:
                return body
            body.close()
        with suppress(NotFound):
            return self._link.get(offset, nbytes) if self._ranged else self._link.get()
        raise Changed("the object was deleted while it was read")


class Downloaded(Reader):
    """An object whose size shows only at its end. It waits in a temporary file."""

    def __init__(self, body: Body) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        step = memoryview(bytearray(STEP_BYTES))
        try:
            while count := body.read(step):
                self._file.write(step[:count])
            self._file.flush()
        except BaseException:
            self.close()
            raise
        self.size = body.position
        self.seen = body.version._replace(size=self.size)

    def version_tag(self) -> str | None:
        return strong(self.seen.etag)

    def locate(self, request: Request) -> Plans:
        how = "downloaded whole, as the server tells no size"
        yield by_requests(Remote(self.read), request, how)

    def read(self, offset: int, out: memoryview) -> None:
        if os.preadv(self._file.fileno(), [out], offset) < len(out):
            raise StorageFailure("the temporary copy of the object cannot be read")

    def close(self) -> None:
        self._file.close()
