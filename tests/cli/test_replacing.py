"""No writer changes a local file in place, so a model that maps the old one keeps its weights."""

import mmap
from pathlib import Path

import fsspec
import numpy as np
import pytest

import gds_store as gs

OLD, NEW = Path("old/model.safetensors"), Path("new/model.safetensors")


def by_file(opened):
    with opened as file:
        file.write(NEW.read_bytes())


WRITERS = {
    "save": lambda cli: gs.save(OLD, gs.load(NEW, device="cpu")),
    "write": lambda cli: gs.Store(".").write(OLD, NEW.read_bytes()),
    "copy": lambda cli: gs.Store(".").copy(NEW, OLD),
    "open": lambda cli: by_file(gs.Store(".").open(OLD, "wb")),
    "fsspec.open": lambda cli: by_file(fsspec.open(f"gds://{OLD}", "wb")),
    "fsspec's get": lambda cli: fsspec.filesystem("gds").get(str(NEW), str(OLD)),
    "fsspec's put": lambda cli: fsspec.filesystem("gds").put(str(NEW), str(OLD)),
    "cp": lambda cli: cli("cp", NEW, OLD),
    "cp -r": lambda cli: cli("cp", "-r", "new/", "old"),
    "sync": lambda cli: cli("sync", "new", "old"),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_mapping_of_the_old_file_keeps_its_bytes(cli, writer):
    gs.save(OLD, {"w": np.zeros(5000)})
    gs.save(NEW, {"w": np.ones(5000)})
    with OLD.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        before = mapped[:]
        WRITERS[writer](cli)
        assert OLD.read_bytes() == NEW.read_bytes() != before
        assert mapped[:] == before
