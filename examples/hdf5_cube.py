"""Slice a compressed HDF5 cube, and then average it frame by frame in bounded memory."""

import tempfile

import h5py
import numpy as np

import gds_store as gs

frames = np.random.default_rng(0).integers(0, 100, (200, 64, 64), "int32")

with tempfile.TemporaryDirectory() as folder:
    with h5py.File(url := f"{folder}/cube.h5", "w") as file:
        file.create_dataset("scan/counts", data=frames, chunks=(10, 32, 32), compression="gzip")

    cube = gs.open_array(url, name="scan/counts")  # or "s3://bucket/cube.h5"
    assert cube[:, 10, 20].tolist() == frames[:, 10, 20].tolist()
    total = gs.Flow.from_rows(cube, rows=50).fold(0, lambda total, some: total + int(some.sum()))

assert total == frames.sum()
print(f"The mean count is {total / frames.size:.2f}")
