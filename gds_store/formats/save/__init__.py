"""`save`: arrays of any library, from the host or a GPU, to safetensors or .npy in any store."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Literal, TypeAlias, overload

from gds_store import checks
from gds_store.errors import InvalidPath, Operation
from gds_store.formats.headers.safetensors import INDEX_SUFFIX
from gds_store.formats.save import files
from gds_store.formats.save.checkpoint import Checkpoint, Shard
from gds_store.formats.save.parts import SavedPart, size_of, write
from gds_store.formats.save.snapshot import snapshot
from gds_store.formats.tables.derived import refuse_bare
from gds_store.formats.tables.table import Table
from gds_store.memory.allocators import Array
from gds_store.paths import to_file_key
from gds_store.runtime import order
from gds_store.runtime.futures import submit
from gds_store.store import Store
from gds_store.store.locations import Location, locate, naming
from gds_store.store.order import WriteOrder

Format: TypeAlias = Literal["safetensors", "npy"]

_OTHER_FORMATS = re.compile(
    "pth?|pkl|pickle|joblib|msgpack|onnx|gguf|keras|pb|tflite|h5|hdf5?|nc|zarr|mat|fits|tiff?|png"
    "|jpe?g|parquet|pq|arrow|feather|orc|avro|[ct]sv|jsonl?|txt|xlsx|tar|zip|t?gz|bz2|xz|zst|lz4"
)


@overload
def save(
    url: Location,
    tensors: Mapping[str, Array] | Array,
    *,
    format: Format | None = None,
    metadata: Mapping[str, str] | None = None,
    shard_bytes: int | None = None,
    wait: Literal[True] = True,
) -> None: ...
@overload
def save(
    url: Location,
    tensors: Mapping[str, Array] | Array,
    *,
    format: Format | None = None,
    metadata: Mapping[str, str] | None = None,
    shard_bytes: int | None = None,
    wait: Literal[False],
) -> Future[None]: ...
@overload
def save(
    url: Location,
    tensors: Mapping[str, Array] | Array,
    *,
    format: Format | None = None,
    metadata: Mapping[str, str] | None = None,
    shard_bytes: int | None = None,
    wait: bool,
) -> Future[None] | None: ...
def save(
    url: Location,
    tensors: Mapping[str, Array] | Array,
    *,
    format: Format | None = None,
    metadata: Mapping[str, str] | None = None,
    shard_bytes: int | None = None,
    wait: bool = True,
) -> Future[None] | None:
    """Replace a file or a sharded checkpoint, durably, and whole or not at all.

    It keeps its place among this process's other saves, writes and deletions of the target. New
    shards are as private as the files that they replace.

    Args:
        url: A path, a URL or a `(store, path)` pair.
        tensors: A mapping from names to arrays for safetensors, or one array for .npy.
        format: By default the suffix tells, and failing that, what `tensors` is.
        metadata: Text for the header of each safetensors file.
        shard_bytes: Past this much data, write shards and the index `NAME.index.json`.
        wait: If false, copy the values to the host and return a future for the rest. Its
            failure is logged too, and the interpreter does not exit before it is done.

    Raises:
        TypeError, ValueError: The format cannot hold something, or there are no tensors. Nothing
            was written.
        Changed: Another process began a later save to this target, which takes its place.
    """
    refuse_bare(tensors)
    tensors = dict(tensors) if isinstance(tensors, Table) else tensors
    store, path = locate(url)
    store = copy.copy(store)  # The caller may close its own while the save is pending.
    with naming(url), Operation("save", path):
        key = to_file_key(path)
        if key.endswith(f".safetensors{INDEX_SUFFIX}"):
            raise InvalidPath("it names an index", fix=f'Leave out "{INDEX_SUFFIX}".')
        places = WriteOrder(store.service).places(key, key + INDEX_SUFFIX)
    keep = list[SavedPart] if wait else snapshot

    work: Callable[[], None]
    if _format_of(key, tensors, format) == "safetensors":
        work = _checkpoint(store, key, tensors, metadata, shard_bytes, keep)
    elif metadata is None and shard_bytes is None:
        work = partial(write, store, key, keep(files.npy_file(tensors)))
    else:
        raise ValueError(".npy has neither metadata nor shards; safetensors has both")
    work = naming(url)(work)
    if not wait:
        label = f"saving {key!r} in the background"
        return submit(work, remote=store.remote, places=places, label=label)
    return order.run(places, work)


def _format_of(key: str, tensors: object, format: str | None) -> str:
    named = isinstance(tensors, Mapping)
    if format is None:
        suffix = key.rpartition(".")[2].lower() if "." in key else ""
        if _OTHER_FORMATS.fullmatch(suffix) or key.endswith("pytorch_model.bin"):
            raise ValueError(
                f"save writes safetensors and .npy, not .{suffix}; "
                "use one of their suffixes, or keep this name by giving format"
            )
        fitting = "safetensors" if named else "npy"
        format = suffix if suffix in ("safetensors", "npy", "npz") else fitting
    if format not in ("safetensors", "npy"):
        raise ValueError(f'the format must be "safetensors" or "npy", not {format!r}')
    if format == "npy" and named:
        raise TypeError(".npy holds one array, not a mapping; safetensors holds many")
    if format == "safetensors" and not named:
        kind = type(tensors).__name__
        raise TypeError(f"safetensors holds a mapping from names to arrays, not {kind}")
    return format


def _checkpoint(
    store: Store,
    key: str,
    arrays: Mapping[str, Array],
    metadata: Mapping[str, str] | None,
    shard_bytes: int | None,
    keep: Callable[[list[SavedPart]], list[SavedPart]],
) -> Callable[[], None]:
    """Check everything and lay the files out. What is returned writes them."""
    if shard_bytes is not None:
        checks.positive("shard_bytes", shard_bytes)
    if not arrays:
        raise ValueError(
            "there are no tensors to save; where only rank 0 has the full state dict, as with "
            "FSDP2, let it alone save"
        )
    text = {} if metadata is None else files.checked_metadata(metadata)
    tensors = [files.tensor_of(name, array) for name, array in arrays.items()]
    total_bytes = size_of([tensor.part for tensor in tensors])
    checkpoint = Checkpoint(store, key)
    if shard_bytes is None or total_bytes <= shard_bytes:
        return partial(checkpoint.replace_with_file, keep(files.safetensors_file(tensors, text)))
    shards = [
        Shard([tensor.name for tensor in group], keep(files.safetensors_file(group, text)))
        for group in files.split(tensors, shard_bytes)
    ]
    return partial(checkpoint.replace_with_shards, shards, total_bytes)
