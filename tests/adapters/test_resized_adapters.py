"""PEFT saves embeddings that were resized, and no others, wherever the base model came from."""

import copy

import pytest

from tests.pretrained import cache, llama, pushed
from tests.support import optional

torch, transformers, peft = optional("torch"), optional("transformers"), optional("peft")
adapter = optional("gds_store.adapters.transformers")
rebind = optional("gds_store.adapters.transformers._rebind").rebind
AUTO = transformers.AutoModelForCausalLM

__all__ = ["cache"]


def adapted(base, more_tokens, is_wrapped):
    torch.manual_seed(0)
    base.resize_token_embeddings(base.config.vocab_size + more_tokens, mean_resizing=False)
    if is_wrapped:
        return peft.get_peft_model(base, peft.LoraConfig())
    base.add_adapter(peft.LoraConfig())
    return base


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("more_tokens", [0, 3])
@pytest.mark.parametrize("is_wrapped", [True, False])
def test_an_adapter_holds_what_it_would_on_a_local_base(tmp_path, more_tokens, is_wrapped):
    llama().save_pretrained(base := tmp_path / "base")
    adapted(AUTO.from_pretrained(base), more_tokens, is_wrapped).save_pretrained(tmp_path / "own")
    expected = (tmp_path / "own/adapter_model.safetensors").read_bytes()
    assert (b"embed_tokens" in expected) == bool(more_tokens)

    for loaded in (
        adapter.from_pretrained(AUTO, pushed(base)),
        AUTO.from_pretrained(adapter.local_folder(pushed(base))),
    ):
        adapted(copy.deepcopy(loaded), more_tokens, is_wrapped).save_pretrained(tmp_path / "ours")
        assert (tmp_path / "ours/adapter_model.safetensors").read_bytes() == expected
        assert peft.PeftConfig.from_pretrained(tmp_path / "ours").base_model_name_or_path == "model"


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_that_is_loaded_and_saved_again_keeps_its_embeddings(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    base = pushed(tmp_path / "base")
    adapted(adapter.from_pretrained(AUTO, base), 3, True).save_pretrained(tmp_path / "first")
    model = adapter.from_pretrained(AUTO, base)
    model.resize_token_embeddings(model.config.vocab_size + 3, mean_resizing=False)
    url = pushed(tmp_path / "first", base[0], "lora")
    resumed = adapter.from_pretrained(peft.PeftModel, url, model)
    resumed.save_pretrained(tmp_path / "second")
    first, second = (tmp_path / name / "adapter_model.safetensors" for name in ("first", "second"))
    assert second.read_bytes() == first.read_bytes()


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("is_wrapped", [True, False])
def test_they_are_kept_though_peft_is_imported_after_the_load(tmp_path, is_wrapped):
    llama().save_pretrained(tmp_path / "base")
    model = adapter.from_pretrained(AUTO, pushed(tmp_path / "base"))
    guided = peft.get_peft_model_state_dict
    rebind(guided.__name__, guided, guided.__wrapped__)  # as a fresh import has it
    (tuned := adapted(model, 3, is_wrapped)).save_pretrained(tmp_path / "own")
    adapter.save_pretrained(tuned, tmp_path / "ours")
    for name in ("own", "ours"):
        assert b"embed_tokens" in (tmp_path / name / "adapter_model.safetensors").read_bytes()
    assert any("embed_tokens" in name for name in peft.utils.get_peft_model_state_dict(tuned))
