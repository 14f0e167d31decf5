"""A store's endpoint, region and bucket, from its URL, its options and the AWS settings."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote

from gds_store.errors import InvalidPath
from gds_store.runtime.threads import run_in_thread
from gds_store.services import identities
from gds_store.services.s3 import failures, options
from gds_store.services.s3.session import Environment, Pairs, environment, shared_session


class Settings(NamedTuple):
    """The settings of one store. They hold no key from the environment, so they may be pickled.

    Attributes:
        prefix: Of every key; empty, or ending in "/".
        options: With the region, and with the endpoint unless that is AWS's own.
        endpoint: The URL for botocore, or None for AWS.
        identity: Of the root, for a cache.
    """

    bucket: str
    prefix: str
    options: dict[str, str]
    endpoint: str | None
    identity: str | None

    def __repr__(self) -> str:
        return repr(f"s3://{self.bucket}/{self.prefix}".removesuffix("/"))


def resolve(uri: str, given: Mapping[str, str]) -> Settings:
    options.check(given)
    location = unquote(uri.removeprefix("s3://"))
    bucket, _, root = location.partition("/")
    if not (bucket := bucket or given.get("bucket", "")):
        raise InvalidPath("the URL names no bucket", fix="Write s3://bucket/prefix.")
    folders = [name for name in (root or given.get("root", "")).split("/") if name]
    if {".", ".."} & set(folders):
        raise InvalidPath('the root cannot hold "." or ".."')
    region, configured, regional = _look_up(tuple(given.items()), environment())
    found = {"region": region} | ({"endpoint": configured} if configured else {})
    found |= {name: value for name, value in given.items() if value}

    # Stored caches know their objects by this text, so it must never change.
    usual = None, "https://s3.amazonaws.com", f"https://s3.{region}.amazonaws.com"
    site = identities.site("s3", ({} if regional in usual else {"endpoint": regional}) | found)
    path = "/".join(filter(None, (location.strip("/"), given.get("root", "").strip("/"))))
    prefix = "".join(f"{name}/" for name in folders)
    # Only the option may have the bucket put in. Another host begins with its name by chance.
    named = {"endpoint": configured} if configured else given
    endpoint = options.endpoint_url(named, "" if configured else bucket)
    return Settings(bucket, prefix, found, endpoint, site and site + path)


@functools.lru_cache(maxsize=32)
def _look_up(pairs: Pairs, environment: Environment) -> tuple[str, str | None, str | None]:
    """The region, and `Session.endpoints` unless an option names one."""
    given = dict(pairs)

    def look() -> tuple[str, str | None, str | None]:
        with failures.translating(given):
            session = shared_session(given, environment)
            return session.region, *((None, None) if given.get("endpoint") else session.endpoints())

    return run_in_thread(look)
