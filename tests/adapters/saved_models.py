"""Small models with random weights, and what a folder of one holds."""

import json
import re
from pathlib import Path

import safetensors.torch
import torch
import transformers

from tests.support import optional

TEXT = {
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DECODER = TEXT | {"num_key_value_heads": 1}
VISION = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 8}
VISION |= {"patch_size": 4, "num_attention_heads": 2}
# Each has something of its own: ties, experts that are split, names that are changed, or buffers.
ARCHITECTURES = {
    "LlamaForCausalLM": DECODER,
    "MixtralForCausalLM": DECODER | {"num_local_experts": 3},
    "Qwen3MoeForCausalLM": DECODER
    | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "GPTNeoXForCausalLM": TEXT,
    "BertForMaskedLM": TEXT,
    "T5ForConditionalGeneration": {"vocab_size": 37, "d_model": 16, "d_ff": 8, "d_kv": 4}
    | {"num_layers": 1, "num_heads": 2},
    "LlavaForConditionalGeneration": {
        "text_config": DECODER | {"model_type": "llama"},
        "vision_config": VISION | {"model_type": "clip_vision_model"},
    },
    "ResNetModel": {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]},
}


def build(name="LlamaForCausalLM", seed=0, **settings):
    kind = getattr(transformers, name)
    torch.manual_seed(seed)
    config = kind.config_class(**json.loads(json.dumps(ARCHITECTURES[name] | settings)))
    model = kind(config).eval()
    for parameter in model.parameters():
        parameter.data.normal_()
    return model


def with_lora(model):
    peft = optional("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def contents(folder):
    """Each file's bytes, or its tensors and metadata, under the name that the library gives it."""
    found = {}
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        name = _untokened(path.relative_to(folder).as_posix())
        assert name not in found
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                found[name] = file.metadata(), _described(safetensors.torch.load_file(path))
        elif path.suffix == ".bin":
            found[name] = _described(torch.load(path))
        else:
            found[name] = _untokened(path.read_text())
    return found


def _described(tensors):
    return {
        name: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, t in tensors.items()
    }


def _untokened(text):
    return re.sub(r"\.safetensors-[0-9a-f]{16}(?=-\d{5}-of-)", "", text)
