"""Both ways in, under vLLM's forms of parallelism, its kinds of layers and its layouts."""

import random

import pytest

from tests.vllm.harness import TOKENS, prompt
from tests.vllm.test_offloading import block_files, overwrite

ALL = 8 * TOKENS
SMALL = {"num_gpu_blocks_override": 70, "max_model_len": 256}
PIPELINE = {"pipeline_parallel_size": 2}
DEPLOYMENTS = {
    "synchronous": {"async_scheduling": False},
    "ranks in processes": {"ranks": 2, "apart": True},
    "pipeline": {"ranks": 2, "apart": True, **PIPELINE},
    "a stage without a window": {"window": 32, "layers": ["window", *["full"] * 3], **PIPELINE},
    "window in chunks": {"window": 48, "extra": {"blocks_per_chunk": 2}},
    "context parallel": {"ranks": 4, "decode_context_parallel_size": 2},
    "mamba": {"layers": ["full", "mamba"]},
    "mla": {"ranks": 2, "layers": ["mla"]},
    "packed": {"layout": "BLHNC", "window": 32},
    "no prefix caching": {"enable_prefix_caching": False},
}
deployments = pytest.mark.parametrize("options", DEPLOYMENTS.values(), ids=DEPLOYMENTS)


@deployments
def test_blocks_hit_after_a_restart(start, options):
    for hits in (0, ALL):
        with start(**SMALL | options) as engine:
            assert engine.run(prompt(1)) == hits


@deployments
def test_a_crowd_with_aborts_and_lost_files_gets_right_blocks(start, tmp_path, options):
    draw = random.Random(1)
    with start(**SMALL | options) as engine:
        for _ in range(2):
            engine.empty_memory()
            for _ in range(10):
                tokens = prompt(draw.randrange(3))[: draw.randrange(20, ALL)]
                engine.add(tokens, new_tokens=draw.randrange(1, 8))
                for _ in range(draw.randrange(4)):
                    engine.step()
                if draw.random() < 0.2:
                    engine.core.abort_requests([draw.choice(engine.requests[-3:]).request_id])
            engine.finish()
            manager = engine.scheduler.connector.scheduler.manager
            assert not getattr(manager, "_requests", None), "they hold pins"
            overwrite(draw.choice(block_files(tmp_path)))
            draw.choice(block_files(tmp_path)).unlink()


@pytest.mark.parametrize("is_async", [False, True])
def test_stores_that_a_sleep_overtakes_leave_no_wrong_block(start, way, is_async):
    with start(async_scheduling=is_async) as engine:
        request = engine.add(prompt(1))
        while not request.is_finished():  # as `LLM.generate` does
            engine.step()
        engine.core.sleep()
        engine.core.wake_up()
        engine.run(prompt(2))
    with start() as engine:
        assert engine.run(prompt(1)) == ALL or way == "tier"  # vLLM drops those of a tier.
