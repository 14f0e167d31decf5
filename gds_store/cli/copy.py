"""`gds-store cp`."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from itertools import groupby
from typing import Annotated, NamedTuple

import typer

from gds_store import (
    AlreadyExists,
    InvalidPath,
    IsADirectory,
    Metadata,
    NotADirectory,
    NotFound,
    PermissionDenied,
)
from gds_store.cli import modes
from gds_store.cli.locations import Location, errors_as, locate
from gds_store.cli.options import Options, merged, option
from gds_store.cli.sizes import MIB
from gds_store.cli.terminal import Failures, progress_bar
from gds_store.errors import Operation
from gds_store.files import WriteFile
from gds_store.memory import host
from gds_store.memory.caller import Caller
from gds_store.runtime.ahead import Ahead
from gds_store.runtime.workers import for_each
from gds_store.store.handle import Handle

_PIECE_BYTES = 64 * MIB
# Files up to this size mostly wait for their syncs, so several are copied at once.
_SMALL_BYTES = 4 * MIB
_SMALL_AT_ONCE = 16
# A fast link is full only with some 256 MiB under way: in pieces, or in files of up to a piece.
_REMOTE_PIECES_AT_ONCE = 4
_REMOTE_SMALL_AT_ONCE = 64


class _Copy(NamedTuple):
    source: Location
    target: Location
    metadata: Metadata


def cp(
    sources: Annotated[
        list[str], typer.Argument(help="Paths or URLs to copy. DIR/ means its contents.")
    ],
    target: Annotated[str, typer.Argument(help="The copy's name, or a directory to copy into.")],
    recursive: Annotated[
        bool, typer.Option("--recursive", "-r", "-R", help="Copy directories too.")
    ] = False,
    options: Options = None,
    source_options: Annotated[
        list[str] | None, option("--source-option", help="Like -o, for the sources alone.")
    ] = None,
    target_options: Annotated[
        list[str] | None, option("--target-option", help="Like -o, for the target alone.")
    ] = None,
) -> None:
    """Copy files. Each appears whole and synced, or not at all."""
    failures, umask = Failures(), modes.current_umask()
    destination = locate(target, merged(options, target_options))
    # All is listed before anything is written, so that no copy is taken for a source.
    copies = _plan(sources, merged(options, source_options), destination, recursive, failures)
    for copy in _directories(copies):
        with failures, errors_as(copy.target.label):
            _create_dir(copy.source, copy.target)
    files = [copy for copy in copies if not copy.metadata.is_dir]
    with progress_bar(sum(copy.metadata.size for copy in files)) as advance:

        def carry_out(copy: _Copy) -> None:
            with failures:
                if copy.source.local or copy.metadata.size > _SMALL_BYTES:
                    _copy_file(copy.source, copy.target, umask, advance)
                else:
                    _copy_small_object(copy.source, copy.target, advance)

        for at_once, group in groupby(sorted(files, key=_at_once, reverse=True), _at_once):
            for_each(carry_out, list(group), at_once)
    raise typer.Exit(failures.exit_code)


def _at_once(copy: _Copy) -> int:
    """How many such files are copied together."""
    size = copy.metadata.size
    if copy.source.local and copy.target.local:
        return _SMALL_AT_ONCE if size <= _SMALL_BYTES else 1
    if size <= _SMALL_BYTES:
        return _REMOTE_SMALL_AT_ONCE
    return max(1, _REMOTE_PIECES_AT_ONCE * _PIECE_BYTES >> (size - 1).bit_length())


def _plan(
    sources: list[str],
    options: dict[str, str],
    target: Location,
    recursive: bool,
    failures: Failures,
) -> list[_Copy]:
    exists, slash = False, target.label.endswith("/")
    try:
        exists = target.is_dir()
    except PermissionDenied:
        if target.local:  # A remote key may allow writes alone.
            raise
    if len(sources) > 1 and not (exists or slash):
        raise NotADirectory("several sources need a directory to go into", path=target.label)
    planned: dict[str, _Copy] = {}

    def add(copy: _Copy, ancestors: tuple[str, ...]) -> None:
        _check(copy, ancestors)
        first = planned.setdefault(copy.target.label, copy)
        if first is not copy and not (first.metadata.is_dir and copy.metadata.is_dir):
            cause = f"its target is also that of {first.source.label}"
            raise AlreadyExists(cause, path=copy.source.label)
        if copy.metadata.is_dir:
            ancestors += (copy.source.identity,)
            entries = copy.source.entries()
            for link in _dangling_links(copy.source):
                with failures:
                    raise NotFound("it is a link that leads nowhere", path=link.label)
            for name, metadata in entries:
                with failures:
                    if not name.strip("/"):
                        raise InvalidPath('it holds a key with "//"', path=copy.source.label)
                    add(_Copy(copy.source / name, copy.target / name, metadata), ancestors)

    for argument in sources:
        with failures:
            source = locate(argument, options)
            source = source._replace(store=source.store.snapshot())
            metadata = source.stat()
            if metadata.is_dir and not recursive:
                raise IsADirectory("it is a directory", fix="Pass -r.", path=source.label)
            if metadata.is_dir and source.label.endswith("/"):
                into = False
            else:
                into = exists or slash
                if metadata.is_dir and exists and not slash and len(sources) == 1:
                    _refuse_second_run(source, target)
            add(_Copy(source, target / source.name if into else target, metadata), ())
    return list(planned.values())


def _refuse_second_run(source: Location, target: Location) -> None:
    """A command that made `target` as a copy would, run again, make another inside it."""
    if not (source.name and target.name) or (target / source.name).is_dir():
        return
    if {name for name, _ in source.entries()} & {name for name, _ in target.entries()}:
        raise AlreadyExists(
            f"it looks like an earlier copy of {source.label}",
            fix=f"Copy {source.label}/ to update it, or to {target.label}/ to go inside it.",
            path=target.label,
        )


def _dangling_links(directory: Location) -> list[Location]:
    """A store's listing leaves them out."""
    if not directory.local:
        return []
    with errors_as(directory.label), Operation("cp", None), os.scandir(directory.local) as children:
        names = [c.name for c in children if c.is_symlink() and not os.path.exists(c)]
    return [directory / name for name in sorted(names)]


def _check(copy: _Copy, ancestors: tuple[str, ...]) -> None:
    """Refuse a copy that is pointless or would never end."""
    source, target = copy.source.identity, copy.target.identity
    if source == target:
        raise InvalidPath(f"it is the same file as {copy.target.label}", path=copy.source.label)
    if copy.metadata.is_dir and target.startswith(source.rstrip("/") + "/"):
        raise InvalidPath("a directory cannot be copied into itself", path=copy.source.label)
    if source in ancestors:
        raise InvalidPath("it links to a directory that holds it", path=copy.source.label)


def _directories(copies: list[_Copy]) -> list[_Copy]:
    """Those to create, parents first. A remote one exists through what it holds, unless empty."""
    parents = {posixpath.dirname(copy.target.label.rstrip("/")) for copy in copies}
    return [
        copy
        for copy in copies
        if copy.metadata.is_dir
        if copy.target.local or copy.target.label.rstrip("/") not in parents
    ]


def _create_dir(source: Location, target: Location) -> None:
    if source.local and target.local and not os.path.lexists(target.local.rstrip("/") or "/"):
        modes.create_dir(target.local, like=source.local)
    else:
        target.store.create_dir(target.path)


def _create_file(
    source: Location, target: Location, umask: int
) -> AbstractContextManager[WriteFile]:
    """A file that is replaced keeps its own mode. A link has none to keep."""
    if (
        source.local
        and (path := target.local)
        and (os.path.islink(path) or not os.path.exists(path))
    ):
        return modes.create_file(target.store, target.path, like=source.local, umask=umask)
    return target.store.open(target.path, "wb")


def _copy_file(
    source: Location, target: Location, umask: int, advance: Callable[[int], None]
) -> None:
    """The next pieces are read while one is written."""
    with (
        errors_as(source.label),
        Handle(source.store, source.path) as file,
        errors_as(target.label),
        _create_file(source, target, umask) as writer,
    ):
        offsets = range(0, file.size, _PIECE_BYTES)
        is_far = len(offsets) > 1 and not source.local and not file.is_stream
        at_once = _REMOTE_PIECES_AT_ONCE if is_far else 1
        buffers = [host.empty(min(file.size, _PIECE_BYTES)).data for _ in offsets[: at_once + 1]]

        def read(offset: int) -> memoryview:
            piece = buffers[offset // _PIECE_BYTES % len(buffers)][: file.size - offset]
            with errors_as(source.label):
                file.read_into(piece, offset)
            return piece

        if len(offsets) == 1:
            advance(writer.write(read(0)))
            return
        ahead = Ahead(read, lambda _: _PIECE_BYTES, Caller(), threads=at_once, least=len(buffers))
        with closing(ahead.results(offsets)) as pieces:
            for piece in pieces:
                advance(writer.write(piece))


def _copy_small_object(source: Location, target: Location, advance: Callable[[int], None]) -> None:
    """One request reads it, where an open file would need two."""
    with errors_as(source.label):
        data = source.store.read(source.path)
    with errors_as(target.label), target.store.open(target.path, "wb") as writer:
        advance(writer.write(data))
