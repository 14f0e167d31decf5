"""What follows an array's bytes in its file, so that those begin on a page."""

from __future__ import annotations

import os
from contextlib import closing

from gds_store import core
from gds_store.cache.arrays import descriptions, keys
from gds_store.cache.arrays.descriptions import Description
from gds_store.cache.tiers import tags
from gds_store.cache.tiers.folder import CacheEntry, Folder

_LENGTH_BYTES = 4
_OLD_STAND_IN_BYTES = 20  # Any description is longer.
_STAND_IN = tags.mark_of(b"")
_MOST_KNOWN = 4096

# The stored descriptions by their marks, so that few have to be read before their arrays.
_known: dict[str, bytes] = {}


def ending(text: bytes) -> bytes:
    """What follows the key, for a stored description. A stand-in's is empty."""
    return text + len(text).to_bytes(_LENGTH_BYTES, "little")


def remember(text: bytes) -> str:
    """Returns its mark."""
    if len(_known) >= _MOST_KNOWN:
        _known.clear()
    _known[mark := tags.mark_of(text)] = text
    return mark


def is_stand_in(entry: CacheEntry) -> bool:
    """Whether it stands for an array that only its writer's memory holds."""
    if tags.is_tagged(entry):
        return entry.checksum.startswith(_STAND_IN)
    return entry.nbytes == _OLD_STAND_IN_BYTES


def stored_description(folder: Folder, entry: CacheEntry) -> bytes | None:
    """That of a tagged entry, or None if it is damaged. Raises `OSError`."""
    if text := _known.get(mark := entry.checksum[: tags.MARK_DIGITS]):
        return text
    tags.wait_for_writers(folder, [entry])
    with closing(core.File(folder.path_of(entry))) as file:
        text = _text_before(file, entry.nbytes - tags.CHECKSUM_BYTES)
    return text if remember(text) == mark else None


def stored_key(folder: Folder, entry: CacheEntry) -> keys.Key | None:
    """That of a tagged entry, or None if it is damaged or gone."""
    try:
        text = stored_description(folder, entry)
        if not (text and (description := descriptions.decode(text))):
            return None
        start = description.layout.nbytes
        with closing(core.File(folder.path_of(entry))) as file:
            stored = os.pread(file.fd, max(file.size - start, 0), start)
    except OSError:
        return None
    stored = stored[: -len(ending(text)) - tags.CHECKSUM_BYTES]
    return keys.decode(stored) if keys.name_of(stored) == entry.name else None


def old_description(file: core.File) -> Description | None:
    """That of a file of format 1, or None if it is damaged. Raises `OSError`."""
    description = descriptions.decode(text := _text_before(file, file.size))
    is_whole = description and description.layout.nbytes + len(ending(text)) == file.size
    return description if is_whole else None


def _text_before(file: core.File, end: int) -> bytes:
    end -= _LENGTH_BYTES
    nbytes = int.from_bytes(os.pread(file.fd, _LENGTH_BYTES, max(end, 0)), "little")
    return os.pread(file.fd, nbytes, end - nbytes) if nbytes <= end else b""
