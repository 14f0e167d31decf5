"""A store's options, which have OpenDAL's names, in botocore's words."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from botocore.utils import is_valid_endpoint_url, is_valid_ipv6_endpoint_url

KEYS = ("access_key_id", "secret_access_key", "session_token")
# Their values.
Secrets: TypeAlias = tuple[str, str, str | None]
# Each option, and the parameter of AssumeRole that it is.
ROLE = {
    "role_session_name": "RoleSessionName",
    "external_id": "ExternalId",
    "assume_role_duration_seconds": "DurationSeconds",
}
# The parameters that describe a new object.
_NEW_OBJECT = {
    "default_acl": "ACL",
    "default_storage_class": "StorageClass",
    "server_side_encryption": "ServerSideEncryption",
    "server_side_encryption_aws_kms_key_id": "SSEKMSKeyId",
}
# Those that every request for an object needs, if the user holds the key that encrypts it.
_CUSTOMER_KEY = {
    "server_side_encryption_customer_algorithm": "SSECustomerAlgorithm",
    "server_side_encryption_customer_key": "SSECustomerKey",
    "server_side_encryption_customer_key_md5": "SSECustomerKeyMD5",
}
_SWITCHES = (
    *("skip_signature", "allow_anonymous", "disable_config_load", "disable_ec2_metadata"),
    *("enable_virtual_host_style", "enable_request_payer"),
)
_KNOWN = {
    *("bucket", "root", "endpoint", "region", "profile", "role_arn", "checksum_algorithm"),
    *(*KEYS, *ROLE, *_NEW_OBJECT, *_CUSTOMER_KEY, *_SWITCHES),
}

_is_bucket = re.compile(r"[\w.-]{1,255}|arn:.+", re.ASCII).fullmatch
_is_region = re.compile(r"(?!\d+$)(?!-)[a-zA-Z0-9-]{1,63}(?<!-)").fullmatch


def suit_botocore(bucket: str, options: Mapping[str, str]) -> bool:
    """Whether botocore has a word for each option, and takes the names that they give.

    It refuses a host or a region with "_", which a private server may have.
    """
    url = endpoint_url(options, bucket)
    is_host = not url or is_valid_endpoint_url(url) or is_valid_ipv6_endpoint_url(url)
    is_named = is_host and _is_bucket(bucket) and _is_region(options["region"])
    is_crc32c = options.get("checksum_algorithm", "crc32c") == "crc32c"
    return bool(is_named and is_crc32c and options.keys() <= _KNOWN)


def check(options: Mapping[str, str]) -> None:
    for name in _SWITCHES:
        if options.get(name, "off").lower() not in ("true", "on", "false", "off"):
            raise ValueError(f"the option {name} is true or false, not {options[name]!r}")
    if bool(options.get("access_key_id")) != bool(options.get("secret_access_key")):
        raise ValueError("the options access_key_id and secret_access_key go together")
    # The option holds the key in base 64. Without its MD5, botocore would encode it again.
    if 0 < len(customer_key(options)) < len(_CUSTOMER_KEY):
        raise ValueError(f"the options {', '.join(_CUSTOMER_KEY)} go together")
    if not options.get("assume_role_duration_seconds", "0").isdecimal():
        raise ValueError("the option assume_role_duration_seconds is a whole number")
    for name in ("access_key_id", "session_token", *_NEW_OBJECT, *_CUSTOMER_KEY):
        if not ((value := options.get(name, "")).isascii() and value.isprintable()):
            raise ValueError(f"the option {name} holds characters that no HTTP header can")


def is_on(options: Mapping[str, str], *names: str) -> bool:
    return any(options.get(name, "").lower() in ("true", "on") for name in names)


def is_anonymous(options: Mapping[str, str]) -> bool:
    return is_on(options, "skip_signature", "allow_anonymous")


def of_keys(keys: Secrets | None) -> dict[str, str]:
    return {name: value for name, value in zip(KEYS, keys or (), strict=False) if value}


def endpoint_url(options: Mapping[str, str], bucket: str) -> str | None:
    """As OpenDAL reads the option: the scheme may be left out, and the bucket put in.

    None stands for AWS's host in the bucket's region, and so does its global host.
    """
    if not (endpoint := options.get("endpoint")):
        return None
    url = endpoint if "://" in endpoint else f"https://{endpoint}"
    url = url.replace(f"//{bucket}.", "//").rstrip("/")
    return None if url == "https://s3.amazonaws.com" else url


def addressing_style(options: Mapping[str, str]) -> str | None:
    """None leaves it to the profile and to botocore."""
    if "enable_virtual_host_style" not in options:
        return None
    return "virtual" if is_on(options, "enable_virtual_host_style") else "path"


def role(options: Mapping[str, str]) -> dict[str, Any]:
    found: dict[str, Any] = _renamed(options, ROLE)
    if "DurationSeconds" in found:
        found["DurationSeconds"] = int(found["DurationSeconds"])
    return found


def new_object(options: Mapping[str, str]) -> dict[str, str]:
    return _renamed(options, _NEW_OBJECT)


def customer_key(options: Mapping[str, str]) -> dict[str, str]:
    return _renamed(options, _CUSTOMER_KEY)


def _renamed(options: Mapping[str, str], names: Mapping[str, str]) -> dict[str, str]:
    return {theirs: options[ours] for ours, theirs in names.items() if options.get(ours)}
