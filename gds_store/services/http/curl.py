"""Requests by the core's libcurl, with the proxies and certificates that Python would use."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

from gds_store import core
from gds_store.errors import StorageFailure, TimedOut, Unreachable

_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_VARIABLES = (*_PROXIES, *map(str.upper, _PROXIES), "SSL_CERT_FILE", "SSL_CERT_DIR")

# CURLcode
_BAD_URL = (1, 3)
_NO_CONNECTION = (5, 6, 7, 97)
_TIMED_OUT = 28
_BROKEN = (8, 18, 35, 52, 55, 56)
_UNTRUSTED = (60, 77)


def get(url: str, headers: Mapping[str, str], timeout_seconds: float | None) -> core.Response:
    """One request. It follows no redirect, and never retries."""
    scheme, host, *_ = urlsplit(url)
    return core.Response(
        quote(url, safe="%/:?#[]@!$&'()*+,;=", errors="surrogateescape"),
        [f"{name}: {value}" for name, value in {"User-Agent": "gds-store", **headers}.items()],
        timeout_seconds or 0,
        _library(),
        f"{scheme}://{host}",
        *_environment(scheme, host, *map(os.environ.get, _VARIABLES)),
    )


@contextmanager
def translating(host: str) -> Iterator[None]:
    try:
        yield
    except core.CurlError as error:
        raise _translate(host, *error.args) from None


def _translate(host: str, code: int, words: str) -> StorageFailure:
    if code in _NO_CONNECTION:
        return Unreachable(f"cannot connect to {host} ({words})")
    if code == _TIMED_OUT:
        return TimedOut(f"{host} did not answer in time")
    if code in _BROKEN:
        return Unreachable(f"the connection to {host} broke ({words})")
    if code in _UNTRUSTED:
        fix = "SSL_CERT_FILE names the file of the authorities to trust."
        return StorageFailure(f"the certificate of {host} is not trusted ({words})", fix=fix)
    if code in _BAD_URL:
        return StorageFailure(f"{host} is, or redirects to, an invalid URL")
    return StorageFailure(f"the request to {host} failed ({words})")


@functools.cache
def _library() -> str:
    """pycurl's wheel holds a current libcurl. Built from source, it needs the system's."""
    files = importlib.metadata.files("pycurl") or ()
    return next((str(f.locate()) for f in files if f.name.startswith("libcurl")), "libcurl.so.4")


@functools.lru_cache(maxsize=16)
def _environment(scheme: str, host: str, *variables: str | None) -> tuple[str, str, str, str]:
    proxies, trusted = getproxies(), ssl.get_default_verify_paths()
    # Python matches ports in no_proxy, and libcurl networks.
    proxy = "" if proxy_bypass(host) else proxies.get(scheme) or proxies.get("all", "")
    return proxy, proxies.get("no", ""), trusted.cafile or "", trusted.capath or ""
