"""Whole modules, beside `load_state_dict` and transformers' own loader."""

import shutil

import pytest

import gds_store as gs
from tests import models
from tests.support import lacking, optional

torch = optional("torch")
transformers = optional("transformers")
load_model = optional("gds_store.adapters.torch").load_model
from_pretrained = optional("gds_store.adapters.transformers").from_pretrained


class Model(torch.nn.Module):
    def __init__(self, state=None):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(5, 4), torch.nn.Linear(4, 5)
        self.head.weight = self.embed.weight
        self.norm, self.rnn = torch.nn.BatchNorm1d(4), torch.nn.LSTM(4, 4)
        self.frozen = torch.nn.Parameter(torch.randn(3, 2).T, requires_grad=False)
        self.register_buffer("table", torch.arange(3, device="cpu"), persistent=False)
        self.state = state

    def forward(self, tokens):
        return self.head(self.rnn(self.norm(self.embed(tokens)))[0])

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize("suffix", ["pt", "safetensors"])
def test_ties_buffers_and_extra_state(tmp_path, device, suffix):
    scale = torch.randn(2)
    saved = Model({"steps": 3, "scales": [scale]} if suffix == "pt" else scale)
    saved(tokens := torch.arange(5))
    state, path = saved.state_dict(), tmp_path / f"m.{suffix}"
    if suffix == "pt":
        torch.save(state, path)
    else:
        gs.save(path, {name: t for name, t in state.items() if name != "head.weight"})
    with torch.device(device):
        model = Model()
    assert load_model(model, path, device="cpu") == ([], [])
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.head.weight is model.embed.weight
    assert (model.head.weight.requires_grad, model.frozen.requires_grad) == (True, False)
    assert torch.equal(model(tokens), saved(tokens))


def test_names_that_do_not_fit_change_nothing_unless_allowed(tmp_path):
    gs.save(path := tmp_path / "m.safetensors", {"w": torch.ones(2, 2), "other": torch.ones(1)})
    model, options = torch.nn.Linear(2, 2).bfloat16(), {"rename": {"w": "weight"}}
    with pytest.raises(ValueError, match=r"lacks 'bias' of the module's.* lacks 'other'"):
        load_model(model, path, **options)
    assert model.weight.sum() != 4
    assert load_model(model, path, strict=False, **options) == (["bias"], ["other"])
    assert (model.weight.sum(), model.weight.dtype) == (4, torch.bfloat16)


def test_no_meta_tensor_is_left_without_values(tmp_path):
    gs.save(path := tmp_path / "m.safetensors", {"weight": torch.ones(2, 2)})
    model = torch.nn.Linear(2, 2, device="meta")
    model.register_buffer("angles", torch.ones(1, device="meta"), persistent=False)
    with pytest.raises(ValueError, match="'bias', 'angles' are meta tensors"):
        load_model(model, path, strict=False, device="cpu")
    assert model.weight.is_meta


def assert_same_model(found, expected):
    assert type(found) is type(expected)
    for part in ("named_parameters", "named_buffers"):
        pair = (dict(getattr(model, part)()) for model in (found, expected))
        torch.testing.assert_close(*pair, rtol=0, atol=0)
    assert found.config.to_dict() | {"_name_or_path": 0} == expected.config.to_dict() | {
        "_name_or_path": 0
    }
    assert getattr(found, "generation_config", 0) == getattr(expected, "generation_config", 0)
    assert not found.training


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("distilgpt2", "AutoModelForCausalLM", {"dtype": torch.bfloat16}),
        ("gpt2", "GPT2LMHeadModel", {"n_layer": 2}),  # Its file lacks the prefix.
        ("minilm", "AutoModel", {"attn_implementation": "eager"}),
        ("t5", "AutoModelForSeq2SeqLM", {"dtype": "float16"}),  # Some layers stay float32.
    ],
)
def test_real_models_equal_transformers_own(name, kind, options):
    folder, kind = (models.cached(name) or lacking(name)).parent, getattr(transformers, kind)
    assert_same_model(
        from_pretrained(kind, folder, **options), kind.from_pretrained(folder, **options)
    )


SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Mixtral", {"num_key_value_heads": 2, "intermediate_size": 8}),  # Experts are fused.
        ("Llama", {"tie_word_embeddings": True, "intermediate_size": 8}),
        ("GPTNeoX", {"intermediate_size": 8}),
    ],
)
def test_shards_from_a_bucket(tmp_path, s3, kind, settings):
    config = getattr(transformers, f"{kind}Config")(**SMALL, **settings)
    auto = transformers.AutoModelForCausalLM
    (model := auto.from_config(config)).generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path, max_shard_size=4000)
    for path in tmp_path.iterdir():
        s3.put(f"model/{path.name}", path.read_bytes())
    found = from_pretrained(auto, (gs.Store(s3.url, options=s3.options), "model"))
    assert_same_model(found, auto.from_pretrained(tmp_path))


def test_a_bin_with_old_names_and_a_head_that_differs_from_its_tie(tmp_path):
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SMALL, intermediate_size=8))
    model.config.save_pretrained(tmp_path)
    state = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t + 1
        for name, t in model.state_dict().items()
    }
    state["cls.predictions.decoder.weight"] += 1
    torch.save(state, tmp_path / "pytorch_model.bin")
    auto = transformers.AutoModelForMaskedLM
    found, info = from_pretrained(auto, tmp_path, device="cpu", output_loading_info=True)
    assert_same_model(found, auto.from_pretrained(tmp_path))
    assert not info["missing_keys"]


def test_what_would_be_ignored_is_refused(tmp_path):
    with pytest.raises(TypeError, match="revision does not apply"):
        from_pretrained(transformers.AutoModel, tmp_path, revision="v1")
    shutil.copy(models.cached("minilm") or lacking("minilm"), tmp_path)
    with pytest.raises(gs.NotFound, match=r"config\.json"):
        from_pretrained(transformers.AutoModel, tmp_path)
