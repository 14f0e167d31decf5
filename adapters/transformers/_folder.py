"""`local_folder`, for programs that want a model's folder and load from it themselves."""

from __future__ import annotations

from contextlib import ExitStack, closing
from pathlib import PosixPath
from types import TracebackType
from typing import Self

from gds_store import Unsupported
from gds_store.raw import Location
from gds_store.raw.pytorch import Mirror, naming

from ._hooks import serving
from ._sources import Mirrored


class LocalFolder(PosixPath):
    """A path. Within its `with` block, the weights in the folder can be loaded too."""

    mirror: Mirror
    blocks: list[ExitStack]

    def __enter__(self) -> Self:
        if "mirror" not in vars(self):
            raise TypeError("only the very path that local_folder gave can begin a with block")
        with ExitStack() as block:
            block.enter_context(closing(self.mirror))
            block.enter_context(serving(Mirrored(self.mirror)))
            self.blocks.append(block.pop_all())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.blocks.pop().__exit__(kind, error, traceback)


def local_folder(url: Location) -> LocalFolder:
    """A local folder with the current version of a model, but for its weights.

    Within `with local_folder(url) as folder`, transformers, PEFT, diffusers and
    sentence-transformers load the weights from it too, and get them from the store. So does vLLM
    with `load_format="gds_store"`, which needs no block. Any other attempt to read them raises.

    The folder is private to this user, and never changes: a new version gets a new one.
    Do not write to it.

    Raises:
        Unsupported: The store cannot list.
        Changed: Within the block, the model was replaced before its weights were read.
    """
    with naming(url):
        mirror = Mirror(url)
    if not mirror.listing.is_complete:
        cause = "the store cannot list the folder, so some of its files could be missed"
        raise Unsupported(cause, fix="Use from_pretrained.", path=mirror.name)
    folder = LocalFolder(mirror.folder)
    folder.mirror, folder.blocks = mirror, []
    return folder
