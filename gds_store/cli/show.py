"""`gds-store ls`, `stat` and `cat`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Annotated

import typer

from gds_store import Entry, Metadata, OutOfRange
from gds_store.cli.locations import Location, errors_as, locate
from gds_store.cli.options import Options, merged
from gds_store.cli.sizes import MIB, parse_size
from gds_store.cli.terminal import Failures, put_bytes, put_lines
from gds_store.memory import host

_PIECE_BYTES = 16 * MIB


def ls(
    paths: Annotated[
        list[str] | None, typer.Argument(help="Paths or URLs; by default the current directory.")
    ] = None,
    long: Annotated[bool, typer.Option("--long", "-l", help="Show sizes and times.")] = False,
    recursive: Annotated[
        bool, typer.Option("--recursive", "-R", help="List subdirectories too.")
    ] = False,
    options: Options = None,
) -> None:
    """List directories, one entry on a line."""
    failures, paths = Failures(), paths or ["."]
    for path in paths:
        with failures:
            location = locate(path, merged(options))
            if not (metadata := location.stat()).is_dir:
                entries = [Entry(location.label, metadata)]
            else:
                entries = location.entries(recursive=recursive)
                if len(paths) > 1:
                    entries = [Entry((location / e.path).label, e.metadata) for e in entries]
            put_lines(_listing(entries, long))
    raise typer.Exit(failures.exit_code)


def _listing(entries: list[Entry], long: bool) -> Iterator[str]:
    width = len(str(max((entry.metadata.size for entry in entries), default=0)))
    for path, metadata in entries:
        name, size = (f"{path}/", "-") if metadata.is_dir else (path, metadata.size)
        yield f"{size:>{width}}  {_modified(metadata)}  {name}" if long else name


def _modified(metadata: Metadata) -> str:
    return f"{metadata.modified:%Y-%m-%dT%H:%M:%SZ}" if metadata.modified else "-"


def stat(
    paths: Annotated[list[str], typer.Argument(help="Paths or URLs.")], options: Options = None
) -> None:
    """Show the type, size, time and ETag of files or directories."""
    failures = Failures()
    for path in paths:
        with failures:
            location = locate(path, merged(options))
            metadata = location.stat()
            fields = {
                "type": "directory" if metadata.is_dir else "file",
                "size": metadata.size,
                "modified": _modified(metadata),
                "etag": metadata.etag or "-",
            }
            put_lines([location.label, *(f"  {key:<10}{value}" for key, value in fields.items())])
    raise typer.Exit(failures.exit_code)


def cat(
    paths: Annotated[list[str], typer.Argument(help="Paths or URLs of files.")],
    offset: Annotated[
        int, typer.Option(parser=parse_size, metavar="BYTES", help="Where to start in each file.")
    ] = 0,
    size: Annotated[
        int | None,
        typer.Option(parser=parse_size, metavar="BYTES", help="How much of each, such as 4K."),
    ] = None,
    options: Options = None,
) -> None:
    """Write the bytes of files to standard output."""
    failures = Failures()
    for path in paths:
        with failures:
            for piece in _pieces(locate(path, merged(options)), offset, size):
                put_bytes(piece)
    raise typer.Exit(failures.exit_code)


def _pieces(location: Location, offset: int, size: int | None) -> Iterator[memoryview]:
    """A range of one version of a file. Each piece is valid until the next is asked for."""
    with errors_as(location.label), location.store.open(location.path) as file:
        length = file.seek(0, os.SEEK_END)
        end = length if size is None else offset + size
        if max(offset, end) > length:
            raise OutOfRange(f"the range goes past the end of the file, which has {length} bytes")
        buffer = host.empty(min(end - offset, _PIECE_BYTES)).data
        file.seek(offset)
        while piece := buffer[: end - file.tell()]:
            yield piece[: file.readinto(piece)]
