"""The identities of remote services, from the settings that locate them and never a secret."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping

from gds_store.services.secrets import redact

# Of other services it is not known which settings choose the objects.
_SCHEMES = ("s3", "gcs", "azblob", "azdls", "oss", "cos", "obs", "hf", "webdav")
_PLACES = (
    *("account_name", "bucket", "container", "filesystem"),
    *("repo_id", "repo_type", "revision", "username"),
)
_ENDPOINT_VARIABLES = {
    "s3": (
        *("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AWS_S3_ENDPOINT"),
        *("AWS_PROFILE", "AWS_CONFIG_FILE"),
    ),
    "gcs": ("STORAGE_EMULATOR_HOST",),
    "hf": ("HF_ENDPOINT",),
}
_CLOUD_VARIABLES = (
    *("AWS_", "AZURE_", "GOOGLE_", "CLOUDSDK_", "HF_", "HOME"),
    *("ALIBABA_", "OSS_", "TENCENTCLOUD_", "TKE_", "HUAWEI_"),
)
# What `site` gives: the scheme, and the settings that lead to the server.
_SITE = re.compile(r"(\w+) \[(.*?)\] ")
_LOGIN = re.compile(
    r"(?:, )?\('(?:region|profile|disable_config_load|AWS_PROFILE|AWS_CONFIG_FILE)', '.*?'\)"
)
_BUCKET = re.compile(r"\('(?:bucket|container)', '(.*?)'\)")


def site(scheme: str, settings: Mapping[str, str | None]) -> str | None:
    """The server that settings under OpenDAL's names lead to, or None if there is no telling."""
    if scheme not in _SCHEMES:
        return None
    facts = {name: settings.get(name) for name in _PLACES}
    if endpoint := settings.get("endpoint"):
        # A login or a query may choose the objects, and so may a WebDAV server's token.
        if redact(endpoint) != endpoint or (scheme == "webdav" and settings.get("token")):
            return None
        facts["endpoint"] = endpoint.rstrip("/")
    else:
        facts |= {name: settings.get(name) for name in ("region", "profile", "disable_config_load")}
        variables = _ENDPOINT_VARIABLES.get(scheme, ())
        facts |= {name: redact(os.environ.get(name, "")) for name in variables}
    return f"{scheme} {[fact for fact in facts.items() if fact[1]]} "


def path_of(identity: str) -> tuple[str, ...]:
    """Its names, less the region, profile and host: others may reach the same bucket."""
    if found := _SITE.match(identity):
        identity = "/".join([found[1], *_BUCKET.findall(found[2]), identity[found.end() :]])
    return tuple(filter(None, identity.split("/")))


def place_of(identity: str) -> tuple[str, ...]:
    """Its server and then its names, whichever region and profile lead there."""
    if not (found := _SITE.match(identity)):
        return tuple(filter(None, identity.split("/")))
    server = f"{found[1]} {_LOGIN.sub('', found[2]).strip(', ')}"
    return server, *filter(None, identity[found.end() :].split("/"))


def credentials_tag(*settings: object) -> str:
    """A digest of a service's settings, which may be secret."""
    return hashlib.sha256(ascii(settings).encode()).hexdigest()


def cloud_variables() -> list[tuple[str, str]]:
    """The part of the environment from which the clouds' clients take credentials."""
    return sorted(pair for pair in os.environ.items() if pair[0].startswith(_CLOUD_VARIABLES))


def strong(etag: str | None) -> str | None:
    """The ETag, if it promises the same bytes."""
    return etag if etag and not etag.startswith("W/") else None
