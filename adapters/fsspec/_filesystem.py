"""The filesystem, and the half of it that moves bytes."""

from __future__ import annotations

import inspect
import mimetypes
import os
import shutil
import sys
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import fsspec
from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.compression import compr
from fsspec.core import get_compression
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import isfilelike

from gds_store import Changed, InvalidPath, Store, Unsupported
from gds_store.raw import Array, Handle, for_each, io_depth, redact
from gds_store.raw.clients import without_secrets

from ._batches import Batches
from ._files import CompressingFile, ReadingFile, WritingFile, WritingText
from ._targets import Local, Target, Wrapped, keep_private, require_existing, spell_local
from ._tree import Tree, is_local_url

_SETTINGS = inspect.signature(Store).parameters.keys() - {"url", "options"}
# Options that libraries give to any filesystem, and that do not change what is read or written.
_FILESYSTEM_HINTS = {"asynchronous", "auto_mkdir", "loop"}
_LISTING_HINTS = {"listings_expiry_time", "max_paths", "use_listings_cache"}
_FILE_HINTS = {"batch_size", "block_size", "cache_options", "cache_type", "fill_cache", "size"}


class _Checked(type(Tree)):  # type: ignore[misc]
    """A metaclass that sees each call of the class, also those that fsspec's cache answers."""

    def __call__(cls, *arguments: Any, _relative_url: bool = False, **options: Any) -> Any:
        filesystem = super().__call__(*arguments, **options)
        if _relative_url and not filesystem.target.is_local:
            cause = "a relative gds:// URL is a local path, and the options name another filesystem"
            raise InvalidPath(cause, fix='Write it as a chain, such as "gds::s3://bucket/key".')
        return filesystem


class GdsFileSystem(Batches, metaclass=_Checked):
    """Local files, or those of another filesystem, to and from host or GPU memory.

    Args:
        fs: The filesystem to wrap. The default is the local one.
        target_protocol: The protocol of the filesystem to wrap, in place of `fs`.
        target_options: Its options.
        fo: Ignored. fsspec passes the path of a chained URL in it.
        **options: Those of `Store`, such as `device`. The rest go to `target_protocol`.
    """

    _strip_tokenize_options = ("fo",)

    def __init__(
        self,
        *,
        fs: Any = None,
        target_protocol: str | None = None,
        target_options: Mapping[str, Any] | None = None,
        fo: object = None,
        **options: Any,
    ) -> None:
        settings = {name: options.pop(name) for name in _SETTINGS & options.keys()}
        options = {name: options[name] for name in options.keys() - _FILESYSTEM_HINTS}
        if target_protocol is not None:
            if fs is not None:
                raise ValueError("give either fs or target_protocol, not both")
            fs = fsspec.filesystem(target_protocol, **options | dict(target_options or {}))
        elif unknown := sorted({*options, *(target_options or ())} - _LISTING_HINTS):
            raise TypeError(f"no option is called {unknown[0]!r}; there are {sorted(_SETTINGS)}")
        is_local = fs is None or type(fs) is LocalFileSystem
        target: Target = Local(settings) if is_local else Wrapped(fs, settings)
        super().__init__(target)
        self._requires_gds = settings.get("gds") == "require"

    @staticmethod
    def _get_kwargs_from_urls(path: str) -> dict[str, Any]:
        return {"_relative_url": True} if is_local_url(path) and path[6] != "/" else {}

    def to_json(self, *, include_password: bool = False) -> str:
        """As `to_dict`."""
        return str(super().to_json(include_password=include_password))

    def to_dict(self, *, include_password: bool = False) -> dict[str, Any]:
        """The filesystem's options. Without `include_password` no secret is left, at any depth."""
        found: dict[str, Any] = super().to_dict(include_password=include_password)
        if include_password:
            return found
        if wrapped := found.get("fs"):  # Only its name tells that an argument is a secret.
            names = list(inspect.signature(type(self.storage_options["fs"]).__init__).parameters)
            wrapped.update(zip(names[1:], wrapped["args"], strict=False), args=[])
        return dict(without_secrets(found))

    def open(
        self,
        path: Any,
        mode: str = "rb",
        block_size: int | str | None = None,
        cache_options: object = None,
        compression: str | None = None,
        **options: Any,
    ) -> Any:
        """A file. In binary and without compression it takes device memory, as a store's does."""
        codec = compression and get_compression(self._spell(path), compression)
        if "b" not in mode and "r" not in mode:
            text = {k: options.pop(k) for k in ("encoding", "errors", "newline") if k in options}
            binary = mode.replace("t", "") + "b"
            file = self.open(path, binary, block_size, None, codec, **options)
            # In a cycle of garbage, the compressor may be closed before the text is flushed.
            return WritingText(file, write_through=bool(codec), **text)
        if not codec or "r" in mode:
            return super().open(path, mode, block_size, cache_options, codec, **options)
        file = super().open(path, mode, block_size, **options)
        return CompressingFile(file, compr[codec](file, mode=mode[0]))

    def _open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | str | None = None,
        autocommit: bool = True,
        _content_type: str | None = None,
        **options: Any,
    ) -> ReadingFile | WritingFile:
        self._check(options)
        path = self._spell(path)
        if mode == "rb":
            if isinstance(block_size, int) and block_size > 0:
                return self.target.call(ReadingFile, path, self, path, block_size)
            if self.target.is_local:
                return self.target.call(ReadingFile, path, self, path, None)
            usual = getattr(self.target.filesystem, "default_block_size", None) or self.blocksize
            return self.target.call(ReadingFile, path, self, path, usual, adapts=True)
        if self.target.is_local and sorted(mode) in (["+", "b", "w"], ["+", "b", "x"]):
            mode = f"{max(mode)}b+"
        elif mode not in ("wb", "xb", "ab"):
            raise ValueError(
                f'mode must be "r", "w", "x" or "a", or for a local file "w+" or "x+", not {mode!r}'
            )
        if mode == "ab" and not autocommit:
            raise Unsupported("an append cannot be undone, so it cannot be part of a transaction")
        target = self.target.typed(_content_type) if _content_type else self.target
        return target.write(WritingFile, path, self, path, mode, autocommit)

    def _check(self, options: Mapping[str, Any]) -> None:
        """The local filesystem ignores a call's options. To another, `version_id` would matter."""
        if not self.target.is_local and (unknown := sorted(options.keys() - _FILE_HINTS)):
            raise TypeError(f"gds:: cannot pass {unknown[0]!r} on; set it on the filesystem")

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **options: Any
    ) -> bytes:
        """The file's bytes, cut as by `[start:end]`."""
        if options:
            self._check(options)
        if self._requires_gds:
            _warn_if_zarr_wants_a_gpu()
        start = start or 0
        if start < 0 or (end is not None and end < 0):
            with self._handle(path) as file:
                return file.read(*_span(file.size, start, end))
        size = None if end is None else max(end - start, 0)
        return self.target.call(
            partial(Store.read_bytes, clamp=True), self._spell(path), start, size
        )

    def cat_array(
        self,
        path: str,
        start: int | None = None,
        end: int | None = None,
        *,
        device: str | None = None,
    ) -> Array:
        """As `cat_file`, into a new one-dimensional uint8 array on `device`."""
        with self._handle(path) as file:
            target = file.store.allocator(device)
            return target.finish(file.read_as(target, *_span(file.size, start, end)))

    def _handle(self, path: str) -> Handle:
        handle = self.target.call(Handle, path := self._spell(path))
        handle.path = redact(path)
        return handle

    def cat_ranges(
        self,
        paths: list[str],
        starts: Any,
        ends: Any,
        max_gap: int | None = None,
        on_error: str = "return",
        **options: Any,
    ) -> list[Any]:
        """As `cat_file` for each. The ranges of one file are one batch, from one version.

        `max_gap` is ignored: the store decides which ranges to merge.
        """
        self._check(options)
        if not isinstance(paths, list):
            raise TypeError(f"paths must be a list, not {type(paths).__name__}")
        starts, ends = (x if hasattr(x, "__len__") else [x] * len(paths) for x in (starts, ends))
        places, cuts = defaultdict(list), list(zip(starts, ends, strict=True))
        for index, (path, _) in enumerate(zip(paths, cuts, strict=True)):
            places[path].append(index)
        results: dict[int, bytes | Exception] = {}

        def read(path: str) -> None:
            try:
                found = self._cat_cuts(path, [cuts[index] for index in places[path]])
                results.update(zip(places[path], found, strict=True))
            except Exception as error:
                if on_error != "return":
                    raise
                results.update(dict.fromkeys(places[path], error))

        workers = io_depth() if type(self.target.filesystem).async_impl else 1
        for_each(read, places, min(workers, len(places)))
        return [results[index] for index in range(len(paths))]

    def cat(
        self, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any
    ) -> Any:
        """The bytes of a file, or a dict of those of several, which are read as by `cat_ranges`."""
        paths = self.expand_path(path, recursive=recursive)
        if not isinstance(path, list) and paths == [self._spell(path)]:
            return self.cat_file(paths[0], **options)
        cut = options.pop("start", None), options.pop("end", None)
        policy = "raise" if on_error == "raise" else "return"
        found = zip(paths, self.cat_ranges(paths, *cut, None, policy, **options), strict=True)
        return {p: data for p, data in found if on_error == "return" or isinstance(data, bytes)}

    def _cat_cuts(self, path: str, cuts: Sequence[tuple[int | None, int | None]]) -> list[bytes]:
        if len(cuts) == 1:
            return [self.cat_file(path, *cuts[0])]
        with self._handle(path) as file:
            offsets, sizes = zip(*(_span(file.size, *cut) for cut in cuts), strict=True)
            return [data.tobytes() for data in file.read_list(offsets, sizes)]

    def pipe_file(
        self,
        path: str,
        value: Any,
        mode: str = "overwrite",
        *,
        durable: bool = False,
        **options: Any,
    ) -> None:
        """Replace a file, or with mode "create" make one, from host or device memory."""
        self._check(options)
        if mode not in ("overwrite", "create"):
            raise ValueError(f'mode must be "overwrite" or "create", not {mode!r}')
        exclusive = mode == "create"
        if self._intrans:
            with self.open(path, "xb" if exclusive else "wb") as file:
                file.write(value)
        else:
            path = self._spell(path)
            self.target.write(Store.write, path, value, if_not_exists=exclusive, durable=durable)

    def get_file(
        self,
        rpath: str,
        lpath: Any = None,
        callback: Any = DEFAULT_CALLBACK,
        outfile: Any = None,
        **options: Any,
    ) -> None:
        """A local file is replaced only when all has come. Pipes and devices are written to."""
        is_path = outfile is None and not isfilelike(lpath)
        lpath = spell_local(lpath) if is_path else lpath
        replaces = is_path and (os.path.isfile(lpath) or not os.path.exists(lpath))
        if not replaces or (self.target.is_local and self.isdir(rpath)):
            super().get_file(rpath, lpath, callback, outfile=outfile, **options)
            return
        if self.target.is_local:
            require_existing(self._spell(rpath))
        try:
            source = self.open(rpath, "rb", **options)
        except OSError:
            if not self.isdir(rpath):  # To ask first would cost each file a request.
                raise
            os.makedirs(lpath, exist_ok=True)
            return
        lpath = os.path.realpath(lpath) if os.path.islink(lpath) else lpath
        with source, Local({"device": "cpu"}).call(Store.open, lpath, "wb") as target:
            if self.target.is_local:
                keep_private(target, lpath, self._spell(rpath))
            self._pour(source, target, source.size, callback)

    def put_file(
        self,
        lpath: Any,
        rpath: str,
        callback: Any = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **options: Any,
    ) -> None:
        require_existing(lpath := spell_local(lpath))
        if os.path.isdir(lpath):
            self.makedirs(rpath, exist_ok=True)
            return
        if "s3a" in type(self.target.filesystem).protocol:
            options["_content_type"] = mimetypes.guess_type(lpath)[0]  # As s3fs does.
        else:  # On S3 it would make a misspelt bucket.
            self.makedirs(self._parent(rpath), exist_ok=True)
        with (
            open(lpath, "rb") as source,
            self.open(rpath, "xb" if mode == "create" else "wb", **options) as target,
        ):
            if self.target.is_local:
                keep_private(target, self._spell(rpath), lpath)
            self._pour(source, target, os.fstat(source.fileno()).st_size, callback)

    def _pour(self, source: Any, target: Any, nbytes: int, callback: Any) -> None:
        callback.set_size(nbytes)
        while data := source.read(self.blocksize):
            callback.relative_update(target.write(data))
        if target.tell() < nbytes:
            raise Changed("the file shrank while it was read", path=os.fspath(source.name))

    def touch(self, path: str, truncate: bool = True, **options: Any) -> None:
        if truncate or not self.lexists(path):
            super().touch(path, **options)
        else:
            with self._calling("touch", path) as filesystem:
                filesystem.touch(self._spell(path), truncate=False, **options)

    def cp_file(self, path1: str, path2: str, **options: Any) -> None:
        self._check(options)
        if self._intrans and self.isfile(path1):
            with self.open(path1, "rb") as source, self.open(path2, "wb") as target:
                shutil.copyfileobj(source, target, self.blocksize)
        else:
            with self._calling("cp_file", path1):
                self.target.copy(self._spell(path1), self._spell(path2))


def _warn_if_zarr_wants_a_gpu() -> None:
    if (zarr := sys.modules.get("zarr")) and ".gpu." in zarr.config.get("buffer"):
        warnings.warn(
            'Zarr reads a gds:// URL as host bytes, so gds="require" has no effect on it; '
            "open the array by gds_store.adapters.zarr.GdsStore",
            stacklevel=3,
        )


def _span(file_bytes: int, start: int | None, end: int | None) -> tuple[int, int]:
    """The offset and the size of `[start:end]`."""
    offset, stop, _ = slice(start, end).indices(file_bytes)
    return offset, max(stop - offset, 0)
