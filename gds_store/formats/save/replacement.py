"""The protocol by which a save replaces a checkpoint of many files, whole or not at all.

A save writes data files under new names, and then the manifest that names them. From before the
first until after the last it holds a claim. It writes the manifest under a lock, and only if it
still has its claim, which a later save takes away. So the last to begin wins, and the other raises.
Both are files, written before their writer looks for others, so that one of two is always seen.
docs/formats.md has the layout.
"""

from __future__ import annotations

import itertools
import logging
import os
import re
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial

from gds_store import system
from gds_store.errors import (
    Changed,
    InvalidPath,
    NotADirectory,
    NotFound,
    Operation,
    PermissionDenied,
    StoreError,
    TimedOut,
    Unsupported,
)
from gds_store.formats.save import claims
from gds_store.paths import to_key
from gds_store.runtime.process import after_fork
from gds_store.runtime.workers import and_finally, check_cancelled, shielded
from gds_store.services.contract import Metadata
from gds_store.store import Store
from gds_store.store.order import bare
from gds_store.store.together import together

# How long a save waits for another's lock.
LOCK_SECONDS = 30.0
# How long the lock of another machine keeps that save's files from being swept.
LOCK_LIFETIME = timedelta(minutes=15)

_POLL_SECONDS = 0.05
_CLAIM, _LOCK = "saving", "committing"
# A store may well let a user write, and not list or delete.
_REFUSALS = (Unsupported, PermissionDenied)

log = logging.getLogger("gds_store")

_numbers = itertools.count()
# This process's saves that have not ended, by token.
_pending: weakref.WeakValueDictionary[str, Replacement] = weakref.WeakValueDictionary()
after_fork(_pending.clear)


class FileSet(ABC):
    """The files of one checkpoint, which lie in one folder.

    Attributes:
        folder: Empty, or a key and a final "/".
        prefix: What the names of its data files and claims begin with.
        manifests: The paths of the files at which a reader starts.
    """

    store: Store
    folder: str
    prefix: str
    manifests: Sequence[str]

    @abstractmethod
    def is_data(self, name: str) -> bool:
        """Whether a file of this name is of no use unless a manifest names it."""

    @abstractmethod
    def named(self) -> set[str]:
        """The paths of the data files that the manifests name now, whatever a cache holds."""

    def names(self) -> list[str]:
        with suppress(NotFound):
            return list(self.store.names(self.folder, self.prefix))
        return []

    def stat(self, path: str) -> Metadata | None:
        """Where the user may read but not list, a bucket answers "denied" for what is missing."""
        self.store.revalidate(path)
        try:
            with Operation("stat", path):
                return self.store.service.stat_file(to_key(path))
        except (NotFound, NotADirectory, InvalidPath):
            pass
        except PermissionDenied:
            if not self.store.remote:
                raise
        return None

    def delete(self, path: str) -> None:
        """A file that one save alone writes, so that no other write has to be waited for."""
        with Operation("delete", path):
            self.store.service.delete_file(to_key(path))

    def marker(self, name: str) -> tuple[str, str] | None:
        """The token and the kind of a claim or a lock."""
        found = re.fullmatch(rf"{re.escape(self.prefix)}([0-9a-f]{{16}})\.({_CLAIM}|{_LOCK})", name)
        return (found[1], found[2]) if found else None


class Replacement:
    """One save: `begin`, new data files, `commit`, and in any case `end`.

    Among the saves of one process, it takes its place in the order when it is made.

    Attributes:
        written: The paths of its data files, which `end` deletes unless they were committed.
        target, number: What it replaces, and its place in that order.
        thread: The one that called `begin`, once that may have written something.
        listed: The names that `begin` found before its claim, unless it may not list.
        old: What `begin` found next at the path of each manifest.
    """

    def __init__(self, files: FileSet) -> None:
        self.files, self.token, self.written = files, os.urandom(8).hex(), set[str]()
        service, key = bare(files.store.service), files.folder + files.prefix
        self.target, self.number = service.identity(key) or (service, key), next(_numbers)
        self.thread: threading.Thread | None = None
        self.listed: list[str] | None = None
        self.old: list[Metadata | None] = []
        self._earlier: list[str] = []
        self._expects_old = False
        self._replaced = set[str]()
        self._is_overtaken = self._is_locked = self._has_published = self._is_in_doubt = False
        _pending[self.token] = self

    def run(self, save: Callable[[], None]) -> None:
        """Call `save`, which writes the data files and commits, between `begin` and `end`."""

        def begun() -> None:
            self.begin()
            save()

        and_finally(begun, self.end)

    def begin(self) -> None:
        """It sweeps first, or a job that is killed in every save would fill the disk."""
        with suppress(*_REFUSALS):
            self.listed = self.files.names()
        names, self.thread = self.listed or [], threading.current_thread()
        writers = {token: self._writer(token, kind) for token, kind in self._markers(names)}
        # If none of them lives, whoever changes a manifest began later.
        self._expects_old = set(writers.values()) <= {"dead"}
        self.old, _, is_untidy = together(
            self.files.store,
            self._current_versions,
            partial(self._write, _CLAIM, durable=True),  # It may make the folder, and syncs that.
            partial(self._may_be_untidy, names),
        )
        self._earlier = [
            token
            for token, _ in self._markers(names, _CLAIM)
            if _pending.get(token, self).number <= self.number
        ]
        # One that is known to be running may go on, so that slow saves do not all stop each other.
        self._revoke(token for token in self._earlier if writers[token] != "running")
        if is_untidy:
            with self.tidying():
                self._sweep(names)

    def commit(self, publish: Callable[[], None]) -> None:
        """Call `publish` to write the manifest.

        Raises:
            Changed: A save that began later has taken this one's place.
            TimedOut: Another save on this machine is stuck in its own commit.
        """
        is_alone, since = self._lock(), time.monotonic()
        has_news, has_claim, replaced = together(
            self.files.store, self._has_news, self._has_claim, self._old_data if is_alone else set
        )
        if self._is_overtaken or has_news or not has_claim:
            raise self.overtaken()
        self._revoke(self._earlier)
        self._replaced, self._has_published = replaced, True
        try:
            publish()
        except BaseException as error:
            # If the server may yet take the manifest, its files must stay.
            is_interrupted = self.files.store.remote and not isinstance(error, Exception)
            self._is_in_doubt = is_interrupted or isinstance(error, ConnectionError | TimeoutError)
            raise
        for other in filter(None, (reference() for reference in _pending.valuerefs())):
            if other.target == self.target and other is not self:
                other.note_commit(self.number)
        if time.monotonic() - since > LOCK_SECONDS and not self._has_claim():
            cause = "it stalled in its commit, and may have replaced a save that began later"
            raise Changed(cause, operation="save", path=self.files.manifests[0])

    def note_commit(self, number: int) -> None:
        """Another save of this process, with this place in the order, has changed the manifest."""
        self._is_overtaken |= number > self.number
        self._expects_old = False

    def overtaken(self) -> Changed:
        cause = "a save that began later has taken this one's place"
        fix = "Let one save end before the next begins, and let only one process make it."
        return Changed(cause, fix=fix, operation="save", path=self.files.manifests[0])

    def sync(self) -> None:
        """Within `publish`, make a deletion durable, by a write that syncs the folder."""
        self._write(_LOCK, durable=True)

    def end(self) -> None:
        """Give up the lock and the claim, and delete what no manifest names. It may be repeated."""
        _pending.pop(self.token, None)
        if self._is_in_doubt or self.thread is None:
            return
        with self.tidying():
            shielded(self._clean_up)  # A save that was cancelled has to as well.

    def _clean_up(self) -> None:
        files, kinds = self.files, [_LOCK, _CLAIM] if self._is_locked else [_CLAIM]
        release = partial(self._delete, [self._path(self.token, kind) for kind in kinds])
        if self._has_published:
            _, named, names = together(files.store, release, files.named, self._listing)
            self._delete(doomed := (self.written | self._replaced) - named)
            is_untidy = bool(self._markers(names, _LOCK) or self._data(names) - named - doomed)
        else:
            release()
            self._delete(self.written)
            is_untidy = self._may_be_untidy(names := self._listing())
        if is_untidy:
            self._sweep(names)

    def _lock(self) -> bool:
        """Whether it is the only holder. It passes another machine's lock after `LOCK_SECONDS`."""
        deadline, self._is_locked = time.monotonic() + LOCK_SECONDS, True
        while True:
            self._write(_LOCK, durable=False)
            holders = self._holders()
            is_late = time.monotonic() >= deadline
            if set(holders.values()) <= (
                {"this thread", "unknown"} if is_late else {"this thread"}
            ):
                return not holders
            with suppress(*_REFUSALS):
                self.files.delete(self._path(self.token, _LOCK))
            if is_late:
                cause = "another save on this machine does not finish its commit"
                raise TimedOut(cause, operation="save", path=self._path(min(holders), _LOCK))
            time.sleep(_POLL_SECONDS * system.random_fraction())
            check_cancelled()

    def _holders(self) -> dict[str, str]:
        """The writers of the other locks that count, by token. The rest are deleted."""
        holders = {}
        for token, _ in self._markers(self._listing(), _LOCK):
            path, writer = self._path(token, _LOCK), self._writer(token, _LOCK)
            if writer == "unknown" and (found := self.files.stat(path)) and found.modified:
                writer = "dead" if datetime.now(UTC) - found.modified > LOCK_LIFETIME else writer
            if writer == "dead":
                with suppress(*_REFUSALS):
                    self.files.delete(path)
            else:
                holders[token] = writer
        return holders

    def _writer(self, token: str, kind: str) -> str:
        """This thread's own other save has failed, or else a signal handler has interrupted it."""
        try:
            writer = claims.writer_of(self.files.store, self._path(token, kind))
        except PermissionDenied:
            return "unknown"
        if writer != "this process":
            return writer
        if not (other := _pending.get(token)) or not (other.thread and other.thread.is_alive()):
            return "dead"
        return "this thread" if other.thread is threading.current_thread() else "running"

    def _revoke(self, tokens: Iterable[str]) -> None:
        for token in tokens:
            with suppress(*_REFUSALS):
                self.files.delete(self._path(token, _CLAIM))

    def _may_be_untidy(self, names: list[str]) -> bool:
        """Whether a sweep is worth its calls."""
        if self._markers(names, _LOCK):
            return True
        with self.tidying():
            return bool((found := self._data(names)) and found - self.files.named())
        return False

    def _sweep(self, names: list[str]) -> None:
        """Of these, delete the data files that no manifest names, or ever will."""
        # In this order, as a save has its lock before it can lose its claim and still commit.
        if not self._markers(self.files.names(), _CLAIM) and not self._holders():
            self._delete(self._data(names) - self.files.named())

    def _delete(self, paths: Iterable[str]) -> None:
        together(self.files.store, *(partial(self.files.delete, path) for path in paths))

    def _data(self, names: list[str]) -> set[str]:
        return {self.files.folder + name for name in names if self.files.is_data(name)}

    def _old_data(self) -> set[str]:
        """What the manifests name. The sweep finds those too, unless they have others' names."""
        if any(self.old) or not self._expects_old:
            with suppress(StoreError):
                return self.files.named()
        return set()

    def _listing(self) -> list[str]:
        with suppress(*_REFUSALS):
            return self.files.names()
        return []

    def _markers(self, names: list[str], kind: str | None = None) -> list[tuple[str, str]]:
        """Those of other saves."""
        found = filter(None, map(self.files.marker, names))
        return [each for each in found if each[0] != self.token and kind in (None, each[1])]

    def _current_versions(self) -> list[Metadata | None]:
        files = self.files
        return together(files.store, *(partial(files.stat, path) for path in files.manifests))

    def _has_news(self) -> bool:
        return self._expects_old and self.old != self._current_versions()

    def _has_claim(self) -> bool:
        self.files.store.revalidate(path := self._path(self.token, _CLAIM))
        return self.files.store.exists(path)

    def _write(self, kind: str, *, durable: bool) -> None:
        self.files.store.write(self._path(self.token, kind), claims.signature(), durable=durable)

    def _path(self, token: str, kind: str) -> str:
        return f"{self.files.folder}{self.files.prefix}{token}.{kind}"

    @contextmanager
    def tidying(self) -> Iterator[None]:
        """Steps whose failure costs only space, and so does not fail the save."""
        try:
            yield
        except StoreError as error:
            report = log.info if isinstance(error, _REFUSALS) else log.warning
            report("old files of %r may be left behind: %s", self.files.manifests[0], error)
