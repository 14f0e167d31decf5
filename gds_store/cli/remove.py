"""`gds-store rm`."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated

import typer

from gds_store import InvalidPath, IsADirectory, NotADirectory, NotFound
from gds_store.cli.locations import Location, errors_as, locate
from gds_store.cli.options import Options, merged
from gds_store.cli.terminal import Failures, print_error
from gds_store.cli.transfer import trees
from gds_store.cli.transfer.batch import Batch
from gds_store.errors import Operation
from gds_store.runtime.workers import for_each, io_depth

_Deletion = Callable[[Batch], object]


def rm(
    urls: Annotated[list[str], typer.Argument(help="Paths or URLs. None is a pattern.")],
    recursive: Annotated[
        bool, typer.Option("--recursive", "-r", "-R", help="Delete directories and all they hold.")
    ] = False,
    options: Options = None,
) -> None:
    """Delete files. If any argument is missing or refused, nothing is deleted."""
    failures, deletions = Failures(), list[_Deletion]()

    def check(url: str) -> None:
        with failures:
            deletions.append(_checked(url, merged(options), recursive))

    def carry_out(deletion: _Deletion) -> None:
        with failures:
            deletion(batch)

    # A stray space or an empty variable shows in one argument, and spoils another.
    for_each(check, urls, min(len(urls), io_depth()))
    if not failures.exit_code:
        batch = Batch(failures)
        for_each(carry_out, deletions, min(len(deletions), io_depth()))
    elif len(urls) > 1:
        print_error("nothing was deleted")
    raise typer.Exit(failures.exit_code)


def refuse_vital(path: str, label: str) -> None:
    """Raise for a local directory that nobody means to empty."""
    real, home = os.path.realpath(path), os.path.realpath(os.path.expanduser("~"))
    if os.path.commonpath([real, home]) == real:
        raise InvalidPath("it is the home directory, or holds that", path=label)


def _checked(url: str, options: dict[str, str], recursive: bool) -> _Deletion:
    place = locate(url, options)
    with errors_as(place.label), Operation("delete", None):
        path = place.local or place.path
        if not path.strip("/"):
            raise InvalidPath("it is the root of its storage", fix="Name what it holds.")
        names = path.removesuffix("/").split("/")
        if {"", ".", ".."} & set(names[-1:] if place.local else names):
            raise InvalidPath('it has "//", "." or ".." in place of a name')
        try:
            is_dir = _is_local_dir(place.local) if place.local else place.stat().is_dir
        except (NotFound, FileNotFoundError) as error:
            fix = "rm takes no patterns." if re.search(r"[*?[]", names[-1]) else None
            raise NotFound("there is no such file or directory", fix=fix) from error
        if is_dir and not recursive:
            raise IsADirectory("it is a directory", fix="Pass -r.")
    if place.local:  # With a final "/", the store's root would be the directory itself.
        place = locate(os.path.join(".", place.local.removesuffix("/")), {})._replace(
            label=place.label
        )
    return partial(_delete_tree if is_dir else _delete_file, place)


def _is_local_dir(path: str) -> bool:
    """A link is a file, whatever it leads to."""
    mode = os.lstat(bare := path.removesuffix("/")).st_mode
    if stat.S_ISDIR(mode):
        refuse_vital(bare, path)
        if os.path.ismount(bare):
            raise InvalidPath("a file system is mounted there", fix="Name what it holds.")
    elif bare != path and stat.S_ISLNK(mode):
        raise NotADirectory("it is a link", fix='Without the final "/", the link is deleted.')
    elif bare != path:
        raise NotADirectory("it is a file")
    return stat.S_ISDIR(mode)


def _delete_file(place: Location, batch: Batch) -> None:
    batch.delete([place])


def _delete_tree(place: Location, batch: Batch) -> None:
    if not _is_also_object(place):
        with errors_as(place.label):
            place.store.delete(place.path.removesuffix("/"), recursive=True)
        return
    # The store would delete that object too.
    tree = trees.list_target(place)
    for path, error in tree.errors.items():
        batch.fail(place / path.lstrip("/"), error)
    batch.delete([place / path for path in tree.files])
    batch.delete_dirs([place / path for path in tree.directories])


def _is_also_object(directory: Location) -> bool:
    if not directory.local and directory.path.endswith("/"):
        with suppress(NotFound):
            return not directory.store.stat(directory.path.removesuffix("/")).is_dir
    return False
