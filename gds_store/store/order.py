"""The places of a service's objects in the process's order of writes, whatever their store."""

from __future__ import annotations

import re
from functools import cached_property

from gds_store.layers.layer import Layered
from gds_store.paths import StrPath, to_key
from gds_store.runtime import order
from gds_store.services.contract import Service
from gds_store.services.memory import MemoryService

# How `identities.site` begins an identity: the scheme, and the settings that lead to the server.
_SITE = re.compile(r"(\w+) \[(.*?)\] ")
_BUCKET = re.compile(r"\('(?:bucket|container)', '(.*?)'\)")


class WriteOrder:
    """One service's places in the order. Sharing one only costs a wait, so in doubt they do."""

    def __init__(self, service: Service) -> None:
        self._service = bare(service)

    def places(self, *keys: str) -> set[order.Place]:
        """Each key as it is spelt below the root, and as the service resolves its links."""
        places = {(*self._root, *key.split("/")) for key in keys}
        for key in keys:
            if identity := self._service.identity(key):
                places.add(_place(identity))
            elif not isinstance(self._service, MemoryService):
                places.add(("any root", key.rpartition("/")[2]))
        return places

    def wait(self, *keys: str) -> None:
        """For the pending calls that change these objects, what is in them, or their folders."""
        if order.pending:
            order.wait(self.places(*keys))

    @cached_property
    def _root(self) -> order.Place:
        if identity := self._service.identity(""):
            return _place(identity)
        return (self._service if isinstance(self._service, MemoryService) else "unknown",)


def marker_in(folder: StrPath) -> str:
    """A key that stands for making a folder, which need not wait for the writes into it."""
    return f"{to_key(folder)}/.folder".removeprefix("/")


def bare(service: Service) -> Service:
    """The service within all layers."""
    while isinstance(service, Layered):
        service = service.inner
    return service


def _place(identity: str) -> order.Place:
    if site := _SITE.match(identity):  # Other regions, profiles or hosts may reach the same bucket.
        identity = "/".join([site[1], *_BUCKET.findall(site[2]), identity[site.end() :]])
    return tuple(filter(None, identity.split("/")))
