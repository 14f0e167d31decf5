"""OpenDAL's errors as ours. They carry all they know in their text, secrets included."""

from __future__ import annotations

import re
from collections.abc import Mapping

from gds_store import errors
from gds_store.services.http.responses import unreachable
from gds_store.services.secrets import scrub

# As in "NotFound (permanent) at read => message". Files put a context before the arrow.
_HEAD = re.compile(r"(\w+) \((temporary|permanent|persistent)\) at .*?(?:=> (.*)|$)", re.MULTILINE)
_SERVERS_WORDS = re.compile(r'code: "([^"]*)", message: "([^"]*)"')
_STATUS = re.compile(r"status: (\d{3})")
_NO_CREDENTIALS = re.compile("failed to load signing credential")
_RETRY_AFTER = re.compile(r'"retry-after": "([^"]*)"')
_KINDS: dict[str, type[errors.StoreError]] = {
    "AlreadyExists": errors.AlreadyExists,
    "ConditionNotMatch": errors.Changed,
    "IsADirectory": errors.IsADirectory,
    "NotADirectory": errors.NotADirectory,
    "NotFound": errors.NotFound,
    "PermissionDenied": errors.PermissionDenied,
    "RangeNotSatisfied": errors.OutOfRange,
    "Unsupported": errors.Unsupported,
}


def translate(error: Exception, options: Mapping[str, str]) -> errors.StoreError:
    text = scrub(str(error).partition("\nBacktrace:")[0], options)
    head = _HEAD.search(text)
    kind, permanence, message = head.groups() if head else (None, None, text.partition("\n")[0])
    cause = _cause(message or "", text) or kind or type(error).__name__
    status = int(found[1]) if (found := _STATUS.search(text)) else 0
    if kind == "PermissionDenied" or status == 401 or _NO_CREDENTIALS.search(text):
        return errors.PermissionDenied(f"access is denied ({cause})", fix="Check the credentials.")
    if kind == "NotFound":
        return errors.NotFound(f"there is no such object ({cause})")
    if kind in _KINDS:
        return _KINDS[kind](cause)
    # A body that is cut short is "permanent" to OpenDAL.
    passing = permanence in ("temporary", "persistent") or "too little data" in text
    # Behind its retry layer every error is "persistent", so the server's answer has a say.
    refused = 300 <= status < 500 and status not in (408, 429, 499) and permanence != "temporary"
    if refused or not passing:
        fix = "Set the region option to the bucket's region." if status == 301 else None
        return errors.StorageFailure(cause, fix=fix)
    timed_out = re.search(r"timeout(?: reached)?\b(?!:)|timed out", message or "")
    fault = (
        errors.TimedOut("the server did not answer in time")
        if timed_out
        else unreachable(cause, "".join(_RETRY_AFTER.findall(text)[:1]))
    )
    fault.retried = permanence == "persistent"
    return fault


def _cause(message: str, text: str) -> str:
    if said := _SERVERS_WORDS.search(text):
        return ": ".join(filter(None, said.groups())).rstrip(".")
    details = [message.partition(", source: ")[0].strip()]
    if status := _STATUS.search(text):
        details.append(f"status {status[1]}")
    elif source := re.split(r"\nSource:\n|, source: ", text, maxsplit=1)[1:]:
        details.append(" ".join(source[0].split()))
    return ", ".join(filter(None, details))[:400]
