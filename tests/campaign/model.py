"""What a store should hold, as a dict of files and a set of directories."""

import gds_store as gs


class Refused(Exception):
    """The store must raise one of the errors in `args`, and change nothing."""


class Unspecified(Exception):
    """Servers differ here, so the operation is not made."""


def parents(path):
    names = path.split("/")
    return ["/".join(names[:n]) for n in range(1, len(names))]


def below(path, folder):
    return not folder or path.startswith(f"{folder}/")


class Model:
    """With `bucket`, a directory lasts while it holds something or was made, and may linger."""

    def __init__(self, bucket):
        self.bucket = bucket
        self.files, self.directories, self.made, self.lingering = {}, {""}, {""}, set()

    def is_dir(self, path):
        if path in self.files or path in self.directories:
            return path in self.directories
        if path in self.lingering:
            raise Unspecified
        if self.files.keys() & parents(path):
            raise Refused(gs.NotFound, gs.NotADirectory)
        raise Refused(gs.NotFound)

    def read(self, path):
        if self.is_dir(path):
            raise Refused(gs.IsADirectory)
        return self.files[path]

    def list(self, folder, recursive):
        """The size of each file, and None for each directory."""
        if not self.is_dir(folder):
            raise Refused(gs.NotADirectory)
        found = dict.fromkeys(self.directories - {""}) | {p: len(b) for p, b in self.files.items()}
        return {
            path: size
            for path, size in found.items()
            if below(path, folder) and (recursive or path.rpartition("/")[0] == folder)
        }

    def check_target(self, path, exclusive=False):
        self._check_parents(path)
        if self.bucket and path in self.directories | self.lingering:
            raise Unspecified
        if path in self.directories:
            raise Refused(gs.IsADirectory, *[gs.AlreadyExists] * exclusive)
        if exclusive and path in self.files:
            raise Refused(gs.AlreadyExists)

    def write(self, path, payload, exclusive=False):
        self.check_target(path, exclusive)
        self.files[path] = bytes(bytearray(payload))  # A new object, which `is` tells apart.
        self._settle(parents(path))

    def create_dir(self, path):
        self._check_parents(path)
        if path in self.files:
            raise Refused(gs.AlreadyExists)
        self.made.add(path)
        self._settle([*parents(path), path])

    def delete(self, path, recursive):
        inside = {p for p in (*self.files, *self.directories, *self.lingering) if below(p, path)}
        if not recursive and inside:
            raise Unspecified if inside <= self.lingering else Refused(gs.IsADirectory)
        self._remove({path, *inside})

    def copy(self, source, target):
        self.write(target, self._source(self.read, source, target))

    def rename(self, source, target):
        is_dir = self._source(self.is_dir, source, target)
        if source == target:
            return
        if not is_dir:
            self.check_target(target)
        elif below(target, source):
            raise Refused(gs.InvalidPath)
        elif self.files.keys() & {target, *parents(target)}:
            raise Refused(gs.NotADirectory)
        elif target in self.directories and self.list(target, False):
            raise Refused(gs.AlreadyExists)
        moved = {p for p in (*self.files, *self.directories) if below(f"{p}/", source)}
        names = {path: target + path.removeprefix(source) for path in moved}
        self.files |= {names[path]: self.files[path] for path in moved & self.files.keys()}
        self._settle([*parents(target), *(names[path] for path in moved & self.directories)])
        self._remove(moved)

    def _source(self, look, source, target):
        try:
            return look(source)
        except Refused as refused:
            try:
                self.check_target(target)
            except Refused as too:  # Either end may be looked at first.
                raise Refused(*refused.args, *too.args) from None
            raise

    def _check_parents(self, path):
        if self.files.keys() & parents(path):
            raise Unspecified if self.bucket else Refused(gs.NotADirectory)

    def _remove(self, paths):
        self.files = {path: data for path, data in self.files.items() if path not in paths}
        self.made -= paths
        if not self.bucket:
            self.directories -= paths
        self._settle([])

    def _settle(self, directories):
        self.directories.update(directories)
        if self.bucket:
            held = {p for path in (*self.files, *self.made) for p in parents(path)} | self.made
            self.lingering, self.directories = (self.lingering | self.directories) - held, held
