"""Fetch a shuffled batch of rows from a table on disk, in one call, into a reused buffer."""

import tempfile

import numpy as np

import gds_store as gs

table = np.arange(10_000 * 256, dtype=np.float32).reshape(10_000, 256)
row_bytes = table[0].nbytes
rng = np.random.default_rng(0)

with tempfile.TemporaryDirectory() as folder, gs.Store(folder) as store:
    store.write("table.f32", table)
    with store.open("table.f32") as file:
        batch = file.read_array(512 * row_bytes, dtype="float32").reshape(512, 256)
        for step in range(3):
            rows = rng.choice(len(table), 512, replace=False)
            file.read_ranges(rows * row_bytes, row_bytes, out=batch)
            assert batch.tobytes() == table[rows].tobytes()
            print(f"step {step}: {batch.shape} on {batch.device}")
