"""A flow as the source of a PyTorch training loop: shuffled batches, read ahead onto its device."""

import tempfile
from pathlib import Path

import numpy as np
import torch

import gds_store as gs

FEATURES = 32
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = torch.nn.Linear(FEATURES, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

rng = np.random.default_rng(0)
features = rng.normal(size=(20_000, FEATURES))
targets = features @ rng.normal(size=FEATURES) + rng.normal(0, 0.1, len(features))

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "samples.npy")
    gs.save(path, np.column_stack([features, targets]).astype(np.float32))
    samples = gs.open_array(path, device=device, framework="torch")

    for epoch in range(3):
        # With several ranks, FlowDataset gives each its own batches, and all equally many.
        batches = gs.Flow.from_rows(samples, rows=256, shuffle_seed=epoch)
        pairs = batches.map(lambda batch: (batch[:, :-1], batch[:, -1:]))
        losses = []
        for inputs, wanted in pairs.iterate(on_report=None if epoch < 2 else print):
            loss = torch.nn.functional.mse_loss(model(inputs), wanted)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        print(f"epoch {epoch}: loss {torch.stack(losses).mean():.4f}")
