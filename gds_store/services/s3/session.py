"""The sessions of botocore, which find settings and keys. Stores share them."""

from __future__ import annotations

import functools
import os
import ssl
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeAlias

import botocore
import botocore.session
from botocore.config import Config
from botocore.credentials import (
    AssumeRoleCredentialFetcher,
    Credentials,
    DeferredRefreshableCredentials,
    EnvProvider,
)
from botocore.exceptions import NoCredentialsError
from botocore.loaders import create_loader
from botocore.utils import parse_timestamp

from gds_store.errors import PermissionDenied
from gds_store.runtime.process import per_process
from gds_store.runtime.threads import run_in_thread
from gds_store.services import identities
from gds_store.services.s3 import failures, options

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_VARIABLES = ("AWS_", "SSL_CERT_", "REQUESTS_CA_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
# The options that bear on who makes the requests.
_LOGIN = (
    *(*options.KEYS, *options.ROLE, "role_arn", "profile", "region"),
    *("skip_signature", "allow_anonymous", "disable_config_load", "disable_ec2_metadata"),
)
_MOST_KEPT = 32
_CONNECTIONS = 64
# botocore renews keys ten minutes ahead, and a directory bucket's session lasts five.
KEYS_SECONDS = 30.0

Pairs: TypeAlias = tuple[tuple[str, str], ...]

# It keeps the descriptions of the services, which take a tenth of a second to parse.
_loader = create_loader(os.environ.get("AWS_DATA_PATH"))


class Environment(tuple[tuple[str, str], ...]):
    """All that botocore's answers depend on, beside the options, as it was at one moment.

    It may hold keys, so it is taken anew where it is unpickled.
    """

    def __repr__(self) -> str:
        return "Environment(...)"

    def __reduce__(self) -> tuple[object, ...]:
        return environment, ()


def environment() -> Environment:
    found = [(name, os.environ[name]) for name in os.environ if name.upper().startswith(_VARIABLES)]
    for variable, default in _FILES.items():
        with suppress(OSError):
            path = os.path.expanduser(os.environ.get(variable, default))
            found.append((path, str(os.stat(path).st_ctime_ns)))
    return Environment(found)


class Session:
    """One identity, with the settings of its profile. Threads may share it, unlike botocore's."""

    def __init__(self, login: Pairs, environment: Environment) -> None:
        self._options = given = dict(login)
        self._lock = threading.RLock()
        self.variables = identities.cloud_variables()
        self._reads_config = not options.is_on(given, "disable_config_load")
        self._keys: tuple[options.Secrets | None, float] = None, 0.0
        # botocore reads variables late and often, when they may be meant for another store.
        variables = dict(environment) if self._reads_config else dict.fromkeys(_FILES, os.devnull)
        config_file, credentials_file = (variables.get(*pair) for pair in _FILES.items())
        fixed = {
            "profile": variables.get("AWS_DEFAULT_PROFILE", variables.get("AWS_PROFILE")),
            "config_file": config_file,
            "credentials_file": credentials_file,
        }
        self._session = botocore.session.Session(
            {name: (None, None, value, None) for name, value in fixed.items()},
            profile=given.get("profile") if self._reads_config else None,
        )
        self._session.register_component("data_loader", _loader)
        parsers = self._session.get_component("response_parser_factory")
        parsers.set_parser_defaults(timestamp_parser=_parse_time)
        self.region: str = (
            given.get("region")
            or os.environ.get("AWS_REGION")
            or self._session.get_config_variable("region")
            or "us-east-1"
        )
        self._session.set_config_variable("region", self.region)
        # One file for botocore and the core. Each would otherwise trust a list of its own.
        self.authorities: str | None = (
            self._session.get_config_variable("ca_bundle")
            or os.environ.get("REQUESTS_CA_BUNDLE")
            or ssl.get_default_verify_paths().cafile
        )
        # A profile or a variable turns them off, for a server that refuses them.
        checksums = self._session.get_config_variable("request_checksum_calculation")
        self.sends_checksums: bool = checksums.lower() != "when_required"
        self._chain = self._session.get_component("credential_provider")
        for provider in self._chain.providers:
            if isinstance(provider, EnvProvider):
                provider.environ = variables
        if options.is_on(given, "disable_ec2_metadata"):
            self._chain.remove("iam-role")
        self._session.register_component("credential_provider", self)

    def load_credentials(self) -> Any:
        """botocore calls this until it finds some."""
        given = self._options
        if given.get("access_key_id"):
            found = Credentials(*(given.get(name) or None for name in options.KEYS))
        else:
            found = self._chain.load_credentials()
        if not (found and given.get("role_arn")):
            return found
        create, more = self._session.create_client, options.role(given)
        fetcher = AssumeRoleCredentialFetcher(create, found, given["role_arn"], more)
        return DeferredRefreshableCredentials(fetcher.fetch_credentials, "assume-role")

    def credentials(self) -> Any:
        """botocore's, which renew themselves; None if there are none, or none are to be used."""
        with self._lock:
            return None if options.is_anonymous(self._options) else self._session.get_credentials()

    def keys(self) -> options.Secrets | None:
        """They are good for `KEYS_SECONDS` more. Those near their end are slow to ask for."""
        keys, until = self._keys
        if time.monotonic() >= until and not options.is_anonymous(self._options):
            keys = run_in_thread(self._current_keys)
            self._keys = keys, time.monotonic() + KEYS_SECONDS
        return keys

    def _current_keys(self) -> options.Secrets:
        with failures.translating(self._options):
            if not (found := self.credentials()):
                raise NoCredentialsError
            frozen = found.get_frozen_credentials()
        if not f"{frozen.access_key}{frozen.token}".isprintable():
            raise PermissionDenied(failures.UNPRINTABLE)
        return frozen.access_key, frozen.secret_key, frozen.token

    def forget_keys(self) -> None:
        self._keys = None, 0.0

    def new_client(self, endpoint: str | None, addressing: str | None, seconds: float) -> Any:
        """A client of S3 that makes each request once. `seconds` is how long one may stall."""
        config = Config(
            s3={"addressing_style": addressing} if addressing else None,
            retries={"mode": "standard", "total_max_attempts": 1},
            connect_timeout=seconds,
            read_timeout=seconds,
            max_pool_connections=_CONNECTIONS,
            ignore_configured_endpoint_urls=True,
        )
        if options.is_anonymous(self._options):
            config = config.merge(Config(signature_version=botocore.UNSIGNED))
        elif not self.credentials():  # The client would stay without, even if some turn up.
            raise NoCredentialsError
        with self._lock:
            return self._session.create_client(
                "s3", endpoint_url=endpoint, verify=self.authorities, config=config
            )

    def endpoints(self) -> tuple[str | None, str | None]:
        """The one that a profile or a variable names, and the one that AWS has for the region."""
        if not self._reads_config:
            return None, None
        opendals = os.environ.get("AWS_ENDPOINT") or os.environ.get("AWS_S3_ENDPOINT")
        try:
            configured, regional = self._endpoint(ignore=None), self._endpoint(ignore=True)
        except ValueError:  # botocore refuses a name, which OpenDAL may take.
            named = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
            if not (named or opendals):
                raise
            return named or opendals, None
        return configured if configured != regional else opendals, regional

    def _endpoint(self, ignore: bool | None) -> str:
        config = Config(signature_version=botocore.UNSIGNED, ignore_configured_endpoint_urls=ignore)
        with self._lock:
            return str(self._session.create_client("s3", config=config).meta.endpoint_url)


def _parse_time(text: str | float) -> datetime:
    """botocore's own way takes most of a listing's time."""
    with suppress(ValueError):
        if isinstance(text, str) and text.endswith("Z"):
            return datetime.fromisoformat(text)
    parsed: datetime = parse_timestamp(text)
    return parsed


_sessions = per_process(lambda: functools.lru_cache(_MOST_KEPT)(Session))


def shared_session(given: Mapping[str, str], environment: Environment) -> Session:
    return _sessions()(tuple((name, given[name]) for name in _LOGIN if name in given), environment)


def log_in(given: Mapping[str, str]) -> per_process[Session]:
    """A store's session. A forked child makes its own, from the variables as they are now."""
    session = per_process(functools.partial(_log_in, given, environment()))
    session()  # The files may change before the first request.
    return session


def _log_in(given: Mapping[str, str], environment: Environment) -> Session:
    def look_for_keys() -> Session:
        with failures.translating(given):
            session = shared_session(given, environment)
            session.credentials()
            return session

    return run_in_thread(look_for_keys)
