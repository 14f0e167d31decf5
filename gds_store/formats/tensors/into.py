"""The load into the caller's tensors, all of which are checked before any is written."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

import numpy as np

from gds_store.formats.arrays.catalog import ArrayEntry, Catalog
from gds_store.formats.arrays.destinations import Destination, destination_of
from gds_store.formats.arrays.entry import Tiles
from gds_store.formats.arrays.into import mark_changed, read_into, stored_layout
from gds_store.formats.arrays.read import BLOCK_BYTES, Read, carry_out
from gds_store.formats.headers import listed
from gds_store.formats.tensors import dtensors, tied_weights
from gds_store.formats.tensors.ranks import ALONE, Ranks
from gds_store.formats.tensors.runs import plain_sizes, runs_of
from gds_store.memory import addresses
from gds_store.memory.allocators import Array
from gds_store.memory.arrays import contiguous
from gds_store.memory.borrow import borrow, is_instance
from gds_store.memory.copies import copy
from gds_store.memory.cuda import Fence
from gds_store.ranges import Int64s


def fill_tensors(
    catalog: Catalog,
    indices: Mapping[str, Any],
    given: Mapping[str, Array],
    cast: bool = False,
    ranks: Ranks = ALONE,
) -> None:
    """Fill each name of `indices` from that index of its tensor."""
    wanted = _sources(catalog, indices, dtensors.local_parts(given))
    fill_from(catalog.entries(list(wanted)), wanted, given, cast, ranks)


def fill_from(
    entries: Sequence[ArrayEntry],
    wanted: dict[str, Any],
    given: Mapping[str, Array],
    cast: bool,
    ranks: Ranks,
) -> None:
    """As `fill_tensors`, given the entry for each name of `wanted`, in its order."""
    into, names = dtensors.local_parts(given), list(wanted)
    arrays = [into[name] for name in names]

    # Most go in runs. Ranks must tell each other of every single tensor, though.
    sizes = np.array(plain_sizes(entries) if ranks.is_alone else [0] * len(names), np.int64)
    sizes[[index is not ... for index in wanted.values()]] = 0
    whole = arrays if into is given else [given[name] for name in names]  # No DTensor is plain.
    # The address of each array that can take the file's bytes as they are, and 0 for the others.
    starts = np.where(sizes, addresses.find(whole, [entry.stored for entry in entries]), 0)
    others = {names[number]: arrays[number] for number in np.flatnonzero(starts == 0).tolist()}
    ends = np.where(starts, starts + sizes, 0)
    is_plain = (starts != 0) & tied_weights.apart(starts, ends, others)

    reads, problems = {}, []
    for number in np.flatnonzero(~is_plain).tolist():
        name, entry = names[number], entries[number]
        try:
            if into[name] is not given[name]:
                wanted[name] = _local_index(entry, wanted[name], given[name])
                if not into[name].numel():
                    continue
            reads[name] = read_into(entry, wanted[name], into[name], cast)
        except (TypeError, ValueError, IndexError) as error:
            problems.append((name, error))
    if problems:
        causes = "; ".join(
            f"{name!r}: {error}" if name else str(error) for name, error in problems[:5]
        )
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise type(problems[0][1])(f"into does not fit the file: {causes}{more}")

    distinct = {tied_weights.identity(into[name]): read for name, read in reads.items()}
    runs = _run_reads(entries, arrays, starts, np.where(is_plain, sizes, 0))
    mark_changed([*compress(arrays, is_plain.tolist()), *(r.dest.flat for r in reads.values())])
    ranks.read([*distinct.values(), *runs])
    _check_shared(reads, wanted, into)


def _sources(
    catalog: Catalog, indices: Mapping[str, Any], into: Mapping[str, Array]
) -> dict[str, Any]:
    """The file's tensors to read, with their indices. Each has an array of its name in `into`."""
    if absent := [name for name in indices if name not in into]:
        raise ValueError(f"select has names that into lacks: {listed(absent)}")
    if meta := [name for name in indices if getattr(into[name], "is_meta", False)]:
        raise ValueError(
            f"these are meta tensors, which have no memory to fill: {listed(meta)}; "
            "use gds_store.adapters.torch.load_model. After to_empty() the buffers that are in no "
            "checkpoint, such as those of rotary embeddings, would be garbage"
        )
    if any(name not in catalog.names for name in indices):
        catalog.complete()
    stored = catalog.names
    if not (unstored := [name for name in indices if name not in stored]):
        return dict(indices)
    # Weights that share their memory are saved under one of their names.
    stand_ins = tied_weights.stand_ins(into, stored)
    if absent := [name for name in unstored if name not in stand_ins]:
        unused = [name for name in stored if name not in into]
        hint = f"; it has {listed(unused)}, which into lacks; see rename" if unused else ""
        raise ValueError(f"into has names that the file lacks: {listed(absent)}{hint}")
    sources = {name: stand_ins.get(name, name) for name in indices}
    return {source: indices.get(source, indices[name]) for name, source in sources.items()}


def _run_reads(
    entries: Sequence[ArrayEntry], arrays: list[Array], starts: Int64s, sizes: Int64s
) -> list[Read]:
    """A read for each run of tensors, straight into their arrays. Those of size 0 are left out."""
    if not sizes.any():
        return []
    keys = np.zeros_like(sizes)
    keys[sizes > 0] = addresses.device_numbers([*compress(arrays, sizes.tolist())])
    reads = []
    for run, numbers in runs_of(entries, sizes, keys):
        some = [arrays[number] for number in numbers.tolist()]
        memory = addresses.memory_at(some, starts[numbers].tolist(), sizes[numbers].tolist())
        reads.append(Read(run, None, Destination(memory, run.stored.dtype)))
    return reads


def _check_shared(
    reads: dict[str, Read], indices: Mapping[str, Any], into: Mapping[str, Array]
) -> None:
    """Raise unless each array that shares its memory now has the file's values."""
    for names in tied_weights.overlapping({name: into[name] for name in reads}):
        views = {(tied_weights.identity(into[n]), reads[n].entry, repr(indices[n])) for n in names}
        if len(views) == 1:  # They are tied in the file too.
            continue
        if not all(holds(into[name], reads[name].entry, indices[name]) for name in names):
            raise ValueError(
                f"{listed(names)} share their memory, but differ in the file; "
                "untie them, or load only one of them"
            )


def _local_index(entry: ArrayEntry, index: Any, tensor: Any) -> Any:
    if index is not ...:
        raise ValueError("a DTensor takes its own part, so select can give it no index")
    if (shape := tuple(tensor.shape)) != entry.stored.shape:
        raise ValueError(f"its shape is {shape}, and the file gives {entry.stored.shape}")
    return dtensors.local_index(tensor)


def holds(array: Array, entry: ArrayEntry, index: Any) -> bool:
    """Whether it has the file's bytes. A whole tensor is compared a block of rows at a time."""
    dtype, shape = stored_layout(array)
    blocks: list[tuple[Any, Any]] = [(..., index)]
    if index is ... and shape and isinstance(entry.compressed, Tiles | None):
        step = max(1, shape[0] * BLOCK_BYTES // max(entry.stored.nbytes, 1))
        blocks = [(slice(at, at + step),) * 2 for at in range(0, shape[0], step)]
    for here, there in blocks:
        part = contiguous(array[here])
        expected, found = (np.empty(tuple(part.shape), dtype) for _ in range(2))
        read = read_into(entry, there, expected, cast=True)
        if is_instance(array, "torch", "Tensor") and expected.size:  # for the same rounding
            flat = sys.modules["torch"].from_numpy(expected.reshape(-1).view(np.uint8))
            read = read._replace(dest=Destination(flat, dtype))
        carry_out([read])
        copy(borrow(part, writable=False), borrow(found, writable=True))
        if expected.tobytes() != found.tobytes():
            return False
    return True


def fences_of(arrays: Iterable[Array]) -> list[Fence]:
    """The work that is queued on them. What cannot be filled is left for the load to refuse."""
    fences: dict[Hashable, Fence] = {}
    seen = set()
    for array in map(dtensors.local_part, arrays):
        # These libraries have one current stream on each device. Others name one for each array.
        is_known = type(array).__module__.partition(".")[0] in ("numpy", "cupy", "torch")
        key = (type(array), str(getattr(array, "device", ""))) if is_known else id(array)
        if key not in seen:
            with suppress(AttributeError, TypeError, ValueError):
                memory = borrow(
                    destination_of(array, stored_layout(array).dtype).flat, writable=True
                )
                fences |= {fence[:2]: fence for fence in memory.fences}
                seen.add(key)
    return list(fences.values())
