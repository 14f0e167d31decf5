"""`gds-store cache`: the upkeep of a disk cache's folder, which others may be using."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

from gds_store import NotFound
from gds_store.cache.tiers import absolute
from gds_store.cache.tiers.folder import FORMAT, CacheEntry, Folder
from gds_store.cache.tiers.ledger import Ledger
from gds_store.cli import locations
from gds_store.cli.options import Options, merged
from gds_store.cli.sizes import parse_size
from gds_store.cli.terminal import Failures, put_lines
from gds_store.layers import Cache
from gds_store.runtime.workers import for_each, io_depth
from gds_store.services import urls

if TYPE_CHECKING:
    from gds_store.cache.tiers.disk import DiskTier

app = typer.Typer(help="Look after the folder of a disk cache.")

_Path: TypeAlias = Annotated[str, typer.Argument(metavar="FOLDER", help="The cache's folder.")]


def _size(help: str) -> object:
    return typer.Option("--size", parser=parse_size, metavar="SIZE", help=help)


@app.command()
def stats(
    folder: _Path, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Show how full the cache is."""
    columns = {
        "entries": "entries",
        "held_bytes": "cost",
        "protected_bytes": "protected_cost",
        "budget_bytes": "budget",
    }
    facts = {"format": FORMAT} | _open(folder).index.look(
        lambda ledger: {name: ledger.total(column) for name, column in columns.items()}
    )
    put_lines([json.dumps(facts)] if as_json else (f"{k}: {v}" for k, v in facts.items()))


@app.command()
def warm(
    folder: _Path,
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Files or directories: paths or URLs.")
    ],
    size: Annotated[int | None, _size("The budget. By default, the one last used.")] = None,
    option: Options = None,
) -> None:
    """Fetch into the cache whatever it lacks of these."""
    if size == 0:
        raise typer.BadParameter("a cache needs a --size of more than 0")
    if size is None and Folder(absolute(folder)).check():
        size = _budget(_open(folder))
    if not size:
        raise typer.BadParameter("the cache has no budget yet; give it one with --size")
    cache, failures, cacheable = Cache(disk=folder, disk_bytes=size), Failures(), 0
    for argument in paths:
        with failures:
            cacheable += _prefetch(cache, argument, merged(option))
    lines = [f"fetched {cache.stats().fetched_bytes} bytes of {cacheable} that can be cached"]
    if cacheable > cache.stats().disk.held_bytes:
        lines.append("they do not all fit, or the disk is full")
    elif not (cacheable or failures.exit_code):
        lines.append("they are empty, or have no version such as an ETag, or --size is too small")
    put_lines(lines)
    raise typer.Exit(failures.exit_code)


@app.command()
def prune(
    folder: _Path,
    size: Annotated[
        int | None, _size("How much may stay; 0 empties it. By default, the budget last used.")
    ] = None,
) -> None:
    """Evict what is least used, until the cache is small enough."""
    disk = _open(folder)
    if size is None and not (size := _budget(disk)):
        raise typer.BadParameter("the cache has no budget yet; give --size")

    def totals(ledger: Ledger) -> tuple[int, int]:
        return ledger.total("entries"), ledger.total("cost")

    if not size:
        disk.remove([""])  # This finds files that the index has lost, too.
        return put_lines(["removed all entries"])
    entries, cost = disk.index.look(totals)
    with suppress(OSError):  # It makes the room that the next steps need on a full disk.
        disk.shed(cost - size)
    disk.index.audit()
    disk.index.change(lambda ledger: ledger.evict(size))
    entries_left, cost_left = disk.index.look(totals)
    removed = max(entries - entries_left, 0)
    return put_lines([f"entries removed: {removed}; bytes still held: {cost_left}"])


@app.command()
def verify(folder: _Path) -> None:
    """Check every byte against its checksum, and drop what is damaged, which exits with 1."""
    disk = _open(folder)
    disk.index.audit()
    entries = list(disk.folder.entries())
    damaged: list[CacheEntry] = []

    def check(entry: CacheEntry) -> None:
        if not disk.has(entry):  # It has been evicted meanwhile.
            return
        if file := disk.open(entry, thorough=True):
            file.close()
        else:
            damaged.append(entry)

    for_each(check, entries, min(len(entries), io_depth()))
    put_lines([f"entries checked: {len(entries)}; damaged, and dropped: {len(damaged)}"])
    raise typer.Exit(1 if damaged else 0)


def _prefetch(cache: Cache, argument: str, options: dict[str, str]) -> int:
    with locations.errors_as(urls.label(argument)):
        if locations.is_remote(argument):
            url, path = urls.split(argument)
        else:
            url, path = os.path.split(os.path.abspath(locations.local_path(argument)))
            options = {}
        store = locations.open_store(url, options, [cache])
        return cache.prefetch(store, path.rstrip("/"))


def _open(path: str) -> DiskTier:
    from gds_store.cache.tiers.disk import DiskTier  # It loads SQLite.

    folder = Folder(absolute(path))
    if not folder.check():
        cause = "the folder is empty" if os.path.isdir(folder.path) else "there is no such folder"
        raise NotFound(cause, path=path)
    return DiskTier(folder, 0)


def _budget(disk: DiskTier) -> int:
    return int(disk.index.look(lambda ledger: ledger.total("budget")))
