"""Work that is killed. `make(n)` prepares version n, and gives the call that stores it.

`found(n)` runs in a new process after a kill during version n, and says which whole version is
there. `litter()` counts what else is, which `most_litter` bounds however many kills there were.
"""

import json
import os
from functools import partial
from pathlib import Path

import numpy as np

import gds_store as gs
from gds_store.raw.pytorch import ModelFolder, pending_files, safetensors_file, tensor_of
from tests.support import MIB


def version(n, nbytes=MIB):
    """Every 8 bytes tell their version and their place, and versions differ in length."""
    return np.arange(nbytes // 8 + n % 5 * 1001, dtype="u8") + (n << 32)


def whole(array, nbytes=MIB):
    """The version that this is, from its first byte to its last."""
    n = int.from_bytes(array.tobytes()[4:8], "little")
    assert array.tobytes() == version(n, nbytes).tobytes(), f"version {n} is not whole"
    return n


class Write:
    nbytes, most_litter, may_vanish = 3 * MIB, 1, False

    def __init__(self, url, options=None):
        self.url, self.options = url, options

    def store(self, **more):
        return gs.Store(self.url, options=self.options, **{"device": "cpu"} | more)

    def make(self, n):
        return partial(self.store().write, "object", version(n, self.nbytes), durable=n % 2 == 0)

    def found(self, n):
        store = self.store()
        assert {entry.path for entry in store.list(recursive=True)} - {"source"} == {"object"}
        return whole(store.read("object"), self.nbytes)

    def litter(self):
        files = {path for path in Path(self.url).rglob("*") if path.is_file()}
        return len(files - {Path(self.url, "object"), Path(self.url, "source")})


class NamedWrite(Write):
    """As on NFS, where a file cannot be without a name."""

    def make(self, n):
        vars(os).pop("O_TMPFILE", None)
        return super().make(n)


class File(Write):
    def make(self, n):
        store, pieces = self.store(), np.array_split(version(n, self.nbytes), 7)

        def write():
            with store.open("object", "wb") as file:
                file.writelines(pieces)

        return write


class Copy(Write):
    def make(self, n):
        Path(self.url, "source").write_bytes(version(n, self.nbytes))
        return partial(self.store().copy, "source", "object")


class BounceWrite(Write):
    gds = "never"

    def __init__(self, url):
        super().__init__(url)
        import cupy  # Before the forks, as it is slow. It does not start CUDA.

        self.cupy = cupy

    def make(self, n):
        store = self.store(device="cuda", gds=self.gds)
        array = self.cupy.asarray(version(n, self.nbytes))
        if not hasattr(self, "warm"):  # Or most kills would land in the loading of libraries.
            self.warm = gs.Store(f"{self.url}-warm", gds=self.gds).write("warm", array[:512])
        return partial(store.write, "object", array)


class CufileWrite(BounceWrite):
    gds = "require"


class BucketWrite(Write):
    nbytes = 9 * MIB  # in parts

    def litter(self):
        return 0  # Parts are unseen, and left to the bucket's lifecycle rule.


class Checkpoint(Write):
    nbytes, tensors, wait = MIB // 4, 4, True
    # The old or the new files, and two claims.
    most_litter = tensors + 3

    def sharded(self, n):
        return False

    def make(self, n):
        tensors = {f"t{i}": version(n, self.nbytes + 8 * i) for i in range(self.tensors)}
        options = {"shard_bytes": 1 if self.sharded(n) else None, "wait": self.wait}
        save = partial(gs.save, (self.store(), "model.safetensors"), tensors, **options)
        return save if self.wait else lambda: save().result()

    def found(self, n):
        tensors = gs.load((self.store(), "model.safetensors"))
        [found] = {whole(tensors[f"t{i}"], self.nbytes + 8 * i) for i in range(self.tensors)}
        return found

    def litter(self):
        plain = Path(self.url, "model.safetensors").exists()
        return super().litter() - (1 if plain else self.tensors + 1)


class ShardedCheckpoint(Checkpoint):
    def sharded(self, n):
        return True


class BackgroundCheckpoint(Checkpoint):
    """Each layout replaces itself and the other."""

    wait = False
    most_litter = 2 * Checkpoint.most_litter

    def sharded(self, n):
        return n % 4 < 2


class ModelSave(Checkpoint):
    """A model's folder, as `save_pretrained` hands it over. Every second config is new."""

    most_litter = 3 * Checkpoint.most_litter

    def make(self, n):
        if not os.listdir(self.url):  # Kills are timed by the first save, so it must be a long one.
            self.save_of(n + 1)()
        return self.save_of(n)

    def save_of(self, n):
        tensors = [tensor_of(f"t{i}", version(n, self.nbytes)) for i in range(self.tensors)]
        texts = {"config.json": json.dumps({"pair": n // 2}).encode()}
        files = {"model.safetensors": tensors}
        if n % 5 < 3:
            files = {f"model-{i + 1:05}-of-00004.safetensors": [t] for i, t in enumerate(tensors)}
            index = {"weight_map": {tensor.name: name for name, [tensor] in files.items()}}
            texts["model.safetensors.index.json"] = json.dumps(index).encode()
        parts = {name: safetensors_file(held, {}) for name, held in files.items()}
        return ModelFolder(self.store(), "", texts, parts).save

    def found(self, n):
        store, names = self.store(), os.listdir(self.url)
        files = {name: name for name in names} | pending_files(store, "", names)
        weights = files.get("model.safetensors") or files["model.safetensors.index.json"]
        [found] = {whole(tensor, self.nbytes) for tensor in gs.load((store, weights)).values()}
        assert json.loads(store.read_bytes(files["config.json"])) == {"pair": found // 2}
        return found

    def litter(self):
        return super().litter() - 1


class CacheFill(Write):
    """Each read is of a new version, so it fills the cache and evicts from it."""

    objects, budget_bytes, most_litter = 4, 20 * MIB, 0

    def __init__(self, url):
        super().__init__(url)
        self.disk = {"disk": f"{url}-cache", "disk_bytes": self.budget_bytes}

    def make(self, n):
        Path(self.url, str(n % self.objects)).write_bytes(version(n, self.nbytes))
        store = self.store(layers=[gs.layers.Cache(**self.disk)])
        store.explain(str(n % self.objects))  # It waits until the file's time can be trusted.
        return partial(store.read, str(n % self.objects))

    def found(self, n):
        store = self.store(layers=[cache := gs.layers.Cache(**self.disk)])
        path = str(n % self.objects)
        assert whole(store.read(path), self.nbytes) == n
        fetched_bytes = cache.stats().fetched_bytes
        assert whole(store.read(path), self.nbytes) == n
        assert cache.stats().fetched_bytes == fetched_bytes, "the cache has stopped filling"
        return n

    def litter(self):
        """Bytes beyond the budget."""
        held_bytes = sum(p.stat().st_blocks * 512 for p in Path(self.disk["disk"]).rglob("*"))
        return max(0, held_bytes - self.budget_bytes)


class TensorPut(CacheFill):
    nbytes, may_vanish = MIB, True

    def make(self, n):
        arrays = {f"other {n}": version(n), "key": version(n)}
        return partial(gs.TensorCache(**self.disk).put_many, arrays)

    def found(self, n):
        cache = gs.TensorCache(**self.disk)
        is_there, array = "key" in cache, cache.get("key")
        assert array is not None or not is_there, "a look-up found a torn file"
        return -1 if array is None else whole(array)
