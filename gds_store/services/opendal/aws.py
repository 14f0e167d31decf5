"""AWS's settings and credentials, as botocore finds them, and S3's listings by botocore.

OpenDAL knows few of AWS's settings, and takes a listing that is an <Error> for an empty one.
"""

from __future__ import annotations

import configparser
import functools
import importlib.util
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC
from typing import Any

from gds_store.errors import PermissionDenied, StorageFailure, TimedOut, Unreachable, Unsupported
from gds_store.runtime.threads import run_in_thread
from gds_store.services.contract import Metadata
from gds_store.services.http.responses import Contradiction, refusal
from gds_store.services.secrets import scrub

_KEYS = ("access_key_id", "secret_access_key", "session_token")
_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
# Each of these in a profile changes where requests go, or who makes them.
_BEYOND_OPENDAL = ("endpoint_url", "services", "role_arn", "sso_", "credential_process", "login_")
_is_bucket = re.compile(r"[\w.-]+", re.ASCII).fullmatch
_DIRECTORY = Metadata(0, True, None, None)

_lock = threading.RLock()  # botocore's sessions are not thread-safe.


@functools.cache
def _has_botocore() -> bool:
    return importlib.util.find_spec("botocore") is not None


def _is_on(given: Mapping[str, str], *names: str) -> bool:
    return any(given.get(name, "").lower() in ("true", "on") for name in names)


def settings(given: Mapping[str, str]) -> dict[str, str]:
    """The region and the endpoint, where the options leave them open."""
    region = given.get("region") or os.environ.get("AWS_REGION")
    if _is_on(given, "disable_config_load") or (region and "endpoint" in given):
        return {"region": region or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"}
    look = _by_botocore if _has_botocore() else _without_botocore
    region, endpoint = look(_situation(given), region)
    endpoint = endpoint or os.environ.get("AWS_ENDPOINT") or os.environ.get("AWS_S3_ENDPOINT")
    return {"region": region} | ({"endpoint": endpoint} if endpoint else {})


def finder_of_keys(given: Mapping[str, str]) -> Callable[[], dict[str, str]]:
    """It gives the current keys; none for a machine's or a pod's role, which OpenDAL renews."""
    settled = _is_on(given, "disable_config_load", "skip_signature", "allow_anonymous")
    if settled or "access_key_id" in given or not _has_botocore():
        return dict
    with _translating(given, PermissionDenied):
        found = _credentials(_situation(given))

    def find() -> dict[str, str]:
        with _translating(given, PermissionDenied):
            values = zip(_KEYS, found.get_frozen_credentials(), strict=False)
        return {name: value for name, value in values if value}

    return find if found else dict


def _situation(given: Mapping[str, str]) -> tuple[Any, ...]:
    """The profile that the options name, and then all else that botocore's answers depend on."""
    variables = [(name, os.environ[name]) for name in os.environ if name.startswith("AWS_")]
    stamps = []
    for variable, default in _FILES.items():
        with suppress(OSError):
            path = os.path.expanduser(os.environ.get(variable, default))
            stamps.append((path, os.stat(path).st_ctime_ns))
    return given.get("profile"), *variables, *stamps


@functools.lru_cache(maxsize=8)
def _session(situation: tuple[Any, ...]) -> Any:
    import botocore.session

    session = botocore.session.Session(profile=situation[0])
    for name in ("iam-role", "container-role"):
        session.get_component("credential_provider").remove(name)
    return session


@functools.lru_cache(maxsize=8)
def _credentials(situation: tuple[Any, ...]) -> Any:
    with _lock:
        return _session(situation).get_credentials()


@functools.lru_cache(maxsize=8)
def _by_botocore(situation: tuple[Any, ...], region: str | None) -> tuple[str, str | None]:
    import botocore.config
    import botocore.exceptions

    with _lock, _translating({}, StorageFailure):
        try:
            session = _session(situation)
            region = region or session.get_config_variable("region") or "us-east-1"
            unsigned = botocore.config.Config(signature_version=botocore.UNSIGNED)
            endpoint = session.create_client("s3", region, config=unsigned).meta.endpoint_url
        except (ValueError, botocore.exceptions.ProfileNotFound):
            # OpenDAL takes more hosts and regions, and a profile is missed only for its keys.
            return _without_botocore(situation, region)
    usual = endpoint in ("https://s3.amazonaws.com", f"https://s3.{region}.amazonaws.com")
    return region, None if usual and "AWS_ENDPOINT_URL" not in os.environ else endpoint


def _without_botocore(situation: tuple[Any, ...], region: str | None) -> tuple[str, str | None]:
    name = situation[0] or os.environ.get("AWS_PROFILE", "default")
    files = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error, UnicodeError):
        files.read([os.path.expanduser(os.environ.get(*pair)) for pair in _FILES.items()])
    sections = [files[title] for title in (name, f"profile {name}") if title in files]
    profile = {key: value for section in sections for key, value in section.items()}
    if beyond := [key for key in profile if key.startswith(_BEYOND_OPENDAL)]:
        raise Unsupported(
            f"the AWS profile {name!r} sets {beyond[0]}, which needs botocore",
            fix="Install the s3 extra of gds-store, or give the endpoint and the keys as options.",
        )
    region = region or os.environ.get("AWS_DEFAULT_REGION") or profile.get("region")
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return region or "us-east-1", endpoint


def can_list(options: Mapping[str, str], limits: tuple[int, float]) -> bool:
    """Whether botocore would ask the same server as OpenDAL, and under the same identity."""
    known = "access_key_id" in options or _is_on(options, "skip_signature", "allow_anonymous")
    if known and "role_arn" not in options and _is_bucket(options["bucket"]) and _has_botocore():
        with suppress(ValueError):  # It refuses some hosts and regions.
            return bool(run_in_thread(lambda: _client(tuple(options.items()), *limits)))
    return False


def entries(
    prefix: str, options: Mapping[str, str], limits: tuple[int, float], **more: Any
) -> Iterator[tuple[str, Metadata]]:
    """The keys and the common prefixes. `limits` are the attempts and the seconds of a request."""
    if _is_on(options, "enable_request_payer"):
        more["RequestPayer"] = "requester"
    with _translating(options, StorageFailure):
        paginator = _client(tuple(options.items()), *limits).get_paginator("list_objects_v2")
        pages = iter(paginator.paginate(Bucket=options["bucket"], Prefix=prefix, **more))
        while page := run_in_thread(lambda: next(pages, None)):
            if page.get("IsTruncated") and not page.get("NextContinuationToken"):
                raise Contradiction("the server cut a listing short, and named no way to go on")
            if not {"IsTruncated", "Name", "Contents", "CommonPrefixes"} & page.keys():
                raise Unreachable("the server answered with something that is no listing")
            for folder in page.get("CommonPrefixes", ()):
                yield folder["Prefix"], _DIRECTORY
            for item in page.get("Contents", ()):
                modified = item.get("LastModified") and item["LastModified"].astimezone(UTC)
                found = Metadata(item.get("Size", 0), False, modified, item.get("ETag"))
                yield item["Key"], _DIRECTORY if item["Key"].endswith("/") else found


@functools.cache
def _blank_session() -> Any:
    import botocore.session

    nowhere = None, None, os.devnull, None
    blanks = {"profile": (None,) * 4, "config_file": nowhere, "credentials_file": nowhere}
    return botocore.session.Session(blanks)


@functools.lru_cache(maxsize=16)
def _client(pairs: tuple[tuple[str, str], ...], attempts: int, seconds: float) -> Any:
    import botocore.config

    options = dict(pairs)
    anonymous = _is_on(options, "skip_signature", "allow_anonymous")
    endpoint, virtual = options.get("endpoint"), _is_on(options, "enable_virtual_host_style")
    if endpoint:  # as OpenDAL reads it
        endpoint = endpoint if "://" in endpoint else f"https://{endpoint}"
        endpoint = endpoint.replace(f"//{options['bucket']}.", "//")
    config = botocore.config.Config(
        signature_version=botocore.UNSIGNED if anonymous else "s3v4",
        s3={"addressing_style": "virtual" if virtual else "path"},
        retries={"mode": "standard", "total_max_attempts": attempts},
        connect_timeout=seconds,
        read_timeout=seconds,
        ignore_configured_endpoint_urls=True,
    )
    with _lock:
        return _blank_session().create_client(
            "s3",
            options["region"],
            endpoint_url=endpoint,
            verify=os.environ.get("AWS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE"),
            config=config,
            **{f"aws_{name}": options.get(name) for name in _KEYS},
        )


@contextmanager
def _translating(options: Mapping[str, str], usual: type[Exception]) -> Iterator[None]:
    from botocore import exceptions, parsers

    try:
        yield
    except exceptions.ClientError as error:
        said, answer = error.response.get("Error", {}), error.response["ResponseMetadata"]
        words = scrub(": ".join(filter(None, map(said.get, ("Code", "Message")))), options)
        failure: Exception = refusal(answer["HTTPStatusCode"], answer.get("HTTPHeaders", {}), words)
        if answer["HTTPStatusCode"] == 404:  # Even an empty listing is found.
            failure = StorageFailure(f"there is no such bucket ({words})")
    except (exceptions.ReadTimeoutError, exceptions.ConnectTimeoutError):
        failure = TimedOut("the server did not answer in time")
    except (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        parsers.ResponseParserError,
    ) as error:
        failure = Unreachable(scrub(str(error), options)[:400])
    except exceptions.BotoCoreError as error:
        failure = usual(f"botocore failed: {scrub(str(error), options)}")
    else:
        return
    vars(failure)["retried"] = True
    raise failure
