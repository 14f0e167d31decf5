"""The object behind a plain URL, which may redirect."""

from __future__ import annotations

from collections.abc import Mapping
from urllib.parse import urljoin, urlsplit

from gds_store.errors import StorageFailure, Unsupported
from gds_store.services.http.resource import Limits, Resource, Response, Target
from gds_store.services.http.responses import refusal

_REDIRECTS = (301, 302, 303, 307, 308)
_COMPRESSIONS = ("gzip", "x-gzip", "deflate", "br", "zstd")
_COMPRESSED_SUFFIXES = ("gz", ".gzip", ".br", ".zst", ".zstd")


class Link(Resource):
    """A plain URL. It remembers where its redirects led, for as long as that place answers."""

    def __init__(self, url: str, headers: Mapping[str, str], limits: Limits) -> None:
        self.limits = limits
        self._start = self._last = Target(url, headers)

    def target(self) -> Target:
        return self._last

    def refused(self, response: Response) -> None:
        if response.status in _REDIRECTS and "location" in response.headers:
            self._last = redirected(response)
            return
        error = refusal(response.status, response.headers)
        if response.target is self._start or response.turn or isinstance(error, ConnectionError):
            raise error
        if response.target is self._last:  # A signed place expires.
            self._last = self._start

    def accept(self, response: Response) -> None:
        encoding = response.headers.get("content-encoding", "").lower()
        if encoding in _COMPRESSIONS:
            host, path = urlsplit(self._start.url)[1:3]
            if not path.lower().endswith(_COMPRESSED_SUFFIXES):
                raise Unsupported(
                    f"{host} sends Content-Encoding: {encoding}, so its bytes are not the file's",
                    fix="Have the server send the file as it is, or download it with curl "
                    "--compressed.",
                )


def redirected(response: Response) -> Target:
    """Where a redirect leads. Headers may hold credentials, so they are for one server."""
    origin = response.target
    location = response.headers["location"].encode("latin-1").decode(errors="surrogateescape")
    try:
        url = urljoin(origin.url, location)
        stays = urlsplit(url)[:2] == urlsplit(origin.url)[:2]
    except ValueError:
        raise StorageFailure("the server redirects to an invalid URL") from None
    return origin._replace(url=url) if stays else origin._replace(url=url, headers={}, keys=None)
