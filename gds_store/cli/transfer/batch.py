"""Carries out a plan, with many files under way at once."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from gds_store import PermissionDenied, StoreError, Unsupported, system
from gds_store.cli.locations import Location, errors_as
from gds_store.cli.sizes import GIB, MIB
from gds_store.cli.terminal import Failures, print_error, progress_bar, put_lines
from gds_store.cli.transfer import file_copy, models, modes
from gds_store.cli.transfer.file_copy import Copy, FileCopy, Share
from gds_store.cli.transfer.plan import Plan, folder_of
from gds_store.cli.transfer.trees import ancestors
from gds_store.errors import Operation
from gds_store.paths import to_file_key
from gds_store.runtime.workers import and_finally, check_cancelled, for_each
from gds_store.transfer.clusters import request_bytes

# Small files mostly wait, for a server or for their syncs.
_LOCAL_AT_ONCE, _REMOTE_AT_ONCE = 16, 64
# Larger ones share a window, which a fast link needs to be this wide. A few keep it full while
# another is opened or published.
_MOST_WINDOW_BYTES, _LEAST_WINDOW_BYTES, _SPARE_SHARE = GIB, 128 * MIB, 16
_LARGE_AT_ONCE, _KEPT_SHARE = 4, 16
# A file that waits to be published holds a descriptor or an upload. Any more move in their turn.
_MOST_STAGED = 256


class Batch:
    """The copies and deletions of one command. An error is printed, and the rest goes on.

    Args:
        copied: Called on any thread with each copy that has landed, and its ETag if that is known.
        deleted: Likewise, with what is gone.
    """

    def __init__(
        self,
        failures: Failures,
        copied: Callable[[Copy, str | None], object] = lambda *_: None,
        deleted: Callable[[Location], object] = lambda _: None,
    ) -> None:
        self._failures, self._copied, self._deleted = failures, copied, deleted
        self._umask = modes.current_umask()
        self._incomplete, self._withdrawn = set[str](), set[str]()

    def fail(self, target: Location, error: StoreError) -> None:
        """Print why this is not copied. No model in a folder above it is then handed over."""
        self._incomplete.update(ancestors(target.label))
        with self._failures:
            raise error

    def create_dirs(self, directories: Iterable[Copy]) -> None:
        """Parents come first."""
        for source, target, _ in directories:
            with self._trying(target), errors_as(target.label):
                if source.local and target.local and not os.path.lexists(_bare(target.local)):
                    modes.create_dir(target.local, like=source.local)
                else:
                    with suppress(Unsupported):  # Some services have no empty directories.
                        target.store.create_dir(target.path)

    def run(self, plan: Plan) -> None:
        staged: dict[str, FileCopy] = {}

        def discard() -> None:
            while self._withdrawn:
                index = self._withdrawn.pop()
                print_error(f"{index}: it is deleted, so run the command again to have a model")
            for_each(FileCopy.close, list(staged.values()), min(len(staged), _REMOTE_AT_ONCE))

        with progress_bar(sum(copy.metadata.size for copy in plan.copies)) as advance:
            and_finally(partial(self._run, plan, staged, advance), discard)

    def delete(self, files: Sequence[Location]) -> None:
        """Manifests go first, so that none is left to name what is gone."""

        def delete(file: Location) -> None:
            with self._trying(file):
                _delete_file(file)
                self._deleted(file)

        for are_manifests in (True, False):
            some = [file for file in files if models.is_manifest(file.name) == are_manifests]
            for_each(delete, some, _workers(some))

    def delete_dirs(self, directories: Sequence[Location]) -> None:
        """They are empty, but for one another."""

        def delete(directory: Location) -> None:
            with self._trying(directory), errors_as(directory.label), Operation("delete", None):
                directory.store.service.delete_dir(to_file_key(directory.path))

        for depth in sorted({each.path.count("/") for each in directories}, reverse=True):
            level = [each for each in directories if each.path.count("/") == depth]
            for_each(delete, level, _workers(level))

    def _run(self, plan: Plan, staged: dict[str, FileCopy], advance: Callable[[int], None]) -> None:
        window, late = _Window(plan.copies), [*plan.together, *plan.manifests]
        waiting = {copy.target.label for copy in late[:_MOST_STAGED]}
        modelled = {folder_of(copy.target) for copy in late}

        def stage(copy: Copy) -> None:
            # A save into the source must not leave the target with parts of two models.
            as_listed = (
                bool(models.weights(copy.target.name)) and folder_of(copy.target) in modelled
            )
            file = FileCopy(copy, self._umask, advance, as_listed=as_listed)
            staged[copy.target.label] = file
            with window.share(copy) as share:
                file.stage(share)

        def move(copy: Copy) -> None:
            """Takes it as far as it may go now."""
            label = copy.target.label
            with self._trying(copy.target):
                if label not in staged:
                    stage(copy)
                    if label in waiting:
                        return
                self._copied(copy, staged[label].publish())
                self._withdrawn.discard(label)
            staged.pop(label).close()

        def move_all(copies: list[Copy]) -> None:
            is_local = all(copy.source.local and copy.target.local for copy in copies)
            workers = _LOCAL_AT_ONCE if is_local else _REMOTE_AT_ONCE
            for_each(move, sorted(copies, key=_turn), min(workers, len(copies)))

        move_all([*plan.plain, *late[:_MOST_STAGED]])
        indexes = [index for index in plan.withdrawn if self._is_complete(index)]
        for_each(self._withdraw, indexes, _workers(indexes))
        for step in (plan.together, plan.manifests):
            move_all([copy for copy in step if self._is_complete(copy.target)])
        for folder in sorted(modelled & self._incomplete):
            print_error(f"{folder or '.'}: the new model is not in place, as a file has failed")
        self.delete([file for file in plan.superseded if self._is_complete(file)])

    def _withdraw(self, index: Location) -> None:
        # Keys may allow writes alone. The shards then change under the old index, for a moment.
        with self._trying(index), suppress(PermissionDenied, Unsupported):
            _delete_file(index)
            self._withdrawn.add(index.label)

    def _is_complete(self, file: Location) -> bool:
        return folder_of(file) not in self._incomplete

    @contextmanager
    def _trying(self, target: Location) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            self.fail(target, error)


class _Window:
    """The bytes that the large files under way may hold between them."""

    def __init__(self, copies: Sequence[Copy]) -> None:
        spare_bytes = system.spare_memory_bytes() // _SPARE_SHARE
        self._free_bytes = max(_LEAST_WINDOW_BYTES, min(_MOST_WINDOW_BYTES, spare_bytes))
        sizes = [copy.metadata.size for copy in copies]
        at_once = min(_LARGE_AT_ONCE, self._free_bytes // _LEAST_WINDOW_BYTES)
        # Room beside the large files, so that a tokenizer and a shard do not wait for each other.
        room_bytes = self._free_bytes // _KEPT_SHARE
        lesser = [size for size in sizes if size <= (self._free_bytes - room_bytes) // at_once]
        large = len(sizes) - len(lesser)
        kept_bytes = min(sum(lesser), room_bytes) if large else 0
        self._most_bytes = (self._free_bytes - kept_bytes) // max(1, min(large, at_once))
        # As for one read of all that is under way, and so that a piece has no short last request.
        ideal_bytes = request_bytes(max(1, min(sum(sizes), self._free_bytes)))
        self._request_bytes = -(
            -file_copy.PIECE_BYTES // max(1, file_copy.PIECE_BYTES // ideal_bytes)
        )
        self._freed = threading.Condition()

    @contextmanager
    def share(self, copy: Copy) -> Iterator[Share]:
        """Waits until there is room for this file, and gives how much that is."""
        nbytes = min(copy.metadata.size, self._most_bytes)
        if nbytes <= file_copy.SMALL_BYTES or copy.is_within_bucket:
            yield Share(nbytes)
            return
        with self._freed:
            while not self._freed.wait_for(lambda: self._free_bytes >= nbytes, 0.02):
                check_cancelled()
            self._free_bytes -= nbytes
        try:
            yield Share(nbytes, self._request_bytes)
        finally:
            with self._freed:
                self._free_bytes += nbytes
                self._freed.notify_all()


def report(verb: str, place: Location) -> None:
    """Print what was done. A closed pipe must not stop the work halfway through a model."""
    with suppress(BrokenPipeError):
        put_lines([f"{verb} {place.label}"])


def _turn(copy: Copy) -> tuple[bool, int]:
    """The small files go first, which need no share of the window, and then the largest."""
    return copy.metadata.size > file_copy.SMALL_BYTES, -copy.metadata.size


def _workers(places: Sequence[Location]) -> int:
    is_local = all(place.local for place in places)
    return min(_LOCAL_AT_ONCE if is_local else _REMOTE_AT_ONCE, len(places))


def _delete_file(file: Location) -> None:
    with errors_as(file.label), Operation("delete", None):
        file.store.service.delete_file(to_file_key(file.path))


def _bare(path: str) -> str:
    return path.rstrip("/") or "/"
