"""asyncio and the adapters behind the blocking verbs of a store, so that one model tests all."""

import inspect
from types import SimpleNamespace

import numpy as np

import gds_store as gs
from gds_store.store.aio import AsyncReadFile, AsyncWriteFile


class Blocking:
    """Awaits each call of a store's `aio`, or of one of its files."""

    def __init__(self, inner, loop):
        self._inner, self._loop = inner, loop

    def __getattr__(self, name):
        def call(*arguments, **options):
            result = getattr(self._inner, name)(*arguments, **options)
            if inspect.isawaitable(result):
                result = self._loop.run_until_complete(result)
            is_file = isinstance(result, AsyncReadFile | AsyncWriteFile)
            return Blocking(result, self._loop) if is_file else result

        return call

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.__getattr__("__aexit__")(*exception)


def _entry(path, is_dir, size):
    return gs.Entry(path, gs.Metadata(0 if is_dir else size, is_dir, None, None))


def _joined(pieces):
    return np.frombuffer(b"".join(pieces), "u1")


class Face:
    """An adapter. It has the verbs that its library has, and is not asked for the others."""

    clamps = False  # A range stops at the end of its file.
    directories = True
    modes = ("rb", "wb", "xb", "ab")
    errors = ()  # How its library refuses, besides our own errors.


class Fsspec(Face):
    clamps = True

    def __init__(self, fs, root):
        self.fs, self.root = fs, f"{root}/"

    def read(self, path, offset=0, size=None):
        return self.fs.cat_array(self.root + path, offset, None if size is None else offset + size)

    def read_ranges(self, path, offsets, sizes):
        self.read(path, 0, 0)  # Without ranges it would not be opened.
        ends, paths = np.add(offsets, sizes).tolist(), [self.root + path] * len(offsets)
        return _joined(self.fs.cat_ranges(paths, offsets, ends, on_error="raise"))

    def write(self, path, data, if_not_exists, durable):
        mode = "create" if if_not_exists else "overwrite"
        self.fs.pipe_file(self.root + path, data, mode, durable=durable)

    def open(self, path, mode="rb"):
        return self.fs.open(self.root + path, mode)

    def exists(self, path):
        return self.fs.exists(self.root + path)

    def stat(self, path):
        return self._entry(self.fs.info(self.root + path)).metadata

    def list(self, path, recursive):
        if not self.stat(path).is_dir:
            raise gs.NotADirectory("fsspec would list the file")
        if recursive:
            found = self.fs.find(self.root + path, withdirs=True, detail=True).values()
        else:
            found = self.fs.ls(self.root + path, detail=True)
        return [entry for entry in map(self._entry, found) if entry.path != path]

    def create_dir(self, path):
        self.fs.makedirs(self.root + path, exist_ok=True)

    def copy(self, source, target):
        self.read(source, 0, 0)  # fsspec would copy a directory.
        self.fs.cp_file(self.root + source, self.root + target)

    def _entry(self, info):
        path = f"{info['name']}/".removeprefix(self.root).rstrip("/")
        return _entry(path, info["type"] == "directory", info["size"])


class Opendal(Face):
    modes = ("wb", "xb", "ab")

    def __init__(self, operator, device, exceptions):
        self.operator, self.device = operator, device
        self.errors = tuple(k for k in vars(exceptions).values() if isinstance(k, type))

    def read(self, path, offset=0, size=None):
        return self.operator.read_array(path, offset=offset, size=size, device=self.device)

    def read_into(self, path, out, offset):
        return self.operator.read_into(path, out, offset=offset)

    def write(self, path, data, if_not_exists, durable):
        self.operator.write(path, data, if_not_exists=if_not_exists)

    def open(self, path, mode):
        return self.operator.open(path, "wb", if_not_exists=mode == "xb", append=mode == "ab")

    def exists(self, path):
        return self.operator.exists(path)

    def stat(self, path):
        found = self.operator.stat(path)
        return _entry(path, found.is_dir, found.content_length).metadata

    def list(self, path, recursive):
        if not self.operator.stat(f"{path}/").is_dir:
            raise gs.NotADirectory("OpenDAL would list nothing")
        found = self.operator.list(f"{path}/", recursive=recursive)
        names = {entry.path.rstrip("/") for entry in found} - {path}
        return [gs.Entry(name, self.stat(name)) for name in names]

    def create_dir(self, path):
        self.operator.create_dir(f"{path}/")

    def delete(self, path, recursive):
        self.operator.delete(path, recursive=recursive)

    def copy(self, source, target):
        self.operator.copy(source, target)

    def rename(self, source, target):
        self.operator.rename(source, target)


class Zarr(Face):
    clamps = True
    directories = False
    modes = ()

    def __init__(self, store, loop, device):
        from zarr.abc import store as requests
        from zarr.buffer import cpu, gpu

        self.store, self.run, self.requests = store, loop.run_until_complete, requests
        self.prototype = (cpu if device == "cpu" else gpu).buffer_prototype

    def read(self, path, offset=0, size=None):
        if size is not None:
            request = self.requests.RangeByteRequest(offset, offset + size)
        else:
            request = self.requests.OffsetByteRequest(offset) if offset else None
        if (found := self.run(self.store.get(path, self.prototype, request))) is None:
            raise gs.NotFound("Zarr has no such key")
        return found.as_array_like()

    def read_ranges(self, path, offsets, sizes):
        self.stat(path)
        cuts = list(map(self.requests.RangeByteRequest, offsets, np.add(offsets, sizes).tolist()))
        found = self.run(self.store.get_partial_values(self.prototype, [(path, c) for c in cuts]))
        return _joined(piece.to_bytes() for piece in found)

    def write(self, path, data, if_not_exists, durable):
        pieces = data if isinstance(data, list) else [data]
        value = self.prototype.buffer.from_bytes(b"".join(piece.tobytes() for piece in pieces))
        taken = if_not_exists and self.exists(path)
        self.run((self.store.set_if_not_exists if if_not_exists else self.store.set)(path, value))
        if taken:
            raise gs.AlreadyExists("Zarr passes over this in silence")

    def exists(self, path):
        return self.run(self.store.exists(path))

    def stat(self, path):
        return SimpleNamespace(is_dir=False, size=self.run(self.store.getsize(path)))

    def list(self, path, recursive):
        async def keys():
            return [key async for key in self.store.list_prefix(path)]

        wanted = [key for key in self.run(keys()) if recursive or key.rpartition("/")[0] == path]
        return [gs.Entry(key, self.stat(key)) for key in wanted]

    def delete(self, path, recursive):
        self.run(self.store.delete(path))
