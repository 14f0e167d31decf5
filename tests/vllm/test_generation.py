"""A real model generates under the manual's settings, through a restart and a damaged file."""

import json
import re
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from tests.vllm.generating import generate
from tests.vllm.harness import TOKENS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_BYTES = 30 * TOKENS * 3 * 64 * 2 * 2
DAYS = " ".join(f"On day {day} it rained." for day in range(24))
PROMPT = f"Note well. The password of the gate is purple walrus. {DAYS} The password of the gate is"


def settings_of_the_manual(way, folder):
    page = Path(__file__).parents[2].joinpath("docs/vllm.md").read_text()
    found = re.findall(r"--kv-transfer-config '(.*?)'", page.replace("/nvme", str(folder)), re.S)
    tier, spec = (json.loads(one)["kv_connector_extra_config"] for one in found)
    return spec if way == "spec" else tier | {"cpu_bytes_to_use": 64 << 20}


def test_the_answer_is_that_of_an_empty_cache(way, tmp_path):
    def hits_of_a_restart():
        hits, again, last = generate(SMOL, extra, tokens, 8)
        assert again == answer
        np.testing.assert_array_equal(last, logits)
        return hits

    extra, tokenizer = settings_of_the_manual(way, tmp_path), AutoTokenizer.from_pretrained(SMOL)
    tokens = tokenizer.encode(PROMPT)
    blocks, rest = divmod(len(tokens), TOKENS)
    assert rest  # Or vLLM computes the last token again by itself, which rounds differently.
    hits, answer, logits = generate(SMOL, extra, tokens, 8)
    assert hits == 0
    assert "walrus" in tokenizer.decode(answer)  # Only the first block says so.
    files = [path for path in tmp_path.rglob("*") if 1 <= path.stat().st_size / BLOCK_BYTES < 1.1]
    assert len(files) == blocks
    assert hits_of_a_restart() == blocks * TOKENS

    with files[0].open("r+b") as file:
        file.seek(BLOCK_BYTES // 2)
        file.write(b"B" * 4096)
    assert hits_of_a_restart() < blocks * TOKENS
