"""Signature Version 4, for requests whose body is not signed.

The Range header is not signed either, so one signature serves all the requests of a transfer.
"""

from __future__ import annotations

import functools
import hashlib
import hmac
import time
from collections.abc import Mapping
from urllib.parse import quote, unquote_to_bytes

from gds_store.services.http.resource import Keys

_ALGORITHM = "AWS4-HMAC-SHA256"


def sign(
    method: str, path: str, query: str, headers: Mapping[str, str], keys: Keys, now: float
) -> dict[str, str]:
    """The headers, with those that sign them. Their names are in lower case, and one is "host"."""
    stamp = _stamp(int(now))
    signed = {
        "x-amz-content-sha256": "UNSIGNED-PAYLOAD",
        **headers,
        "x-amz-date": stamp,
    }
    if keys.token:
        signed[keys.token_header] = keys.token
    names = sorted(signed)
    listed = ";".join(names)
    request = [
        method,
        path or "/",
        _canonical_query(query) if query else "",
        *[f"{name}:{' '.join(signed[name].split())}" for name in names],
        "",
        listed,
        signed["x-amz-content-sha256"],
    ]
    scope = f"{stamp[:8]}/{keys.region}/{keys.service}/aws4_request"
    digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
    text = f"{_ALGORITHM}\n{stamp}\n{scope}\n{digest}"
    signer = _signer(keys.secret_key, scope).copy()
    signer.update(text.encode())
    signed["authorization"] = (
        f"{_ALGORITHM} Credential={keys.access_key}/{scope}, "
        f"SignedHeaders={listed}, Signature={signer.hexdigest()}"
    )
    return signed


def _canonical_query(query: str) -> str:
    def encode(text: str) -> str:
        return quote(unquote_to_bytes(text), safe="")

    pairs = (pair.partition("=") for pair in query.split("&"))
    encoded = sorted((encode(name), encode(value)) for name, _, value in pairs)
    return "&".join(f"{name}={value}" for name, value in encoded)


@functools.lru_cache(maxsize=16)
def _signer(secret_key: str, scope: str) -> hmac.HMAC:
    """To copy one takes less time than to key a new one."""
    key = f"AWS4{secret_key}".encode()
    for word in scope.split("/"):
        key = hmac.digest(key, word.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")


@functools.lru_cache(maxsize=1)
def _stamp(second: int) -> str:
    return time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))
