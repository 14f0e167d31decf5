"""Azure's URLs, variables and connection strings, as the settings of an OpenDAL operator."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from gds_store.errors import InvalidPath

# Hadoop's spellings. The blob service reaches the files of a Data Lake account too.
SCHEMES = ("az", "abfs", "abfss", "wasb", "wasbs")

_PUBLIC_CLOUD = "core.windows.net"
_CLOUDS = (_PUBLIC_CLOUD, "core.chinacloudapi.cn", "core.usgovcloudapi.net", "fabric.microsoft.com")
_HOST = re.compile(r"([a-z0-9-]+)(?:\.(?:blob|dfs|file)\.([a-z0-9.-]+))?")
_SECRETS = ("account_key", "sas_token")
_VARIABLES = {
    "account_name": ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"),
    "account_key": ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"),
    "sas_token": ("AZURE_STORAGE_SAS_TOKEN",),
}
# What "UseDevelopmentStorage=true" stands for. Every copy of the emulator has this key.
_EMULATOR = {
    "accountname": "devstoreaccount1",
    "accountkey": "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/"
    "KBHBeksoGMGw==",
    "blobendpoint": "http://127.0.0.1:10000/devstoreaccount1",
}


def resolve(service: str, host: str, given: Mapping[str, str]) -> dict[str, str]:
    """All the settings. `service` is "blob", "dfs" or "file"; `host` is the URL's, if it has one.

    A given endpoint wins over the URL's host, and that over the environment.
    """
    given = _tidy(given)
    account, cloud = _split_host(host, given) if host else (given.get("account_name"), None)
    found, their_cloud = _from_environment(service)

    def usual(cloud: str) -> str | None:
        name = account or found.get("account_name")
        return name and f"https://{name}.{service}.{cloud}"

    is_same_account = account in (None, found.get("account_name"))
    theirs = (is_same_account and found.get("endpoint")) or usual(their_cloud)
    endpoint = given.get("endpoint") or (cloud and cloud != their_cloud and usual(cloud)) or theirs
    settings = {"account_name": account, "endpoint": endpoint}
    # One account's secrets must not be sent to another, nor override the caller's.
    if is_same_account and endpoint == theirs:
        settings["account_name"] = account or found.get("account_name")
        if not given.keys() & _SECRETS:
            settings |= {name: found.get(name) for name in _SECRETS}
    return {name: value for name, value in settings.items() if value} | given


def _split_host(host: str, given: Mapping[str, str]) -> tuple[str, str | None]:
    """The account, and the suffix that names its cloud."""
    match = _HOST.fullmatch(host.lower())
    # The user's tokens go to this host, and a URL may have come from anywhere.
    if not match or not (match[2] in (None, *_CLOUDS) or "endpoint" in given):
        raise InvalidPath(
            "the URL's host is not one of Azure's",
            fix="Write container@account.dfs.core.windows.net, or give the endpoint option.",
        )
    if given.get("account_name", match[1]) != match[1]:
        named = given["account_name"]
        raise ValueError(f"the URL has the account {match[1]!r}, and the option {named!r}")
    return match[1], match[2]


def _from_environment(service: str) -> tuple[dict[str, str], str]:
    """The account that Azure's own tools would find, and its cloud."""
    pairs = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";")
    split = (pair.partition("=") for pair in pairs)
    fields = {name.strip().lower(): value.strip() for name, _, value in split}
    if fields.get("usedevelopmentstorage", "").lower() == "true":
        fields = _EMULATOR
    cloud = fields.get("endpointsuffix", _PUBLIC_CLOUD)
    found = {
        "account_name": fields.get("accountname"),
        "account_key": fields.get("accountkey"),
        "sas_token": fields.get("sharedaccesssignature"),
        "endpoint": fields.get(f"{service}endpoint"),
    }
    if named := re.match(r"https://([a-z0-9]+)\.blob\.", fields.get("blobendpoint", "")):
        found["account_name"] = found["account_name"] or named[1]
    if fields.get("defaultendpointsprotocol") == "http" and (account := found["account_name"]):
        found["endpoint"] = found["endpoint"] or f"http://{account}.{service}.{cloud}"
    for option, names in _VARIABLES.items():
        found[option] = next(filter(None, (found[option], *map(os.environ.get, names))), None)
    return _tidy({name: value for name, value in found.items() if value}), cloud


def _tidy(settings: Mapping[str, str]) -> dict[str, str]:
    """The portal ends an endpoint with "/" and begins a token with "?", which OpenDAL doubles."""
    tidy = dict(settings)
    if "endpoint" in tidy:
        tidy["endpoint"] = tidy["endpoint"].rstrip("/")
    if "sas_token" in tidy:
        tidy["sas_token"] = tidy["sas_token"].removeprefix("?")
    return tidy
