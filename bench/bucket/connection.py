"""One HTTP/1.1 connection of the modelled bucket, whose bodies move at the model's pace."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple, TypeAlias
from urllib.parse import parse_qsl, unquote, urlsplit

import numpy as np

from bench.bucket.model import Network


class FileRange(NamedTuple):
    path: Path
    offset: int
    nbytes: int


Piece: TypeAlias = memoryview | FileRange


class Request(NamedTuple):
    """The names of the `headers` are in lower case, and trailers join them."""

    method: str
    key: str
    query: dict[str, str]
    headers: dict[str, str]
    body: list[memoryview]


class Response(NamedTuple):
    status: int
    headers: Mapping[str, object] = {}
    body: Sequence[Piece] = ()


class Connection:
    """Raises `ConnectionError` once the client has gone.

    Attributes:
        moved_bytes: Of the bodies of the current request and its response.
    """

    def __init__(self, client: socket.socket, network: Network) -> None:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.moved_bytes = 0
        self._socket = client
        self._network = network
        self._loop = asyncio.get_running_loop()
        self._unread = b""
        self._due = 0.0

    async def receive_head(self) -> Request:
        first, *lines = (await self._until(b"\r\n\r\n")).decode("latin-1").split("\r\n")
        method, target, _ = first.split(" ")
        _, _, path, query, _ = urlsplit(target)
        key = unquote(path).removeprefix("/").partition("/")[2]
        self.moved_bytes = 0
        return Request(method, key, dict(parse_qsl(query, True)), dict(map(_field, lines)), [])

    async def receive_body(self, request: Request) -> None:
        headers, self._due = request.headers, self._loop.time()
        if "expect" in headers:
            await self._loop.sock_sendall(self._socket, b"HTTP/1.1 100 Continue\r\n\r\n")
        if "chunked" in headers.get("transfer-encoding", ""):
            raise ConnectionError("the model takes only bodies with a Content-Length")
        if "aws-chunked" in headers.get("content-encoding", ""):
            while nbytes := int((await self._until(b"\r\n")).partition(b";")[0], 16):
                request.body.append(await self._exactly(nbytes))
                await self._until(b"\r\n")
            while trailer := await self._until(b"\r\n"):
                headers.update([_field(trailer.decode())])
        elif nbytes := int(headers.get("content-length", 0)):
            request.body.append(await self._exactly(nbytes))

    async def send(self, response: Response, *, with_body: bool) -> None:
        length = sum(piece.nbytes for piece in response.body)
        lines = [f"HTTP/1.1 {response.status} {HTTPStatus(response.status).phrase}"]
        lines += [f"{n}: {v}" for n, v in {"Content-Length": length, **response.headers}.items()]
        await self._loop.sock_sendall(self._socket, "\r\n".join([*lines, "", ""]).encode())
        self._due = self._loop.time()
        for piece in response.body if with_body else ():
            if isinstance(piece, FileRange):
                with piece.path.open("rb", buffering=0) as file:
                    async for at, nbytes in self._steps(piece.nbytes):
                        await self._loop.sock_sendfile(
                            self._socket, file, piece.offset + at, nbytes, fallback=False
                        )
            else:
                async for at, nbytes in self._steps(piece.nbytes):
                    await self._loop.sock_sendall(self._socket, piece[at : at + nbytes])

    async def _steps(self, nbytes: int) -> AsyncIterator[tuple[int, int]]:
        """The offset and the size of each step of a body, when it is due."""
        for at in range(0, nbytes, self._network.step_bytes):
            step = min(self._network.step_bytes, nbytes - at)
            self._due = self._network.due(step, self._due)
            if (early := self._due - self._loop.time()) > 0:
                await asyncio.sleep(early)
            yield at, step
            self.moved_bytes += step

    async def _until(self, mark: bytes) -> bytes:
        while mark not in self._unread:
            if not (more := await self._loop.sock_recv(self._socket, 4096)):
                raise ConnectionResetError
            self._unread += more
        found, _, self._unread = self._unread.partition(mark)
        return found

    async def _exactly(self, nbytes: int) -> memoryview:
        out, filled = np.empty(nbytes, np.uint8).data, min(nbytes, len(self._unread))
        out[:filled], self._unread = self._unread[:filled], self._unread[filled:]
        async for at, step in self._steps(nbytes):
            while filled < at + step:
                count = await self._loop.sock_recv_into(self._socket, out[filled : at + step])
                if not count:
                    raise ConnectionResetError
                filled += count
        return out


def _field(line: str) -> tuple[str, str]:
    name, _, value = line.partition(":")
    return name.lower(), value.strip()
