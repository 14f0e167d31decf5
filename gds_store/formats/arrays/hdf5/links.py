"""The look-up of a dataset in an HDF5 file by its name, one link at a time.

On a file object h5py takes every other file for this same one, and gives its values. So nothing
that leads out of the file may reach h5py.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gds_store.formats.arrays.hdf5 import netcdf
from gds_store.formats.arrays.hdf5.reader import import_h5py

MAX_LINKS = 16  # as HDF5 follows


class Found(NamedTuple):
    """A dataset, and its path by hard links alone."""

    dataset: Any
    path: bytes


class Elsewhere(NamedTuple):
    """A name in another file, as an external link gives it."""

    file: str
    name: str


def find(root: Any, name: str) -> Found | Elsewhere | None:
    h5py = import_h5py()
    ahead, behind = name.encode(errors="surrogateescape").split(b"/"), list[bytes]()
    item, links = root, 0
    while ahead:
        if (step := ahead.pop(0)) in (b"", b"."):
            continue
        if not isinstance(item, h5py.Group):
            return None
        keys = netcdf.RENAMED.encode() + step, step
        if not (key := next(filter(item.id.links.exists, keys), None)):
            return None
        kind = item.id.links.get_info(key).type
        if kind == h5py.h5l.TYPE_HARD:
            item = item[key]
            behind.append(key)
        elif kind == h5py.h5l.TYPE_EXTERNAL:
            file, target = item.id.links.get_val(key)
            return Elsewhere(_text(file), _text(b"/".join([target, *ahead])))
        elif kind == h5py.h5l.TYPE_SOFT and (links := links + 1) <= MAX_LINKS:
            target = item.id.links.get_val(key)
            if target.startswith(b"/"):
                item, behind = root, []
            ahead[:0] = target.split(b"/")
        else:
            return None
    return Found(item, b"/".join(behind)) if _is_array(item) else None


def names(root: Any) -> list[str]:
    """Those of all its arrays, but for further links to them."""
    found: list[str | bytes] = []
    root.visititems(lambda key, item: found.append(key) if _is_array(item) else None)
    return [_text(key).replace(netcdf.RENAMED, "") for key in found]


def stays_inside(root: Any, dataset: Any, depth: int = 0) -> bool:
    """Whether all its data lies in this file."""
    if not dataset.is_virtual:
        return not dataset.external
    sources = sources_of(dataset)
    if depth == MAX_LINKS or any(file != "." for file, _ in sources):
        return False
    for _, name in sources:
        source = find(root, name)
        if "%" in name or isinstance(source, Elsewhere):  # With "%" it is a pattern of names.
            return False
        if source and not stays_inside(root, source.dataset, depth + 1):
            return False
    return True


def sources_of(dataset: Any) -> set[tuple[str, str]]:
    """The file and the name of each dataset that a virtual one maps. A dot is its own file."""
    plist = dataset.id.get_create_plist()
    mappings = range(plist.get_virtual_count() if dataset.is_virtual else 0)
    return {(plist.get_virtual_filename(i), plist.get_virtual_dsetname(i)) for i in mappings}


def _is_array(item: Any) -> bool:
    return isinstance(item, import_h5py().Dataset) and not netcdf.is_bare_dimension(item)


def _text(name: str | bytes) -> str:
    return name if isinstance(name, str) else name.decode(errors="surrogateescape")
