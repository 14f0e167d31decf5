"""Runs a function on the ranks of a gloo group on loopback, forked from one new process."""

import gc
import importlib
import json
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path
from typing import Any

from tests.support import optional, python


def run(count: int, function: Any, *arguments: object) -> list[Any]:
    """What it returned on each rank, or None where the rank died. Arguments must be JSON."""
    optional("torch")
    name = (
        Path(function.__code__.co_filename).with_suffix("").relative_to(Path(__file__).parents[1])
    )
    with tempfile.TemporaryDirectory() as folder:
        job = json.dumps([count, ".".join(name.parts), function.__name__, arguments], default=str)
        python("from tests import ranks; ranks.main()", folder, job, GLOO_SOCKET_IFNAME="lo")
        paths = [Path(folder, str(rank)) for rank in range(count)]
        results = [pickle.loads(p.read_bytes()) if p.exists() else (None, None) for p in paths]
    failures = [failure for _, failure in results if failure]
    assert not failures, "\n".join(failures)
    return [result for result, _ in results]


def main():
    gc.disable()  # Collections among the imports, and again in each fork, cost seconds.
    import torch
    import torch.distributed as dist

    folder, (count, module, name, arguments) = sys.argv[1], json.loads(sys.argv[2])
    function = getattr(importlib.import_module(module), name)
    gc.freeze()
    gc.enable()

    def serve(rank):
        torch.set_num_threads(1)
        place = {"rank": rank, "world_size": count, "timeout": timedelta(seconds=90)}
        dist.init_process_group("gloo", f"file://{folder}/store", **place)
        try:
            result = function(*arguments), None
        except BaseException:
            result = None, f"rank {rank}: {traceback.format_exc()}"
        Path(folder, str(rank)).write_bytes(pickle.dumps(result))
        os._exit(0)

    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=serve, args=[rank]) for rank in range(count)]
    for verb in ("start", "join"):
        for process in ranks:
            getattr(process, verb)()
    os._exit(0)  # PyTorch takes a second to be torn down.
