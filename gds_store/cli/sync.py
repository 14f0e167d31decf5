"""`gds-store sync`."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Set
from functools import partial
from typing import Annotated

import typer

from gds_store import AlreadyExists, InvalidPath, NotADirectory, NotFound, system
from gds_store.cli.locations import Location, locate
from gds_store.cli.options import Options, SourceOptions, TargetOptions, merged
from gds_store.cli.remove import refuse_vital
from gds_store.cli.terminal import Failures, print_error, put_lines
from gds_store.cli.transfer import emptied, plan, trees
from gds_store.cli.transfer.batch import Batch, report
from gds_store.cli.transfer.excludes import Excludes
from gds_store.cli.transfer.file_copy import Copy
from gds_store.cli.transfer.record import Record
from gds_store.cli.transfer.trees import Tree, ancestors, ancestors_of_all
from gds_store.runtime.workers import and_finally, for_each
from gds_store.services.metadata import DIRECTORY
from gds_store.store.together import together


def sync(
    source: Annotated[str, typer.Argument(help="The directory whose contents are copied.")],
    target: Annotated[str, typer.Argument(help="The directory that gets them.")],
    delete: Annotated[
        bool, typer.Option("--delete", help="At the end, delete what the source lacks.")
    ] = False,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Neither copy nor delete what matches. May be repeated."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print what would be done, and change nothing.")
    ] = False,
    options: Options = None,
    source_options: SourceOptions = None,
    target_options: TargetOptions = None,
) -> None:
    """Copy the files of a directory that another lacks, or has with other bytes."""
    origin = locate(source, merged(options, source_options)).snapshot()
    destination = locate(target, merged(options, target_options))
    if origin.holds(destination) or destination.holds(origin):
        raise InvalidPath(f"it overlaps the source, {origin.label}", path=destination.label)
    if delete and destination.local:
        refuse_vital(destination.local, destination.label)
    excludes = Excludes(exclude or ())
    ours, theirs = together(
        (destination if origin.local else origin).store,
        partial(_list_source, origin, excludes),
        partial(trees.list_target, destination, excludes),
    )
    _refuse_links_into(ours, destination)
    if delete and theirs.files and not ours.files:
        fix = "If the target is to be emptied, use rm -r."
        raise NotFound("it has no files to copy", fix=fix, path=origin.label)
    run = _Sync(ours, theirs, dry_run)
    and_finally(partial(run.carry_out, delete), run.save_record)
    raise typer.Exit(run.failures.exit_code)


def _list_source(source: Location, excludes: Excludes) -> Tree:
    try:
        return trees.list_source(source, excludes)
    except NotADirectory as error:
        error.fix = "For one file, use cp."
        raise


def _refuse_links_into(source: Tree, target: Location) -> None:
    """A copy or a deletion in the target would change the source."""
    for path in source.links if target.local else ():
        if target.holds(link := source.root / path) or link.holds(target):
            raise InvalidPath(f"it links to where the target is, {target.label}", path=link.label)


class _Sync:
    """One run, from the two listings on."""

    def __init__(self, source: Tree, target: Tree, dry_run: bool) -> None:
        self.failures = Failures()
        self._source, self._target, self._dry_run = source, target, dry_run
        self._record = Record(source.root, target.root)
        self._batch = Batch(self.failures, self._copied, partial(report, "delete"))
        self._copies = {
            path: Copy(source.root / path, target.root / path, metadata)
            for path, metadata in source.files.items()
        }
        self._paths = {copy.target.label: path for path, copy in self._copies.items()}
        self._superseded = set[str]()

    def carry_out(self, deletes: bool) -> None:
        source, target = self._source, self._target
        for path, error in sorted(source.errors.items()):
            self._batch.fail(target.root / path.lstrip("/"), error)
        for _, error in sorted(target.errors.items()) if deletes else ():
            with self.failures:
                raise error
        files = target.files.keys() - source.files.keys()
        directories = target.directories - source.directories
        # Where one has a file and the other a directory, the copy has to follow the deletion.
        clashes = (files & source.directories) | (directories & source.files.keys())
        everything = {"", *source.directories, *source.files}
        blocked = {p for p in everything if clashes and not clashes.isdisjoint([p, *ancestors(p)])}
        for path in () if deletes else sorted(clashes):
            kind = "a directory" if path in directories else "a file or a link"
            cause, place = f"it is {kind}, unlike its source", target.root / path
            error = AlreadyExists(cause, fix="--delete replaces it.", path=place.label)
            self._batch.fail(place, error)
        self._copy(everything - blocked, deletes)
        if not deletes:
            return
        if self.failures.exit_code:
            print_error("--delete is left undone, because of the errors above")
            return
        self._delete(files, directories - ancestors_of_all(target.excluded))
        if blocked and not self.failures.exit_code:
            self._copy(blocked, deletes)

    def save_record(self) -> None:
        if not self._dry_run:
            self._record.save(self._copies)

    def _copy(self, paths: Set[str], deletes: bool) -> None:
        source, target = self._source, self._target
        files = paths & source.files.keys()
        changed, names = self._changed(files), defaultdict[str, set[str]](set)
        for path in target.files:
            names[plan.folder_of(place := target.root / path)].add(place.name)
        steps = plan.make(
            [self._copies[path] for path in sorted(files)],
            lambda copy: self._paths[copy.target.label] in changed,
            lambda folder: names[plan.folder_of(folder / "*")],
            self._batch.fail,
            deletes=deletes,
        )
        self._superseded |= {file.label for file in steps.superseded}
        if self._dry_run:
            put_lines(f"copy {copy.target.label}" for copy in steps.copies)
            put_lines(f"delete {file.label}" for file in steps.superseded)
            return
        # A remote directory exists through what it holds, unless it is empty.
        needed = source.empty_directories() - {""}
        if local := target.root.local:
            needed = source.directories | (set() if os.path.isdir(local) else {""})
        self._create_dirs((needed & paths) - target.directories)
        self._batch.run(steps)

    def _changed(self, paths: Set[str]) -> set[str]:
        """The paths whose files are not known to have the same bytes on both sides."""
        record, present = self._record, self._target.files
        alike = {p for p in paths & present.keys() if present[p].size == self._source.files[p].size}
        same = {
            path for path in alike if record.knows_equal(path, self._copies[path], present[path])
        }
        record.prepare({path: self._copies[path] for path in paths - same})

        def compare(path: str) -> None:
            if record.finds_equal(path, self._copies[path], present[path]):
                same.add(path)

        doubtful = sorted(alike - same)
        for_each(compare, doubtful, min(len(doubtful), system.cores()))
        return set(paths) - same

    def _delete(self, files: Set[str], directories: Set[str]) -> None:
        root = self._target.root
        extra = [file for file in self._places(files) if file.label not in self._superseded]
        if self._dry_run:
            put_lines(f"delete {file.label}" for file in extra)
            return
        replaced = directories & self._source.files.keys() if emptied.is_in_s3(root) else set()
        emptied.delete_markers(self._places(replaced))
        self._batch.delete(extra)
        if self.failures.exit_code:
            return
        self._batch.delete_dirs(self._places(directories - replaced))
        if not self.failures.exit_code:
            with self.failures:
                emptied.await_removal(self._places(replaced))
        if not root.local:  # A directory may have gone with its last file.
            self._create_dirs(self._source.empty_directories() & ancestors_of_all(files) - {""})

    def _places(self, paths: Iterable[str]) -> list[Location]:
        return [self._target.root / path for path in sorted(paths)]

    def _create_dirs(self, paths: Set[str]) -> None:
        source, target = self._source.root, self._target.root
        self._batch.create_dirs(Copy(source / p, target / p, DIRECTORY) for p in sorted(paths))

    def _copied(self, copy: Copy, etag: str | None) -> None:
        self._record.note_copy(self._paths[copy.target.label], copy, etag)
        report("copy", copy.target)
