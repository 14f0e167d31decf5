"""A repository on the Hugging Face Hub, at the URLs and with the token that huggingface_hub gives.

Its files are read by the remote engine. OpenDAL would ask the Hub anew for each range, which soon
passes the rate limit, so it is left with the writing.
"""

from __future__ import annotations

import copy
import importlib.util
import os
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any
from urllib.parse import quote, urlsplit

from gds_store.errors import (
    IsADirectory,
    NotADirectory,
    NotFound,
    PermissionDenied,
    StoreError,
    Unreachable,
    Unsupported,
)
from gds_store.services.contract import Entry, Metadata, Service, Writer
from gds_store.services.http.hub_file import Commit, HubFile
from gds_store.services.http.resource import Resource
from gds_store.services.http.responses import refusal, with_pause
from gds_store.services.http.service import HttpService
from gds_store.services.http.streams import UrlReader
from gds_store.services.metadata import DIRECTORY
from gds_store.services.opendal.service import OpendalService


def can_read(options: Mapping[str, str]) -> bool:
    return options["repo_type"] != "bucket" and bool(importlib.util.find_spec("huggingface_hub"))


def _digest(item: Any) -> str | None:
    """The hash of a listed file's content, after the name of its kind."""
    if lfs := getattr(item, "lfs", None):
        # A gated repository shows stars in its place to those who may not read it.
        return f"sha256:{lfs.sha256}" if lfs.sha256.isalnum() else None
    return f"git:{blob}" if (blob := getattr(item, "blob_id", None)) else None


class HubService(HttpService):
    """One repository on the Hub. `options` have OpenDAL's names."""

    # The engine would ask the Hub for one file after the other, before it fetched any.
    read_short = Service.read_short
    commit: Commit | None = None  # of a snapshot

    def __init__(self, options: Mapping[str, str]) -> None:
        import huggingface_hub as hub
        import huggingface_hub.constants

        if hub.constants.HF_HUB_OFFLINE:
            fix = "Unset it, or give the model's folder in the Hugging Face cache."
            raise Unsupported("HF_HUB_OFFLINE forbids requests to the Hub", fix=fix)
        endpoint = (
            options.get("endpoint") or os.environ.get("HF_ENDPOINT") or hub.constants.ENDPOINT
        )
        self._options = {**options, "endpoint": endpoint.rstrip("/")}
        self._root = options.get("root", "").strip("/")
        self._repository: dict[str, Any] = {
            name: options.get(name) for name in ("repo_id", "repo_type", "revision")
        }
        saved = None if hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else hub.get_token()
        self._token = options.get("token") or saved or ""
        super().__init__(self._root_at(None), {"token": self._token})

    def __reduce__(self) -> tuple[object, ...]:
        """Without the user's saved token."""
        return HubService, (self._options,), {"limits": self.limits, "commit": self.commit}

    @property
    def is_snapshot(self) -> bool:
        return self.commit is not None

    def snapshot(self) -> Service:
        if self.commit:
            return self
        snapshot = copy.copy(self)
        snapshot.commit = Commit()
        return snapshot

    def credentials_tag(self) -> str | None:
        """A cache's word that a file is current holds for a snapshot only at the same commit."""
        tag = super().credentials_tag()
        return tag if self.commit is None else self.commit.hash and f"{tag} {self.commit.hash}"

    def _at(self, commit: str | None) -> dict[str, Any]:
        return self._repository | ({"revision": commit} if commit else {})

    def _root_at(self, commit: str | None) -> str:
        import huggingface_hub as hub

        endpoint = self._options["endpoint"]
        return hub.hf_hub_url(filename=self._root, endpoint=endpoint, **self._at(commit))

    def _url_at(self, key: str, commit: str | None) -> str:
        if not commit:
            return self._url(key)
        root = urlsplit(self._root_at(commit))._replace(netloc=self.host).geturl()
        return f"{root.removesuffix('/')}/{quote(os.fsencode(key))}" if key else root

    def resource(self, key: str) -> Resource:
        commit = self.commit or Commit()
        return HubFile(partial(self._url_at, key), self._headers, self.limits, commit)

    def open(self, key: str, offset: int, size: int | None) -> UrlReader:
        if not (key or self._root):
            raise IsADirectory("it is a directory")
        try:
            return super().open(key, offset, size)
        except StoreError as error:
            self._advise(error)
            raise

    def _advise(self, error: StoreError) -> None:
        name, revision = self._repository["repo_id"], self._repository["revision"] or "main"
        if isinstance(error, NotFound | PermissionDenied):
            error.fix = f"Check the path, the repository {name!r} and its revision {revision!r}."
            if isinstance(error, PermissionDenied):
                error.fix += " A private or gated one needs HF_TOKEN."

    def stat(self, key: str) -> Metadata:
        try:
            return super().stat(key)
        except (NotFound, IsADirectory) as error:
            with suppress(*[StoreError] if isinstance(error, NotFound) else []):
                if next(self._tree(key, False), None) or not key:
                    return DIRECTORY
            raise

    def list(self, key: str, recursive: bool) -> Iterator[Entry]:
        try:
            yield from self._tree(key, recursive)
        except NotFound:
            with suppress(NotFound, IsADirectory):
                super().stat(key)
                raise NotADirectory("it is a file") from None
            raise

    def _tree(self, key: str, recursive: bool) -> Iterator[Entry]:
        import huggingface_hub as hub

        api = hub.HfApi(self._options["endpoint"], token=self._token or False)
        folder = posixpath.join(self._root, key).strip("/")
        if self.commit and not self.commit.hash:
            # A listing names no commit, but the answer for any file does, even for a missing one.
            with suppress(NotFound, PermissionDenied):
                self.resource(".gitattributes").target()
        repository = self._at(self.commit.hash if self.commit else None)
        try:
            for item in api.list_repo_tree(
                path_in_repo=folder or None, recursive=recursive, **repository
            ):
                size = getattr(item, "size", None)
                # Flows hold other listings against `stat`, whose ETag is the download server's.
                etag = _digest(item) if self.commit else None
                metadata = DIRECTORY if size is None else Metadata(size, False, None, etag)
                yield Entry(item.path.removeprefix(self._root).lstrip("/"), metadata)
        except Exception as error:  # Its HTTP client, and so these classes, differ by version.
            if (response := getattr(error, "response", None)) is None:
                raise Unreachable(f"the listing at {self.host} failed ({error})") from error
            headers = {name.lower(): value for name, value in response.headers.items()}
            self._advise(ours := refusal(response.status_code, headers))
            if isinstance(ours, Unreachable):
                ours = with_pause(ours, response.status_code, headers)
            raise ours from error

    @cached_property
    def _writing(self) -> Service:
        return OpendalService("hf://", self._options)

    def writer(self, key: str, *, if_not_exists: bool, durable: bool, nbytes: int | None) -> Writer:
        return self._writing.writer(
            key, if_not_exists=if_not_exists, durable=durable, nbytes=nbytes
        )

    def delete(self, key: str, recursive: bool) -> None:
        self._writing.delete(key, recursive)
