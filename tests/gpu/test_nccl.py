"""A group of one rank: NCCL's on a GPU, and gloo's on the CPU."""

from pathlib import Path

import pytest

import gds_store as gs
from tests.gpu.tensors import assert_same, in_new_process, needs_a_card, random
from tests.support import optional

pytestmark = pytest.mark.gpu


def load_as_a_group(folder, device):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from gds_store.adapters.torch import CheckpointReader, CheckpointWriter, load_model
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    if device == "cuda":
        torch.cuda.set_device(0)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/group", rank=0, world_size=1)
    group, path = dist.group.WORLD, Path(folder, "model.safetensors")
    values = {"weight": random(3000, 1000), "bias": random(3000)}
    optional("safetensors.torch").save_file(values, path)

    options = {"device": device, "framework": "torch", "group": group}
    assert_same(gs.load(path, **options), values, device)
    columns = slice(None), slice(250, 500)
    found = gs.load(path, select={"weight": columns}, **options)
    assert_same(found, {"weight": values["weight"][columns]}, device)

    with pytest.raises(FileNotFoundError):
        gs.load(path.with_name("absent.safetensors"), **options)
    model = torch.nn.Linear(1000, 3000, device="meta")
    load_model(model, path, device=device, group=group)
    assert_same(model.state_dict(), values, device)

    def sharded():
        blanks = {name: torch.zeros_like(value).to(device) for name, value in values.items()}
        return {name: DTensor.from_local(t, mesh, [Shard(0)]) for name, t in blanks.items()}

    mesh = init_device_mesh(device, (1,))
    gs.load(path, into=(saved := sharded()), group=group)
    dcp.save(saved, storage_writer=CheckpointWriter(Path(folder, "checkpoint")))
    dcp.load(resumed := sharded(), storage_reader=CheckpointReader(Path(folder, "checkpoint")))
    assert_same({name: tensor.to_local() for name, tensor in resumed.items()}, values, device)
    dist.destroy_process_group()


def test_loads_and_checkpoints_in_a_group(tmp_path, device):
    needs_a_card(device, "NCCL")
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    in_new_process(load_as_a_group, tmp_path, device, **loopback)
