"""Forks victims and kills them. It does no I/O of theirs itself, so each starts afresh."""

import json
import mmap
import os
import random
import signal
import time
import traceback
from collections import Counter
from itertools import count

import numpy as np

from tests.campaign import victims

BEGUN, FINISHED, NANOSECONDS, FOUND = range(4)


def fork(work):
    if pid := os.fork():
        return pid
    try:
        signal.alarm(60)  # It must not hang, nor outlive us.
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


class Killer:
    def __init__(self, victim, seed):
        self.victim, self.random, self.counts = victim, random.Random(seed), Counter()
        self.shared = np.frombuffer(mmap.mmap(-1, 32), "i8")

    def work(self, versions, started=None):
        for n in versions:
            call = self.victim.make(n)
            self.shared[BEGUN] = n
            if started:
                started = os.close(started)
            since = time.perf_counter_ns()
            call()
            self.shared[NANOSECONDS], self.shared[FINISHED] = time.perf_counter_ns() - since, n

    def look(self):
        def look():
            self.shared[FOUND] = self.victim.found(int(self.shared[BEGUN]))

        assert exit_code(fork(look)) == 0, "what the victim left is not right"
        return self.shared[FOUND]

    def finish(self):
        """Work that is let be succeeds, and clears away what the dead have left."""
        n = int(self.shared[BEGUN]) + 1
        assert exit_code(fork(lambda: self.work([n]))) == 0
        assert (self.look(), self.victim.litter()) == (n, 0)

    def kill(self):
        first, before = int(self.shared[BEGUN]) + 1, self.shared[FOUND]
        delay_seconds = self.random.uniform(0, 1.2) * self.shared[NANOSECONDS] / 1e9
        ours, theirs = os.pipe()
        pid = fork(lambda: self.work(count(first), theirs))
        os.close(theirs)
        os.read(ours, 1)
        time.sleep(delay_seconds)
        os.kill(pid, signal.SIGKILL)
        os.close(ours)
        assert exit_code(pid) == -signal.SIGKILL, "the victim failed by itself"

        begun, finished = self.shared[BEGUN], self.shared[FINISHED]
        litter, found = self.victim.litter(), self.look()
        assert litter <= self.victim.most_litter, f"litter piles up: {litter}"
        old = finished if finished >= first else before
        assert found in (old, begun) or (self.victim.may_vanish and found == -1 and old != begun)
        if begun == finished:
            self.counts["between"] += 1
        else:
            self.counts.update(["inside", "new" if found == begun else "old"])
            self.counts["littered"] += litter > 0


def main(name, kills, seed, *place):
    """Prints the counts, once so many kills have landed inside calls, and one before a commit."""
    killer = Killer(getattr(victims, name)(*place), f"{seed} {name}")
    killer.finish()
    for _ in range(20 * kills + 40):
        killer.kill()
        if killer.counts["inside"] >= kills and (killer.counts["old"] or name == "CacheFill"):
            break
    killer.finish()
    print(json.dumps(killer.counts))
