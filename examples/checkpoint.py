"""Save a distributed checkpoint while training goes on, and resume from it.

Under `torchrun`, with a sharded model, the same calls save and load each rank's part.
"""

import tempfile
import warnings

import torch
import torch.distributed.checkpoint as dcp
from gds_store.adapters.torch import CheckpointReader, CheckpointWriter
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

warnings.filterwarnings("ignore", "torch.distributed is")
device = "cuda" if torch.cuda.is_available() else "cpu"


def build() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    layers = [torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256)]
    model = torch.nn.Sequential(*layers).to(device)
    return model, torch.optim.AdamW(model.parameters())


def train(model: torch.nn.Module, optimizer: torch.optim.Optimizer, steps: range) -> float:
    for step in steps:
        torch.manual_seed(step)
        batch = torch.randn(64, 256, device=device)
        loss = torch.nn.functional.mse_loss(model(batch), batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return float(loss.item())


with tempfile.TemporaryDirectory() as url:  # or "s3://bucket/run"
    model, optimizer = build()
    train(model, optimizer, range(20))
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments, "step": 20}
    saving = dcp.async_save(state, storage_writer=CheckpointWriter(url))
    loss = train(model, optimizer, range(20, 25))
    saving.result()

    model, optimizer = build()
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments, "step": 0}
    dcp.load(state, storage_reader=CheckpointReader(url))
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)

assert train(model, optimizer, range(state["step"], 25)) == loss
print("Trained to step 25, and restored step 20 exactly.")
