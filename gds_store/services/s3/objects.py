"""An object in a bucket, as the core's engine asks for it."""

from __future__ import annotations

from collections.abc import Mapping
from urllib.parse import quote

from gds_store.errors import InvalidPath
from gds_store.services.http.resource import Resource, Response, Target
from gds_store.services.s3 import failures
from gds_store.services.s3.bucket import REDIRECTS, Bucket, Template
from gds_store.services.s3.session import KEYS_SECONDS
from gds_store.services.secrets import scrub

CHECKSUM_HEADER = "x-amz-checksum-crc32c"

_WRONG_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
_EXPIRED = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
# The region may be wrong, and then the keys may expire.
_MOST_TURNS = 3


def checked(key: str) -> str:
    try:
        key.encode()
    except UnicodeEncodeError:
        raise InvalidPath("S3 takes only paths in UTF-8") from None
    return key


class Get(Resource):
    """The GETs of one object. `key` is its whole name in the bucket."""

    _operation = "get_object"

    def __init__(self, bucket: Bucket, key: str) -> None:
        self.limits = bucket.limits
        self._bucket = bucket
        self._path = quote(key, safe="/~")

    def _headers(self, template: Template) -> Mapping[str, str]:
        return template.headers

    def target(self) -> Target:
        bucket = self._bucket
        template = bucket.template(self._operation)
        url, keys = template.url + self._path, bucket.keys(template)
        return Target(url, self._headers(template), keys, KEYS_SECONDS, bucket.authorities or True)

    def refused(self, response: Response) -> None:
        code, message = failures.error_in(response.body)
        if response.turn < _MOST_TURNS and self._mend(response, code):
            return
        keys = response.target.keys
        secrets = self._bucket.options | {"token": (keys and keys.token) or ""}
        message = scrub(message, secrets)
        raise failures.refusal(response.status, response.headers, code, message, self._bucket.label)

    def _mend(self, response: Response, code: str) -> bool:
        """Whether the request can now go to another region, or with other keys."""
        if response.status in REDIRECTS or code in _WRONG_REGION:
            remedy = self._bucket.find_region
        elif code in _EXPIRED:
            remedy = self._bucket.forget_keys
        else:
            return False
        # Many requests may be refused for one cause, which the first of them has mended.
        if self.target() == response.target:
            remedy()
        return self.target() != response.target


class Put(Get):
    """The PUT of a whole object, or of a part if there is a `query`."""

    def __init__(
        self, bucket: Bucket, key: str, crc32c: str, headers: Mapping[str, str], query: str = ""
    ) -> None:
        super().__init__(bucket, key)
        self._operation = "upload_part" if query else "put_object"
        self._path += query and f"?{query}"
        self._crc32c = crc32c
        self._more = headers

    def _headers(self, template: Template) -> Mapping[str, str]:
        checksum = {CHECKSUM_HEADER: self._crc32c} if CHECKSUM_HEADER in template.headers else {}
        return {**template.headers, **checksum, **self._more}

    def accept(self, response: Response) -> None:
        code, message = failures.error_in(response.body)
        if code:
            raise failures.refusal(response.status, response.headers, code, message)
        # A server that reports a checksum without checking ours has still shown the damage.
        if response.headers.get(CHECKSUM_HEADER, self._crc32c) != self._crc32c:
            raise failures.refusal(400, {}, "BadDigest", "it received other bytes than were sent")
