"""AES-256-CTR of a stored file: on the CPU, on a local GPU, and on a pool's node over loopback.

python -m bench.encryption
"""

from __future__ import annotations

import importlib.util
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

import gds_store as gs
from bench import harness
from bench.harness import MIB
from gds_store.memory import cuda

EXAMPLE = Path(__file__).parents[1] / "examples/encrypt_file.py"
KEY, COUNTER = bytes(range(32)), bytes(range(16))
CHUNK_BYTES = 4 * MIB


def aes(folder: Path) -> None:
    encrypted = runpy.run_path(str(EXAMPLE))["encrypted"]
    simulated = importlib.util.find_spec("simgpu") is not None
    gpu = "a SIMULATED GPU" if simulated else "a GPU"
    nbytes = (16 if simulated else 512) * MIB
    harness.noise(nbytes).tofile(path := folder / "plain")
    source = gs.Store(folder, device="cpu"), path.name

    def loop() -> list[bytes]:
        encryptor = Cipher(algorithms.AES(KEY), modes.CTR(COUNTER)).encryptor()
        with path.open("rb", buffering=0) as file:
            return [*map(encryptor.update, iter(lambda: file.read(CHUNK_BYTES), b""))]

    def on(**processors: Any) -> Callable[[], list[Any]]:
        return lambda: [*encrypted(source, KEY, COUNTER, CHUNK_BYTES, **processors)]

    expected = np.frombuffer(b"".join(loop()), np.uint8)
    contenders = {"cryptography, in a loop": loop, "gds_store, the CPU": on(devices=["cpu"])}
    if isinstance(found := cuda.probe(), gs.DeviceError):
        print(f"A local GPU is absent: {found.cause}")
    else:
        contenders[f"gds_store, {gpu} here"] = on(devices=["cuda"])
    with gs.AcceleratorPool.local(1) as pool:
        remote = "the CPU" if "cpu" in pool.nodes.values() else gpu
        contenders[f"gds_store, {remote} of a node"] = on(devices=[], pool=pool)
        harness.race(
            f"AES-256-CTR of a warm file of {nbytes // MIB} MiB (a node's CPU time is not counted)",
            contenders,
            lambda pieces: harness.equal(pieces, expected),
            harness.bandwidth(nbytes),
            runs=3,
        )


if __name__ == "__main__":
    harness.main(aes)
