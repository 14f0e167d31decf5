"""One version of a model's folder, mirrored on the local disk without its weights."""

from __future__ import annotations

import copy
import json
import os
import posixpath
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from gds_store.errors import (
    Changed,
    FormatError,
    InvalidPath,
    NotFound,
    PermissionDenied,
    StoreError,
    Unsupported,
)
from gds_store.formats.mirror import folders, stand_ins
from gds_store.formats.mirror.folders import Origin
from gds_store.formats.mirror.listing import (
    ADAPTER,
    AT_ONCE,
    CONFIG,
    NAME_THE_WEIGHTS,
    is_index,
    list_model,
    named_in,
)
from gds_store.formats.save.model_names import is_config
from gds_store.formats.save.pending import HIDDEN
from gds_store.paths import to_key
from gds_store.runtime.workers import for_each
from gds_store.services import urls
from gds_store.store import Store
from gds_store.store.handle import Handle
from gds_store.store.locations import Location, locate

ATTEMPTS = 8
_HEAD_BYTES = 64 << 10
_MAX_TOTAL_BYTES = 1 << 30
_BASE = "base_model_name_or_path"
_SHOWN_ROOT = re.compile(r"'((?:/|(?:s3|gs|gcs|az|azblob)://)[^?\\]*)'")
# An adapter's config may come from anyone, so it chooses no host and no settings.
_is_plain_url = re.compile(r"(s3a?|gs|gcs|az|azblob|hf|file)://[^?]*").fullmatch


class Mirror:
    """A local folder with a model's small files, and stand-ins for its weights, of one version.

    Args:
        subfolder: Leave out the other subfolders.
        variant: The variant of weights to look for, where the store cannot list.
        copied: Files to copy even though they hold weights.
        url: For a store and a path, the URL by which another process can reach them.
        with_base: If it holds an adapter, mirror the base model too, and name that folder instead.

    Attributes:
        name: The URL without secrets, or the path in a store that has no URL.
        base: The mirror of an adapter's base model, or the error that came instead.
    """

    folder: Path
    origin: Origin

    def __init__(
        self,
        location: Location,
        *,
        subfolder: str = "",
        variant: str | None = None,
        copied: Collection[str] = (),
        url: str | None = None,
        with_base: bool = True,
    ) -> None:
        store, self._path = locate(location)
        # A copy stays open when the caller closes its store.
        self.store, self._location = copy.copy(store.snapshot()), location
        self._subfolder, self._variant, self._copied = to_key(subfolder), variant, copied
        self._with_base = with_base
        url = url if isinstance(location, tuple) else os.fspath(location)
        self._root = _root_of(store) if isinstance(location, tuple) else ""
        in_store = (self._root + to_key(self._path)).removesuffix("/")
        self.name = in_store if url is None else urls.label(url)
        self._url = _absolute(self.name) if url == self.name else None
        self.base: Mirror | StoreError | None = None
        self._list = partial(list_model, self.store, self._path, self._subfolder, variant)
        self._handles: dict[str, Handle] = {}
        for attempts_left in reversed(range(ATTEMPTS)):
            try:
                self.listing = self._list()
                self._mirror()
                return
            except Changed:
                self.close()
                if not attempts_left:
                    raise
            except (NotFound, PermissionDenied) as error:
                if self.store.remote and error.path in (self._path, to_key(self._path)):
                    whole = posixpath.join(self.name, self._subfolder).removesuffix("/")
                    error.path = error.filename = whole
                raise

    def is_current(self) -> bool:
        """Whether the store still lists this version."""
        try:
            return self._list() == self.listing
        except (Changed, NotFound):
            return False

    def stand_in_at(self, path: str) -> str | None:
        """The name of the file of weights for which this local path stands, if it does."""
        name = os.path.abspath(path).removeprefix(f"{self.folder}/")
        return name if name in self.listing.files and self._is_stand_in(name) else None

    def open(self, names: Collection[str]) -> list[Handle]:
        """Lasting handles on these files. It raises `Changed` unless they are of this version."""
        known = self._handles  # Another thread may close them.
        new = [name for name in names if name not in known]
        opened: dict[str, Handle] = {}

        def open_one(name: str) -> None:
            (file := self._open(name)).rest()
            opened[name] = file

        for_each(open_one, new, self._workers(new))
        self.confirm(opened.values())
        self._handles = known = known | opened
        return [known[name] for name in names]

    def confirm(self, files: Iterable[Handle]) -> None:
        """Raise `Changed` unless these are of this version."""
        listed = dict(self.listing.files.values())
        for file in files:
            seen, version = listed.get(to_key(file.path)), file.version
            if not seen or seen.size != version.size or seen.tag not in (None, version.tag):
                # Some services spell a version differently in a listing.
                return self._require_current()
        return None

    def close(self) -> None:
        """Let go of the open files. It can still be used."""
        files, self._handles = self._handles, {}
        for file in files.values():
            file.close()
        if isinstance(self.base, Mirror):
            self.base.close()

    def _require_current(self) -> None:
        if not self.is_current():
            raise Changed("the model was replaced while it was read", path=self._path)

    def _is_stand_in(self, name: str) -> bool:
        size = self.listing.files[name].version.size
        return name not in self._copied and stand_ins.is_stood_in_for(name, size)

    def _workers(self, names: Collection[str]) -> int:
        return min(len(names), AT_ONCE) if self.store.remote else 1

    def _open(self, name: str) -> Handle:
        key, version = self.listing.files[name]
        head_bytes = _HEAD_BYTES if self._is_stand_in(name) else version.size
        try:
            return Handle(self.store, key, lasting=True, head_bytes=head_bytes)
        except NotFound:
            self._require_current()
            raise

    def _mirror(self) -> None:
        files, adapter = self.listing.files, posixpath.join(self._subfolder, ADAPTER)
        identity = self.store.service.identity(to_key(self._path)) or self.name
        versions = [(name, file.version) for name, file in files.items()]
        version = folders.digest(versions, self.listing.names_weights, sorted(self._copied))
        # Otherwise only the bytes tell one version from another.
        is_told = adapter not in files and all(file.version.tag for file in files.values())
        self.origin = Origin(self._url, version)
        if is_told and (folder := folders.existing(identity, self.origin)):
            self.folder = folder
            return
        contents, is_whole = self._fetch()
        if adapter in files and self._with_base:
            contents[adapter] = self._with_local_base(contents[adapter])
        if self.listing.names_weights and (config := _object_in(contents.get(CONFIG, b""))):
            config.pop("transformers_weights", None)
            contents[CONFIG] = json.dumps(config).encode()
        if not (is_told and is_whole):
            tags = sorted((name, file.version.tag) for name, file in self._handles.items())
            version = folders.digest(version, tags, folders.digest_of(contents))
            self.origin = Origin(self._url, version)
        self.folder = folders.publish(identity, self.origin, contents)

    def _fetch(self) -> tuple[dict[str, bytes], bool]:
        """What each local file is to hold, and whether all could be read."""
        files = self.listing.files
        small = {name for name in files if not self._is_stand_in(name)}
        if sum(files[n].version.size for n in small - {*self._copied}) > _MAX_TOTAL_BYTES:
            cause = f"the folder holds more than {_MAX_TOTAL_BYTES >> 30} GiB besides weights"
            raise Unsupported(cause, fix=NAME_THE_WEIGHTS, path=self._path)
        names = [name for name in files if name in small or name.endswith(".safetensors")]
        contents, opened = dict.fromkeys(files, stand_ins.UNREADABLE), {}

        def fetch(name: str) -> None:
            try:
                file = self._open(name)
            except (NotFound, PermissionDenied):
                # A link that leads nowhere, or another's file, matters only if it is used.
                if posixpath.basename(name) in (CONFIG, ADAPTER):
                    raise
                return
            is_small = name in small
            contents[name] = file.read(0, file.size) if is_small else stand_ins.header_alone(file)
            file.rest()
            opened[name] = file

        for_each(fetch, names, self._workers(names))
        self.confirm(opened.values())
        self._handles = {name: file for name, file in opened.items() if name not in small}
        if any(HIDDEN.encode() in contents[name] for name in filter(is_config, contents)):
            self._require_current()  # A save began after the listing.
        for name in filter(is_index, small):
            _require_within(files[name].key, named_in(contents[name]))
        return contents, len(opened) == len(names)

    def _with_local_base(self, text: bytes) -> bytes:
        if not isinstance(name := (config := _object_in(text)).get(_BASE), str):
            return text
        try:
            if (location := self._location_of(name)) is None:
                return text
            self.base = Mirror(location, variant=self._variant, with_base=False)
        except StoreError as error:  # The caller may bring a base model of its own.
            self.base = error
            return text
        return json.dumps(config | {_BASE: str(self.base.folder)}).encode()

    def _location_of(self, name: str) -> Location | None:
        """None leaves the name to the library, which looks on the local disk and on the Hub."""
        if isinstance(self._location, tuple):
            if self._root and f"{name}/".startswith(self._root):
                return self._location[0], name[len(self._root) :]
            with suppress(InvalidPath, PermissionDenied):
                if "://" not in name and self._location[0].exists(posixpath.join(name, CONFIG)):
                    return self._location[0], name
        elif re.match("https?://", name) and name.split("/")[:3] == self.name.split("/")[:3]:
            return name
        return name if _is_plain_url(name) and "::" not in name else None


def is_usable_in_place(folder: str, subfolder: str) -> bool:
    """Whether a library finds the right model in this local folder, without a mirror."""
    try:
        inner = os.listdir(os.path.join(folder, subfolder))
        names = {*os.listdir(folder), *inner} if subfolder else {*inner}
        adapter = Path(folder, subfolder, ADAPTER).read_bytes() if ADAPTER in inner else b""
    except OSError:
        return False
    is_being_saved = any(name.startswith(HIDDEN) for name in names)
    is_hub_cache = "snapshots" in names and CONFIG not in names
    return not (is_being_saved or is_hub_cache or "://" in str(_object_in(adapter).get(_BASE)))


def _root_of(store: Store) -> str:
    """A bucket's URL or a folder's path, with a final "/". Other stores have no such name.

    A bare path would not do for an adapter's base model: "team/model" is also a name on the Hub.
    """
    found = _SHOWN_ROOT.fullmatch(repr(store.service))
    return posixpath.join(found[1], "") if found else ""


def _absolute(url: str) -> str:
    scheme, rest = urls.parse(url)
    return url if scheme else os.path.abspath(rest)


def _object_in(text: bytes) -> dict[str, object]:
    """Its library will say what is wrong with a file that holds none."""
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    return {}


def _require_within(index: str, shards: list[str]) -> None:
    for shard in shards:
        if shard.startswith("/") or ".." in shard.split("/"):
            raise FormatError(f"it names a shard outside its folder, {shard!r}", path=index)
