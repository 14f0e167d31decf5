"""The program into which errors are injected. It answers each line of JSON with another.

It forks for each scenario and never uses CUDA itself. So a scenario can also be tried on a process
that has yet to pin a slot, start a thread or probe the machine.
"""

import faulthandler
import gc
import importlib
import json
import logging
import os
import pickle
import random
import shutil
import sys
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import gds_store as gs
from tests.campaign import holdings
from tests.campaign.faults import Injector, faults_at
from tests.campaign.rig import Rig
from tests.campaign.scenarios import SCENARIOS

HANG_SECONDS = 30
SHORT_RUN_FAULTS = 6


class Trials:
    def __init__(self, injector, name, folder, url, size, seed):
        shutil.rmtree(folder)
        os.mkdir(folder)
        self._injector, self._folder = injector, Path(folder)
        rig = Rig(name, self._folder, url, size, seed)
        self._on_device = rig.route != "host"
        self._scenario = SCENARIOS[name](rig)
        self._ignored = []
        sys.unraisablehook = lambda ignored: self._ignored.append(repr(ignored.exc_value))

    def clean(self, observe=lambda work: work()):
        """A run with no fault, which must succeed. Returns what `observe` says of it."""
        results = []
        self._scenario.prepare()
        calls = observe(lambda: results.append(self._scenario.act()))
        assert self._scenario.is_right(results.pop()), "a run with no fault gave a wrong result"
        self._scenario.let_go()
        return calls and {
            call: n for call, n in calls.items() if call not in self._scenario.foreign
        }

    def held(self):
        gc.collect()
        return {
            "descriptors": len(holdings.descriptors()),
            "mappings": holdings.mappings(self._folder),
            "slots, stages and contexts": holdings.taken(),
            "pinned bytes": holdings.pinned_bytes() - holdings.ring_bytes(),
            "device bytes": self._on_device and holdings.device_bytes(),
            "drafts": len(holdings.drafts_in(self._folder)),
        }

    def run(self, fault, usual):
        """How one fault ended, and what was wrong with that."""
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        self._scenario.prepare()
        opened = Counter(holdings.descriptors())
        outcome, fired = self._injector.inject(fault, self._scenario.act)
        ending = "a clear error" if isinstance(outcome, Exception) else "the right result"
        if self._on_device:
            sys.modules["cupy"].cuda.runtime.deviceSynchronize()
        self._scenario.let_go()
        problems = list(self._judge(fault, outcome, opened))
        if self._on_device and sys.modules["kvikio"].bounce_buffer_free():
            problems.append("KvikIO did without cuFile")
        del outcome
        try:
            self.clean()
        except Exception as error:
            problems.append(f"the next call fails: {error!r}")
        problems += [f"leaks {kind}" for kind, now in self.held().items() if now > usual[kind]]
        problems += [f"ignored {self._ignored.pop()}" for _ in list(self._ignored)]
        print(*problems, sep="\n", end="\n" * bool(problems), file=sys.stderr)
        return fired and ending, [f"{problem}, at {fault}" for problem in problems]

    def _judge(self, fault, outcome, opened):
        """The error is still held, so nothing that only its collection would free passes."""
        if not isinstance(outcome, Exception):
            if not self._scenario.is_right(outcome):
                yield "a wrong result"
        else:
            place = traceback.extract_tb(outcome.__traceback__)[-1]
            said = f"{outcome!r} from {Path(place.filename).name}:{place.lineno}"
            if isinstance(outcome, MemoryError) and fault.call.startswith("mmap"):
                pass
            elif not (isinstance(outcome, gs.StoreError) and outcome.cause):
                yield f"an error that is not ours: {said}"
            elif fault.family in self._scenario.survives:
                yield f"an error where another way was open: {said}"
            elif isinstance(outcome, gs.NotFound | gs.FormatError | gs.InvalidPath):
                yield f"an error that blames the wrong thing: {said}"
            if not self._scenario.is_intact():
                yield "the object is neither the old one nor the new"
        for path in Counter(holdings.descriptors()) - opened:
            if path.startswith(str(self._folder)):
                yield "leaves a file open"
        if holdings.taken():
            yield "keeps a slot"
        if holdings.drafts_in(self._folder) and not fault.call.startswith("unlink"):
            yield "leaves a draft"


def forked(work):
    """The result of `work` in a child."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            with open(writing, "wb") as pipe:
                pickle.dump(work(), pipe)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    if (status := os.waitpid(pid, 0)[1]) or not answer:
        raise ChildProcessError(f"the process crashed or hung (status {status})")
    return pickle.loads(answer)


def chosen_faults(calls, long, seed):
    """Every fault at every call, or for a short run one each for a few functions."""
    pick = random.Random(seed)
    by_function = [
        [fault for skip in range(count) for fault in faults_at(call, skip)]
        for call, count in calls.items()
    ]
    if long:
        return [fault for faults in by_function for fault in faults]
    return list(map(pick.choice, pick.sample(by_function, min(len(calls), SHORT_RUN_FAULTS))))


def beat(injector, *, long, first_use, **rig):
    seed = f"{rig['seed']} {rig['name']}"

    def survey():
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        trials = Trials(injector, **rig)
        first, later = trials.clean(injector.observe), trials.clean(injector.observe)
        gc.collect()
        gc.freeze()  # Later collections are then quick.
        return trials, first, later, trials.held()

    def warm():
        trials, _, calls, usual = survey()
        results = []
        for fault in chosen_faults(calls, long, seed):
            print(fault, file=sys.stderr)  # The last of these tells where a crash came.
            results.append((fault, *trials.run(fault, usual)))
            usual = trials.held() if results[-1][2] else usual
        return calls, results

    def cold():
        for module in forked(lambda: survey() and list(sys.modules)):
            with suppress(ImportError):  # Python's reading of source files is not on trial.
                importlib.import_module(module)
        first, later, usual = forked(lambda: survey()[1:])
        calls = {call: count for call, count in first.items() if count > later.get(call, 0)}
        results = []
        for fault in chosen_faults(calls, long, seed):
            print(fault, file=sys.stderr)
            results.append((fault, *forked(lambda f=fault: Trials(injector, **rig).run(f, usual))))
        return calls, results

    calls, results = forked(cold if first_use else warm)
    counts = Counter(f"into {fault.family} calls" for fault, ending, _ in results if ending)
    counts.update(f"that ended in {ending}" for _, ending, _ in results if ending)
    problems = [problem for *_, found in results for problem in found]
    return {"calls": calls, "counts": counts, "problems": problems}


def main():
    warnings.simplefilter("ignore", RuntimeWarning)  # of the fallback from cuFile
    warnings.simplefilter("error", ResourceWarning)
    logging.getLogger("gds_store").addHandler(logging.NullHandler())
    faulthandler.enable()
    injector = Injector(holdings.simgpu)
    for module in (
        "cupy",
        "kvikio",
        "zarr",
        "gds_store.adapters.fsspec",
        "gds_store.services.http.service",
    ):
        with suppress(ImportError):
            importlib.import_module(module)
    importlib.import_module("gds_store.services.http.service")
    gs.load, gs.save, gs.layers.Cache  # noqa: B018
    gc.disable()
    gc.freeze()
    for line in sys.stdin:
        try:
            answer = beat(injector, **json.loads(line))
        except ChildProcessError as error:
            answer = {"calls": {}, "counts": {}, "problems": [str(error)]}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
