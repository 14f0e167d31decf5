"""`gds-store cp`."""

from __future__ import annotations

from collections.abc import Set
from contextlib import suppress
from functools import partial
from typing import Annotated

import typer

from gds_store import (
    AlreadyExists,
    InvalidPath,
    IsADirectory,
    NotADirectory,
    NotFound,
    PermissionDenied,
    StoreError,
    Unsupported,
)
from gds_store.cli.locations import Location, errors_as, locate
from gds_store.cli.options import Options, SourceOptions, TargetOptions, merged
from gds_store.cli.terminal import Failures
from gds_store.cli.transfer import plan, trees
from gds_store.cli.transfer.batch import Batch, report
from gds_store.cli.transfer.file_copy import Copy


def cp(
    sources: Annotated[
        list[str], typer.Argument(help="Paths or URLs to copy. DIR/ means its contents.")
    ],
    target: Annotated[str, typer.Argument(help="The copy's name, or a directory to copy into.")],
    recursive: Annotated[
        bool, typer.Option("--recursive", "-r", "-R", help="Copy directories too.")
    ] = False,
    options: Options = None,
    source_options: SourceOptions = None,
    target_options: TargetOptions = None,
) -> None:
    """Copy files. Each appears whole and synced, or not at all."""
    failures = Failures()
    batch = Batch(failures, deleted=partial(report, "delete"))
    # All is listed before anything is written, so that no copy is taken for a source.
    found = _Sources(locate(target, merged(options, target_options)), len(sources), batch)
    for argument in sources:
        try:
            found.add(locate(argument, merged(options, source_options)).snapshot(), recursive)
        except StoreError as error:
            batch.fail(found.target / "*", error)
    batch.create_dirs(found.directories.values())
    files = list(found.files.values())
    if len(sources) == 1 and not found.has_tree:
        batch.run(plan.Plan(files))
    else:
        batch.run(plan.make(files, lambda _: True, _names_in, batch.fail))
    raise typer.Exit(failures.exit_code)


class _Sources:
    """The copies that the arguments come to, by the labels of their targets."""

    def __init__(self, target: Location, count: int, batch: Batch) -> None:
        self.target, self.has_tree = target, False
        self.files: dict[str, Copy] = {}
        self.directories: dict[str, Copy] = {}
        self._batch, self._is_alone = batch, count == 1
        self._exists, self._slash = False, target.label.endswith("/")
        try:
            self._exists = target.is_dir()
        except PermissionDenied:
            if target.local:  # A remote key may allow writes alone.
                raise
        if count > 1 and not (self._exists or self._slash):
            raise NotADirectory("several sources need a directory to go into", path=target.label)

    def add(self, source: Location, recursive: bool) -> None:
        metadata, target = source.stat(), self.target
        if metadata.is_dir and not recursive:
            raise IsADirectory("it is a directory", fix="Pass -r.", path=source.label)
        if (self._exists or self._slash) and not (metadata.is_dir and source.label.endswith("/")):
            if metadata.is_dir and not self._slash and self._is_alone:
                _refuse_second_run(source, target)
            target /= source.name
        if not metadata.is_dir:
            self._add(Copy(source, target, metadata))
            return
        _refuse_same(source, target)
        if source.holds(target):
            raise InvalidPath("a directory cannot be copied into itself", path=source.label)
        tree, self.has_tree = trees.list_source(source), True
        for path, error in sorted(tree.errors.items()):
            self._batch.fail(target / path.lstrip("/"), error)
        # A remote directory exists through what it holds, unless it is empty.
        needed = {"", *tree.directories} if target.local else tree.empty_directories()
        listed = [*((path, metadata) for path in sorted(needed)), *sorted(tree.files.items())]
        for path, found in listed:
            try:
                self._add(Copy(source / path, target / path, found))
            except StoreError as error:
                self._batch.fail(target / path, error)

    def _add(self, copy: Copy) -> None:
        label, is_dir = copy.target.label, copy.metadata.is_dir
        _refuse_same(copy.source, copy.target)
        first = self.files.get(label) or (None if is_dir else self.directories.get(label))
        if first:
            cause = f"its target is also that of {first.source.label}"
            raise AlreadyExists(cause, path=copy.source.label)
        (self.directories if is_dir else self.files).setdefault(label, copy)


def _refuse_same(source: Location, target: Location) -> None:
    if bool(source.local) == bool(target.local) and source.identity == target.identity:
        raise InvalidPath(f"it is the same file as {target.label}", path=source.label)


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


def _names_in(folder: Location) -> Set[str]:
    with suppress(NotFound, NotADirectory, PermissionDenied, Unsupported), errors_as(folder.label):
        return set(folder.store.names(folder.path, ""))
    return set()
