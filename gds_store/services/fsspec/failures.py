"""The translation of an fsspec filesystem's errors into the library's, without secrets."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from gds_store import errors
from gds_store.services.secrets import scrub

# The first that any error in the chain of causes matches wins, because fsspec's HTTP filesystem
# calls every failure "not found". aiohttp and botocore have connection errors of their own.
_FAULTS = {
    "TimeoutError": errors.TimedOut,
    "ConnectionError": errors.Unreachable,
    "ClientConnectionError": errors.Unreachable,
    "ClientPayloadError": errors.Unreachable,
    "HTTPClientError": errors.Unreachable,
}
_BY_STATUS = {
    **dict.fromkeys((401, 403), errors.PermissionDenied),
    **dict.fromkeys((429, 500, 502, 503, 504), errors.Unreachable),
}
_BY_KIND = {
    FileNotFoundError: errors.NotFound,
    FileExistsError: errors.AlreadyExists,
    PermissionError: errors.PermissionDenied,
    IsADirectoryError: errors.IsADirectory,
    NotADirectoryError: errors.NotADirectory,
    NotImplementedError: errors.Unsupported,
}


@contextmanager
def translating(filesystem: Any) -> Iterator[None]:
    """A context for calls to a filesystem. A `TypeError` or a `ValueError` stays what it is."""
    handled = sys.exception()
    try:
        yield
    except errors.StoreError:
        raise
    except Exception as error:
        chain, options = _causes(error, handled), dict(_texts(filesystem.storage_options))
        harmless = all(scrub(str(link), options) == str(link) for link in chain)
        if harmless and isinstance(error, TypeError | ValueError):
            raise
        kind, culprit = _classify(chain)
        words = scrub(_describe(culprit), options)
        ours = kind(words, errno=getattr(culprit, "errno", None))
        # s3fs and gcsfs have been through their own retries by now.
        vars(ours)["retried"] = hasattr(filesystem, "retries")
        raise ours from (error if harmless else None)


def _causes(error: BaseException, handled: BaseException | None) -> list[BaseException]:
    chain = [error]
    while (link := chain[-1].__cause__ or chain[-1].__context__) not in (None, handled, *chain):
        assert link is not None
        chain.append(link)
    return chain


def _classify(chain: list[BaseException]) -> tuple[type[errors.StoreError], BaseException]:
    for error in chain:
        names = {base.__name__ for base in type(error).__mro__}
        if fault := next((ours for name, ours in _FAULTS.items() if name in names), None):
            return fault, error
        if refusal := _BY_STATUS.get(_status(error)):
            return refusal, error
    kinds = (ours for kind, ours in _BY_KIND.items() if isinstance(chain[0], kind))
    return next(kinds, errors.StorageFailure), chain[0]


def _status(error: BaseException) -> Any:
    """The HTTP status, where aiohttp or botocore keeps it."""
    if isinstance(response := getattr(error, "response", None), Mapping):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(error, "status", None)


def _describe(error: BaseException) -> str:
    if words := getattr(error, "strerror", None):
        return str(words)
    # Most filesystems say no more than the path.
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _texts(options: Mapping[Any, object], above: str = "") -> Iterator[tuple[str, str]]:
    """The options that are text, however deep they lie."""
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _texts(value, f"{above}{name}.")
        elif isinstance(value, str):
            yield f"{above}{name}".lower(), value
