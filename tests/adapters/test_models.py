"""Whole modules, beside `load_state_dict` and transformers' own loader."""

import json
import shutil
import weakref

import pytest

import gds_store as gs
from tests import models
from tests.support import lacking, optional

torch = optional("torch")
transformers = optional("transformers")
load_model = optional("gds_store.adapters.torch").load_model
ADAPTER = "gds_store.adapters.transformers"
from_pretrained = optional(ADAPTER).from_pretrained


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
    model.scale = torch.ones(1, device="meta")
    with pytest.raises(ValueError, match="'bias', 'angles', 'scale' are meta tensors"):
        load_model(model, path, strict=False, device="cpu")
    assert model.weight.is_meta


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_hooks_run_and_parameters_keep_their_class(tmp_path, device):
    class Special(torch.nn.Parameter):
        pass

    def double(module, state, *rest):
        state["weight"] = 2 * state["weight"]

    gs.save(path := tmp_path / "m.safetensors", {"weight": torch.ones(2)})
    model, sums = torch.nn.Module(), []
    model.weight = Special(torch.zeros(2, device=device))
    model.register_load_state_dict_pre_hook(double)
    model.register_load_state_dict_post_hook(lambda m, _: sums.append(m.weight.sum().item()))
    load_model(model, path, device="cpu")
    assert (sums, type(model.weight)) == ([4], Special)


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


def small_llama(folder, **settings):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, intermediate_size=8))
    model.save_pretrained(folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return model


@pytest.mark.parametrize("kind", ["AutoModelForCausalLM", "LlamaForCausalLM"])
def test_options_reach_the_generation_config_as_in_transformers(tmp_path, kind):
    small_llama(tmp_path)
    kind, options = getattr(transformers, kind), {"use_cache": False, "revision": None}
    found = from_pretrained(kind, tmp_path, **options)
    assert_same_model(found, kind.from_pretrained(tmp_path, **options))


def test_a_folder_means_the_file_that_transformers_takes(tmp_path):
    auto, other = transformers.AutoModelForCausalLM, tmp_path / "other.safetensors"
    state = small_llama(tmp_path).state_dict()
    (tmp_path / "model.safetensors").rename(other)
    with pytest.raises(gs.NotFound, match=r"If other\.safetensors is the model"):
        from_pretrained(auto, tmp_path)
    torch.save({name: t + 1 for name, t in state.items()}, tmp_path / "pytorch_model.bin")
    assert_same_model(from_pretrained(auto, tmp_path), auto.from_pretrained(tmp_path))
    assert torch.equal(from_pretrained(auto, other).lm_head.weight, state["lm_head.weight"])
    small_llama(tmp_path, transformers_weights=other.name)
    assert torch.equal(from_pretrained(auto, tmp_path).lm_head.weight, state["lm_head.weight"])


def test_code_adapters_and_damaged_settings_are_told_of(tmp_path):
    auto = transformers.AutoModelForCausalLM
    small_llama(tmp_path, auto_map={auto.__name__: "own.Model"})
    with pytest.raises(gs.Unsupported, match="code of its own"):
        from_pretrained(auto, tmp_path, trust_remote_code=True)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(gs.Unsupported, match=r"adapter_config\.json, which would not be applied"):
        from_pretrained(auto, tmp_path)
    assert from_pretrained(auto, next(tmp_path.glob("model.safetensors*"))).config.auto_map
    (tmp_path / "adapter_config.json").unlink()
    (path := tmp_path / "generation_config.json").write_text("{")
    with pytest.raises(gs.FormatError, match=str(path)):
        from_pretrained(auto, tmp_path)


@pytest.mark.parametrize("sliced", [False, True])
def test_weights_that_are_passed_by_do_not_pile_up(tmp_path, monkeypatch, sliced):
    def make(*arguments):
        made.extend(map(weakref.ref, (arrays := real(*arguments)).values()))
        return arrays

    made, real = [], (module := optional("gds_store.formats.tensors.weights")).read_tensors
    monkeypatch.setattr(module, "read_tensors", make)
    monkeypatch.setattr(module, "_BATCH_BYTES", 16)
    gs.save(path := tmp_path / "m.safetensors", {f"w{n}": torch.ones(2) * n for n in range(60)})
    with gs.open_tensors(path, device="cpu", framework="torch") as tensors:
        state = optional(f"{ADAPTER}._weights").state_dict(weights := module.Weights(tensors, None))
        for n in range(0, 60, 2):
            assert not sliced or state[f"w{n + 1}"][:1] == n + 1
            assert state[f"w{n}"].to()[0] == n
        assert sum(ref() is not None for ref in made) <= 4
        assert len(made) == (30 if sliced else 60)
        weights.close()


def test_a_weight_that_stays_does_not_hold_the_pages_of_experts(tmp_path):
    saved = {name: torch.randn(1 << 17) for name in ("attention", "experts.0")}
    gs.save(path := tmp_path / "m.safetensors", saved)
    with gs.open_tensors(path, device="cpu", framework="torch") as tensors:
        weights = optional("gds_store.raw.pytorch").Weights(tensors, None)
        found = {name: weights.get(name, "cpu", None) for name in tensors}
        weights.close()
    torch.testing.assert_close(found, saved, rtol=0, atol=0)
    assert abs(found["attention"].data_ptr() - found["experts.0"].data_ptr()) > 8 << 20


def test_a_name_on_the_hub_is_told_its_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gs.NotFound, match=r"write 'hf://owner/model-1\.5'"):
        from_pretrained(transformers.AutoModel, "owner/model-1.5")
    (tmp_path / "runs").mkdir()
    for path in ("runs/model", "./model", str(tmp_path / "owner/model")):
        with pytest.raises(gs.NotFound) as caught:
            from_pretrained(transformers.AutoModel, path)
        assert "hf://" not in str(caught.value)


def test_what_would_be_ignored_is_refused(tmp_path):
    with pytest.raises(TypeError, match="revision does not apply"):
        from_pretrained(transformers.AutoModel, tmp_path, revision="v1")
    shutil.copy(models.cached("minilm") or lacking("minilm"), tmp_path)
    with pytest.raises(gs.NotFound, match=r"config\.json"):
        from_pretrained(transformers.AutoModel, tmp_path)
