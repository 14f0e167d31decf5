"""Calls to a scheduler or a node over Dask's own connections, on the pool's event loop."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable
from typing import Any

from distributed.comm import connect
from distributed.protocol import to_serialize

from gds_store.cluster import node
from gds_store.cluster.cargo import Cargo, unpack_error
from gds_store.cluster.shard import Forgotten


class Lost(Exception):
    """The other end is gone or silent. Whether it got the request is not known."""


class Line:
    """Connections to one address, one for each call in flight.

    Dask's own pool of them flushes a connection to close it, which never ends if the peer hangs.

    Attributes:
        loss: Why it is lost, once it is. Every call then raises `Lost`.
    """

    def __init__(self, address: str, credentials: dict[str, Any], timeout_seconds: float) -> None:
        self.address = address
        self.loss: str | None = None
        self.on_loss: Callable[[], object] = lambda: None
        self._credentials, self._timeout_seconds = credentials, timeout_seconds
        self._idle: list[Any] = []
        self._open: set[Any] = set()
        self._connecting: set[asyncio.Timeout] = set()

    async def send(self, message: dict[str, Any]) -> Any:
        """The answer, however long it takes."""
        comm = None
        try:
            if self.loss is not None:
                raise Lost(self.loss)
            comm = self._idle.pop() if self._idle else await self._connect()
            await comm.write(message, on_error="raise")
            answer = await comm.read()
        except BaseException as error:
            if comm:
                self._open.discard(comm)
                comm.abort()
            if isinstance(error, OSError):
                self.lose(f"its connection failed ({str(error) or 'timed out'})")
                raise Lost(self.loss) from None
            raise
        self._idle.append(comm)
        if isinstance(answer, dict) and answer.get("status") in ("error", "uncaught-error"):
            raise Lost(f"it answered with {answer.get('exception_text')}")
        return answer

    async def _connect(self) -> Any:
        async with asyncio.timeout(self._timeout_seconds) as limit:
            self._connecting.add(limit)
            try:
                comm = await connect(self.address, self._timeout_seconds, **self._credentials)
            finally:
                self._connecting.discard(limit)
        if self.loss is not None:
            comm.abort()
        self._open.add(comm)
        return comm

    def lose(self, reason: str) -> None:
        if self.loss is None:
            self.loss = reason
            for limit in self._connecting:
                if not limit.expired():
                    limit.reschedule(0)
            while self._open:
                self._open.pop().abort()
            self.on_loss()


class Link:
    """One session on one node.

    Attributes:
        name: The worker's, which its nanny keeps when it restarts it.
        device: "cuda:N" or "cpu".
        kernels: The digest of each kernel that the node has been sent.
    """

    def __init__(self, line: Line, name: str, pool: str, turn: int) -> None:
        self.line, self.name, self.device = line, name, "cpu"
        self.kernels: set[bytes] = set()
        self.loading = asyncio.Lock()
        self.running = 0
        self._envelope = {"op": node.OPERATION, "pool": pool, "turn": turn}

    async def open(self) -> None:
        answer = await self.line.send({"op": "run", "function": pickle.dumps(node.install)})
        theirs, ours = answer["result"], node.release()
        if theirs and ours and theirs != ours:
            raise Lost(f"it has gds-store {theirs}, and this client {ours}")
        self.device = (await self.call("open")).value

    async def call(
        self, verb: str, subject: object = None, cargo: Cargo | None = None, *, direct: bool = False
    ) -> Cargo:
        """With `direct` the answer's arrays may stay in device memory.

        Raises:
            Exception: `Lost`, `Forgotten`, or whatever was raised on the node.
        """
        cargo = cargo or Cargo.of()
        cargo.direct = self.device != "cpu"
        request = {"verb": verb, "subject": subject, "cargo": to_serialize(cargo), "direct": direct}
        answer = await self.line.send(self._envelope | request)
        if answer is None or answer["status"] == "forgotten":  # None: it has been restarted.
            raise Forgotten
        if answer["status"] == "failed":
            raise unpack_error(answer["cargo"], self.name)
        return answer["cargo"]  # type: ignore[no-any-return]
