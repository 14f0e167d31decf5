"""What the tests of the cache share."""

import gc
import os

import gds_store as gs
from tests.support import MIB, noise


class Origin(gs.layers.Layer):
    """A folder as the origin of a cache, which records the calls that get through to it."""

    def __init__(self, root):
        self.root, self.calls, self.before_read = root, [], lambda: None
        self.disk = root.with_name(f"{root.name}-cache")
        root.mkdir(exist_ok=True)

    def around(self, call, proceed):
        self.calls.append(call)
        if call.operation == "read":
            self.before_read()
        return proceed()

    @property
    def read_bytes(self):
        return sum(call.nbytes for call in self.calls)

    def put(self, path, size, seed=0):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_bytes(payload := noise(size, seed))
        return payload

    def cache(self, tier="disk", budget=64 * MIB, **more):
        disk = {"disk": self.disk} if tier == "disk" else {}
        return gs.layers.Cache(**disk, **{f"{tier}_bytes": budget}, **more)

    def store(self, cache, device="cpu", **more):
        return gs.Store(self.root, layers=[self, cache], device=device, **more)

    def files(self):
        return sorted((self.disk / "files").iterdir())


def empty_pool(cupy):
    """Called first, so that no array is cut from a larger block whose rest would serve another."""
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()


def used_bytes(folder):
    """As `du` counts them."""
    return sum(path.lstat().st_blocks * 512 for path in (folder, *folder.rglob("*")))


def rot(path):
    """Changes a byte as a failing disk would, which leaves the file's times alone."""
    status = path.stat()
    with path.open("r+b") as file:
        first = file.read(1)
        file.seek(0)
        file.write(bytes([first[0] ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
