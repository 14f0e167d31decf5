"""From a URL, options and the user's environment to the settings of an OpenDAL operator."""

from __future__ import annotations

import configparser
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import parse_qsl, quote, unquote

import opendal

from gds_store.errors import InvalidPath, Unsupported

_ALIASES = {"gs": "gcs", "az": "azblob", "s3a": "s3", "huggingface": "hf", "cosn": "cos"}
_AZURE_NAMES = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_token",
    "BlobEndpoint": "endpoint",
}
_HF_URL = re.compile(
    r"((?:(?:models|datasets|spaces|buckets)/)?[^/@]+/[^/@]+(?:@(?:refs/\w+/)?[^/]+)?)/?(.*)", re.S
)


def resolve(scheme: str, rest: str, options: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """The URI and the options to give OpenDAL, which would ignore a misspelt option."""
    scheme = _ALIASES.get(scheme, scheme)
    known = _known_options(scheme)
    location, _, query = rest.partition("?")
    merged = dict(parse_qsl(query)) | dict(options)
    if unknown := sorted(set(merged) - known):
        raise ValueError(f"{scheme} has no option {unknown[0]!r}; it has {sorted(known)}")
    if scheme == "hf":  # OpenDAL drops the folder.
        location, folder = split_hf(location)
        merged = {"root": unquote(folder)} | merged if folder else merged
    authority, slash, path = location.partition("/")
    if scheme in ("s3", "gcs", "azblob") and (":" in authority or "@" in authority):
        raise InvalidPath("the URL must begin with a bucket's name", fix="Give keys as options.")
    root = unquote(path).removesuffix("/")
    if root != root.strip() or (root and {"", ".", ".."} & set(root.split("/"))):
        raise InvalidPath(f"OpenDAL would alter the root {root!r}")
    if root and "root" in merged and scheme != "hf":
        raise ValueError("the root is given twice, by the URL and by the option")
    uri = f"{scheme}://{authority}{slash}{quote(root, safe='/@')}"
    return uri, _from_environment(scheme, merged) | merged


def split_hf(location: str) -> tuple[str, str]:
    """A Hugging Face repository with its revision, and the path within it."""
    match = _HF_URL.fullmatch(location)
    return (match[1], match[2]) if match else (location, "")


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
    if scheme == "s3" and "region" not in given:
        return _aws_region(given)
    if scheme in ("azblob", "azdls"):
        return _azure_account("blob" if scheme == "azblob" else "dfs", given)
    return {}


def _aws_region(given: Mapping[str, str]) -> dict[str, str]:
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if not region and given.get("disable_config_load") != "true":
        profile = given.get("profile") or os.environ.get("AWS_PROFILE", "default")
        section = profile if profile == "default" else f"profile {profile}"
        config = configparser.RawConfigParser(strict=False)
        with suppress(configparser.Error, UnicodeError):
            config.read(os.path.expanduser(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config")))
            region = config.get(section, "region")
    return {"region": region or "us-east-1"}


def _azure_account(service: str, given: Mapping[str, str]) -> dict[str, str]:
    pairs = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";")
    fields = {name: value for name, _, value in (pair.partition("=") for pair in pairs)}
    found = {ours: fields[theirs] for theirs, ours in _AZURE_NAMES.items() if theirs in fields}
    for option, names in {
        "account_name": ("ACCOUNT_NAME", "ACCOUNT"),
        "account_key": ("ACCOUNT_KEY", "KEY"),
        "sas_token": ("SAS_TOKEN",),
    }.items():
        for value in filter(None, (os.environ.get(f"AZURE_STORAGE_{name}") for name in names)):
            found.setdefault(option, value)
    # One account's secrets must not be sent to another, nor override the caller's.
    other = any(
        given.get(name, found.get(name)) != found.get(name) for name in ("account_name", "endpoint")
    )
    if other or {"account_key", "sas_token"} & set(given):
        found = (
            {}
            if other
            else {name: found[name] for name in ("account_name", "endpoint") if name in found}
        )
    if account := given.get("account_name", found.get("account_name")):
        suffix = fields.get("EndpointSuffix", "core.windows.net")
        found.setdefault("endpoint", f"https://{account}.{service}.{suffix}")
    return found
