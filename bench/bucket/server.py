"""The modelled bucket's process. It prints its port, and obeys lines of JSON until they end."""

from __future__ import annotations

import asyncio
import json
import resource
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

from bench.bucket.connection import Connection, Request
from bench.bucket.model import Exchange, Model, Network
from bench.bucket.objects import Objects


class Server:
    def __init__(self, folder: Path, model: Model) -> None:
        self._objects = Objects(folder)
        self._network = Network(model)
        self._log: list[Exchange] = []

    async def run(self) -> None:
        listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        listener.setblocking(False)
        accepting = asyncio.create_task(self._accept(listener))
        print(listener.getsockname()[1], flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(self._obey(*json.loads(line))), flush=True)
        accepting.cancel()

    def _obey(self, command: str, *arguments: str) -> object:
        if command == "audit":
            return self._objects.audit(*arguments)
        if command == "clear":
            self._objects.clear()
            return None
        if command == "model":
            self._network = Network(Model(*json.loads(*arguments)))
            return None
        log, self._log = self._log, []
        return log

    async def _accept(self, listener: socket.socket) -> None:
        async with asyncio.TaskGroup() as conversations:
            while True:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
                conversations.create_task(self._converse(client))

    async def _converse(self, client: socket.socket) -> None:
        with client, suppress(OSError, asyncio.SendfileNotAvailableError):
            connection = Connection(client, self._network)
            while True:
                await self._serve(connection, await connection.receive_head())

    async def _serve(self, connection: Connection, request: Request) -> None:
        # It is logged at once, as a request that the client gives up on counts too.
        query = {n: v for n, v in request.query.items() if not n.lower().startswith("x-amz-")}
        target = f"{request.key}?{urlencode(query)}".removesuffix("?")
        wanted, began = request.headers.get("range", ""), time.monotonic()
        log, row, status = self._log, len(self._log), 0
        log.append(Exchange(request.method, target, wanted, status, 0, began, began))
        try:
            await connection.receive_body(request)
            may_stall = request.method == "GET" and bool(request.key)
            await asyncio.sleep(self._network.wait_seconds(may_stall))
            response = self._objects.answer(request)
            await connection.send(response, with_body=request.method != "HEAD")
            status = response.status
        finally:
            nbytes = connection.moved_bytes
            log[row] = log[row]._replace(status=status, nbytes=nbytes, ended=time.monotonic())


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.run(Server(Path(sys.argv[1]), Model(*json.loads(sys.argv[2]))).run())
