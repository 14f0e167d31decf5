"""The benchmark's own folder in a remote service, and the plain way to it: opendal alone."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import numpy as np

from gds_store import PermissionDenied, StoreError, Unsupported
from gds_store.cli.bench.buffers import Buffers
from gds_store.cli.bench.cases import Work
from gds_store.cli.bench.contenders import Contender
from gds_store.cli.bench.scratch import Scratch
from gds_store.cli.locations import errors_as, locate
from gds_store.memory.allocators import Array
from gds_store.memory.host import Bytes
from gds_store.services.urls import open_service, split

_TIMEOUT_SECONDS = 120


@contextmanager
def scratch_prefix(url: str, options: Mapping[str, str]) -> Iterator[str]:
    """The URL of a new folder that takes writes, in a directory or beside an object."""
    place = locate(url, options)
    with errors_as(place.label):
        if place.store.exists(place.path) and not place.is_dir():
            url = url.rpartition("/")[0]
        url = f"{url.removesuffix('/')}/.gds-store-bench-{os.urandom(8).hex()}"
        folder = locate(url, options)
        try:
            folder.store.write((folder / "source").path, b"")
        except (Unsupported, PermissionDenied) as error:
            cause = f"no scratch object can be written there ({error.cause})"
            raise StoreError(cause, fix="Name a writable prefix on the same service.") from error
    try:
        # On the command line a bucket's path stands as it is, but a store's URL is encoded.
        root, path = split(url)
        yield f"{root}/{quote(path)}"
    except BaseException:
        with suppress(StoreError):  # The first error is the one to show.
            folder.store.delete(folder.path, recursive=True)
        raise
    with errors_as(folder.label):
        folder.store.delete(folder.path, recursive=True)


class Bucket:
    """A remote folder as a program without this library sees it."""

    def __init__(self, url: str, options: Mapping[str, str]) -> None:
        # They load opendal and botocore.
        from gds_store.services.opendal.service import OpendalService
        from gds_store.services.s3.service import S3Service

        # The service only finds the credentials, and takes the secrets out of errors.
        service = open_service(url, options)
        if isinstance(service, S3Service):
            service = OpendalService("s3://", service.options_for_opendal())
        service = service.limited(1, _TIMEOUT_SECONDS)
        if not isinstance(service, OpendalService):
            raise Unsupported("opendal does not serve this URL, so there is no plain way to it")
        self._operator, self._call = service.operator, service.call

    def read(self, name: str, offset: int = 0, nbytes: int | None = None) -> Bytes:
        payload = self._call(lambda: self._operator.read(name, offset=offset, size=nbytes))
        return np.frombuffer(payload, np.uint8)

    def write(self, name: str, data: Bytes) -> None:
        self._call(lambda: self._operator.write(name, data.tobytes()))

    def delete(self, name: str) -> None:
        self._call(lambda: self._operator.delete(name))


class ScratchObject(Scratch):
    """The scratch data as a remote object."""

    def __init__(self, bucket: Bucket, most_bytes: int, seconds: float) -> None:
        self._bucket = bucket
        super().__init__(Path("source"), most_bytes, seconds)

    def _grow(self, old_bytes: int) -> None:
        self._bucket.write(self.path.name, self.data)

    def prepare(self, work: Work, offsets: list[int], nbytes: int) -> None:
        """A server's caches are out of reach."""

    def was_written(self, path: Path, offset: int, nbytes: int) -> bool:
        found = self._bucket.read(path.name)
        return len(found) == nbytes and self.matches(offset, nbytes, lambda at, n: found[at:][:n])

    def remove(self, paths: list[Path]) -> None:
        for path in paths:
            self._bucket.delete(path.name)


class PlainOpendal(Contender):
    """The plain way to a remote object."""

    name = "plain"

    def __init__(self, bucket: Bucket, buffers: Buffers) -> None:
        self._bucket = bucket
        self.buffers = buffers
        self.description = (
            "only its host half, as there is no GPU to use: opendal's read and write"
            if buffers.device == "cpu"
            else "opendal's read, then cupy.asarray; cupy.asnumpy, then opendal's write"
        )

    def read(self, path: Path, offset: int, out: Array) -> Array:
        return self.buffers.from_host(self._bucket.read(path.name, offset, len(out)))

    def write(self, path: Path, data: Array) -> None:
        self._bucket.write(path.name, self.buffers.to_host(data))
