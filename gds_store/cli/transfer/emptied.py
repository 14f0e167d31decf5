"""The wait for an S3 server to remove emptied folders, before files take their names.

SeaweedFS has real folders. Some time after one's last object has gone, it deletes whatever has that
folder's name by then, a file too. The name is safe only once the server has removed the folder
itself, so we must not. Other servers list no folder without objects, and there is no wait.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterable
from contextlib import suppress

from gds_store import AlreadyExists, NotFound, StoreError
from gds_store.cli.locations import Location
from gds_store.cli.terminal import print_error
from gds_store.paths import to_file_key

# SeaweedFS 4.18 takes some 15 seconds, and later releases up to 150.
_TIMEOUT_SECONDS, _POLL_SECONDS = 180.0, 1.0


def is_in_s3(place: Location) -> bool:
    return not place.local and bool(re.search(r"\bs3a?://", place.label, re.IGNORECASE))


def delete_markers(folders: Iterable[Location]) -> None:
    """Call it while they hold their objects. The server would keep a folder that has a marker."""
    for folder in folders:
        with suppress(StoreError):  # If a marker stays, the wait reports it.
            folder.store.service.delete_dir(to_file_key(folder.path))


def await_removal(folders: Iterable[Location]) -> None:
    """Return once the server lists none of them, or raise."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    for folder in filter(_is_listed, folders):
        print_error(f"{folder.label}: waiting for the server to remove the emptied folder")
        while _is_listed(folder):
            if time.monotonic() > deadline:
                raise AlreadyExists(
                    "the server keeps the emptied folder, so the file is not copied",
                    fix="Once the folder is gone, run sync again.",
                    path=folder.label,
                )
            time.sleep(_POLL_SECONDS)


def _is_listed(folder: Location) -> bool:
    """SeaweedFS shows an empty folder only in the whole listing of its parent."""
    with suppress(NotFound):
        return any(entry.path == folder.name for entry in folder.parent.entries())
    return False
