"""Save a sharded checkpoint every few steps, while training goes on."""

import tempfile

import torch

import gds_store as gs

device = "cuda" if torch.cuda.is_available() else "cpu"
layers = [torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256)]
model = torch.nn.Sequential(*layers).to(device)

with tempfile.TemporaryDirectory() as folder:
    path, pending = f"{folder}/model.safetensors", None
    for step in range(1, 26):
        batch = torch.randn(64, 256, device=device)
        loss = torch.nn.functional.mse_loss(model(batch), batch)
        model.zero_grad()
        loss.backward()
        for parameter in model.parameters():
            parameter.data -= parameter.grad

        if step % 10 == 0:
            if pending:
                pending.result()  # raises if it failed, and keeps snapshots from piling up
            pending = gs.save(path, model.state_dict(), shard_bytes=300_000, wait=False)
            expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
            print(f"step {step}: loss {loss.item():.3f}, saving in the background")

    if pending:
        pending.result()
    gs.load(path, into=model.state_dict())

assert all(torch.equal(tensor, expected[name]) for name, tensor in model.state_dict().items())
print("Trained to step 25, and restored step 20 exactly.")
