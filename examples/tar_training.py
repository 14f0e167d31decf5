"""Feed WebDataset shards to a DataLoader, stop halfway, and resume exactly."""

import io
import tarfile
import tempfile
from typing import Any

from gds_store.adapters.torch import FlowDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import gds_store as gs


def decode(sample: dict[str, Any]) -> dict[str, Any]:
    return {"image": sample["raw"].reshape(8, 8), "label": int(sample["cls"].tobytes())}


def loader(url: str) -> StatefulDataLoader:
    flow = gs.Flow.from_tar(f"{url}/*.tar", shuffle_seed=0).map(decode)
    return StatefulDataLoader(FlowDataset(flow), batch_size=10, num_workers=2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as url:
        for shard in range(4):
            with tarfile.open(f"{url}/{shard}.tar", "w") as archive:
                for number in range(shard * 50, shard * 50 + 50):
                    for suffix, data in {
                        "raw": bytes([number] * 64),
                        "cls": b"%d" % number,
                    }.items():
                        (member := tarfile.TarInfo(f"{number}.{suffix}")).size = len(data)
                        archive.addfile(member, io.BytesIO(data))

        seen: list[int] = []
        for batch in (first := loader(url)):
            if len(seen := seen + batch["label"].tolist()) == 70:
                break
        (second := loader(url)).load_state_dict(first.state_dict())
        seen += [label for batch in second for label in batch["label"].tolist()]

    assert sorted(seen) == list(range(200))
    print("Each of 200 samples came once, across a restart.")
