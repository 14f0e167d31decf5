"""How a source says that its bytes lie in device memory or in local files, as a cache's do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import DeviceRegion
from gds_store.ranges import Batch, Ranges, Span, spans

if TYPE_CHECKING:
    from gds_store.services.contract import Reader


class Part(NamedTuple):
    """A range of an object, and its position in the memory of a transfer."""

    position: int
    offset: int
    nbytes: int


# Takes the bytes of these parts, which the regions hold in the same order.
Deliver: TypeAlias = Callable[[list[Part], list[DeviceRegion]], None]
# Fills device memory of the source's own with these parts.
Load: TypeAlias = Callable[[list[Part], DeviceRegion], None]
# Is offered parts of a local file, with offsets in that file, and says whether it took them.
Offer: TypeAlias = Callable[["Reader", list[Part]], bool]


class Holdings(ABC):
    """Shortcuts past `Source.read`. Each returns the parts that it did not deal with.

    Attributes:
        uses_device: If not, `from_device` and `keep_on_device` have nothing to offer.
        private: Set by the router if nobody else can write the memory that `read` fills.
    """

    uses_device = False
    private = False

    @abstractmethod
    def from_device(self, parts: list[Part], deliver: Deliver) -> list[Part]:
        """Hand over what lies in device memory."""

    @abstractmethod
    def keep_on_device(
        self, parts: list[Part], gpu: Gpu, load: Load, deliver: Deliver
    ) -> list[Part]:
        """Load as much into device memory as there is room for, and hand that over."""

    @abstractmethod
    def from_files(self, parts: list[Part], offer: Offer, *, insist: bool) -> list[Part]:
        """Offer what lies in local files, on several threads.

        With `insist` a file is preferred to memory, and what lies in none is first put into one.
        """

    @abstractmethod
    def foresee(self, parts: list[Part]) -> None:
        """In a rehearsal: let the source's note say where `read` would find these."""

    @abstractmethod
    def prefetch(self, parts: list[Part]) -> bool:
        """Fetch what is missing below the device. False if nothing there could keep it."""


def parts_of(ranges: Ranges) -> list[Part]:
    return [Part(position, *span) for position, span in spans(ranges) if span.nbytes]


def ranges_of(parts: list[Part]) -> Ranges:
    if len(parts) == 1:
        return Span(*parts[0][1:])
    _, offsets, sizes = np.array(parts, np.int64).T.copy()
    return Batch(offsets, sizes, int(sizes.sum()))


def joined(parts: Iterable[Part]) -> list[Part]:
    """In the order of their positions, with neighbours in both memory and object made one."""
    found: list[Part] = []
    for part in sorted(parts):
        if found:
            position, offset, nbytes = found[-1]
            if part[:2] == (position + nbytes, offset + nbytes):
                found[-1] = Part(position, offset, nbytes + part.nbytes)
                continue
        found.append(part)
    return found


def total_bytes(parts: Iterable[Part]) -> int:
    return sum(part.nbytes for part in parts)
