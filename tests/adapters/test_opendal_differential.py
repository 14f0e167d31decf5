"""Random operations give the same results, error classes and files here and in the real package.

The deliberate differences are left out here, and tested in test_opendal.py.
"""

import asyncio
import inspect
import random
from collections import Counter
from datetime import UTC, datetime

import opendal as real
import pytest
from gds_store.adapters import opendal as ours

STEPS = 250
NAMES = ["a", "ab", "b", "c d", "é=+%20#.json"]
CONDITIONS = [{"version": "1"}, {"if_match": "x"}, {"if_none_match": "x"}]
CONDITIONS += [{"if_modified_since": datetime(2020, 1, 1, tzinfo=UTC)}]


async def settled(result):
    result = await result if inspect.isawaitable(result) else result
    return None if result == () else result  # The real awaitables give () for None.


async def plain(result):
    """A value that compares equal across the packages."""
    result = await settled(result)
    if isinstance(result, ours.types.Metadata):
        names = {n for n in dir(real.types.Metadata) if n[0] != "_"} - {"last_modified"}
        dated = result.is_dir or result.last_modified is not None
        return {name: getattr(result, name) for name in names}, dated
    if hasattr(result, "__aiter__"):
        result = iter([entry async for entry in result])
    if hasattr(result, "__next__"):
        entries = sorted(result, key=str)
        return [(e.path, e.name, str(e), await plain(e.metadata)) for e in entries]
    return result


async def outcome(call, *arguments, **options):
    try:
        return await plain(call(*arguments, **options))
    except Exception as error:
        classes = type(error).__mro__
        theirs = [c for c in classes if c.__module__ == "opendal.exceptions"]
        return (theirs or [c for c in classes if c.__module__ == "builtins"])[0]


async def use_file(operator, path, mode, options, calls):
    async def use(file):
        results = []
        for verb, *arguments in calls:
            if verb == "readinto":
                out = bytearray(*arguments)
                results.append((await outcome(file.readinto, out), out))
            else:
                results.append(await outcome(getattr(file, verb), *arguments))
        return results

    file = await settled(operator.open(path, mode, **options))
    if hasattr(file, "__aenter__"):
        async with file:
            results = await use(file)
    else:
        with file:
            results = await use(file)
    return results, await settled(file.closed), await use(file)


class Script:
    """Draws operations, with an eye on the files that the real package has left."""

    def __init__(self, seed, root, blocking):
        self.random, self.root, self.blocking = random.Random(seed), root, blocking

    def path(self):
        pick = self.random.choice
        known = sorted(str(p.relative_to(self.root)) for p in self.root.rglob("*"))
        if known and self.random.random() < 0.6:
            path = pick(known)
        else:
            path = "/".join(self.random.choices(NAMES, k=pick([1, 1, 2, 3])))
        path = pick(["", "", "", "/"]) + path.replace("/", pick(["/", "/", "//"]))
        return path + pick([""] * 7 + ["/"])

    def on_disk(self, path):
        return self.root / path.strip("/")

    def passes_a_file(self, path):
        whole = self.on_disk(path)
        return any(p.is_file() for p in whole.parents) or (path[-1] == "/" and whole.is_file())

    def payload(self):
        size = self.random.choice([0, 1, 10, 300, 70_000])
        return self.random.randbytes(size).replace(b"\1", b"\n")

    def maybe(self, *choices, chance=0.3):
        return self.random.choice(choices) if self.random.random() < chance else {}

    def write_options(self):
        return self.maybe(
            {"append": True},
            {"if_not_exists": True},
            {"append": True, "if_not_exists": True},
            {"user_metadata": {self.random.choice("kl"): self.random.choice("vé")}},
            {"content_type": "text/plain", "append": False},
            chance=0.5,
        )

    def draw(self):
        """A function of an operator and its further arguments, or None."""
        pick, path = self.random.choice, self.path()
        verb = pick(
            ["write"] * 4
            + ["read", "open", "list"] * 3
            + ["stat", "exists", "scan", "create_dir", "delete", "remove_all", "copy", "rename"]
        )
        arguments, options = [path], {}
        if verb == "open":
            return self.draw_file(path)
        if verb == "write":
            arguments.append(self.payload())
            options = self.write_options() | self.maybe(*CONDITIONS[1:3], chance=0.05)
        elif verb == "read":
            options = {"offset": pick([None, 0, 3, 10, 400]), "size": pick([None, None, 1, 10])}
            options |= self.maybe(*CONDITIONS, {"offset": -1}, {"colour": 1}, chance=0.1)
        elif verb == "stat":
            options = self.maybe(*CONDITIONS, chance=0.1)
        elif verb in ("list", "scan"):
            arguments = [pick([path, f"{path}/", "", "/"])]
            options = self.maybe({"recursive": True}, {"limit": 1}, {"start_after": "b"})
        elif verb == "create_dir":
            arguments = [path + pick("///a")]
        elif verb in ("copy", "rename"):
            arguments.append(self.path())
            if self.on_disk(path).is_dir():  # The real one makes the target's parents, then fails.
                arguments[1] = pick(NAMES)
        elif verb in ("exists", "delete", "remove_all") and self.passes_a_file(path):
            return None
        elif verb == "delete":
            options = self.maybe({"recursive": True}, *CONDITIONS[:2])
        return verb, arguments, options

    def draw_file(self, path):
        pick = self.random.choice
        calls = [("read", None), ("read", 7), ("read", 0), ("tell",), ("write", self.payload())]
        calls += [("readable",), ("writable",), ("seekable",)]
        if self.blocking:
            calls += [("readline",), ("readline", 3), ("readinto", 5), ("flush",)]
        if path[-1] == "/" or not self.on_disk(path).is_file() or pick([True, False, False]):
            calls += [("write", self.payload())] * 4 + [("seek", 0)]
            mode, options = pick(["wb"] * 9 + ["ab"]), self.write_options()
            if self.on_disk(path).is_dir() or self.passes_a_file(path):
                calls = [("writable",)]  # The real one reports this only from a write or `close`.
        else:
            size = self.on_disk(path).stat().st_size
            offset = self.random.randint(0, size)
            mode = "rb"
            options = self.maybe({"offset": offset}, {"offset": offset, "size": size - offset})
            options = self.maybe({"offset": offset // 2, "size": size // 2}) or options
            left = options.get("size", size - options.get("offset", 0))
            calls += [("seek", left // 2), ("seek", 0, 1), ("seek", -(left // 3), 2)]
        return "open", [path, mode, options, self.random.choices(calls, k=8)], {}


def tree(root):
    return {
        str(path.relative_to(root)): path.is_dir() or path.read_bytes() for path in root.rglob("*")
    }


async def compare(seed, root, theirs, mine, after_each=lambda: None):
    script, seen = Script(seed, root, isinstance(mine, ours.Operator)), Counter()
    for step in filter(None, (script.draw() for _ in range(STEPS))):
        verb, arguments, options = step
        if verb == "open":
            results = [await outcome(use_file, op, *arguments) for op in (theirs, mine)]
        else:
            results = [
                await outcome(getattr(op, verb), *arguments, **options) for op in (theirs, mine)
            ]
        assert results[1] == results[0], repr(step)[:500]
        after_each()
        seen[isinstance(results[0], type)] += 1
    assert min(seen[True], seen[False]) > STEPS / 20, "too few successes or failures to tell"


@pytest.mark.parametrize("kind", ["Operator", "AsyncOperator"])
@pytest.mark.parametrize("seed", range(6))
def test_our_engine_matches_fs(tmp_path, kind, seed):
    left, right = tmp_path / "real", tmp_path / "ours"
    theirs = getattr(real, kind)("fs", root=str(left))
    mine = getattr(ours, kind)(["gds", "fs"][seed % 2], root=str(right))

    def same_files():
        assert tree(right) == tree(left)

    asyncio.run(compare(seed, left, theirs, mine, same_files))


@pytest.mark.parametrize("kind", ["Operator", "AsyncOperator"])
@pytest.mark.parametrize("seed", range(2))
def test_the_wrapping_of_other_schemes_changes_nothing(tmp_path, kind, seed, monkeypatch):
    monkeypatch.setattr("gds_store.adapters.opendal._schemes._LOCAL", {})
    left, right = tmp_path / "real", tmp_path / "ours"
    theirs = getattr(real, kind)("fs", root=str(left))
    mine = getattr(ours, kind)("fs", root=str(right))
    assert isinstance(mine.capability(), real.capability.Capability)
    asyncio.run(compare(seed, left, theirs, mine))
    assert tree(right) == tree(left)
