"""The copy of one file, in two steps: its bytes move unseen, and then it is published."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from gds_store import Changed, Metadata, Unsupported
from gds_store.cli.locations import Location, errors_as
from gds_store.cli.sizes import MIB
from gds_store.cli.transfer import modes
from gds_store.errors import Operation
from gds_store.files import WriteFile
from gds_store.memory import host
from gds_store.memory.caller import Caller
from gds_store.paths import to_file_key
from gds_store.runtime.ahead import Ahead
from gds_store.services.contract import Writer
from gds_store.store.handle import Handle

PIECE_BYTES = 64 * MIB
# One request reads a remote object of up to this size, where an open file would need two.
SMALL_BYTES = 2 * MIB


class Copy(NamedTuple):
    """`metadata` is the source's, as it was listed."""

    source: Location
    target: Location
    metadata: Metadata

    @property
    def is_within_bucket(self) -> bool:
        return not self.source.local and self.source.site == self.target.site


class Share(NamedTuple):
    """A file's part of the memory, and the length of request at which all files fill the link."""

    nbytes: int
    request_bytes: int | None = None


class FileCopy:
    """Call `stage`, then `publish`, and in any case `close`.

    Args:
        advance: Takes the counts of the bytes that have moved.
        as_listed: Raise `Changed` unless the source is still the version that was listed.
    """

    def __init__(
        self, copy: Copy, umask: int, advance: Callable[[int], None], *, as_listed: bool
    ) -> None:
        self._copy, self._umask, self._advance, self._as_listed = copy, umask, advance, as_listed
        self._file: WriteFile | None = None
        self._writer: Writer | None = None

    def stage(self, share: Share) -> None:
        """Move the bytes."""
        if not self._copy.is_within_bucket:
            self._move(share)
        elif self._as_listed:
            found = self._copy.source.stat()
            self._require_listed(found.size, found.etag)

    def publish(self) -> str | None:
        """Returns the new version's ETag, if the server has told it."""
        source, target, metadata = self._copy
        if self._file is None:
            with suppress(Unsupported), errors_as(f"{source.label} to {target.label}"):
                target.store.copy(source.path, target.path)
                self._advance(metadata.size)
                return None
            self._move(Share(PIECE_BYTES))
        assert self._file
        assert self._writer
        with errors_as(target.label):
            self._file.close()
        return self._writer.etag()

    def close(self) -> None:
        """Discard what is not published."""
        if self._file:
            self._file.abandon()

    def _move(self, share: Share) -> None:
        source = self._copy.source
        with errors_as(source.label):
            if not (source.local or self._as_listed) and self._copy.metadata.size <= SMALL_BYTES:
                data = source.store.read(source.path)
                self._write(len(data), [data.data])
                return
            with Handle(source.store, source.path) as file:
                if self._as_listed:
                    self._require_listed(file.size, file.version.tag)
                with closing(_pieces(self._copy, file, share)) as pieces:
                    self._write(file.size, pieces)

    def _require_listed(self, size: int, tag: str | None) -> None:
        """Of most services, a listing and a download have different ETags for one version."""
        source, _, listed = self._copy
        is_comparable = source.local or source.identity[0].startswith("s3 ")
        if size != listed.size or (
            is_comparable and tag and listed.etag and tag.strip('"') != listed.etag.strip('"')
        ):
            fix = "Run the command again once the model is saved."
            raise Changed("it changed after it was listed", fix=fix, path=source.label)

    def _write(self, nbytes: int, pieces: Iterable[memoryview]) -> None:
        source, target, _ = self._copy
        store, path = target.store, target.path
        with errors_as(target.label), ExitStack() as stack:
            with Operation("open", path):
                # With the size at hand, an upload has parts to suit it, and waits for them here.
                self._writer = store.service.writer(
                    store.engine.tree.checked(to_file_key(path)),
                    if_not_exists=False,
                    durable=True,
                    nbytes=nbytes,
                )
                self._file = file = WriteFile(store, path, "wb", self._writer).__enter__()
            if source.local and target.local and _is_new(target.local):
                fd = file.descriptor()
                assert fd is not None
                stack.enter_context(modes.filling(fd, like=source.local, umask=self._umask))
            for piece in pieces:
                self._advance(file.write(piece))
            file.flush()


def _is_new(path: str) -> bool:
    """A file that is replaced keeps its own mode. A link has none to keep."""
    return os.path.islink(path) or not os.path.exists(path)


def _pieces(copy: Copy, file: Handle, share: Share) -> Generator[memoryview, None, None]:
    """Each is valid until the next is asked for. The following ones are read meanwhile."""
    source = copy.source
    # An upload keeps its own copies of the parts that are in flight.
    nbytes = PIECE_BYTES // 4 if source.local and not copy.target.local else PIECE_BYTES
    offsets, at_once = range(0, file.size, nbytes), 1
    if not source.local and file.size > SMALL_BYTES and not file.is_stream:
        at_once = max(1, -(-share.nbytes // nbytes))
        tuning = file.store.settings.tuning._replace(request_bytes=share.request_bytes)
        file = file.through(file.store.variant(tuning=tuning))
    buffers = [host.empty(min(file.size, nbytes)).data for _ in offsets[: max(at_once, 2)]]

    def read(offset: int) -> memoryview:
        piece = buffers[offset // nbytes % len(buffers)][: file.size - offset]
        with errors_as(source.label):
            file.read_into(piece, offset)
        return piece

    if len(offsets) <= 1:
        yield from map(read, offsets)
    else:
        ahead = Ahead(read, lambda _: nbytes, Caller(), threads=at_once, least=len(buffers))
        yield from ahead.results(offsets)
