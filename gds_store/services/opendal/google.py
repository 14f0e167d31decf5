"""Google Cloud Storage, and the URLs by which the remote engine reads it."""

from __future__ import annotations

import os
from urllib.parse import quote, unquote

from gds_store.errors import Unsupported
from gds_store.services.http.resource import Target
from gds_store.services.opendal.service import OpendalService

_ENDPOINT = "https://storage.googleapis.com"


class GoogleService(OpendalService):
    """A Google bucket. With a token, or if it is public, the engine asks for OpenDAL's URL."""

    unpacks_gzip = True

    def _sign(self, key: str) -> Target:
        options = self._options
        bucket, _, root = unquote(str(self._source).partition("://")[2]).partition("/")
        name = "/".join(filter(None, ((root or options.get("root", "")).strip("/"), key)))
        is_public = "true" in (options.get("skip_signature"), options.get("allow_anonymous"))
        if is_public or options.get("token"):
            objects = f"{options.get('endpoint', _ENDPOINT)}/storage/v1/b"
            url = f"{objects}/{bucket or options['bucket']}/o/{quote(name, safe='')}?alt=media"
            return Target(url, {} if is_public else {"Authorization": f"Bearer {options['token']}"})
        # With a machine's own account OpenDAL would ask IAM to sign, which few accounts may.
        has_key = options.keys() & {"credential", "credential_path"}
        if not (has_key or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")):
            raise Unsupported("only a service account's key can sign one")
        # OpenDAL does not escape the name, so that "a#b" would read the object "a".
        if quote(name, safe="/=") != name:
            raise Unsupported("OpenDAL cannot sign this name")
        return super()._sign(key)
