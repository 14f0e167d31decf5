"""Targets as the core's libcurl takes them, with the proxies and authorities that Python uses."""

from __future__ import annotations

import functools
import importlib.metadata
import ipaddress
import os
import re
import socket
import ssl
import time
from contextlib import suppress
from typing import TypeAlias
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

from gds_store import core
from gds_store.errors import StorageFailure, TimedOut, Unreachable
from gds_store.runtime.threads import run_in_thread
from gds_store.services.http import sigv4
from gds_store.services.http.resource import Target

Environment: TypeAlias = bytes

# The scheme, host, path and query. `urlsplit` would take a tenth of a small object's time.
_URL = re.compile(r"(https?)://([^/?#]*)([^?#]*)\??([^#]*)", re.IGNORECASE)
_INVALID_URL = "the server is, or redirects to, an invalid URL"
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_VARIABLES = (*_PROXIES, *map(str.upper, _PROXIES), "SSL_CERT_FILE", "SSL_CERT_DIR")
_DEFAULT_HEADERS = {"user-agent": "gds-store", "accept-encoding": "identity"}
# A signature holds for 5 minutes at the least, and a request that waits its turn needs a moment.
_SIGNED_SECONDS, _LEAST_GOOD_SECONDS = 60.0, 1.0
_ADDRESSES_SECONDS = 30

# CURLcode
_BAD_URL = (1, 3)
_NO_CONNECTION = (5, 6, 7, 97)
_TIMED_OUT = 28
_NO_HANDSHAKE = 35
_BROKEN = (8, 18, _NO_HANDSHAKE, 52, 55, 56)
_UNTRUSTED = (60, 77)


def environment() -> Environment:
    """What decides about proxies and authorities now."""
    return core.environment_values(_VARIABLES)


def prepare(
    target: Target, method: str, number: int, variables: Environment, spreads: bool
) -> core.Target:
    """If it `spreads`, new connections take the addresses of the server's name in turn."""
    url = quote(target.url, safe="%/:?#[]@!$&'()*+,;=", errors="surrogateescape")
    if not (parts := _URL.match(url)):
        raise StorageFailure(_INVALID_URL)
    scheme, host = parts[1].lower(), parts[2]
    headers = {name.lower(): value for name, value in target.headers.items()}
    seconds = max(target.good_for_seconds, _LEAST_GOOD_SECONDS)
    if target.keys:
        headers.setdefault("host", host.removesuffix(_DEFAULT_PORTS[scheme]))
        headers = sigv4.sign(method, parts[3], parts[4], headers, target.keys, time.time())
        seconds = min(seconds, _SIGNED_SECONDS)
    # libcurl drops a header that ends at its colon.
    lines = [f"{n}: {v}" if v else f"{n};" for n, v in (_DEFAULT_HEADERS | headers).items()]
    if not "".join(lines).isprintable():
        raise ValueError("a header holds characters that no HTTP header can")
    period = int(time.monotonic() // _ADDRESSES_SECONDS) if spreads else None
    network = _network(scheme, host, target.authorities, target.proxy, period, variables)
    return core.Target(network, url, lines, seconds, number)


def translate(target: Target, code: int, words: str, *, was_up: bool = False) -> StorageFailure:
    """The error for one of libcurl's."""
    host = urlsplit(target.url).netloc.rpartition("@")[2]
    if code in _NO_CONNECTION:
        fault = Unreachable(f"cannot connect to {host} ({words})")
        fault.overloaded = was_up  # The longer pauses outlast a restart.
        return fault
    if code == _TIMED_OUT:
        return TimedOut(f"{host} did not answer in time")
    if code in _BROKEN:
        fix = "If the server has no TLS, write http://." if code == _NO_HANDSHAKE else None
        return Unreachable(f"the connection to {host} broke ({words})", fix=fix)
    if code in _UNTRUSTED:
        fix = "SSL_CERT_FILE names the file of the authorities to trust."
        if isinstance(target.authorities, str):
            fix = f"The authorities to trust were read from {target.authorities!r}."
        return StorageFailure(f"the certificate of {host} is not trusted ({words})", fix=fix)
    if code in _BAD_URL:
        return StorageFailure(_INVALID_URL)
    return StorageFailure(f"the request to {host} failed ({words})")


@functools.cache
def library() -> str:
    """pycurl's wheel holds a current libcurl. Built from source, it needs the system's."""
    files = importlib.metadata.files("pycurl") or ()
    return next((str(f.locate()) for f in files if f.name.startswith("libcurl")), "libcurl.so.4")


@functools.lru_cache(maxsize=64)
def _network(
    scheme: str,
    host: str,
    authorities: str | bool,
    proxy: str | None,
    period: int | None,
    variables: Environment,
) -> core.Network:
    """The cache holds it while the `variables` and the `period` stay the same."""
    no_proxy = ""
    if proxy is None:
        proxies = getproxies()
        # Python matches ports in no_proxy, and libcurl networks.
        proxy = "" if proxy_bypass(host) else proxies.get(scheme) or proxies.get("all", "")
        no_proxy = proxies.get("no", "")
    if not isinstance(authorities, str):
        trusted = ssl.get_default_verify_paths()
        file, folder = trusted.cafile or "", trusted.capath or ""
    elif os.path.isdir(authorities):
        file, folder = "", authorities
    else:
        file, folder = authorities, ""
    server = f"{scheme}://{host}"
    addresses = [] if proxy or period is None else _rotations(server)
    return core.Network(server, proxy, no_proxy, file, folder, authorities is not False, addresses)


def _rotations(server: str) -> list[str]:
    """For each address of the name, an entry that has it first and the others to fall back on."""
    try:
        parts = urlsplit(server)
        name, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
        if _needs_no_lookup(name):
            return []
        found = run_in_thread(lambda: socket.getaddrinfo(name, port, type=socket.SOCK_STREAM))
    except (OSError, ValueError):  # libcurl will meet it too, and say what it is.
        return []
    addresses = [f"[{a}]" if ":" in a else a for a in dict.fromkeys(str(f[4][0]) for f in found)]
    turns = (addresses[first:] + addresses[:first] for first in range(len(addresses)))
    return [f"+{name}:{port}:{','.join(turn)}" for turn in turns]


def _needs_no_lookup(name: str) -> bool:
    with suppress(ValueError):
        ipaddress.ip_address(name)
        return True
    return name.rpartition(".")[2] == "localhost"
