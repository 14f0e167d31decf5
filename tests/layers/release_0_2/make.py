"""Makes cache.tar.xz, when run by the Python of release 0.2: `python make.py`."""

import json
import tarfile
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

import gds_store as gs

OBJECTS = {"small": b"0123456789", "d/é large": bytes(range(251)) * 40_000}
ARRAYS = {
    "floats": np.arange(600_000, dtype="f4").reshape(-1, 3) % 7,
    "k" * 99: np.array([1.5, -2], ml_dtypes.bfloat16),
    "records": np.array([(1, 2.5)], [("a", ">i2"), ("b", "f8")]),
    "empty": np.zeros((0, 2), "u1"),
    "scalar": np.array(True),
}
BUDGET = {"disk_bytes": 64 << 20}
KEYS = {"access_key_id": "id", "secret_access_key": "secret", "disable_config_load": True}
PLACES = [
    ("s3://bucket/root", {"endpoint": "http://127.0.0.1:1", "region": "r", **KEYS}),
    ("http://127.0.0.1:1/root?v=1", {"token": "token"}),
]


class Shelf(gs.services.Service):
    """An origin whose identities and versions are the same on every machine."""

    def stat(self, key):
        return gs.Metadata(len(OBJECTS[key]), False, None, None)

    def identity(self, key):
        return f"shelf /{key}"

    def reader(self, key):
        return ShelfReader(OBJECTS[key])


class ShelfReader(gs.services.Reader):
    def __init__(self, data):
        self.data, self.size = data, len(data)

    def read(self, offset, out):
        out[:] = self.data[offset : offset + len(out)]

    def version_tag(self):
        return "1"


def identities():
    return [gs.Store(url, options=options).service.identity("k") for url, options in PLACES]


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        disk = Path(folder, "cache")
        with gs.layers.Cache(disk=disk, ttl_seconds=60, **BUDGET) as cache:
            gs.Store(Shelf(), layers=[cache], device="cpu").read_many(OBJECTS)
        with gs.TensorCache(disk=disk, **BUDGET) as tensors:
            tensors.put_many(ARRAYS)
        Path(folder, "identities.json").write_text(json.dumps(identities()))
        with tarfile.open(Path(__file__).with_name("cache.tar.xz"), "w:xz") as archive:
            archive.add(folder, ".", filter=anonymous)
