"""The places of a service's objects in the process's order of writes, whatever their store."""

from __future__ import annotations

from functools import cached_property

from gds_store.layers.layer import Layered
from gds_store.paths import StrPath, to_key
from gds_store.runtime import order
from gds_store.services.contract import Service
from gds_store.services.identities import path_of
from gds_store.services.memory import MemoryService


class WriteOrder:
    """Two objects that share a place only wait for each other, so in doubt they share one."""

    def __init__(self, service: Service) -> None:
        self._service = bare(service)

    def places(self, *keys: str) -> set[order.Place]:
        """Each key as it is spelt below the root, and as the service resolves its links."""
        service = self._service
        places = {(*self._root, *key.split("/")) for key in keys}
        for key in () if isinstance(service, MemoryService) else keys:
            # An object with no identity may be any other of its name, so it is the folder of those.
            namesakes = None, service.remote, "name", key.rpartition("/")[2]
            if identity := service.identity(key):
                places |= {path := path_of(identity), (*namesakes, path)}
            else:
                places |= {namesakes, (None, service.remote, "key", *key.split("/"))}
        return places

    def wait(self, *keys: str) -> None:
        """For the pending calls that change these objects, what is in them, or their folders."""
        if order.pending:
            order.wait(self.places(*keys))

    @cached_property
    def _root(self) -> order.Place:
        identity = self._service.identity("")
        return path_of(identity) if identity else (self._service,)


def marker_in(folder: StrPath) -> str:
    """A key that stands for making a folder, which need not wait for the writes into it."""
    return f"{to_key(folder)}/.folder".removeprefix("/")


def bare(service: Service) -> Service:
    """The service within all layers."""
    while isinstance(service, Layered):
        service = service.inner
    return service
