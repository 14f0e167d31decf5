"""The order in which copies land, so that a model's manifests come after what they name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field

from gds_store import AlreadyExists, StoreError
from gds_store.cli.locations import Location
from gds_store.cli.transfer import models
from gds_store.cli.transfer.file_copy import Copy
from gds_store.cli.transfer.trees import ancestors_of_all


@dataclass
class Plan:
    """Steps in the order of the fields. All but the first stop in a folder where a file fails.

    Attributes:
        plain: Files that appear as soon as they are whole.
        withdrawn: Indexes that are deleted while their shards are replaced.
        together: The files beside an older model, which appear once all of them have arrived.
        manifests: Indexes and configs.
        superseded: The files of an older model that would hide the new one.
    """

    plain: list[Copy] = field(default_factory=list)
    withdrawn: list[Location] = field(default_factory=list)
    together: list[Copy] = field(default_factory=list)
    manifests: list[Copy] = field(default_factory=list)
    superseded: list[Location] = field(default_factory=list)

    @property
    def copies(self) -> list[Copy]:
        return [*self.plain, *self.together, *self.manifests]


def make(
    files: Iterable[Copy],
    differs: Callable[[Copy], bool],
    names_in: Callable[[Location], Set[str]],
    fail: Callable[[Location, StoreError], object],
    *,
    deletes: bool = False,
) -> Plan:
    """The plan for those of the files that differ.

    Args:
        names_in: Gives the files in a folder of the target. Only a model's folder is asked for.
        fail: Takes each file that would hide a model, whose folder is then left out.
        deletes: Such a file is deleted instead.
    """
    folders, plan = defaultdict[str, dict[str, Copy]](dict), Plan()
    for copy in files:
        folders[folder_of(copy.target)][copy.target.name] = copy
    with_weights = {label for label, names in folders.items() if any(map(models.weights, names))}
    above_weights = ancestors_of_all(with_weights) | with_weights
    for label, copies in folders.items():
        changed = {name for name, copy in copies.items() if differs(copy)}
        manifests = {*filter(models.is_manifest, copies)} if label in above_weights else set()
        rest = plan.plain
        if label in with_weights:
            folder = next(iter(copies.values())).target.parent
            present = names_in(folder)
            withdrawn, superseded, obstacles = models.handover(copies.keys(), changed, present)
            if obstacles and not deletes:
                for name in sorted(obstacles):
                    fail(folder / name, _in_the_way(folder / name))
                continue
            changed |= withdrawn
            plan.withdrawn += [folder / name for name in sorted(withdrawn)]
            plan.superseded += [folder / name for name in sorted(superseded | obstacles)]
            if manifests and any(map(models.weights, present)):
                rest = plan.together
        rest += [copies[name] for name in sorted(changed - manifests)]
        plan.manifests += [copies[name] for name in sorted(changed & manifests)]
    return plan


def _in_the_way(file: Location) -> StoreError:
    return AlreadyExists(
        "readers would take it over the new model, so its folder is left as it is",
        fix="Remove it, or use sync with --delete, or with --exclude to keep it.",
        path=file.label,
    )


def folder_of(file: Location) -> str:
    """The text by which the files of one folder are told from others."""
    return file.label.rpartition("/")[0].rstrip("/")
