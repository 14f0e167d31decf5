"""Azure's blob service, where it needs more care than OpenDAL takes."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain, groupby
from typing import Any

from gds_store.errors import NotFound, StorageFailure, Unsupported
from gds_store.runtime.workers import check_cancelled
from gds_store.services.contract import Metadata
from gds_store.services.http.resource import Target
from gds_store.services.metadata import DIRECTORY
from gds_store.services.opendal.asynchronous import MOST_IN_FLIGHT, as_completed
from gds_store.services.opendal.service import OpendalService
from gds_store.services.retry import repeat

# An anonymous request that names none gets the oldest, whose ETags are spelled otherwise.
_API_VERSION = "2022-11-02"
_NAP_SECONDS, _NAPS_BETWEEN_LOOKS = 0.04, 5


class AzureService(OpendalService):
    """An Azure container.

    In a Data Lake account each folder is also an empty blob, which its metadata gives away.
    """

    most_parts = 49_000
    unpacks_gzip = True

    @property
    def _may_sign(self) -> bool:
        """OpenDAL claims that only of a SAS, but it makes one from an account's key too."""
        return True

    def _sign(self, key: str) -> Target:
        options = self._options
        if not (options.keys() & {"account_key", "sas_token"} or "skip_signature" in options):
            raise Unsupported("only an account's key or a SAS can sign one")
        target = super()._sign(key)
        return target._replace(headers={**target.headers, "x-ms-version": _API_VERSION})

    def _describe(self, theirs: Any) -> Metadata:
        marks = {name.lower(): value for name, value in (theirs.user_metadata or {}).items()}
        is_folder = marks.get("hdi_isfolder") == "true" and not theirs.content_length
        return DIRECTORY if is_folder else super()._describe(theirs)

    def _describe_page(self, page: Sequence[Any]) -> Iterator[tuple[str, Metadata]]:
        """A listing leaves that metadata out, so each empty blob is looked at."""
        found = dict(super()._describe_page(page))
        empty = [path for path, metadata in found.items() if not (metadata.size or metadata.is_dir)]
        stat = self.persistent.to_async_operator().stat
        with closing(as_completed(stat, empty, MOST_IN_FLIGHT)) as batches:
            for path, answer in chain.from_iterable(batches):
                with suppress(NotFound):
                    found[path] = self._describe(self.call(answer.result))
        return iter(found.items())

    def _delete_folder(self, key: str, recursive: bool) -> None:
        """A Data Lake deletes only a folder that is empty, and by its name without a "/"."""
        if key and not self._has_folder_blob(key):
            return super()._delete_folder(key, recursive)
        entries = list(self._entries(f"{key}/", True)) if recursive else []
        self._delete_together([path for path, metadata in entries if not metadata.is_dir])
        folders = {key, *(path for path, metadata in entries if metadata.is_dir)} - {""}
        for _, level in groupby(sorted(folders, key=_depth, reverse=True), _depth):
            self._delete_together(list(level))
        return None

    def _has_folder_blob(self, key: str) -> bool:
        with suppress(NotFound):
            return self.stat_file(key).is_dir
        return False

    def _delete_together(self, paths: Sequence[str]) -> None:
        delete = self.persistent.to_async_operator().delete
        with closing(as_completed(delete, paths, MOST_IN_FLIGHT)) as batches:
            for _, answer in chain.from_iterable(batches):
                self.call(answer.result)

    def _copy(self, source: str, target: str, size: int, seconds: float) -> None:
        """Azure may answer at once and copy later. Until it is done the new blob is empty."""
        super()._copy(source, target, size, seconds)
        attempts, timeout_seconds = self._limits or (1, 0)
        deadline = time.monotonic() + seconds + timeout_seconds
        while size and not repeat(partial(self.stat_file, target), attempts).size:
            if time.monotonic() > deadline:
                fix = "Keep the source. The target is empty until Azure has finished."
                raise StorageFailure("Azure's copy is still pending, or has failed", fix=fix)
            for _ in range(_NAPS_BETWEEN_LOOKS):
                time.sleep(_NAP_SECONDS)
                check_cancelled()


def _depth(path: str) -> int:
    return path.count("/")
