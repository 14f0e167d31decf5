"""The load of a checkpoint into the state of a PyTorch module, by that module's rules for names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from gds_store.formats.arrays.catalog import Catalog, Rename, with_catalog
from gds_store.formats.arrays.destinations import ArrayFactory
from gds_store.formats.headers import listed, nested
from gds_store.formats.tensors import tied_weights
from gds_store.formats.tensors.dtensors import local_part
from gds_store.formats.tensors.into import fill_tensors
from gds_store.formats.tensors.ranks import Ranks
from gds_store.formats.tensors.shared_storage import read_tied_tensors
from gds_store.store import Store


def fill_state_dict(
    store: Store,
    path: str,
    state: Mapping[str, Any],
    targets: Mapping[int, Any],
    unfilled: Callable[[set[int]], list[str]],
    rename: Rename | None,
    strict: bool,
    ranks: Ranks,
) -> tuple[list[str], list[str], dict[str, Any]]:
    """Read a module's state. Returns the missing and the unexpected names, and the others' values.

    Args:
        targets: The tensor to fill for each one of `state`, by that one's `id`.
        unfilled: Names the meta tensors that would be left, given the ids of those that are filled.
    """

    def fill(catalog: Catalog) -> tuple[list[str], list[str], dict[str, Any]]:
        catalog.rename(rename)
        into = {name: targets[id(t)] for name, t in state.items() if id(t) in targets}
        local = {name: local_part(tensor) for name, tensor in into.items()}
        covered = {*catalog.names, *tied_weights.stand_ins(local, catalog.names)}
        objects = {n: v for n, v in catalog.metadata.items() if catalog.is_pickle and n in state}
        inside = tuple(f"{name}." for name in objects)
        missing = [name for name in state if name not in covered and name not in objects]
        unexpected = [
            name for name in catalog.names if name not in state and not name.startswith(inside)
        ]
        if strict and (missing or unexpected):
            raise ValueError(
                f"the file lacks {listed(missing)} of the module's names, and the module lacks "
                f"{listed(unexpected)} of the file's; see rename and strict"
            )
        indices = {name: ... for name in into if name in covered}
        if empty := unfilled({id(state[name]) for name in indices}):
            raise ValueError(
                f"{listed(empty)} are meta tensors for which the file has no values; create them "
                "on a real device, or for a model of transformers use "
                "adapters.transformers.from_pretrained"
            )
        fill_tensors(catalog, indices, into, True, ranks)

        names = [n for n in catalog.names if n not in into and (n in state or n.startswith(inside))]
        read = read_tied_tensors(
            ArrayFactory("cpu", "torch"), dict.fromkeys(names, ...), catalog.entries(names)
        )
        rest = {name: nested.rebuilt(value, name, read.pop) for name, value in objects.items()}
        return missing, unexpected, {name: into[name] for name in indices} | rest | read

    return with_catalog("load_model", store, path, fill, lasting=not ranks.is_alone)
