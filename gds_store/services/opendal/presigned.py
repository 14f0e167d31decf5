"""Large reads from S3 by a URL that OpenDAL signs, and our HTTP client fetches.

OpenDAL hands over each range as new `bytes`, which costs two copies. The HTTP client receives
straight into the caller's memory.
"""

from __future__ import annotations

import asyncio
from typing import Any

import opendal

from gds_store.services import http
from gds_store.services.contract import Metadata, Reader
from gds_store.services.opendal.asynchronous import wait

_VALID_SECONDS = 3600


def reader(
    operator: opendal.Operator, key: str, metadata: Metadata, timeout_seconds: float | None
) -> Reader:
    async def sign() -> Any:
        signing = operator.to_async_operator().presign_read(key, _VALID_SECONDS)
        return await asyncio.wait_for(signing, timeout_seconds)

    request = wait(sign)
    return http.HttpService.known_reader(request.url, request.headers, metadata, timeout_seconds)
