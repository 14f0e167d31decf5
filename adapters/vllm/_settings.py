"""The settings that `GdsTier` and `GdsOffloadingSpec` share."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from gds_store import TensorCache
from gds_store.raw.clients import local_path


class Settings(NamedTuple):
    """Where attention blocks are kept.

    Attributes:
        disk: The cache's folder.
        disk_bytes: Its budget.
        remote: The URL of a last tier, which machines share.
        verify: Whether each block is checked against its checksum.
        weights_name: The user's name for the weights, in place of a look at their files.
    """

    disk: str
    disk_bytes: int
    remote: str | None = None
    verify: bool = True
    weights_name: str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Settings:
        """The settings in vLLM's JSON. A `ValueError` names the one that is wrong."""
        for key in sorted(given.keys() - KEYS):
            near = difflib.get_close_matches(key, KEYS, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"It has {', '.join(cls._fields)}."
            raise ValueError(f"gds_store has no setting {key!r}. {hint}")
        values = {key: value for key, value in given.items() if value is not None}
        if isinstance(disk := values.get("disk"), os.PathLike):
            values["disk"] = os.fspath(disk)
        if isinstance(nbytes := values.get("disk_bytes"), float) and nbytes.is_integer():
            values["disk_bytes"] = int(nbytes)  # JSON's 1e11
        for key, (kind, meaning) in _MEANINGS.items():
            if key not in values:
                if key not in cls._field_defaults:
                    raise ValueError(f"gds_store needs the setting {key!r}: {meaning}")
            elif type(value := values[key]) is not kind or value == "":
                # The value itself may hold a secret.
                found = "empty" if value == "" else f"a {type(value).__name__}"
                raise ValueError(f"gds_store's setting {key!r} must be {meaning}, and is {found}")
        if values["disk_bytes"] <= 0:
            raise ValueError("gds_store's setting 'disk_bytes' must be more than 0")
        values["disk"] = os.path.abspath(os.path.expanduser(local_path(values["disk"])))
        return cls(**values)

    def check_room(self, block_bytes: int) -> None:
        """A budget that holds no block, as one meant in gigabytes, would never give a hit."""
        if self.disk_bytes <= block_bytes:
            words = f"a block takes {block_bytes:,} bytes"
            raise ValueError(f"gds_store's setting 'disk_bytes' is too small, as {words}")

    def open(self, **more: Any) -> TensorCache:
        """The cache. It has no tier in memory, since vLLM has its own."""
        if self.remote:
            more["remote"] = self.remote
        return TensorCache(disk=self.disk, disk_bytes=self.disk_bytes, verify=self.verify, **more)


KEYS = frozenset(Settings._fields)
_MEANINGS = {
    "disk": (str, "the path of a folder"),
    "disk_bytes": (int, "the folder's budget, as a whole number of bytes"),
    "remote": (str, "a URL"),
    "verify": (bool, "true or false"),
    "weights_name": (str, "a text that no other weights go by"),
}
