"""A bounded map from paths to values, in which all below a path can be dropped without a scan."""

from __future__ import annotations

from collections import OrderedDict
from typing import Generic, TypeVar

T = TypeVar("T")


class PathMap(Generic[T]):
    """Beyond `most` values, the oldest goes. No path with a value lies below another."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._values: OrderedDict[str, T] = OrderedDict()
        self._children: dict[str, set[str]] = {}

    def get(self, path: str) -> T | None:
        return self._values.get(path)

    def put(self, path: str, value: T) -> None:
        child = path
        while "/" in child:
            parent = child.rpartition("/")[0]
            self._children.setdefault(parent, set()).add(child)
            child = parent
        self._values[path] = value
        self._values.move_to_end(path)
        if len(self._values) > self._most:
            self.drop(next(iter(self._values)))

    def drop(self, path: str) -> None:
        """Forget the path and all below it."""
        pending = [path]
        while pending:
            self._values.pop(below := pending.pop(), None)
            pending += self._children.pop(below, ())
        while "/" in path and (siblings := self._children.get(parent := path.rpartition("/")[0])):
            siblings.discard(path)
            if siblings:
                break
            del self._children[parent]
            path = parent
