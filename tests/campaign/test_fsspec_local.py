"""Random calls give the same results and leave the same files here and in `LocalFileSystem`."""

import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

NAMES = ["a", "a", "b", "b", "c d", "é=+%20#.gz", "[a]", ".x"]
PATTERNS = ["*", "**", "a*", "?", "[ab]", "**/a"]
BOUNDS = [None, None, -99, -3, 0, 2, 7, 99]
COPIES = ("copy", "cp_file", "get", "get_file", "put", "put_file")
DEPTHS = [None, None, 1, 2]


class Reference(LocalFileSystem):
    """`LocalFileSystem` with the differences that the manual lists."""

    def _open(self, path, mode="rb", **options):
        replaces_link, at_once = "w" in mode and self.islink(path), options.get("autocommit", True)
        if replaces_link and at_once:
            self.rm_file(path)
        elif self.isdir(path) and not replaces_link:  # A transaction would move its file in there.
            raise IsADirectoryError(path)
        file = super()._open(path, mode, **options)
        if replaces_link and not at_once:
            file.commit = lambda commit=file.commit: (self.rm_file(path), commit())
        file.seek(0, os.SEEK_END * ("a" in mode))
        return file

    def pipe_file(self, path, value, mode="overwrite"):
        with self.open(path, "xb" if mode == "create" else "wb") as file:
            file.write(value)

    def cat_file(self, path, start=None, end=None):
        return super().cat_file(path)[start:end]

    def cp_file(self, path1, path2, **options):
        if self.isfile(path1) and self.islink(path2):
            return self.pipe_file(path2, self.cat_file(path1))
        return self.get_file(path1, path2)

    def get_file(self, path1, path2, callback=None, **options):
        if not self.exists(path1):  # Making the target's parents could make the source.
            raise FileNotFoundError(path1)
        if self.isfile(path1) and self.islink(path2):
            path2 = os.path.realpath(self._strip_protocol(path2))
        with suppress(shutil.SameFileError):
            super().cp_file(path1, path2)

    def touch(self, path, truncate=True, **options):
        if truncate and self.islink(path):
            self.rm_file(path)
        return super().touch(path, truncate)

    def glob(self, path, **options):
        return super().glob(os.fspath(path), **options)

    def lexists(self, path):
        return super().lexists(self._strip_protocol(path))


class Calls:
    """Draws calls. Two with one seed draw the same, each for its own tree and protocol."""

    def __init__(self, seed, root, protocol):
        self.draw, self.root, self.protocol = random.Random(seed), root, protocol
        self.pick = self.draw.choice

    def plant(self):
        self.root.mkdir()
        for _ in range(8):
            path = self.root / self.name()
            kind, data, target = self.pick("ffffddl"), self.data(), self.root / self.name()
            if not any(
                os.path.islink(p) or p.is_file() for p in path.parents
            ) and not os.path.lexists(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                if kind == "f":
                    path.write_bytes(data)
                elif kind == "d":
                    path.mkdir()
                elif not path.is_relative_to(target):
                    path.symlink_to(target)

    def name(self):
        return "/".join(self.draw.choices(NAMES, k=self.pick([1, 1, 2, 2, 3])))

    def path(self, patterns=False):
        known = sorted(name for name in snapshot(self.root))
        name = self.pick(known) if known and self.draw.random() < 0.65 else self.name()
        if patterns and self.draw.random() < 0.3:
            name = self.pick(["", f"{name}/"]) + self.pick(PATTERNS)
        whole = f"{self.root}/{name}"
        return self.pick(
            [
                *(whole, whole, whole, Path(whole), name, f"./{name}", f"{whole}/"),
                *(f"{self.protocol}://{whole}", f"{self.protocol}://{name}"),
                *(f"{self.root}//{name}", f"{self.root}/../{self.root.name}/{name}"),
            ]
        )

    def local(self, patterns=False):
        return str(self.path(patterns)).removeprefix(f"{self.protocol}://")

    def paths(self, one=None):
        one = one or self.path
        return one(True) if self.draw.random() < 0.7 else [one(), one()]

    def data(self):
        return bytes(self.draw.choices(b"xyz\r\n", k=self.pick([0, 1, 10, 10, 9000])))

    def options(self, **choices):
        return {
            name: self.pick(values) for name, values in choices.items() if self.pick("yn") == "y"
        }

    def call(self):
        """A verb, its arguments and its options."""
        path, options, pick, flag = self.path, self.options, self.pick, [True, False]
        tree = {"recursive": [True, True, False], "maxdepth": DEPTHS}
        simple = [
            *("info", "exists", "lexists", "isfile", "isdir", "islink", "size", "stat", "rmdir"),
            *("rm_file", "read_bytes", "read_text", "head", "tail", "listdir", "created"),
            "modified",
        ]
        calls = {
            pick(simple): lambda: ([path()], {}),
            pick(simple): lambda: ([path()], {}),
            "ls": lambda: ([path()], options(detail=flag)),
            "walk": lambda: ([path()], options(maxdepth=DEPTHS, topdown=flag, detail=flag)),
            "find": lambda: ([path()], options(maxdepth=DEPTHS, withdirs=flag, detail=flag)),
            "glob": lambda: ([path(True)], options(maxdepth=DEPTHS, detail=flag)),
            "du": lambda: ([path()], options(total=flag, maxdepth=DEPTHS)),
            "expand_path": lambda: ([self.paths()], options(**tree)),
            "sizes": lambda: ([[path(), path()]], {}),
            "cat": lambda: ([self.paths()], options(recursive=flag, on_error=["omit", "return"])),
            "cat_file": lambda: ([path()], options(start=BOUNDS, end=BOUNDS)),
            "cat_ranges": lambda: (
                [[path()] * 2 + [path()], self.draw.choices(BOUNDS, k=3), pick(BOUNDS)],
                options(on_error=["raise"]),
            ),
            "read_block": lambda: (
                [path(), pick([0, 0, 1]), pick([2, 9])],
                options(delimiter=[b"\n"]),
            ),
            "pipe_file": lambda: ([path(), self.data()], options(mode=["create", "overwrite"])),
            "pipe": lambda: ([{str(path()): self.data(), str(path()): self.data()}], {}),
            "write_text": lambda: ([path(), "é\n"], options(encoding=["utf-16"], newline=["\r\n"])),
            "touch": lambda: ([path()], options(truncate=flag)),
            "mkdir": lambda: ([path()], options(create_parents=flag)),
            "makedirs": lambda: ([path()], options(exist_ok=flag)),
            "rm": lambda: ([self.paths()], options(**tree)),
            "mv": lambda: ([path(), path()], options(recursive=flag)),
            "cp_file": lambda: ([path(), path()], {}),
            "copy": lambda: ([self.paths(), path()], options(**tree, on_error=["ignore", "raise"])),
            "get": lambda: ([self.paths(), self.local()], options(**tree)),
            "put": lambda: ([self.paths(self.local), path()], options(**tree)),
            "get_file": lambda: ([path(), self.local()], {}),
            "put_file": lambda: ([self.local(), path()], {}),
            "symlink": lambda: ([path(), path()], {}),
            "link": lambda: ([path(), path()], {}),
            "chmod": lambda: ([self.local(), pick([0o744, 0o755])], {}),
            "read": self.reading,
            "write": self.writing,
            "transaction": lambda: ([path(), self.data(), pick(flag)], {}),
        }
        verb = pick([*calls, "read", "write", "write"])
        return verb, *calls[verb]()

    def reading(self):
        mode, sizes = self.pick(["rb", "rb", "r", "rt"]), [-1, 0, 3, 8500]
        steps = [("read", self.pick(sizes)), ("readline", self.pick(sizes)), ("readlines",)]
        steps += [("seek", 0), ("seek", 0, 2), ("seekable",), ("readable",), ("writable",)]
        if mode == "rb":
            steps += [("seek", self.pick(sizes[1:]), self.pick([0, 1, 2])), ("tell",)]
        options = self.options(block_size=[0, 4, 1 << 20], cache_type=["none"])
        return [self.path(), mode, self.draw.choices(steps, k=5)], options

    def writing(self):
        mode = self.pick(["wb", "wb", "w", "wt", "xb", "x", "ab", "a", "w+b", "wb+", "w+"])
        options = self.options(compression=[None, "bz2", "xz"]) if "+" not in mode else {}
        if "b" not in mode and "+" not in mode and not options:
            options = self.options(encoding=["utf-16", "utf-8-sig"], newline=["", "\r\n"])
        data = [self.data() if "b" in mode else self.data().decode() for _ in range(2)]
        steps = [("write", data[0]), ("write", data[1]), ("writelines", data), ("flush",)]
        if not options.get("compression"):
            steps += [("tell",)]
            if "a" not in mode:
                steps += [("seek", self.pick([0, 5, 20])), ("seek", 0, 2), ("truncate", 7)]
            if "+" in mode and "b" in mode:  # Python's own text file reads past unflushed writes.
                steps += [("read", 4), ("readline",)]
        return [self.path(), mode, self.draw.choices(steps, k=5)], options


def perform(fs, verb, arguments, options):
    if verb in ("read", "write"):
        with fs.open(*arguments[:2], **options) as file:
            return [getattr(file, name)(*given) for name, *given in arguments[2]]
    if verb == "transaction":
        with fs.transaction:
            fs.pipe_file(*arguments[:2])
            return 1 / arguments[2]
    result = getattr(fs, verb)(*arguments, **options)
    if verb in ("ls", "listdir"):
        return sorted(result, key=lambda entry: entry if isinstance(entry, str) else entry["name"])
    if verb == "walk":
        return {
            top: [sorted(x) if isinstance(x, list) else x for x in rest] for top, *rest in result
        }
    return type(result) if verb in ("created", "modified") else result


def plain(value, root):
    """Without what must differ between two trees."""
    if isinstance(value, dict):
        unlike = ("created", "mtime", "ino") if "islink" in value else ()
        return {plain(k, root): plain(v, root) for k, v in value.items() if k not in unlike}
    if isinstance(value, list | tuple):
        return [plain(one, root) for one in value]
    if isinstance(value, Exception):
        return "missing" if isinstance(value, FileNotFoundError) else "failed"
    return value.replace(str(root.parent), "") if isinstance(value, str) else value


def snapshot(root):
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (Path(folder, name) for name in folders + files):
            link = path.is_symlink() and os.readlink(path).replace(str(root.parent), "")
            content = link or (None if path.is_dir() else path.read_bytes())
            found[str(path.relative_to(root))] = content, path.lstat().st_mode
    return found


def episode(seed, folder, monkeypatch):
    """Yields each verb once it is compared. A failure that leaves the trees apart ends it."""
    sides = [
        (fs, Calls(seed, folder / name / "tree", protocol))
        for fs, name, protocol in (
            (fsspec.filesystem("gds"), "our", "gds"),
            (Reference(auto_mkdir=True), "ref", "file"),
        )
    ]
    for _, calls in sides:
        shutil.rmtree(calls.root.parent, ignore_errors=True)
        calls.root.parent.mkdir()
        calls.plant()
    for _ in range(12):
        results, trees = [], []
        had_dead_link = not all(path.exists() for path in (folder / "ref").rglob("*"))
        for fs, calls in sides:
            monkeypatch.chdir(calls.root)
            call = calls.call()
            try:
                result = perform(fs, *call)
            except Exception as error:
                result = error
            results.append(result)
            trees.append(snapshot(calls.root))
        ours, theirs = (plain(r, calls.root) for r, (_, calls) in zip(results, sides, strict=True))
        where = f"episode {seed}: {str(call)[:300]} gave {str(results)[:300]}"
        failed = all(isinstance(result, Exception) for result in results)
        # With two paths, or a link that leads nowhere, there may be two causes to name.
        assert ours == theirs or (failed and (call[0] in COPIES or had_dead_link)), where
        assert failed or trees[0] == trees[1], where
        yield call[0], failed
        if trees[0] != trees[1] or call[0] == "link":  # A write would part the hard links.
            return


def test_calls_agree_with_the_local_filesystem(tmp_path, monkeypatch, seed, long, tally):
    for number in range(3000 if long else 60):
        for _, failed in episode(f"{seed}-{number}", tmp_path, monkeypatch):
            tally("fsspec calls compared with LocalFileSystem")
            tally("fsspec calls that both refused", failed)
