"""Every service, route, layer and adapter, and `TensorCache`, against a plain model."""

from functools import partial

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

import gds_store as gs
from tests.campaign.operations import StoreMachine
from tests.campaign.subjects import subjects
from tests.support import noise

SERVICES = ("fs", "direct", "memory", "s3", "http", "fsspec", "s3fs")
CASES = [
    *(f"{s}-{r}-{v}" for s in SERVICES for r in ("host", "bounce") for v in ("bare", "cached")),
    *(f"fs-cufile-{variant}" for variant in ("bare", "cached", "fsspec", "zarr")),
    *(f"{service}-cufile-cached" for service in ("s3", "http")),
    *(f"fs-{r}-{a}" for r in ("host", "bounce") for a in ("fsspec", "opendal", "zarr")),
    *(f"s3-{r}-{a}" for r in ("host", "bounce") for a in ("fsspec", "zarr")),
]


def run(new_machine, seed, sequences, steps):
    settings = hypothesis.settings(
        derandomize=False,
        max_examples=sequences,
        stateful_step_count=steps,
        phases=[hypothesis.Phase.generate],
        report_multiple_bugs=False,
    )
    run_machine(hypothesis.seed(seed)(lambda: new_machine()), settings=settings)


@pytest.mark.parametrize("case", CASES)
def test_store(case, make_setup, set_piece_bytes, tmp_path, long, seed, tally):
    new = subjects(make_setup, tmp_path, *case.split("-"))
    slow = case.startswith("s3")
    new_machine = partial(StoreMachine, new, tally, f"{seed} {case}")
    if long:
        run(new_machine, f"{seed} {case} whole", 4 if slow else 8, 50)
    set_piece_bytes(256 << 10 if slow else 64 << 10)
    sequences, steps = (4 if slow else 8, 50) if long else (2, 8 if slow else 15)
    run(new_machine, f"{seed} {case}", sequences, steps)
    tally("model: combinations of service, route, layers and adapter")


KEYS = st.sampled_from(["a", "b", "", "a/../b", "é\0", "\ud800", "k" * 5000, b"a", b""])
SHAPES = st.sampled_from([(), (0,), (3, 0), (1,), (7, 3), (4096,), (100, 130), (300_000,)])
ARRAYS = st.tuples(st.sampled_from(["u1", "f2", ">i4", "c8"]), SHAPES, st.integers(0, 9999))
BUDGETS = st.sampled_from([0, 20_000, 400_000, 64 << 20])


class TensorMachine(RuleBasedStateMachine):
    """A key has the last value that was put, or none, but only where room may have run out."""

    def __init__(self, folder, cupy, tally):
        super().__init__()
        self.folder, self.cupy, self.tally = folder, cupy, tally
        self.values, self.caches = {}, []

    @initialize(device=BUDGETS, host=BUDGETS.filter(bool), disk=st.sampled_from([0, 1, 64]))
    def start(self, device, host, disk):
        options = {"device_bytes": device if self.cupy else 0, "host_bytes": host}
        if disk:
            options |= {"disk": self.folder, "disk_bytes": disk << 20}
        self.roomy = disk == 64 or (not disk and host == 64 << 20)
        # Two caches of one folder agree as long as it can take every array.
        self.caches = [gs.TensorCache(**options) for _ in range(2 if disk == 64 else 1)]

    def teardown(self):
        for cache in self.caches:
            cache.close()
        self.tally("model: sequences")

    def _cache(self, which):
        self.tally("model: operations")
        return self.caches[which % len(self.caches)]

    def _placed(self, array, on_gpu):
        if not (on_gpu and self.cupy and array.dtype.isnative):
            return array.copy()
        placed = self.cupy.empty(array.shape, array.dtype)
        placed.set(array)
        return placed

    @rule(
        specs=st.dictionaries(KEYS, ARRAYS, max_size=3), on_gpu=st.booleans(), which=st.booleans()
    )
    def put(self, specs, on_gpu, which):
        arrays = {}
        for key, (dtype, shape, seed) in specs.items():
            payload = noise(int(np.prod(shape)) * np.dtype(dtype).itemsize, seed)
            self.values[key] = np.frombuffer(payload, dtype).reshape(shape)
            arrays[key] = self._placed(self.values[key], on_gpu)
        if len(arrays) == 1:
            self._cache(which).put(*next(iter(arrays.items())))
        else:
            self._cache(which).put_many(arrays)

    @rule(key=KEYS, filling=st.booleans(), on_gpu=st.booleans(), which=st.booleans())
    def get(self, key, filling, on_gpu, which):
        like = self._placed(np.zeros_like(self.values.get(key, np.zeros(1))), on_gpu)
        device = "cpu" if isinstance(like, np.ndarray) else "cuda"
        found = self._cache(which).get(key, **{"out": like} if filling else {"device": device})
        assert found is None or type(found) is type(like)
        self._compare(key, found)

    @rule(keys=st.lists(KEYS, max_size=5), which=st.booleans())
    def get_many(self, keys, which):
        for key, found in zip(keys, self._cache(which).get_many(keys), strict=True):
            self._compare(key, found)
            if isinstance(found, np.ndarray):
                found[...] = 0  # It is the caller's own.

    @rule(key=KEYS, which=st.booleans())
    def delete(self, key, which):
        self._cache(which).delete(key)
        self.values.pop(key, None)

    @rule(keys=st.lists(KEYS, max_size=5), which=st.booleans())
    def look_up(self, keys, which):
        listed = (cache := self._cache(which)).keys()
        assert set(listed) == set(self.values) if self.roomy else set(listed) <= set(self.values)
        with cache.pinned(keys) as held:
            assert held == cache.contains_many(keys) == [key in listed for key in keys]

    @rule(key=KEYS, cut=st.integers(0, 7), on_gpu=st.booleans(), which=st.booleans())
    def put_again_in_pieces(self, key, cut, on_gpu, which):
        if (old := self.values.get(key)) is not None and old.ndim:
            self.values[key] = new = old[::-1].copy()
            self._cache(which).put(key, [self._placed(new[:cut], on_gpu), new[cut:]])

    @precondition(lambda self: len(self.values) > 4)
    @rule(which=st.booleans())
    def clear(self, which):
        self._cache(which).clear()
        self.values.clear()

    @invariant()
    def budgets_hold(self):
        for stats in (cache.stats() for cache in self.caches):
            for tier in (stats.device, stats.host, stats.disk):
                assert tier.held_bytes <= tier.budget_bytes

    def _compare(self, key, found):
        if found is None:
            assert not (self.roomy and key in self.values)
        else:
            wanted = self.values[key]
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
            same = found.tobytes() == wanted.tobytes()
            assert same
            self.tally("model: arrays that a TensorCache gave back")


@pytest.mark.parametrize("side", ["host", "gpu"])
def test_tensor_cache(side, request, tmp_path_factory, long, seed, tally):
    cupy = request.getfixturevalue("cupy") if side == "gpu" else None
    sequences = 100 if long else 5
    run(lambda: TensorMachine(tmp_path_factory.mktemp("tensors"), cupy, tally), seed, sequences, 40)
