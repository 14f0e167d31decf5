"""The server behind an fsspec filesystem, by which a cache tells objects apart."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from gds_store.services import identities
from gds_store.services.fsspec.failures import translating


def site_of(filesystem: Any) -> str | None:
    """Only of s3fs and gcsfs is it known which options choose the server."""
    scheme = {"s3fs": "s3", "gcsfs": "gcs"}.get(type(filesystem).__module__.partition(".")[0])
    if scheme is None or "session" in (options := filesystem.storage_options):
        return None
    options = (options.get("client_kwargs") or {}) | {k: v for k, v in options.items() if v}
    if scheme == "s3" and "endpoint_url" not in options:
        # The environment may have changed since s3fs read it. In a forked child it cannot connect.
        with translating(filesystem), suppress(RuntimeError):
            if not (url := filesystem.s3.meta.endpoint_url).endswith(".amazonaws.com"):
                options["endpoint_url"] = url
    names = {"endpoint": "endpoint_url", "region": "region_name", "profile": "profile"}
    return identities.site(scheme, {ours: options.get(theirs) for ours, theirs in names.items()})
