"""Random operations, each made on a store and on the model."""

from contextlib import suppress
from types import SimpleNamespace

import pytest

import gds_store as gs
from tests import support
from tests.campaign.machine import Machine, operation
from tests.campaign.model import Refused, Unspecified

INVALID = ("../a", "a/../b", "/a", "a//b", "a\0")


class Abandoned(Exception):
    pass


class StoreMachine(Machine):
    @operation
    def put_behind_its_back(self):
        if not self.trusting and (self.subject.native or self.subject.service != "s3"):
            self.put()

    @operation
    def write(self):
        self.write_one()

    def write_one(self):
        path, payload, exclusive = self.path(0.5), self.payload(), self.chance(0.25)
        if exclusive and not self.directories and path in self.model.directories:
            raise Unspecified
        data, options = self.data(payload), {"durable": self.chance(0.1)}
        self.change(
            "write",
            lambda: self.model.write(path, payload, exclusive),
            lambda face: face.write(path, data, if_not_exists=exclusive, **options),
        )
        self.read_back(path)

    @operation
    def write_a_file(self):
        path, mode = self.path(0.5), self.random.choice(("wb", "xb", "ab"))
        pieces = [self.payload() for _ in range(self.random.randrange(4))]
        old = self.model.files.get(path)
        # A file that is abandoned may leave the parents that were made for it.
        abandon = mode != "ab" and old is not None and self.chance(0.3)

        def expect():
            self.model.check_target(path, mode == "xb")
            by_s3fs = self.model.bucket and self.subject.wrapped
            if by_s3fs and mode == "ab" and old is not None and set("*?[") & set(path):
                raise Refused(gs.Unsupported)
            if not abandon:
                self.model.write(path, b"".join([old or b""] * (mode == "ab") + pieces))
            for reader in self.readers:
                reader.appended |= mode == "ab" and reader.payload is old

        def act(face):
            with suppress(Abandoned), face.open(path, mode) as file:
                for piece in pieces:
                    assert file.write(self.data(piece, mode == "ab")) == len(piece)
                    if self.chance(0.3):
                        file.flush()
                if old is not None and mode == "wb":
                    assert face.read(path).tobytes() == old
                if abandon:
                    raise Abandoned

        self.change(mode, expect, act)
        self.read_back(path)

    def read_back(self, path):
        self.check("read", lambda: self.content(path), lambda face: face.read(path).tobytes())

    @operation
    def read(self):
        offset, size = self.span(self.size(path := self.path()))
        given = None if offset + size == self.size(path) and self.chance(0.5) else size
        self.check(
            "read",
            lambda: self.cut(self.content(path), [offset], [size]),
            lambda face: self.subject.memory.to_bytes(face.read(path, offset=offset, size=given)),
        )

    @operation
    def read_into(self):
        offset, size = self.span(self.size(path := self.path()))
        out = self.buffers(untouched := b"\xee" * size)

        def act(face):
            assert face.read_into(path, out, offset=offset).nbytes == size
            return _joined(out)

        if not self.check("read_into", lambda: self.cut(self.content(path), [offset], [size]), act):
            assert _joined(out) == untouched

    @operation
    def read_ranges(self):
        offsets, sizes = self.ranges(self.size(path := self.path()))
        filling = self.subject.native and self.chance(0.5)
        options = {"out": self.buffers(bytes(sum(sizes)))} if filling else {}
        self.check(
            "read_ranges",
            lambda: self.cut(self.content(path), offsets, sizes),
            lambda face: _joined(face.read_ranges(path, offsets, sizes, **options)),
        )

    @operation
    def read_many(self):
        paths = [path for _ in range(5) if (path := self.path()) in self.model.files]
        paths += [self.path()] * self.chance(0.2)
        self.check(
            "read_many",
            lambda: list(map(self.content, paths)),
            lambda face: list(map(self.subject.memory.to_bytes, face.read_many(paths))),
        )

    @operation
    def look(self):
        path = self.path(0.6)
        if not self.directories and path in self.model.directories:
            raise Unspecified
        found = self.check(
            "stat",
            lambda: (self.model.is_dir(path), self.size(path)),
            lambda face: ((metadata := face.stat(path)).is_dir, metadata.size),
        )
        self.check("exists", lambda: found, lambda face: face.exists(path))
        if self.size(path):
            routes = (self.subject.route, "device")
            self.check("explain", lambda: True, lambda face: face.explain(path).route in routes)
            if cache := self.subject.cache:
                assert cache.prefetch(self.subject.face, path) in (0, self.size(path))

    @operation
    def list(self):
        path, recursive = self.random.choice(sorted(self.model.directories)), self.chance(0.5)
        path = self.path() if self.directories and self.chance(0.2) else path
        if self.model.bucket and not self.model.files and self.subject.wrapped:
            raise Unspecified  # To s3fs an empty root does not exist.

        def expect():
            found = self.model.list(path, recursive).items()
            return sorted(item for item in found if self.directories or item[1] is not None)

        def act(face):
            found = [
                (p, None if m.is_dir else m.size) for p, m in face.list(path, recursive=recursive)
            ]
            return sorted(item for item in found if item[0] not in self.model.lingering)

        self.check("list", expect, act)

    @operation
    def create_dir(self):
        path = self.path(0.2)
        if self.model.bucket and self.subject.wrapped:
            raise Unspecified  # s3fs makes no directories.
        self.change("create_dir", lambda: self.model.create_dir(path), lambda f: f.create_dir(path))

    @operation
    def delete(self):
        path, recursive = self.path(0.7), self.chance(0.4) or not self.directories
        self.change(
            "delete",
            lambda: self.model.delete(path, recursive),
            lambda face: face.delete(path, recursive=recursive),
        )
        self.read_back(path)

    @operation
    def copy_or_rename(self):
        verb, paths = self.random.choice(("copy", "rename")), (self.path(), self.path(0.4))
        if not self.subject.native and (len(set(paths)) == 1 or paths[0] in self.model.directories):
            raise Unspecified
        if self.model.bucket and "%" in paths[0].rpartition("/")[0]:
            raise Unspecified  # SeaweedFS fails to copy these for any client.
        expect = getattr(self.model, verb)
        self.change(verb, lambda: expect(*paths), lambda face: getattr(face, verb)(*paths))
        for path in paths:
            self.read_back(path)

    @operation
    def misspell(self):
        if self.subject.native:
            verb = self.random.choice(("read", "stat", "open", "delete", "create_dir", "list"))
            with pytest.raises(gs.InvalidPath):
                getattr(self.face("read"), verb)(self.random.choice(INVALID))
            self.tally("model: operations")
            self.tally("model: operations rightly refused")

    @operation
    def open_a_reader(self):
        path = self.path()

        def act(face):
            file, payload = face.open(path), self.model.files.get(path)
            self.readers.append(
                SimpleNamespace(file=file, path=path, payload=payload, at=0, appended=False)
            )

        self.change("rb", lambda: (self.content(path), None)[1], act)
        if len(self.readers) > 3:
            self.readers.pop(0).file.close()
        self.use_readers()

    @operation
    def use_the_readers(self):
        self.use_readers()

    def use_readers(self):
        for reader in self.readers[:]:
            try:
                self.use(reader)
                self.tally("model: operations")
            except gs.Changed:
                replaced = self.model.files.get(reader.path) is not reader.payload
                # cuFile needs a file's name, and a trusting cache opens the object late.
                local = self.subject.service in ("fs", "direct", "memory")
                holds = local and self.subject.route != "cufile" and not self.trusting
                # Of an object without a version it can serve only what it still holds.
                unsure = self.trusting and self.subject.service == "fsspec"
                if not (reader.appended or unsure) and (holds or not replaced):
                    raise
                self.readers.remove(reader)
                reader.file.close()
                self.tally("model: open files that said their object had changed")

    def use(self, reader):
        file, payload = reader.file, reader.payload
        offset, size = self.span(len(payload), stray=0.3)
        if self.chance(0.6):
            whence = self.random.randrange(3)
            assert file.seek(offset - (0, reader.at, len(payload))[whence], whence) == offset
            reader.at = offset
        expected = payload[reader.at : reader.at + size]
        match self.random.randrange(4):
            case 0:
                found = file.read(size)
            case 1:
                found = self.subject.memory.to_bytes(file.read_array(size))
            case 2:
                nbytes = file.readinto(out := self.buffers(bytes(size)))
                found = _joined(out)[:nbytes]
            case _:
                offsets = [offset // 2, 0, offset // 3]
                expected = support.packed(payload, offsets, offset // 2)
                found = file.read_ranges(offsets, offset // 2).tobytes()
                reader.at -= len(expected)
        reader.at += len(expected)
        assert (found == expected, file.tell()) == (True, reader.at)


def _joined(arrays):
    return b"".join(a.tobytes() for a in (arrays if isinstance(arrays, list) else [arrays]))
