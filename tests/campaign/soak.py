"""The program that soaks: rounds of threads, tasks and forks, and what it holds after each."""

import asyncio
import ctypes
import faulthandler
import gc
import importlib
import json
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from tests.campaign import chores, holdings
from tests.support import core_threads

THREADS, TASKS = 32, 8
HANG_SECONDS = 150
# By the names of their threads. Each grows on demand, up to a bound.
POOLS = {
    "gds-store": "pool threads",
    "gds-background": "background threads",
    "asyncio": "threads of Zarr's executor",
}


class Soak:
    def __init__(self, world, seed):
        self.world, self.seed = world, seed
        self.counts, self.problems = Counter(), Counter()
        self._lock = threading.Lock()
        sys.unraisablehook = lambda ignored: self._report(f"ignored {ignored.exc_value!r}")

    def _report(self, problem):
        print(problem, file=sys.stderr, flush=True)
        with self._lock:
            self.problems[problem] += 1

    def _count(self, counts):
        with self._lock:
            self.counts.update(counts)

    @contextmanager
    def _watching(self, what):
        try:
            yield
        except Exception:
            self._report(f"{what}: {traceback.format_exc(limit=-6)}")

    def _do(self, chore, place, pick, own):
        with self._watching(f"{chore.__name__} on {place.name}"):
            checked = chore(self.world, place, pick, own)
            self._count({"chores by threads": 1, "bytes verified": checked})

    def warm_up(self):
        """Every chore and every place once, so that all that is made on first use is there."""
        pick, places = random.Random(self.seed), self.world.places
        for chore in chores.chores_of(places[0]):
            for place in {place.route: place for place in places if place.service == "fs"}.values():
                self._do(chore, place, pick, "first")
        for place in places:
            self._do(chores.read_file, place, pick, "first")

    def round(self, number, end):
        faulthandler.dump_traceback_later(max(end - time.monotonic(), 0) + HANG_SECONDS, exit=True)

        def turns(own):
            pick = random.Random(f"{self.seed} {number} {own}")
            while True:
                yield pick.choice(self.world.places), pick, own
                if time.monotonic() > end:
                    return

        def work(index):
            for place, pick, own in turns(f"thread-{index}"):
                self._do(pick.choice(chores.chores_of(place)), place, pick, own)

        async def task(index):
            for place, pick, own in turns(f"task-{index}"):
                with self._watching(f"asyncio on {place.name}"):
                    checked, cancelled = await chores.cancelling(self.world, place, pick, own)
                    counts = {"bytes verified": checked, "calls cancelled": cancelled}
                    self._count({"chores by asyncio": 1, **counts})

        async def tasks():
            await asyncio.gather(*map(task, range(TASKS)))

        threads = [threading.Thread(target=work, args=(index,)) for index in range(THREADS)]
        threads.append(threading.Thread(target=lambda: asyncio.run(tasks())))
        for thread in threads:
            thread.start()
        for _, pick, own in turns("child"):
            self._fork(pick, own)
        for thread in threads:
            thread.join()

    def _fork(self, pick, own):
        seed = pick.random()
        if not (pid := os.fork()):
            try:
                faulthandler.register(signal.SIGALRM, chain=True)  # It says where, and dies.
                signal.alarm(HANG_SECONDS // 3)
                chores.in_child(self.world, random.Random(seed), own)
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        if status := os.waitpid(pid, 0)[1]:
            self._report(f"a forked child ended with status {status}")
        self._count({"forks": 1})

    def at_rest(self):
        gc.collect()  # A block that is freed after its cache's `close` stays in that cache's pool.
        self.world.empty_memory()
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        found = holdings.descriptors()
        # libcurl gives each connection an eventfd too.
        sockets = sum(path.startswith(("socket:", "anon_inode:[eventfd]")) for path in found)
        names = Counter(thread.name.partition("_")[0] for thread in threading.enumerate())
        status = dict(
            line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines()
        )
        ours = core_threads() + core_threads("gds-gpu")
        return {
            "descriptors": len(found) - sockets,
            "sockets": sockets,
            **{kind: names[name] for name, kind in POOLS.items()},
            "other Python threads": sum(n for name, n in names.items() if name not in POOLS),
            "core threads": core_threads(),
            "threads of GPUs": core_threads("gds-gpu"),
            "native threads": int(status["Threads"]) - names.total() - ours,
            "mappings": holdings.mappings(self.world.folder),
            "slots taken": holdings.taken(),
            "drafts": len(holdings.drafts_in(self.world.folder)),
            "host bytes": int(status["RssAnon"].split()[0]) << 10,
            "Python's blocks": sys.getallocatedblocks(),
            "ring bytes": holdings.ring_bytes(),
            "other pinned bytes": holdings.pinned_bytes() - holdings.ring_bytes(),
            "device bytes": holdings.device_bytes() if "bounce" in self.world.routes else 0,
        }


def main(folder, site, s3, routes, seed, torch, rounds, seconds):
    faulthandler.enable()
    torch = torch and importlib.import_module("gds_store.adapters.torch")
    soak = Soak(chores.World(Path(folder), site, s3, routes, seed, torch), seed)
    soak.warm_up()
    samples, started = [], time.monotonic()
    for number in range(rounds):
        soak.round(number, started + (number + 1) * seconds)
        samples.append(soak.at_rest())
        print(samples[-1], dict(soak.counts), file=sys.stderr, flush=True)
    moved = {f"bytes by the {route} route": n for route, n in soak.world.moved.items()}
    answer = {"counts": soak.counts | Counter(moved), "problems": soak.problems}
    print(json.dumps(answer | {"samples": samples}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
