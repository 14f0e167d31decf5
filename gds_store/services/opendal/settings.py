"""From a URL, options and the user's environment to the settings of an OpenDAL operator."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import parse_qsl, quote, unquote

import opendal

from gds_store.errors import InvalidPath, Unsupported
from gds_store.services.opendal import azure_settings

_ALIASES = {"gs": "gcs", "s3a": "s3", "huggingface": "hf", "cosn": "cos"}
_ALIASES |= dict.fromkeys(azure_settings.SCHEMES, "azblob")
_AZURE_SERVICES = {"azblob": "blob", "azdls": "dfs", "azfile": "file"}
# OpenDAL makes an endpoint of these URLs' hosts, and lets it override the option.
_NAMED_BY_HOST = (
    *("alluxio", "azdls", "azfile", "dbfs", "ipfs", "ipmfs", "koofr", "lakefs"),
    *("memcached", "pcloud", "seafile", "webdav", "webhdfs"),
)
_HF_URL = re.compile(
    r"(?:(?P<repo_type>model|dataset|space|bucket)s/)?(?P<repo_id>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>(?:refs/\w+/)?[^/]+))?/?(?P<path>.*)",
    re.DOTALL,
)


def resolve(scheme: str, rest: str, options: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """The URI and the options to give OpenDAL, which would ignore a misspelt option."""
    location, query = split_query(scheme, rest, strict=True)
    scheme = _ALIASES.get(scheme, scheme)
    known = _known_options(scheme)
    merged = dict(parse_qsl(query)) | dict(options)
    if unknown := sorted(set(merged) - known):
        raise ValueError(f"{scheme} has no option {unknown[0]!r}; it has {sorted(known)}")
    if scheme == "hf":
        return "hf://", _hub_options(location, merged)
    authority, slash, path = location.partition("/")
    if scheme in _AZURE_SERVICES:
        host = authority
        if scheme == "azblob":
            authority, _, host = authority.partition("@")
        if ":" not in authority:
            merged = azure_settings.resolve(_AZURE_SERVICES[scheme], host, merged)
    if scheme in _NAMED_BY_HOST and "endpoint" in merged and "@" not in authority:
        authority, slash = "", "/"
    if scheme == "gcs" and "endpoint" in merged:
        merged["endpoint"] = merged["endpoint"].rstrip("/")
    if scheme in ("s3", "gcs", "azblob") and (":" in authority or "@" in authority):
        raise InvalidPath("the URL must begin with a bucket's name", fix="Give keys as options.")
    root = unquote(path).removesuffix("/")
    if root != root.strip() or (root and {"", ".", ".."} & set(root.split("/"))):
        raise InvalidPath(f"OpenDAL would alter the root {root!r}")
    if root and "root" in merged:
        raise ValueError("the root is given twice, by the URL and by the option")
    uri = f"{scheme}://{authority}{slash}{quote(root, safe='/@')}"
    return uri, _from_environment(scheme, merged) | merged


def split_query(scheme: str, rest: str, *, strict: bool) -> tuple[str, str]:
    """A "?" belongs to the name unless settings follow it; unless `strict`, known ones."""
    for mark in re.finditer(r"\?", rest):
        query = rest[mark.end() :]
        names = {pair.partition("=")[0] if "=" in pair else "" for pair in query.split("&")}
        if all(name and "?" not in name for name in names) and (
            strict or (is_scheme(scheme) and names <= _known_options(_ALIASES.get(scheme, scheme)))
        ):
            return rest[: mark.start()], query
    return rest, ""


def split_root(scheme: str, location: str) -> tuple[str, str]:
    """The bucket, or the repository with its revision; and the path within it."""
    if _ALIASES.get(scheme, scheme) != "hf":
        return location.partition("/")[::2]
    match = _HF_URL.fullmatch(location)
    return (location[: match.start("path")].rstrip("/"), match["path"]) if match else (location, "")


def _hub_options(location: str, given: Mapping[str, str]) -> dict[str, str]:
    """OpenDAL would read the URL in a way of its own, and let it override the options."""
    named: dict[str, str] = {}
    if match := _HF_URL.fullmatch(location):
        parts = match.groupdict() | {"root": match["path"].removesuffix("/"), "path": None}
        named = {name: unquote(value) for name, value in parts.items() if value}
    elif location or "repo_id" not in given:
        raise InvalidPath("the URL names no repository", fix="Write hf://owner/name.")
    for name in named.keys() & given.keys():
        if named[name] != given[name] and name != "root":
            raise ValueError(
                f"the URL has the {name} {named[name]!r}, and the option {given[name]!r}"
            )
    return {"repo_type": "model"} | named | dict(given)


def is_scheme(scheme: str) -> bool:
    with suppress(Unsupported):
        return bool(_known_options(_ALIASES.get(scheme, scheme)))
    return False


def _known_options(scheme: str) -> set[str]:
    name = f"{scheme.replace('-', '')}config"
    for spelt, config in vars(opendal.config).items():
        if spelt.lower() == name and hasattr(config, "__required_keys__"):
            return set(config.__annotations__) - {"scheme"}
    # Only the scheme is shown, as the rest may hold a password.
    raise Unsupported(
        f"no service has the scheme {scheme!r}",
        fix="Use a path, memory://, http(s)://, or a scheme of OpenDAL's such as s3:// or gs://.",
    )


def _from_environment(scheme: str, given: Mapping[str, str]) -> dict[str, str]:
    """What a cloud's own tools would find, and OpenDAL does not."""
    # As in Google's SDK, an emulator gets none of the credentials that it was not given.
    if scheme == "gcs" and "endpoint" not in given and (host := os.getenv("STORAGE_EMULATOR_HOST")):
        found = {"endpoint": (host if "://" in host else f"http://{host}").rstrip("/")}
        has_login = given.keys() & {"token", "credential", "credential_path"}
        return found if has_login else found | {"skip_signature": "true"}
    return {}
