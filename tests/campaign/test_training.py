"""Two epochs under transformers' Trainer and Lightning, on two ranks, killed and resumed."""

import json
from collections import Counter
from importlib.util import find_spec

from tests.flow.test_training_input import write_tar
from tests.support import lacking, python

SAMPLES = 36  # A rank's two workers have 9 each, and so both end with a short batch.
NEEDS = {"transformers": ["transformers", "accelerate"], "lightning": ["lightning", "torchdata"]}
FIRST = {"source": "files", "workers": 2, "save_every": 2, "kill_at": 9}
MORE = {
    "transformers": [
        {"workers": 0, "kill_at": 3},
        {"persistent": True, "kill_at": 3},
        {"save_every": 5, "kill_at": 6},
        {"dispatch": False, "repeats": 12},
        {"dispatch": False, "workers": 0, "repeats": 4},
        {"source": "tar", "steps": SAMPLES},
        {"workers": 3},
        {"workers": 4},
    ],
    "lightning": [
        {"workers": 0, "kill_at": 3},
        {"persistent": True, "kill_at": 3},
        {"save_every": None, "kill_at": 8, "bare": True},
        {"reload": 1, "kill_at": 3, "bare": True},
        {"save_every": None, "workers": 0, "kill_at": 7},
        {"save_every": None, "persistent": True, "kill_at": 6},
        {"save_every": 6, "kill_at": 7},
        {"source": "tar", "steps": SAMPLES // 2},
        {"workers": 3},
    ],
}


def epochs_of(folder):
    """The samples of each epoch. A step that ran again has replaced the one that was lost."""
    steps = {}
    for rank in range(2):
        for epoch, step, samples in map(json.loads, (folder / f"{rank}.log").open()):
            assert steps.setdefault((step, rank), (epoch, samples)) == (epoch, samples)
    assert Counter(rank for _, rank in steps) == {0: len(steps) // 2, 1: len(steps) // 2}
    return [[n for _, (e, some) in sorted(steps.items()) if e == i for n in some] for i in (0, 1)]


def pytest_generate_tests(metafunc):
    long = metafunc.config.getoption("long")
    cases = [{"by": by} | more for by in MORE for more in [{}, *(MORE[by] if long else [])]]
    names = ["-".join(f"{key}={value}" for key, value in case.items()) for case in cases]
    metafunc.parametrize("job", [FIRST | case for case in cases], ids=names)


def test_each_sample_comes_once_in_each_epoch(tmp_path, job, tally):
    for module in "torch", *NEEDS[job["by"]]:
        if not find_spec(module):
            lacking(f"{module}, which is not installed")
    for number in range(SAMPLES):
        (tmp_path / f"{number}.bin").write_bytes(bytes([number]))
    for shard in range(4):
        members = [(f"{n}.cls", bytes([n])) for n in range(shard, SAMPLES, 4)]
        write_tar(tmp_path / f"{shard}.tar", members)
    folder = tmp_path / "job"
    python("from tests.campaign import trainers; trainers.main()", folder, json.dumps(job))
    first, second = epochs_of(folder)
    for samples in first, second:
        assert sorted({*samples}) == [*range(SAMPLES)]
        assert len(samples) == SAMPLES + job.get("repeats", 0)
    assert first != second
    tally(f"training: jobs under {job['by']}")
