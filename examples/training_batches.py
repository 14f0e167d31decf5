"""Fit a linear model on shuffled batches of rows, from files that are never loaded whole."""

import tempfile

import numpy as np
import torch
from gds_store.adapters.torch import ArrayDataset

import gds_store as gs

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
features = np.random.default_rng(0).standard_normal((8192, 64), np.float32)

with tempfile.TemporaryDirectory() as folder:
    gs.save(f"{folder}/features.npy", features)
    gs.save(f"{folder}/targets.npy", features.sum(axis=1, keepdims=True))

    dataset = ArrayDataset(
        gs.open_array(f"{folder}/features.npy", device=device),
        gs.open_array(f"{folder}/targets.npy", device=device),
    )
    loader = torch.utils.data.DataLoader(dataset, batch_size=256, shuffle=True)
    weights = torch.zeros(64, 1, device=device, requires_grad=True)
    for epoch in range(3):
        for x, y in loader:  # one read of each file for each batch
            loss = torch.nn.functional.mse_loss(x @ weights, y)
            (gradient,) = torch.autograd.grad(loss, weights)
            weights.data -= 0.1 * gradient
        print(f"epoch {epoch}: loss {loss.item():.4f}, batches of {tuple(x.shape)} on {x.device}")
