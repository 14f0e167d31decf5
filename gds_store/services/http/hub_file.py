"""One file on the Hugging Face Hub, which is asked only once where its bytes are."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Mapping
from urllib.parse import urlsplit

from gds_store.errors import Changed, StorageFailure
from gds_store.services.http.exchange import request
from gds_store.services.http.link import Link, redirected
from gds_store.services.http.resource import Limits, Resource, Response, Target

_COMMIT = re.compile("[0-9a-f]{40}").fullmatch
_MOST_RENAMES = 10
_NO_HEAD = (405, 501)


class Commit:
    """The commit that the Hub first says a revision stands for. Threads may share it."""

    def __init__(self) -> None:
        self._told: list[str] = []

    @property
    def hash(self) -> str | None:
        return self._told[0] if self._told else None

    def agrees(self, response: Response) -> bool:
        """Whether the answer is of this commit. The first one that names any decides."""
        if not _COMMIT(told := response.headers.get("x-repo-commit", "")):
            return True
        if not self._told:
            self._told.append(told)
        return told == self.hash


class _OtherCommitError(Exception):
    """The owner pushed between this answer and that to another thread."""


class _NoHeadError(Exception):
    """A mirror takes only GET."""


class _Head(Resource):
    def __init__(self, target: Target, commit: Commit, limits: Limits) -> None:
        self._target, self._commit, self.limits = target, commit, limits

    def target(self) -> Target:
        return self._target

    def refused(self, response: Response) -> None:
        if response.status in _NO_HEAD:
            raise _NoHeadError
        self.accept(response)  # What a commit lacks counts too.
        super().refused(response)

    def accept(self, response: Response) -> None:
        if not self._commit.agrees(response):
            raise _OtherCommitError


class HubFile(Link):
    """A file on the Hub. Ranges go to the link that the Hub gives, renewed when it expires.

    The question is a HEAD without a range: a link holds only for the range that it was asked with.

    Args:
        url_at: The file's URL at a commit, or for None at the revision that the user named.
    """

    def __init__(
        self,
        url_at: Callable[[str | None], str],
        headers: Mapping[str, str],
        limits: Limits,
        commit: Commit,
    ) -> None:
        super().__init__(url_at(commit.hash), headers, limits)
        self._url_at, self._commit = url_at, commit
        self._resolving = threading.Lock()
        self._takes_head = True

    def target(self) -> Target:
        with self._resolving:
            if self._last is self._start and self._takes_head:
                try:
                    self._last = self._resolve()
                except _NoHeadError:
                    self._takes_head = False
            if self._last is self._start and (pinned := self._pinned()) != self._start:
                self._last = self._start = pinned
            return self._last

    def refused(self, response: Response) -> None:
        self._require_commit(response)
        super().refused(response)

    def accept(self, response: Response) -> None:
        self._require_commit(response)
        super().accept(response)

    def _require_commit(self, response: Response) -> None:
        if not self._commit.agrees(response):
            raise _changed()

    def _resolve(self) -> Target:
        for _ in range(2):
            try:
                return self._follow(self._pinned())
            except _OtherCommitError:
                pass
        raise _changed()

    def _pinned(self) -> Target:
        return self._start._replace(url=self._url_at(self._commit.hash))

    def _follow(self, target: Target) -> Target:
        for _ in range(_MOST_RENAMES):
            response = request(_Head(target, self._commit, self.limits), redirects=False)
            if "location" not in response.headers:  # A mirror may send the bytes itself.
                return self._pinned()
            asked, target = urlsplit(target.url), redirected(response)
            moved = urlsplit(target.url)
            if moved[:2] != asked[:2] or "/resolve/" not in moved.path:
                return target
        raise StorageFailure("the Hub redirects too often")


def _changed() -> Changed:
    return Changed("the repository got a new commit, and the server does not give the earlier one")
