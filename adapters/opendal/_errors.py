"""Errors that are the store's and OpenDAL's at once, so that a handler of either catches them."""

from __future__ import annotations

from typing import Any

from opendal import exceptions

import gds_store as gs

# OpenDAL calls whatever else the system refuses Unexpected, even "is a directory".
_KINDS: dict[type[gs.StoreError], type[Exception]] = {
    gs.NotFound: exceptions.NotFound,
    gs.AlreadyExists: exceptions.ConditionNotMatch,
    gs.Changed: exceptions.ConditionNotMatch,
    gs.PermissionDenied: exceptions.PermissionDenied,
    gs.OutOfRange: exceptions.RangeNotSatisfied,
    gs.Unsupported: exceptions.Unsupported,
}


class _Joined(gs.StoreError):
    def __reduce__(self) -> Any:
        _, arguments, state = super().__reduce__()
        return _construct, (*type(self).__bases__[1:], *arguments), state


_classes: dict[tuple[type, type], type[gs.StoreError]] = {}


def _construct(ours: type[gs.StoreError], theirs: type[Exception], cause: str) -> gs.StoreError:
    if (ours, theirs) not in _classes:
        bases = (_Joined, ours, theirs)
        _classes[ours, theirs] = type(theirs.__name__, bases, {"__module__": __package__})
    return _classes[ours, theirs](cause)


def also(error: gs.StoreError, theirs: type[Exception] | None = None) -> gs.StoreError:
    """The same error, but also of a class of OpenDAL's: by default, the one that matches."""
    theirs = theirs or _KINDS.get(type(error), exceptions.Unexpected)
    joined = _construct(type(error), theirs, error.cause)
    vars(joined).update(vars(error))
    joined.errno = error.errno
    return joined


class _Translating:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, gs.StoreError) and not isinstance(error, _Joined | gs.DeviceError):
            raise also(error) from error.__cause__


translating = _Translating()
