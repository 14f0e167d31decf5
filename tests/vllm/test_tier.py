"""What `GdsTier` does while its storage stalls or raises."""

import threading

import pytest

import gds_store as gs
from tests.vllm.harness import TOKENS, prompt

ALL = 8 * TOKENS
VERBS = ["contains_many", "get_many", "put_many"]


@pytest.fixture
def way():
    return "tier"


@pytest.fixture
def engine(start):
    """One that has `prompt(1)` on its disk alone."""
    with start() as engine:
        engine.run(prompt(1))
        engine.empty_memory()
        yield engine


@pytest.mark.parametrize("verb", VERBS)
def test_other_requests_go_on_while_storage_stalls(engine, monkeypatch, verb):
    stalled, freed, real = threading.Event(), threading.Event(), getattr(gs.TensorCache, verb)

    def stall(*arguments, **options):
        stalled.set()
        assert freed.wait(30)
        return real(*arguments, **options)

    running = engine.add([1, 2], new_tokens=1000)
    engine.step()
    monkeypatch.setattr(gs.TensorCache, verb, stall)
    waiting = engine.add(prompt(1, blocks=10))
    while not stalled.wait(0.01):
        assert not running.is_finished()
        engine.step()
    before = running.num_output_tokens
    for _ in range(10):
        engine.step()
    freed.set()
    assert running.num_output_tokens == before + 10
    engine.core.abort_requests([running.request_id])
    engine.finish()
    assert engine.hits[waiting.request_id] == ALL


@pytest.mark.parametrize("verb", VERBS)
def test_any_error_is_a_miss(engine, monkeypatch, verb):
    def fail(*arguments, **options):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(gs.TensorCache, verb, fail)
        assert engine.run(prompt(1, blocks=10)) == (ALL if verb == "put_many" else 0)
    engine.empty_memory()
    assert engine.run(prompt(1)) == ALL


def test_a_reset_does_not_wait_for_a_load_that_waits_for_its_lock(engine, monkeypatch):
    manager = engine.scheduler.connector.scheduler.manager
    (tier,), loads = manager.secondary_tiers, []
    with monkeypatch.context() as patch:
        patch.setattr(tier, "submit_load", loads.append)
        engine.add(prompt(1))
        while not loads:
            engine.step()
    with manager.lock:
        tier.submit_load(loads[0])
        tier.drain_jobs()
    assert not loads[0].is_materialized()
    engine.finish()
