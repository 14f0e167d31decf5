"""What is particular to GdsOffloadingSpec, through vLLM's scheduler."""

import copy
import logging
import threading
import time

import pytest
from gds_store.adapters.vllm import _spec_manager
from vllm.config import KVTransferConfig

import gds_store as gs
from tests.vllm.harness import BLOCK_BYTES, TOKENS, Workers, extra_config, prompt

ALL = 8 * TOKENS


@pytest.fixture
def way():
    return "spec"


@pytest.fixture
def calls(monkeypatch):
    """Each call of the cache that may do I/O, with its thread and keys. It waits at `gates`."""

    class Calls(list):
        gates = {}  # noqa: RUF012

        def keys(self, verb):
            return [key for name, _, keys in self if name == verb for key in keys]

    def watched(verb, method):
        def call(cache, keys, **options):
            made.append((verb, threading.get_ident(), list(keys)))
            assert verb not in made.gates or made.gates[verb].wait(60)
            return method(cache, keys, **options)

        return call

    made = Calls()
    for verb in ("put_many", "get_many", "contains_many", "pinned"):
        monkeypatch.setattr(gs.TensorCache, verb, watched(verb, getattr(gs.TensorCache, verb)))
    yield made
    for gate in made.gates.values():
        gate.set()


def step_until(engine, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        engine.step()


def neighbour(tmp_path, budget=1 << 28):
    return gs.TensorCache(disk=tmp_path / "blocks", disk_bytes=budget)


def test_no_call_of_the_cache_is_on_the_engines_thread_and_the_route_is_logged(
    start, calls, caplog, monkeypatch
):
    with start({"host_bytes": 1e6}) as engine, caplog.at_level(logging.INFO, "vllm.gds_store"):
        monkeypatch.setattr(logging.getLogger("vllm.gds_store"), "handlers", [caplog.handler])
        engine.run(prompt(1))
        engine.empty_memory()
        assert engine.run(prompt(1)) == ALL
    assert {verb for verb, *_ in calls} == {"put_many", "get_many", "contains_many", "pinned"}
    assert threading.get_ident() not in {thread for _, thread, _ in calls}
    assert "loads rank 0's blocks by the host route" in caplog.text


def test_a_shared_prefix_is_stored_once(start, calls):
    for _ in range(2):
        with start() as engine:
            for blocks in (8, 8, 10):
                engine.run(prompt(1, 10)[: blocks * TOKENS + 9])
    assert len(calls.keys("put_many")) == 10


def test_a_block_is_a_miss_without_every_ranks_part(start, calls, tmp_path):
    with start(ranks=2) as engine, neighbour(tmp_path) as cache:
        engine.run(prompt(1))
        engine.empty_memory()
        cache.delete([key for key in calls.keys("put_many") if key[-1] == 1][5])
        assert engine.run(prompt(1)) == 5 * TOKENS
        engine.empty_memory()
        assert engine.run(prompt(1)) == ALL


def test_blocks_are_pinned_from_their_lookup_to_their_load_and_no_longer(start, calls, tmp_path):
    def flood(name):
        for n in range(100):
            cache.put(f"{name} {n}", bytearray(BLOCK_BYTES))
            cache.get(f"{name} {n}")
        return cache.contains_many(ours)

    budget = 24 * BLOCK_BYTES
    with start({"disk_bytes": budget}) as engine, neighbour(tmp_path, budget) as cache:
        engine.run(prompt(1))
        engine.empty_memory()
        ours, calls.gates["get_many"] = calls.keys("put_many"), threading.Event()
        request = engine.add(prompt(1), new_tokens=200)
        step_until(engine, lambda: calls.keys("get_many"))
        assert all(flood("first"))
        calls.gates["get_many"].set()
        step_until(engine, lambda: request.num_output_tokens)
        assert engine.hits[request.request_id] == ALL
        assert any(not any(flood(attempt)) for attempt in range(20))


@pytest.mark.parametrize("options", [{}, {"ranks": 2, "window": 32}], ids=str)
def test_requests_go_on_while_the_disk_stalls_and_their_pages_are_used_again(start, calls, options):
    calls.gates["put_many"] = threading.Event()
    with start(num_gpu_blocks_override=40, max_model_len=256, **options) as engine:
        for seed in range(6):
            step_until(engine, engine.add(prompt(seed)).is_finished)
        calls.gates["put_many"].set()
        engine.finish()
        engine.empty_memory()
        assert [engine.run(prompt(seed)) for seed in range(6)] == [ALL] * 6


def test_a_lookup_that_stalls_is_a_miss(start, calls, monkeypatch):
    with start() as engine:
        engine.run(prompt(1))
        engine.empty_memory()
        with monkeypatch.context() as patch:
            patch.setattr(_spec_manager, "_LOOKUP_SECONDS", 0.01)
            calls.gates["contains_many"] = threading.Event()
            assert engine.run(prompt(1)) == 0
        calls.gates["contains_many"].set()
        engine.empty_memory()
        assert engine.run(prompt(1)) == ALL


def test_a_bad_block_that_cannot_be_replaced_is_not_loaded_again(start, monkeypatch):
    with start() as engine:
        engine.run(prompt(1))
    loads = []

    def unreadable(cache, keys, out):
        loads.append(keys)
        raise OSError("the disk is broken")

    monkeypatch.setattr(gs.TensorCache, "get_many", unreadable)
    with start(extra={"access_mode": "read"}) as engine:
        for _ in range(3):
            assert engine.run(prompt(1)) == 0
            engine.empty_memory()
    assert len(loads) == 1


@pytest.mark.parametrize("window", [0, 32])
def test_a_load_may_begin_within_a_chunk(start, calls, window):
    tokens = prompt(1, 12)
    with start(window=window, extra={"blocks_per_chunk": 4}) as engine:
        engine.run(tokens)
        engine.empty_memory()
        # This leaves two blocks on the GPU, which are too few to be loaded.
        assert engine.run(tokens[: 2 * TOKENS + 1]) == 0
        assert engine.run(tokens) == 12 * TOKENS


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"extra": {"sync_load_budget_bytes": 1 << 20}}, "sync_load_budget_bytes"),
        ({"enable_prompt_embeds": True}, "kv_load_failure_policy"),
        ({"extra": {"store_trigger": "on_preemption"}}, "store_trigger"),
        ({"extra": {"canonical_layout": True}}, "canonical_layout"),
        ({"settings": {"gds": "yes"}}, "gds"),
    ],
)
def test_what_cannot_work_stops_the_start(start, options, words):
    with pytest.raises(ValueError, match=words):
        start(**options)


def test_the_policy_of_other_connectors_is_left_to_the_user(start, tmp_path):
    def among_others(policy):
        extra = extra_config("spec", {"disk": str(tmp_path / "blocks"), "disk_bytes": 1 << 20})
        ours = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}
        return KVTransferConfig(
            kv_connector="MultiConnector",
            kv_role="kv_both",
            kv_connector_extra_config={"connectors": [ours | {"kv_role": "kv_both"}]},
            kv_load_failure_policy=policy,
        )

    def scheduler(policy):
        config = copy.copy(engine.config)
        config.kv_transfer_config = among_others(policy)
        return type(engine.scheduler)(
            vllm_config=config,
            kv_cache_config=engine.scheduler.kv_cache_config,
            structured_output_manager=engine.scheduler.structured_output_manager,
            block_size=TOKENS,
        )

    class Core(type("EngineCore", (), {})):
        collective_rpc = _finish_pause = print

        def __init__(self, policy):
            scheduler(policy).shutdown()

    with start() as engine:
        with pytest.raises(ValueError, match="kv_load_failure_policy"):
            Core("fail")
        Core("recompute")
        with pytest.raises(RuntimeError, match="no engine of vLLM"):
            scheduler("recompute")


@pytest.mark.parametrize(
    ("parallel", "words"),
    [
        ({"nnodes": 2}, "several machines"),
        ({"distributed_executor_backend": "external_launcher"}, "external_launcher"),
    ],
)
def test_ranks_that_would_not_agree_stop_the_start(start, monkeypatch, parallel, words):
    def place(workers):
        vars(workers.parallel_config).update(parallel)

    monkeypatch.setattr(Workers, "compile_or_warm_up_model", place)
    with pytest.raises(ValueError, match=words):
        start(ranks=2)


def test_a_sleep_does_not_swallow_the_tokens_of_running_requests(start, calls):
    calls.gates["put_many"] = threading.Event()
    with start() as engine:
        request = engine.add(prompt(1), new_tokens=50)
        step_until(engine, lambda: request.num_output_tokens)
        with pytest.raises(RuntimeError, match="running requests"):
            engine.core.sleep(mode="keep")
        calls.gates["put_many"].set()
        engine.core.sleep()
