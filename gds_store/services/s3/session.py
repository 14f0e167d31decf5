"""The sessions of botocore, which find settings and keys. Stores share them."""

from __future__ import annotations

import functools
import os
import ssl
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import botocore
import botocore.session
from botocore.config import Config
from botocore.credentials import (
    AssumeRoleCredentialFetcher,
    Credentials,
    DeferredRefreshableCredentials,
)
from botocore.exceptions import NoCredentialsError
from botocore.loaders import create_loader

from gds_store.runtime.process import per_process
from gds_store.services import identities
from gds_store.services.s3 import options

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_VARIABLES = ("AWS_", "SSL_CERT_", "REQUESTS_CA_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
# The options that bear on who makes the requests.
_LOGIN = (
    *(*options.KEYS, *options.ROLE, "role_arn", "profile", "region"),
    *("skip_signature", "allow_anonymous", "disable_config_load", "disable_ec2_metadata"),
)
_MOST_KEPT = 32
_CONNECTIONS = 64

Pairs: TypeAlias = tuple[tuple[str, str], ...]

# It keeps the descriptions of the services, which take a tenth of a second to parse.
_loader = create_loader(os.environ.get("AWS_DATA_PATH"))


def environment() -> Pairs:
    """All that botocore's answers depend on, beside the options."""
    found = [(name, os.environ[name]) for name in os.environ if name.upper().startswith(_VARIABLES)]
    for variable, default in _FILES.items():
        with suppress(OSError):
            path = os.path.expanduser(os.environ.get(variable, default))
            found.append((path, str(os.stat(path).st_ctime_ns)))
    return tuple(found)


class Session:
    """One identity, with the settings of its profile. Threads may share it, unlike botocore's."""

    def __init__(self, login: Pairs, environment: Pairs) -> None:
        self._options = given = dict(login)
        self._lock = threading.RLock()
        self.variables = identities.cloud_variables()
        self._reads_config = not options.is_on(given, "disable_config_load")
        nowhere = None, None, os.devnull, None
        blanks = {"profile": (None,) * 4, "config_file": nowhere, "credentials_file": nowhere}
        self._session = (
            botocore.session.Session(profile=given.get("profile"))
            if self._reads_config
            else botocore.session.Session(blanks)
        )
        self._session.register_component("data_loader", _loader)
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
        if not self._reads_config:
            self._chain.remove("env")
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

    @functools.cached_property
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


_sessions = per_process(lambda: functools.lru_cache(_MOST_KEPT)(Session))


def shared_session(given: Mapping[str, str], environment: Pairs) -> Session:
    return _sessions()(tuple((name, given[name]) for name in _LOGIN if name in given), environment)
