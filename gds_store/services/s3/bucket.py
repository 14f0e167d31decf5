"""One bucket: the calls that botocore makes, and the requests that it describes to the core."""

from __future__ import annotations

import base64
import hashlib
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from gds_store.errors import PermissionDenied, StorageFailure, StoreError, Unreachable, Unsupported
from gds_store.runtime.threads import run_in_thread
from gds_store.services.http.resource import Keys, Limits
from gds_store.services.http.responses import Contradiction
from gds_store.services.retry import repeat
from gds_store.services.s3 import failures, options
from gds_store.services.s3.session import KEYS_SECONDS, Pairs, Session

# For tidying up while someone waits for an error, or has pressed Ctrl-C.
CLEANUP_SECONDS = 2.0
REDIRECTS = (301, 302, 307)
_USUAL_TIMEOUT_SECONDS = 60.0
_PLACEHOLDER = "_"

Answer = dict[str, Any]


class Template(NamedTuple):
    """A request as botocore would sign it, without the key and the query.

    Attributes:
        url: It ends in "/", where the key begins.
        needs_session: It is signed with the keys of a directory bucket's session.
    """

    url: str
    headers: Mapping[str, str]
    region: str
    service: str
    needs_session: bool


class _Described(Exception):
    """An exception that carries a request out of botocore before it is signed and sent."""


class Bucket:
    """A bucket's client. Threads share it, and it belongs to one process.

    Attributes:
        label: Its name and its server, for messages.
        honours_conditions: Whether the server heeds If-None-Match on a write. None if unknown.
    """

    def __init__(
        self, session: Session, name: str, endpoint: str | None, pairs: Pairs, limits: Limits
    ) -> None:
        self.name = name
        self.options = dict(pairs)
        self.limits = limits
        self.timeout_seconds = limits.timeout_seconds or _USUAL_TIMEOUT_SECONDS
        self.authorities = session.authorities
        self.sends_checksums = session.sends_checksums
        self.is_directory_bucket = name.endswith(("--x-s3", "--xa-s3"))
        host = _host(endpoint or "")
        self.label = f"{name!r} at {host or 'AWS'}"
        is_aws = not host or host.endswith(".amazonaws.com")
        self.honours_conditions: bool | None = True if is_aws else None
        self._session = session
        self._endpoint = endpoint
        self._clients: dict[float, Any] = {}
        self._templates: dict[str, Template] = {}
        self._session_keys: tuple[options.Secrets | None, float] = None, 0.0
        self._always: dict[str, str] = {"Bucket": name}
        if options.is_on(self.options, "enable_request_payer"):
            self._always["RequestPayer"] = "requester"

    def _client(self, seconds: float | None = None) -> Any:
        seconds = seconds or self.timeout_seconds
        if seconds not in self._clients:
            addressing = options.addressing_style(self.options)
            client = self._session.new_client(self._endpoint, addressing, seconds)
            for operation in ("GetObject", "PutObject", "UploadPart"):
                client.meta.events.register(f"before-sign.s3.{operation}", _describe)
            client.meta.events.register("before-sign.s3.DeleteObjects", _use_md5)
            client.meta.events.register("needs-retry.s3.HeadBucket", _refuse_blind_redirect)
            self._clients.setdefault(seconds, client)
        return self._clients[seconds]

    def _run(self, work: Callable[[], Any]) -> Any:
        def translated() -> Any:
            with failures.translating(self.options, self.label):
                return work()

        return run_in_thread(translated)

    def call_once(self, operation: str, seconds: float | None = None, **parameters: Any) -> Answer:
        """One request by botocore, which may stall for `seconds` if not for the usual time."""
        answer: Answer = self._run(
            lambda: getattr(self._client(seconds), operation)(**self._always, **parameters)
        )
        return answer

    def call(
        self, operation: str, check: Callable[[Answer], object] = bool, **parameters: Any
    ) -> Answer:
        """As `call_once`, with retries. `check` raises for a success that is none."""

        def attempt() -> Answer:
            check(answer := self.call_once(operation, **parameters))
            return answer

        try:
            return repeat(attempt, self.limits.attempts)
        except StoreError as error:
            vars(error)["retried"] = True
            raise

    def head(self, key: str) -> Answer:
        parameters = {"Key": key, **options.customer_key(self.options)}
        with suppress(failures.Unexplained):
            return self.call("head_object", _require_size, **parameters)
        # A listing's refusal has a body, which names the cause or leads botocore to the region.
        self.call("list_objects_v2", MaxKeys=1)
        return self.call("head_object", _require_size, **parameters)

    def pages(self, prefix: str, **parameters: Any) -> Iterator[Answer]:
        while True:
            yield (page := self.call("list_objects_v2", _check_page, Prefix=prefix, **parameters))
            if not page.get("IsTruncated"):
                return
            if page.get("NextContinuationToken") in (None, "", parameters.get("ContinuationToken")):
                raise Contradiction("the server cut a listing short, and named no way to go on")
            parameters["ContinuationToken"] = page["NextContinuationToken"]

    def template(self, operation: str) -> Template:
        """Of "get_object", "put_object" or "upload_part"."""
        templates = self._templates
        if operation not in templates:
            templates[operation] = self._run(lambda: self._new_template(operation))
        return templates[operation]

    def _new_template(self, operation: str) -> Template:
        parameters: dict[str, Any] = {"Key": _PLACEHOLDER, **options.customer_key(self.options)}
        if operation == "put_object":
            parameters |= options.new_object(self.options)
        if operation == "upload_part":
            parameters |= {"UploadId": _PLACEHOLDER, "PartNumber": 1}
        if operation != "get_object" and self.sends_checksums:
            parameters["ChecksumCRC32C"] = _PLACEHOLDER
        try:
            getattr(self._client(), operation)(**self._always, **parameters)
        except _Described as described:
            template: Template = described.args[0]
        return template

    def find_region(self) -> None:
        """Have botocore meet a wrong region's refusal, which it follows and remembers."""
        with suppress(PermissionDenied):  # Only the right region can say that.
            self.call("list_objects_v2", MaxKeys=1)
        self._templates = {}

    def keys(self, template: Template) -> Keys | None:
        """They are good for `KEYS_SECONDS` more."""
        if not (found := self._of_session() if template.needs_session else self._session.keys()):
            return None
        header = "x-amz-s3session-token" if template.needs_session else "x-amz-security-token"
        return Keys(*found, template.region, template.service, header)

    def _of_session(self) -> options.Secrets | None:
        """A directory bucket's keys."""
        keys, until = self._session_keys
        if time.monotonic() >= until:
            keys = self._run(self._create_session)
            self._session_keys = keys, time.monotonic() + KEYS_SECONDS
        return keys

    def _create_session(self) -> options.Secrets:
        keys = self._client().create_session(Bucket=self.name)["Credentials"]
        return keys["AccessKeyId"], keys["SecretAccessKey"], keys["SessionToken"]

    def forget_keys(self) -> None:
        self._session.forget_keys()
        self._session_keys = None, 0.0


def _host(url: str) -> str:
    """With its port. botocore sends no user or password that stands before it."""
    return urlsplit(url).netloc.rpartition("@")[2]


def _describe(
    request: Any, signing_name: str, region_name: str, signature_version: object, **_: object
) -> None:
    if signature_version in ("v4a", "s3v4a"):
        raise Unsupported("an access point for several regions needs a kind of signature we lack")
    signing = request.context.get("signing", {})
    headers = {
        name.lower(): value
        for name, value in request.headers.items()
        if name.lower().startswith("x-amz-")
    }
    headers.pop("x-amz-checksum-mode", None)  # A range has no checksum.
    url = urlsplit(request.url)
    template = Template(
        f"{url.scheme}://{_host(request.url)}{url.path.removesuffix(_PLACEHOLDER)}",
        headers,
        signing.get("region") or region_name,
        signing.get("signing_name") or signing_name,
        signature_version == "v4-s3express",
    )
    raise _Described(template)


def _use_md5(request: Any, **_: object) -> None:
    """Every server takes this checksum. Many insist on it, and some refuse botocore's own."""
    digest = hashlib.md5(request.body, usedforsecurity=False).digest()
    for name in ("Content-MD5", "x-amz-checksum-crc32", "x-amz-sdk-checksum-algorithm"):
        del request.headers[name]
    request.headers["Content-MD5"] = base64.b64encode(digest).decode()


def _refuse_blind_redirect(response: tuple[Any, Answer] | None, **_: object) -> None:
    """botocore would ask the bucket for its region again, and so on without end."""
    answer = response and response[0]
    if answer and answer.status_code in REDIRECTS and "x-amz-bucket-region" not in answer.headers:
        cause = f"the server redirects (status {answer.status_code}), and names no region"
        raise StorageFailure(cause, fix="Check the endpoint and the region.")


def _require_size(answer: Answer) -> None:
    if "ContentLength" not in answer:
        raise Contradiction("the server tells no size")


def _check_page(page: Answer) -> None:
    if not {"IsTruncated", "Name", "Contents", "CommonPrefixes"} & page.keys():
        raise Unreachable("the server answered with something that is no listing")
