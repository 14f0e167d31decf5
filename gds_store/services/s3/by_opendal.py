"""A bucket through OpenDAL, for settings that botocore has no word for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TypeVar

import opendal

from gds_store.services import identities
from gds_store.services.contract import Service
from gds_store.services.opendal import forks
from gds_store.services.opendal.service import OpendalService
from gds_store.services.s3 import options
from gds_store.services.s3.session import log_in

T = TypeVar("T")

_OPERATORS = ("_base", "operator", "persistent", "uploading")


class OpendalS3Service(OpendalService):
    """The keys are botocore's. OpenDAL would skip a profile that it cannot read for others."""

    def __init__(self, uri: str, given: Mapping[str, str]) -> None:
        # OpenDAL assumes the option's role by itself, with these keys.
        self._session = log_in({name: value for name, value in given.items() if name != "role_arn"})
        super().__init__(uri, given)

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_session": self._session}

    def limited(self, attempts: int, timeout_seconds: float) -> Service:
        limited = super().limited(attempts, timeout_seconds)
        vars(limited).update(_keys=self._keys)
        return limited

    def credentials_tag(self) -> str:
        return identities.credentials_tag(super().credentials_tag(), self._keys)

    @cached_property
    def _keys(self) -> dict[str, str]:
        return self._current_keys()

    def _current_keys(self) -> dict[str, str]:
        return options.of_keys(self._session().keys())

    @cached_property
    def _base(self) -> opendal.Operator:
        forks.check()
        forks.note_use()
        return opendal.Operator.from_uri(str(self._source), **self._options | self._keys)

    def call(self, work: Callable[[], T]) -> T:
        """An operator keeps the keys that it was made with, so new keys take new operators."""
        forks.check()
        if (keys := self._current_keys()) != self._keys:
            self._keys = keys
            for name in _OPERATORS:
                vars(self).pop(name, None)
        return super().call(work)
