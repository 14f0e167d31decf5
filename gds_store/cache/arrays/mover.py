"""The route of a batch of arrays between their files and memory, and its call of the core."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from gds_store import core, system
from gds_store.cache.tiers import tags
from gds_store.cache.tiers.folder import Folder
from gds_store.cache.tiers.memory import lock
from gds_store.errors import GdsUnavailable
from gds_store.machine import platform
from gds_store.memory import host, rings
from gds_store.memory.copies import copy
from gds_store.memory.cuda import Gpu
from gds_store.memory.regions import Memory, host_memory
from gds_store.memory.rows import Buffer, memory_of, pack
from gds_store.routes import cufile
from gds_store.routes.choice import WORTHWHILE_RUN_BYTES, Facts, choose
from gds_store.runtime.workers import io_depth

# Less than this pays neither for another thread nor for a look at the page cache.
_SHARE_BYTES = 256 << 10
# Opening and closing a file takes about as long as copying this much.
_FILE_BYTES = 16 << 10
# The home of an array whose pieces lie on several devices.
_SEVERAL = object()


class Moves(NamedTuple):
    """Some files, what follows the array in each, and the memory of each array."""

    file_names: list[str]
    trailers: list[bytes]
    buffers: list[Buffer]

    def at(self, indices: Sequence[int]) -> Moves:
        columns: list[list[Any]] = [[column[index] for index in indices] for column in self]
        return Moves(*columns)


class Mover:
    """The mover of one cache's files.

    Attributes:
        routes: The bytes that each route has moved.
    """

    def __init__(self, folder: Folder, gds: str, verify: bool) -> None:
        self._folder, self._gds, self._verify = folder, gds, verify
        self._refused = False
        self.routes: Counter[str] = Counter()

    def count(self, route: str, nbytes: int) -> None:
        with lock:
            self.routes[route] += nbytes

    def move(self, moves: Moves, *, write: bool, alone: bool = False) -> list[int]:
        """An errno or 0 for each. Working `alone`, it needs the fewest descriptors."""
        homes = [
            _SEVERAL if isinstance(buffer, Memory) and len(buffer.regions) > 1 else buffer.gpu
            for buffer in moves.buffers
        ]
        distinct = set(homes)
        if len(distinct) == 1 and _SEVERAL not in distinct:
            return self._on_one_device(moves, write, alone)
        errors: dict[int, int] = {}
        for home in distinct:
            indices = [index for index, other in enumerate(homes) if other is home]
            if home is _SEVERAL:
                found = [self._via_host(moves.at([index]), write) for index in indices]
            else:
                found = self._on_one_device(moves.at(indices), write, alone)
            errors.update(zip(indices, found, strict=True))
        return [errors[index] for index in range(len(homes))]

    def _via_host(self, move: Moves, write: bool) -> int:
        memory = memory_of(move.buffers[0])
        staged = host_memory(host.empty(memory.nbytes).data)
        if write:
            copy(memory, staged)
        (error,) = self._on_one_device(move._replace(buffers=[staged]), write, True)
        if not (write or error):
            copy(staged, memory)
        return error

    def _on_one_device(self, moves: Moves, write: bool, alone: bool) -> list[int]:
        (names, trailers, buffers), gpu = moves, moves.buffers[0].gpu
        views, parts, bounds = pack(buffers)
        nbytes = int(parts[:, 2].sum())
        shares = (nbytes + _FILE_BYTES * len(names)) // _SHARE_BYTES
        access = self._access(names) if shares and not write else core.Access.BUFFERED
        uncached = access != core.Access.BUFFERED
        workers = io_depth() if uncached else min(shares, system.cores())
        route = self._route(gpu, nbytes, len(parts), write, uncached) if gpu else "host"

        def run() -> list[int]:
            return core.move_blocks(
                *(self._folder.files, names, trailers, views, parts, bounds),
                ring=gpu.ring if gpu else None,
                write=write,
                cufile=route == "cufile",
                verify=self._verify,
                access=access,
                seal=tags.seal(),
                workers=1 if alone else workers,
                staging_bytes=rings.staging_bytes(),
            )

        try:
            errors = run()
        except GdsUnavailable as refusal:
            if self._gds == "require":
                raise
            self._refused, route = True, "bounce"
            warnings.warn(f"taking the bounce route: {refusal}", RuntimeWarning, stacklevel=2)
            errors = run()
        except OSError as error:  # A failure of cuFile's ends the whole batch.
            if error.errno not in core.NO_ROOM:
                raise
            errors = [error.errno] * len(names)
        if any(errors):
            nbytes = sum(b.nbytes for b, error in zip(buffers, errors, strict=True) if not error)
        if nbytes:
            self.count(route, nbytes)
        return errors

    def _access(self, names: list[str]) -> core.Access:
        """By three samples. Only where they differ is each file looked at, which is dear."""
        held = []
        for name in {names[0], names[len(names) // 2], names[-1]}:
            with suppress(OSError), closing(core.File(f"{self._folder.files}/{name}")) as file:
                held.append(file.holds(file.size // 2))
        if all(held):
            return core.Access.BUFFERED
        return core.Access.DIRECT_UNLESS_CACHED if any(held) else core.Access.DIRECT

    def _route(self, gpu: Gpu, nbytes: int, runs: int, write: bool, uncached: bool) -> str:
        # The checksum is computed on the host, and bytes that go there anyway may as well bounce.
        is_futile = write or self._verify or self._refused or nbytes < runs * WORTHWHILE_RUN_BYTES
        if self._gds == "never" or (self._gds == "auto" and is_futile):
            return "bounce"
        try:
            with closing(core.File(self._folder.marker)) as file:
                obstacle = platform.gds_obstacle(file.fd, file.device, write=write)
        except OSError:  # The folder is gone, and so are its files.
            return "bounce"
        facts = Facts(nbytes, uncached, obstacle)
        if choose(facts, self._gds).route == "cufile":  # Loading cuFile is dear, so it comes last.
            facts = facts._replace(obstacle=cufile.obstacle(gpu))
        return choose(facts, self._gds).route
