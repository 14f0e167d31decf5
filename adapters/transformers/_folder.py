"""`local_folder`, for programs that want a model's folder and load from it themselves."""

from __future__ import annotations

from pathlib import Path

from gds_store import Unsupported
from gds_store.raw import Location
from gds_store.raw.pytorch import Mirror, naming

from ._hooks import keep_serving


def local_folder(url: Location) -> Path:
    """A local folder with the current version of a model, but for its weights.

    In this process transformers, PEFT, diffusers and sentence-transformers load the weights from it
    too, and get them from the store, or `Changed` if the model has been replaced since. So does
    vLLM with `load_format="gds_store"`, in any process. Any other attempt to read them raises.

    The folder is private to this user, and never changes: a new version gets a new one.
    Do not write to it.

    Raises:
        Unsupported: The store cannot list.
    """
    with naming(url):
        mirror = Mirror(url)
    if not mirror.listing.is_complete:
        cause = "the store cannot list the folder, so some of its files could be missed"
        raise Unsupported(cause, fix="Use from_pretrained.", path=mirror.name)
    keep_serving(mirror)
    return mirror.folder
