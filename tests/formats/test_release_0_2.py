"""What release 0.2 stored opens whole, and can be saved over.

`release_0_2/sharded` is a sharded save, beside the claim and the first shard of a killed one.
`release_0_2/distributed` is the folder of a `CheckpointWriter`.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import gds_store as gs
from tests.formats.samples import assert_same, numbers
from tests.support import optional

STORED = Path(__file__).with_name("release_0_2")


@pytest.mark.parametrize(("shard_bytes", "files"), [(None, 1), (1, 4)])
def test_a_sharded_save(tmp_path, shard_bytes, files):
    folder = shutil.copytree(STORED / "sharded", tmp_path / "sharded")
    saved = {"a": numbers(2, 3), "b": numbers(4, dtype="i8"), "c": np.ones(3, "u1")}
    assert_same(gs.load(folder, device="cpu"), saved)
    with gs.open_tensors(folder / "model.safetensors") as tensors:
        assert tensors.metadata == {"step": "7"}

    newer = {name: array + 1 for name, array in saved.items()}
    gs.save(folder / "model.safetensors", newer, shard_bytes=shard_bytes)
    assert_same(gs.load(folder, device="cpu"), newer)
    assert len([*folder.iterdir()]) == files


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint(tmp_path):
    torch, dcp = optional("torch"), optional("torch.distributed.checkpoint")
    ours = optional("gds_store.adapters.torch")

    def state(factor):
        model = {"w": torch.arange(6.0).reshape(2, 3), "h": torch.arange(4).bfloat16()}
        return {"model": {name: t * factor for name, t in model.items()}, "step": 7 * factor}

    folder = shutil.copytree(STORED / "distributed", tmp_path / "distributed")
    old = {path.name for path in folder.iterdir()}
    with gs.open_tensors(folder, device="cpu", framework="torch") as tensors:
        found = {name.removeprefix("model."): tensor for name, tensor in tensors.iterate()}
        torch.testing.assert_close({"model": found, **tensors.metadata}, state(1), rtol=0, atol=0)
    for factor in (1, 2):
        dcp.load(found := state(0), storage_reader=ours.CheckpointReader(folder))
        torch.testing.assert_close(found, state(factor), rtol=0, atol=0)
        dcp.save(state(factor + 1), storage_writer=ours.CheckpointWriter(folder))
    assert old & {path.name for path in folder.iterdir()} == {".metadata"}
