"""The other clients of a bucket, each with the settings that suit a fast link."""

from __future__ import annotations

import asyncio
import importlib
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import obstore
from obstore.store import S3Store

from bench.bucket import Bucket
from bench.harness import MIB

T = TypeVar("T")

IN_FLIGHT = 128
PART_BYTES = 8 * MIB


class Obstore:
    def __init__(self, bucket: Bucket) -> None:
        config: Any = bucket.options
        self.store = S3Store(bucket.name, config=config, client_options={"allow_http": True})

    def parts(self, key: str, size: int, then: Callable[[Any], Any] = lambda p: p) -> list[Any]:
        """It is told the size, and leaves its result in parts, each of which goes to `then`."""

        async def get(start: int) -> Any:
            end = min(start + PART_BYTES, size)
            return then(await obstore.get_range_async(self.store, key, start=start, end=end))

        return _gather(get, range(0, size, PART_BYTES), IN_FLIGHT)

    def objects(self, keys: Iterable[str], in_flight: int = IN_FLIGHT) -> list[Any]:
        async def get(key: str) -> Any:
            return await (await obstore.get_async(self.store, key)).bytes_async()

        return _gather(get, keys, in_flight)


def _gather(get: Callable[[T], Awaitable[Any]], items: Iterable[T], in_flight: int) -> list[Any]:
    async def get_all() -> None:
        places = asyncio.Semaphore(in_flight)

        async def get_one(item: T) -> Any:
            async with places:
                return await get(item)

        results.extend(await asyncio.gather(*map(get_one, items)))

    # `asyncio.run` would take the `repr` of a result, which costs more than the download.
    results: list[Any] = []
    asyncio.run(get_all())
    return results


class Crt:
    """AWS's own client, aiming at 100 Gb/s."""

    def __init__(self, bucket: Bucket) -> None:
        self._s3, self._http, auth = (
            importlib.import_module(f"awscrt.{name}") for name in ("s3", "http", "auth")
        )
        self._bucket = bucket
        region, key, secret = (
            bucket.options[name] for name in ("region", "access_key_id", "secret_access_key")
        )
        keys = auth.AwsCredentialsProvider.new_static(key, secret)
        self._client = self._s3.S3Client(
            region=region,
            tls_mode=self._s3.S3RequestTlsMode.DISABLED,
            signing_config=self._s3.create_default_s3_signing_config(
                region=region, credential_provider=keys
            ),
            throughput_target_gbps=100,
        )

    def upload(self, path: Path, key: str) -> None:
        """From a file in the page cache, as a Python stream would have it wait for the GIL."""
        host = self._bucket.endpoint.removeprefix("http://")
        headers = [("Host", host), ("Content-Length", str(path.stat().st_size))]
        request = self._http.HttpRequest(
            "PUT", f"/{self._bucket.name}/{key}", self._http.HttpHeaders(headers)
        )
        checksum = self._s3.S3ChecksumConfig(
            self._s3.S3ChecksumAlgorithm.CRC32C, self._s3.S3ChecksumLocation.TRAILER
        )
        self._client.make_request(
            type=self._s3.S3RequestType.PUT_OBJECT,
            request=request,
            send_filepath=str(path),
            checksum_config=checksum,
        ).finished_future.result()


def runai(url: str) -> dict[str, Any]:
    """The tensors of a folder. It finds the bucket by AWS's variables."""
    module = importlib.import_module("runai_model_streamer")
    with module.SafetensorsStreamer() as streamer:
        streamer.stream_files(module.list_safetensors(url), owned=True)
        return dict(streamer.get_tensors())
