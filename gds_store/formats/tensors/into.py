"""Matches the caller's tensors with those of a file. Names and layouts are checked first."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from gds_store.formats.arrays.catalog import Catalog, Entry
from gds_store.formats.arrays.destinations import Place, place_of
from gds_store.formats.arrays.into import fill, read_into, stored_layout
from gds_store.formats.arrays.read import BLOCK_BYTES, CarryOut, carry_out
from gds_store.formats.headers import listed
from gds_store.formats.tensors import dtensors, tied_weights
from gds_store.memory.allocators import Array
from gds_store.memory.arrays import contiguous
from gds_store.memory.borrow import borrow, is_instance
from gds_store.memory.copies import copy
from gds_store.memory.cuda import Fence


def fill_named(
    catalog: Catalog,
    indices: Mapping[str, Any],
    given: Mapping[str, Array],
    cast: bool = False,
    carry: CarryOut = carry_out,
) -> None:
    """Fill each name of `indices` from that index of its tensor."""
    into = {name: dtensors.local_part(array) for name, array in given.items()}
    if absent := [name for name in indices if name not in into]:
        raise ValueError(f"select has names that into lacks: {listed(absent)}")
    if meta := [name for name in indices if getattr(into[name], "is_meta", False)]:
        raise ValueError(
            f"these are meta tensors, which have no memory to fill: {listed(meta)}; "
            "use gds_store.adapters.torch.load_model. After to_empty() the buffers that are in no "
            "checkpoint, such as those of rotary embeddings, would be garbage"
        )
    # Weights that share their memory are saved under one of their names.
    sources: dict[str, str] = {}
    stand_ins = tied_weights.stand_ins(into, catalog.names)
    for name in indices:
        if (source := name if name in catalog.names else stand_ins.get(name)) is not None:
            sources[name] = source
    if absent := [name for name in indices if name not in sources]:
        unused = [name for name in catalog.names if name not in into]
        hint = f"; it has {listed(unused)}, which into lacks; see rename" if unused else ""
        raise ValueError(f"into has names that the file lacks: {listed(absent)}{hint}")
    wanted = {source: indices.get(source, indices[name]) for name, source in sources.items()}

    reads, problems = {}, []
    for (name, index), entry in zip(wanted.items(), catalog.entries(list(wanted)), strict=True):
        try:
            if into[name] is not given[name]:
                index = wanted[name] = _local_index(entry, index, given[name])
                if not into[name].numel():
                    continue
            reads[name] = read_into(entry, index, into[name], cast)
        except (TypeError, ValueError, IndexError) as error:
            problems.append((name, error))
    if problems:
        causes = "; ".join(
            f"{name!r}: {error}" if name else str(error) for name, error in problems[:5]
        )
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise type(problems[0][1])(f"into does not fit the file: {causes}{more}")

    groups = tied_weights.overlapping({name: into[name] for name in reads})
    fill(
        list({tied_weights.identity(into[name]): read for name, read in reads.items()}.values()),
        carry,
    )
    for names in groups:
        if (
            len({(tied_weights.identity(into[n]), reads[n].entry, repr(wanted[n])) for n in names})
            == 1
        ):
            continue  # They are tied in the file too.
        if any(not _holds(into[name], reads[name].entry, wanted[name]) for name in names):
            raise ValueError(
                f"{listed(names)} share their memory, but differ in the file; "
                "untie them, or choose one of them by select"
            )


def _local_index(entry: Entry, index: Any, tensor: Any) -> Any:
    if index is not ...:
        raise ValueError("a DTensor takes its own part, so select can give it no index")
    if (shape := tuple(tensor.shape)) != entry.stored.shape:
        raise ValueError(f"its shape is {shape}, and the file gives {entry.stored.shape}")
    return dtensors.local_index(tensor)


def _holds(array: Array, entry: Entry, index: Any) -> bool:
    """Whether it has the file's bytes. A whole tensor is compared a block of rows at a time."""
    dtype, shape = stored_layout(array)
    blocks: list[tuple[Any, Any]] = [(..., index)]
    if index is ... and shape and not entry.compressed:
        step = max(1, shape[0] * BLOCK_BYTES // max(entry.stored.nbytes, 1))
        blocks = [(slice(at, at + step),) * 2 for at in range(0, shape[0], step)]
    for here, there in blocks:
        part = contiguous(array[here])
        expected, found = (np.empty(tuple(part.shape), dtype) for _ in range(2))
        read = read_into(entry, there, expected, cast=True)
        if is_instance(array, "torch", "Tensor") and expected.size:  # for the same rounding
            flat = sys.modules["torch"].from_numpy(expected.reshape(-1).view(np.uint8))
            read = read._replace(place=Place(flat, dtype))
        carry_out([read])
        copy(borrow(part, writable=False), borrow(found, writable=True))
        if expected.tobytes() != found.tobytes():
            return False
    return True


def fences_of(arrays: Iterable[Array]) -> list[Fence]:
    """The work that is queued on them. What cannot be filled is left for the load to refuse."""
    fences: dict[Hashable, Fence] = {}
    for array in map(dtensors.local_part, arrays):
        with suppress(AttributeError, TypeError, ValueError):
            memory = borrow(place_of(array, stored_layout(array).dtype).flat, writable=True)
            fences |= {fence[:2]: fence for fence in memory.fences}
    return list(fences.values())
