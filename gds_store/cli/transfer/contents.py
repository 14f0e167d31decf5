"""Whether two files of one size have the same bytes, as far as that shows without a request."""

from __future__ import annotations

import hashlib
import re
from typing import Any

from gds_store import system
from gds_store.cli.locations import Location
from gds_store.cli.sizes import MIB
from gds_store.runtime.workers import check_cancelled, for_each
from gds_store.services.http.upload import part_bytes
from gds_store.store.handle import Handle

_STEP_BYTES = 4 * MIB
# S3's ETag is the MD5 of the bytes, or that of the parts' MD5s and their number. The Hub's
# listing has SHA-256 for large files, and git's hash for the rest.
_digest = re.compile(r"(?P<md5>[0-9a-f]{32})(?:-(?P<parts>\d+))?|(?P<kind>sha256|git):(?P<hex>\w+)")
# Those of the AWS CLI, of MinIO's client and release 0.2, of rclone, and of s5cmd and s3fs.
_USUAL_PART_BYTES = 8 * MIB, 16 * MIB, 5 * MIB, 50 * MIB


def are_known_equal(a: Location, a_etag: str | None, b: Location, b_etag: str | None) -> bool:
    """False also where there is no telling. It reads local files, and no remote ones."""
    if a.local and b.local:
        return _have_same_bytes(a, b)
    if a.local or b.local:
        return _has_digest(*((a, b_etag) if a.local else (b, a_etag)))
    return a_etag == b_etag and bool(_digest.fullmatch(a_etag or ""))


def bare_etag(etag: str | None) -> str | None:
    """Without its quotes, if it tells versions apart. Some gateways give zeros for every file."""
    etag = (etag or "").strip('"')
    return None if etag.startswith("W/") or re.fullmatch(r"0*(-1)?", etag) else etag


def _have_same_bytes(a: Location, b: Location) -> bool:
    with Handle(a.store, a.path) as one, Handle(b.store, b.path) as other:
        for offset in range(0, max(one.size, other.size), _STEP_BYTES):
            check_cancelled()
            if one.read(offset, _STEP_BYTES) != other.read(offset, _STEP_BYTES):
                return False
    return True


def _has_digest(local: Location, etag: str | None) -> bool:
    if not (told := _digest.fullmatch(etag or "")):
        return False
    with Handle(local.store, local.path) as file:
        if kind := told["kind"]:
            start = hashlib.sha256() if kind == "sha256" else _git_blob(file.size)
            return _hash(start, file, 0, file.size).hex() == told["hex"]
        if not told["parts"]:
            return _hash(_md5(), file, 0, file.size).hex() == told["md5"]
        sizes = {part_bytes(1, file.size), *_USUAL_PART_BYTES}
        fitting = {min(n, file.size) for n in sizes if -(-file.size // n) == int(told["parts"])}
        return any(_md5_of_parts(file, nbytes) == told["md5"] for nbytes in sorted(fitting))


def _md5_of_parts(file: Handle, nbytes: int) -> str:
    offsets, digests = range(0, file.size, nbytes), dict[int, bytes]()

    def hash_part(offset: int) -> None:
        digests[offset] = _hash(_md5(), file, offset, min(offset + nbytes, file.size))

    for_each(hash_part, offsets, min(len(offsets), system.cores()))
    whole = _md5()
    whole.update(b"".join(digests[offset] for offset in offsets))
    return str(whole.hexdigest())


def _hash(state: Any, file: Handle, start: int, end: int) -> bytes:
    for offset in range(start, end, _STEP_BYTES):
        check_cancelled()
        state.update(file.read(offset, min(_STEP_BYTES, end - offset)))
    return bytes(state.digest())


def _md5() -> Any:
    return hashlib.md5(usedforsecurity=False)


def _git_blob(nbytes: int) -> Any:
    return hashlib.sha1(b"blob %d\0" % nbytes, usedforsecurity=False)
