"""Tiny models, a bucket that answers at once, and the comparison of two loaded models."""

import json

import pytest

import gds_store as gs
from tests.support import optional

torch, transformers = optional("torch"), optional("transformers")

SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Where the local folders of models go."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(home := tmp_path_factory.mktemp("cache")))
    return home / "gds_store/models"


def llama(**settings):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL | settings)).eval()


def tokenizer(*words):
    import tokenizers

    vocabulary = {word: number for number, word in enumerate(["?", *words])}
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made, pad_token="?")


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def pushed(folder, store=None, path="model"):
    """A copy of the folder in a store that has no local files, as a pair."""
    store = store or gs.Store("memory://", device="cpu")
    for file in folder.rglob("*"):
        if file.is_file():
            store.write(f"{path}/{file.relative_to(folder)}", file.read_bytes())
    return store, path


def _tensors(model):
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    return dict(named), [name for name, _ in model.named_parameters()]


def _sharers(tensors):
    places = {name: tensor.data_ptr() for name, tensor in tensors.items() if tensor.numel()}
    return {(a, b) for a in places for b in places if places[a] == places[b]}


def _settings(config):
    settings = config.to_dict() if hasattr(config, "to_dict") else dict(config)
    return {
        name: _settings(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if name not in ("_name_or_path", "_use_default_values")
    }


def assert_same_model(found, expected):
    """Values, dtypes, ties, and settings."""
    assert type(found).__name__ == type(expected).__name__
    (ours, our_untied), (theirs, their_untied) = _tensors(found), _tensors(expected)
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        same = (ours[name].dtype, ours[name].requires_grad) == (tensor.dtype, tensor.requires_grad)
        assert same, name
        assert torch.equal(ours[name], tensor), name
    assert our_untied == their_untied
    assert _sharers(ours) <= _sharers(theirs)
    assert _settings(found.config) == _settings(expected.config)
    assert getattr(found, "generation_config", 0) == getattr(expected, "generation_config", 0)
    assert found.training == expected.training
