"""An s3fs filesystem whose objects our own S3 service reads and writes."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from gds_store.errors import NotFound, StoreError
from gds_store.memory.host import Bytes
from gds_store.runtime.threads import run_in_thread
from gds_store.services.contract import Reader, Service, Writer
from gds_store.services.fsspec.service import FsspecService
from gds_store.services.s3 import options, settings
from gds_store.services.s3.failures import NoSuchBucket
from gds_store.services.s3.service import S3Service
from gds_store.transfer.plans import Batch, Plan, Tuning

# The options of s3fs, and then those of its `client_kwargs`, by our names.
_NAMES = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "token": "session_token",
    "endpoint_url": "endpoint",
    "profile": "profile",
    "anon": "skip_signature",
    "requester_pays": "enable_request_payer",
}
_CLIENT_NAMES = {
    "aws_access_key_id": "access_key_id",
    "aws_secret_access_key": "secret_access_key",
    "aws_session_token": "session_token",
    "endpoint_url": "endpoint",
    "region_name": "region",
}
# They bear on neither which bytes are read nor how an object is stored.
_IDLE = {
    *("default_block_size", "default_cache_type", "default_fill_cache", "max_concurrency"),
    *("use_listings_cache", "listings_expiry_time", "max_paths", "skip_instance_cache"),
    *("client_kwargs", "cache_regions"),
}


def our_options(filesystem: Any) -> dict[str, str] | None:
    """Those that lead to the same objects as the same user. None if it has any that we lack."""
    given: Mapping[str, Any] = filesystem.storage_options
    client = given.get("client_kwargs") or {}
    others = {name for name, value in given.items() if value not in (None, {})} - _IDLE
    if filesystem.storage_args or others - _NAMES.keys() or client.keys() - _CLIENT_NAMES.keys():
        return None
    pairs = [(ours, client.get(theirs)) for theirs, ours in _CLIENT_NAMES.items()]
    pairs += [(ours, given.get(theirs)) for theirs, ours in _NAMES.items()]
    found = {name: "true" if value is True else str(value) for name, value in pairs if value}
    return found if ("access_key_id" in found) == ("secret_access_key" in found) else None


class S3fsService(FsspecService):
    """An s3fs service. The names stay with s3fs, and so do appends, versions and access points."""

    def __init__(self, filesystem: Any, root: str = "") -> None:
        super().__init__(filesystem, root)
        self._options = our_options(filesystem) or {}
        self._buckets: dict[str, S3Service | None] = {}

    def _ours(self, key: str) -> tuple[Service, str] | None:
        """Our service for the key's bucket, and the key in that."""
        bucket, _, inner = (path := self._path(key)).partition("/")
        if not (bucket and inner) or ":" in bucket or "?versionId=" in path:
            return None
        if bucket not in self._buckets:
            self._buckets[bucket] = self._twin(bucket)
        if not (service := self._buckets[bucket]):
            return None
        if self.content_type:
            service = copy.copy(service)
            service.content_type = self.content_type
        attempts, timeout_seconds = self.limits
        return service.limited(attempts, timeout_seconds or 0), inner

    def _twin(self, bucket: str) -> S3Service | None:
        """Our service, if it has the server, the region and the keys of s3fs's own client.

        Each reads the environment when it is first used, and that may have changed in between.
        """
        if self._filesystem.session is None and not _loop(self._filesystem):
            return self._service(bucket, self._options)  # This s3fs will never reach a server.
        with self.calling() as fs:
            client = fs.s3.meta
            has_keys = self._options.keys() & {"access_key_id", "skip_signature"}
            keys = None if has_keys else _found_keys(fs)
        region = "us-east-1" if client.region_name in (None, "aws-global") else client.region_name
        with suppress(StoreError, ValueError):  # s3fs may do without what we fail to find.
            given = self._options | {"region": region}
            endpoint = settings.resolve(f"s3://{bucket}", given).endpoint
            at_aws = "https://s3.amazonaws.com", f"https://s3.{region}.amazonaws.com"
            if client.endpoint_url.rstrip("/") in ((endpoint,) if endpoint else at_aws):
                service = self._service(bucket, given)
                if service and (has_keys or service.keys() == keys):
                    return service
        return None

    def _service(self, bucket: str, given: Mapping[str, str]) -> S3Service | None:
        found = settings.resolve(f"s3://{bucket}", given)
        # To s3fs, a host that begins with the bucket's name is a host like any other.
        is_same_host = f"//{bucket}." not in given.get("endpoint", "")
        suits = is_same_host and options.suit_botocore(bucket, found.options)
        return S3Service(found) if suits else None

    def reader(self, key: str) -> Reader:
        if not (ours := self._ours(key)):
            return super().reader(key)
        with _missing_as_to_s3fs():
            return ours[0].reader(ours[1])

    def open_or_read(
        self, key: str, offset: int, size: int | None, most_bytes: int
    ) -> Reader | Bytes:
        if ours := self._ours(key):
            with _missing_as_to_s3fs():
                return ours[0].open_or_read(ours[1], offset, size, most_bytes)
        return super().reader(key)

    def read_short(
        self, keys: Sequence[str], most_bytes: int, workers: int
    ) -> Sequence[Bytes | None]:
        places = [place for place in map(self._ours, keys) if place]
        buckets = {self._path(key).partition("/")[0] for key in keys}
        if len(places) < len(keys) or len(buckets) != 1:
            return super().read_short(keys, most_bytes, workers)
        with _missing_as_to_s3fs():
            return places[0][0].read_short([inner for _, inner in places], most_bytes, workers)

    def writer(self, key: str, *, if_not_exists: bool, durable: bool, nbytes: int | None) -> Writer:
        if not (ours := self._ours(key)):
            return super().writer(key, if_not_exists=if_not_exists, durable=durable, nbytes=nbytes)
        service, name = ours
        with _missing_as_to_s3fs():
            inner = service.writer(
                name, if_not_exists=if_not_exists, durable=durable, nbytes=nbytes
            )
        return _Forgetting(inner, partial(self.forget, self._path(key)))


def _found_keys(filesystem: Any) -> options.Secrets | None:
    """Those that a connected s3fs has found for itself."""

    async def ask() -> options.Secrets | None:
        if not (credentials := await filesystem.session.get_credentials()):
            return None
        frozen = await credentials.get_frozen_credentials()
        return frozen.access_key, frozen.secret_key, frozen.token

    if loop := _loop(filesystem):
        return asyncio.run_coroutine_threadsafe(ask(), loop).result()
    return run_in_thread(lambda: asyncio.run(ask()))


def _loop(filesystem: Any) -> Any:
    """None in a forked child, which lacks the thread that runs it."""
    with suppress(RuntimeError):
        return filesystem.loop
    return None


@contextmanager
def _missing_as_to_s3fs() -> Iterator[None]:
    """To s3fs, and so to its callers, a missing bucket is a missing file."""
    try:
        yield
    except NoSuchBucket as error:
        raise NotFound(error.cause) from error


class _Forgetting(Writer):
    """A writer that clears s3fs's listings, which a commit behind its back would leave stale."""

    def __init__(self, inner: Writer, forget: Callable[[], None]) -> None:
        self._inner, self._forget = inner, forget

    def plan(self, offset: int, nbytes: int, tuning: Tuning) -> Plan:
        plan = self._inner.plan(offset, nbytes, tuning)
        (extent,) = plan.extents
        assert isinstance(extent.place, Batch)
        place = Batch(_missing_as_to_s3fs()(extent.place.move))
        return plan._replace(extents=[extent._replace(place=place)])

    def commit(self) -> None:
        try:
            with _missing_as_to_s3fs():
                self._inner.commit()
        finally:
            self._forget()

    def close(self) -> None:
        self._inner.close()
