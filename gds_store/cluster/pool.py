"""The pool: the GPUs of a Dask cluster, for use as if they were this machine's.

Dask is optional and slow to load, so whatever needs it is imported late.
"""

from __future__ import annotations

import atexit
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

from gds_store import checks
from gds_store.extras import need
from gds_store.flow.kernel import Function, Kernel, as_kernel
from gds_store.flow.sources.stored import travels
from gds_store.formats.lazy import LazyArray

if TYPE_CHECKING:
    from concurrent.futures import Future

    from gds_store.cluster.cache import PoolCache
    from gds_store.cluster.placement import Placement
    from gds_store.flow.offload.processor import Processor


class AcceleratorPool:
    """The workers of a Dask cluster, each with one GPU, as nodes. It is thread-safe.

    Kernels run as Dask tasks, and arrays go straight to the workers.

    Args:
        client: A `distributed.Client`, whose address and certificates the pool uses.
        timeout_seconds: For how long a node or the scheduler may be silent before it counts as
            lost, and for how long a request waits if there is no node. A kernel may take longer.

    Raises:
        DeviceError: The scheduler does not answer.
    """

    def __init__(self, client: Any, *, timeout_seconds: float = 30.0) -> None:
        _check(timeout_seconds)
        from distributed import Client

        from gds_store.cluster.membership import Membership
        from gds_store.cluster.remote import Requests

        if not isinstance(client, Client):
            raise TypeError(f"client must be a distributed.Client, not {type(client).__name__}")
        if client.scheduler is None or client.status != "running":
            raise ValueError(f"the client is not connected; it is {client.status}")
        if (address := client.scheduler.address).startswith("inproc:"):
            raise ValueError("the workers must be processes, each with its own GPU")
        self._client = client
        self._membership = Membership(address, client.security, timeout_seconds)
        self._requests = Requests(self._membership)
        self._started = ExitStack()
        self._open = [True]
        self._placements: weakref.WeakSet[Placement] = weakref.WeakSet()
        atexit.register(self.close)
        try:
            self._membership.settle()
        except BaseException:
            self.close()
            raise

    @classmethod
    def local(cls, n: int | None = None, *, timeout_seconds: float = 30.0) -> Self:
        """Start `n` nodes on this machine, by default one for each GPU, listening on loopback.

        They are spawned, so a script must call this under `if __name__ == "__main__":`.
        """
        _check(timeout_seconds)
        if n is not None:
            checks.count("n", n)
        from gds_store.cluster import local

        with ExitStack() as started:
            pool = cls(local.start(n, started), timeout_seconds=timeout_seconds)
            pool._started = started.pop_all()
        return pool

    @property
    def client(self) -> Any:
        """The `distributed.Client`."""
        return self._client

    @property
    def nodes(self) -> dict[str, str]:
        """The device of each node that answers, by its worker's name."""
        self._membership.settle()
        return {node.name: node.device for node in self._membership.nodes}

    def submit(self, kernel: Kernel | Function, batch: Any) -> Future[Any]:
        """Run a kernel on an array, or a tuple of them, whose rows are the items.

        The result has the batch's device and framework. The batch and the kernel are taken as they
        are now. While every node has its fill of requests, this blocks.
        """
        return self._requests.submit(as_kernel(kernel), batch)

    def cache(
        self, *, device_bytes: int = 0, host_bytes: int = 0, name: str | None = None
    ) -> PoolCache:
        """`TensorCache`'s methods on the nodes' memory, with these budgets on each node.

        All clients of the cluster that give the same `name` share one cache. Without a name it is
        new and private.
        """
        from gds_store.cluster.cache import PoolCache

        return PoolCache(self._membership, self._placements, name, device_bytes, host_bytes)

    def array(self, array: LazyArray, *, chunks: Any = "auto") -> Any:
        """What `open_array` gave, as a `dask.array`. A worker reads a chunk into its own device.

        `chunks` is as for `dask.array.from_array`. Nothing is read here.
        """
        if not isinstance(array, LazyArray):
            raise TypeError(f"array takes what open_array returns, not {type(array).__name__}")
        if not travels(array.source.entry.file.store):
            raise ValueError(
                'workers cannot open this store: it is "memory://", or a layer or callback of it '
                "does not pickle. Save the array where they can read it."
            )
        from gds_store.formats.arrays.dask_arrays import as_dask

        on_gpu = array.source.device != "cpu"
        return as_dask(array.source.on("auto" if on_gpu else "cpu", None), chunks, on_gpu=on_gpu)

    def close(self) -> None:
        """Free what the nodes hold for this pool, and stop those that `local` started.

        Requests in flight fail. A client that was passed in stays open.
        """
        if not self._membership.process.is_current:
            return
        try:
            self._open.pop()
        except IndexError:
            return
        atexit.unregister(self.close)
        with self._started:
            leaving = [call for placement in self._placements for call in placement.leave()]
            self._membership.close(leaving)
            self._requests.threads.close(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if not self._open:
            return "<closed AcceleratorPool>"
        return f"<AcceleratorPool of {len(self._membership.nodes)} node(s)>"

    def __reduce__(self) -> Any:
        raise TypeError("a pool cannot be pickled; make one from a client in each process")

    def __gds_processors__(self, kernel: Kernel) -> Sequence[Processor]:
        from gds_store.cluster.remote import RemoteProcessors

        group = RemoteProcessors(self._membership, kernel)
        self._membership.settle()
        return group.add_nodes(group.program.nodes())


def _check(timeout_seconds: float) -> None:
    if not checks.amount("timeout_seconds", timeout_seconds):
        raise ValueError("timeout_seconds must be more than 0")
    need("distributed", "a pool", "dask")
