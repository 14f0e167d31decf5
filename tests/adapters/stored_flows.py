"""The flows of which release 0.2 wrote the states in flow_states_0.2.json.

Under "NAME RANK RANKS" that file has a dataset's state after two items, and the items that the
release then went on to give. Under "loader" it has the same for a StatefulDataLoader of "files",
with two workers, after three batches of two.
"""

import io
import tarfile

import numpy as np

import gds_store as gs


def first(array):
    return int(array.reshape(-1)[0])


def flows(folder):
    store = gs.Store(folder, device="cpu")
    np.save(folder / "rows.npy", np.arange(48))
    (folder / "bytes").write_bytes(bytes(range(24)))
    for number in range(16):
        (folder / f"{number:02}.bin").write_bytes(bytes([number]))
    for shard in range(4):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for number in range(4 * shard, 4 * shard + 4):
                (member := tarfile.TarInfo(f"{number}.cls")).size = 1
                archive.addfile(member, io.BytesIO(bytes([number])))
    rows = gs.open_array((store, "rows.npy"))
    return {
        "files": gs.Flow.from_files((store, "*.bin"), shuffle_seed=3).map(first),
        "rows": gs.Flow.from_rows(rows, rows=4, shuffle_seed=3).map(first),
        "chunks": gs.Flow.from_chunks((store, "bytes"), chunk_bytes=2).map(first),
        "batches": gs.Flow.from_iter(range(24)).batch(3),
        "tar": gs.Flow.from_tar((store, "*.tar")).map(lambda sample: sample["__key__"]),
        "shuffled-tar": gs.Flow.from_tar((store, "*.tar"), shuffle_seed=3).map(len),
    }
