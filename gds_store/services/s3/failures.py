"""S3's refusals and botocore's exceptions as our errors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from xml.etree import ElementTree

from botocore import exceptions, parsers

from gds_store.errors import (
    Changed,
    InvalidPath,
    NotFound,
    PermissionDenied,
    StorageFailure,
    StoreError,
    TimedOut,
    Unreachable,
    Unsupported,
)
from gds_store.services.http import responses
from gds_store.services.secrets import scrub

# S3 sends most of these with status 400, and any of them within an answer of status 200.
_DENIED = (
    *("AccessDenied", "AllAccessDisabled", "ExpiredToken", "InvalidAccessKeyId", "InvalidToken"),
    *("SignatureDoesNotMatch", "TokenRefreshRequired"),
)
_PASSING = (
    *("BadDigest", "ConditionalRequestConflict", "IncompleteBody", "InternalError"),
    *("OperationAborted", "RequestTimeout", "ServiceUnavailable", "SlowDown"),
    "XAmzContentChecksumMismatch",  # MinIO's BadDigest
)
# How servers refuse a header that they do not know.
_NOT_TAKEN = ("InvalidArgument", "NotImplemented")
# A status of 403 that better keys would not help.
_FIXES = {
    "InvalidObjectState": "Restore the object from its archive first.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
}
UNPRINTABLE = "the credentials hold characters that no HTTP header can"
_NO_KEYS = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.CredentialRetrievalError,
    exceptions.TokenRetrievalError,
    exceptions.SSOError,
)


class NoSuchUpload(StorageFailure):
    """The upload has been completed or aborted."""


class NoSuchBucket(StorageFailure):
    """A refusal because the bucket is missing."""


class Unexplained(StorageFailure):
    """A refusal of status 400 without a body, as that of a HEAD is."""


def refusal(
    status: int, headers: Mapping[str, str], code: str, message: str, bucket: str = ""
) -> StoreError:
    """The names of the headers are in lower case. Any of the texts may be empty.

    `bucket` is its label, for the errors that a forgotten endpoint or a slip in its name leads to.
    """
    code = "" if code.isdecimal() else code  # botocore's stand-in for none
    words = ": ".join(filter(None, (code, message.rstrip(".")[:200]))) if code else ""
    if code in _DENIED or (status in (401, 403) and code not in _FIXES):
        cause = f"access is denied{bucket and f' to {bucket}'} ({words or f'status {status}'})"
        return PermissionDenied(cause, fix="Check the credentials.")
    if code in _FIXES:
        return StorageFailure(f"the server refused ({words})", fix=_FIXES[code])
    if code == "NoSuchBucket":  # `exists` must not take it for a missing object.
        return NoSuchBucket(f"there is no such bucket{bucket and f' as {bucket}'} ({words})")
    if code == "NoSuchUpload":
        return NoSuchUpload(f"the upload is gone ({words})")
    if code == "KeyTooLongError":
        return InvalidPath(f"the path is too long ({words})")
    if status == 404:
        return NotFound(f"there is no such object ({words or 'status 404'})")
    if status == 412 or code == "PreconditionFailed":
        return Changed("the object was replaced")
    if code in _NOT_TAKEN and "checksum" in message.lower():
        fix = "If it takes no checksums, set AWS_REQUEST_CHECKSUM_CALCULATION=when_required."
        return StorageFailure(f"the server refused ({words})", fix=fix)
    if status == 501:
        return Unsupported(f"this server cannot do that ({words or 'status 501'})")
    if status == 400 and not code:
        return Unexplained("the server answered 400 Bad Request")
    if code in _PASSING:
        fault = Unreachable(f"the server answered {status} ({words})")
        return responses.with_pause(fault, 503 if code == "SlowDown" else status, dict(headers))
    return responses.refusal(500 if status < 300 else status, dict(headers), words)


def error_in(body: bytes) -> tuple[str, str]:
    """The code and the message of an <Error>. Both are empty for any other body."""
    with suppress(ElementTree.ParseError, ValueError, LookupError):
        if (root := ElementTree.fromstring(body.strip())).tag == "Error":
            return root.findtext("Code") or "Error", root.findtext("Message") or ""
    return "", ""


@contextmanager
def translating(options: Mapping[str, str], bucket: str = "") -> Iterator[None]:
    """botocore's own exception is dropped, as it may quote a secret."""
    try:
        yield
    except (exceptions.ClientError, exceptions.BotoCoreError, parsers.ResponseParserError) as error:
        raise _translate(error, options, bucket) from None
    except StoreError:
        raise
    except (OSError, RuntimeError) as error:
        # A token's file or a program is missing, which must not pass for a missing object; or
        # the renewed keys have expired too.
        if isinstance(error, RuntimeError) and "expired" not in str(error):
            raise
        raise PermissionDenied(f"the credentials cannot be had ({error})") from None


def _translate(error: Exception, options: Mapping[str, str], bucket: str) -> StoreError:
    if isinstance(error, exceptions.ClientError):
        said, answer = error.response.get("Error", {}), error.response.get("ResponseMetadata", {})
        code, message = said.get("Code") or "", scrub(said.get("Message") or "", options)
        status, headers = answer.get("HTTPStatusCode", 400), answer.get("HTTPHeaders", {})
        return refusal(status, headers, code, message, bucket)
    words = scrub(str(error), options).partition("\n")[0][:300]
    if isinstance(error, exceptions.NoCredentialsError):
        fix = "Log in as for AWS's tools. For a public bucket, set the option skip_signature."
        return PermissionDenied("no credentials were found", fix=fix)
    if "Invalid header value" in words:  # It goes on to quote the value.
        return PermissionDenied(UNPRINTABLE)
    if isinstance(error, _NO_KEYS):
        return PermissionDenied(f"the credentials cannot be had ({words})")
    if isinstance(error, exceptions.ReadTimeoutError | exceptions.ConnectTimeoutError):
        return TimedOut("the server did not answer in time")
    if isinstance(error, exceptions.SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
        fix = "AWS_CA_BUNDLE names the file of the authorities to trust."
        return StorageFailure(f"the server's certificate is not trusted ({words})", fix=fix)
    if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
        return Unreachable(f"{words} ({_system_words(error)})".removesuffix(" ()"))
    if isinstance(error, parsers.ResponseParserError):
        return Unreachable("the server answered with something that is not S3's XML")
    return StorageFailure(words)


def _system_words(error: BaseException | None) -> str:
    """Such as "Connection refused", which botocore's message leaves out."""
    while error and not (isinstance(error, OSError) and error.strerror):
        error = error.__context__
    return getattr(error, "strerror", "")
