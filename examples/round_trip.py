"""Read a file into memory, write it back, and compare the two files byte for byte.

    python examples/round_trip.py [FILE]

The memory is a GPU's if there is one. Without FILE it takes GPT-2's weights (548 MB) from the
Hugging Face Hub, or as many random bytes if the Hub cannot be reached.
"""

import filecmp
import sys
import tempfile
from pathlib import Path

import numpy as np

import gds_store as gs


def show(transfer: gs.Transfer) -> None:
    rate = transfer.nbytes / transfer.seconds / 1e9
    print(f"  {transfer.nbytes:,} bytes by {transfer.route} at {rate:.2f} GB/s: {transfer.reason}")


def sample(folder: Path) -> Path:
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    except (ImportError, OSError) as error:
        print(f"Random bytes stand in for GPT-2, which cannot be fetched: {error}")
    (file := folder / "random.bin").write_bytes(np.random.default_rng().bytes(548_000_000))
    return file


def main(folder: Path) -> None:
    file = Path(sys.argv[1]) if len(sys.argv) > 1 else sample(folder)

    print(f"Reading {file.name}")
    array = gs.Store(file.parent, on_transfer=show).read(file.name)

    print(f"Writing it back from a {type(array).__module__}.{type(array).__name__}")
    gs.Store(folder, on_transfer=show).write("copy", array)
    if not filecmp.cmp(file, folder / "copy", shallow=False):
        sys.exit("The copy differs.")
    print("The copy is identical.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
