"""The redaction of passwords, keys and signatures from messages."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

_SECRET_NAME = re.compile("key|secret|token|pass|credential|connection_string|external_id")
_SECRET_SETTING = re.compile(rf"[?&][^?&=]*(?:{_SECRET_NAME.pattern}|sig)[^?&=]*=", re.IGNORECASE)
_SECRET_OPTION = re.compile(
    rf"{_SECRET_NAME.pattern}|auth|cookie|headers|params|pwd", re.IGNORECASE
)
_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s)\"]*")


def redact(url: str) -> str:
    """A URL without its user, password and query. A plain path stays as it is."""
    if "://" not in url:
        return url
    scheme, _, rest = url.partition("://")
    # A password that holds "/" or "?" unescaped makes the URL invalid, but no less secret.
    bucket = scheme.lower() not in ("http", "https")
    if re.match(r"[^/?\[]*:" + ("" if bucket else r"(?!\d*(?:[/?]|$))") + ".*@", rest, re.DOTALL):
        rest = rest.rpartition("@")[2].partition("&")[0]
    return _USER.sub("", f"{scheme}://{rest.partition('?')[0]}")


def has_secret_setting(path: str) -> bool:
    """Whether it ends in what was meant as a query with a key, a token or a signature."""
    return bool(_SECRET_SETTING.search(path))


def without_secrets(value: Any) -> Any:
    """Options at any depth, without those whose names speak of a secret, and with URLs redacted."""
    if isinstance(value, Mapping):
        secret = {name for name in value if _SECRET_OPTION.search(str(name))}
        return {name: without_secrets(v) for name, v in value.items() if name not in secret}
    if isinstance(value, list | tuple):
        return list(map(without_secrets, value))
    return redact(value) if isinstance(value, str) else value


def scrub(text: str, options: Mapping[str, str]) -> str:
    """A foreign message without the values of secret options, and with its URLs redacted."""
    for name, value in options.items():
        if len(value) > 3 and _SECRET_NAME.search(name):
            text = text.replace(value, "***")
    return _QUERY.sub(r"\1", _USER.sub("", text))
