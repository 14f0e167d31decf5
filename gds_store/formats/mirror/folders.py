"""The local folders of models: one for each version, private, and never changed once it is there.

A folder is made under another name and then renamed, so processes need no lock.
"""

from __future__ import annotations

import errno
import hashlib
import json
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gds_store import system
from gds_store.errors import PermissionDenied

_ORIGIN = ".gds_store.json"
_DAY_SECONDS = 24 * 3600
# How long an unused folder stays: any, and one of a model that has a newer version.
_KEPT_SECONDS, _OUTDATED_SECONDS = 30 * _DAY_SECONDS, 7 * _DAY_SECONDS
# Of a model that is pushed often, all but the last few versions go much sooner.
_KEPT_VERSIONS, _SURPLUS_SECONDS = 4, 3600


class Origin(NamedTuple):
    """What a local folder mirrors. `url` is None where it would hold a secret, or there is none."""

    url: str | None
    version: str


def origin_of(folder: str | os.PathLike[str]) -> Origin | None:
    """What a folder from `local_folder` mirrors. It is None for any other folder."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        if Path(folder).resolve().parent == _root():  # Others could name any URL.
            return Origin(*json.loads(Path(folder, _ORIGIN).read_bytes())["origin"])
    return None


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def digest_of(contents: Mapping[str, bytes]) -> str:
    return digest([(name, hashlib.sha256(data).digest()) for name, data in contents.items()])


def existing(identity: str, origin: Origin) -> Path | None:
    """The folder of this version, if it holds just what was put there."""
    folder = _place(identity, origin)
    with suppress(OSError, ValueError, LookupError, TypeError):
        if json.loads((folder / _ORIGIN).read_bytes())["files"] == _stamps(folder):
            os.utime(folder)
            return folder
    return None


def publish(identity: str, origin: Origin, contents: Mapping[str, bytes]) -> Path:
    """The folder of this version. The names must be ones that stay within it."""
    if folder := existing(identity, origin):
        return folder
    folder = _place(identity, origin)
    draft = Path(tempfile.mkdtemp(prefix="draft-", dir=folder.parent))
    try:
        for name, data in contents.items():
            (path := draft / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            os.utime(path, (0, 0))  # Any later write then shows.
        (draft / _ORIGIN).write_text(json.dumps({"origin": origin, "files": _stamps(draft)}))
        while not _renamed(draft, folder) and not existing(identity, origin):
            _remove(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    _sweep(folder)
    return folder


def _place(identity: str, origin: Origin) -> Path:
    return _root() / f"{digest(identity, origin.url)}_{origin.version}"


def _stamps(folder: Path) -> dict[str, list[int]]:
    stamps = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            if name != _ORIGIN and not parent.endswith("__pycache__"):
                found = os.lstat(path := os.path.join(parent, name))
                stamps[path[len(str(folder)) :]] = [found.st_size, found.st_mtime_ns]
    return stamps


def _renamed(draft: Path, folder: Path) -> bool:
    try:
        draft.rename(folder)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    return True


def _remove(folder: Path) -> None:
    """Nobody finds it half deleted."""
    with suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(folder.with_name(f"gone-{os.urandom(8).hex()}")))


def _sweep(current: Path) -> None:
    model = current.name.partition("_")[0]
    ages, versions = [], 0
    for folder in current.parent.iterdir():
        with suppress(OSError):
            ages.append((time.time() - folder.stat().st_mtime, folder))
    for age, folder in sorted(ages):
        seconds = _KEPT_SECONDS
        if folder.name.startswith(model):
            versions += 1
            seconds = _OUTDATED_SECONDS if versions <= _KEPT_VERSIONS else _SURPLUS_SECONDS
        if age > seconds:
            with suppress(OSError):
                _remove(folder)


def _root() -> Path:
    """A folder that only this user can enter, as code and private models' files lie there."""
    usual = system.cache_folder("models")
    for root in (usual, Path(tempfile.gettempdir(), f"gds_store-models-{os.geteuid()}")):
        with suppress(OSError):
            if root.is_absolute():
                root.mkdir(0o700, parents=True, exist_ok=True)
                found = root.lstat()
                if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid():
                    if stat.S_IMODE(found.st_mode) != 0o700:
                        root.chmod(0o700)
                    if os.access(root, os.W_OK):
                        return root.resolve()  # as a library may do with a stand-in's path
    cause = "there is no folder of this user's own for a model's small files"
    raise PermissionDenied(cause, fix="Set XDG_CACHE_HOME to one.", path=str(usual))
