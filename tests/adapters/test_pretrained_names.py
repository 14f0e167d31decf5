"""A model goes by its URL, in errors and as an adapter's base, and never by a name on the Hub."""

import pytest

import gds_store as gs
from tests.pretrained import cache, llama
from tests.support import optional

torch, transformers = optional("torch"), optional("transformers")
adapter = optional("gds_store.adapters.transformers")
from_pretrained, save_pretrained = adapter.from_pretrained, adapter.save_pretrained
AUTO, TOKENS = transformers.AutoModelForCausalLM, torch.tensor([[1, 2, 3]])

__all__ = ["cache"]


@pytest.fixture
def bucket(s3):
    with gs.Store(s3.url, options=s3.options, device="cpu") as store:
        yield store


def trained_on(store):
    peft = optional("peft")
    save_pretrained(llama(), (store, "team/base"))
    base = from_pretrained(AUTO, (store, "team/base"))
    tuned = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).eval()
    save_pretrained(tuned, (store, "lora"))
    return tuned


def test_an_adapter_finds_its_base_with_the_keys_of_its_own_store(s3, bucket):
    tuned = trained_on(bucket)
    assert tuned.peft_config["default"].base_model_name_or_path == f"{s3.url}/team/base"
    assert torch.equal(from_pretrained(AUTO, (bucket, "lora"))(TOKENS).logits, tuned(TOKENS).logits)


def test_an_adapter_that_was_trained_through_a_store_loads_without_it(tmp_path):
    tuned = trained_on(gs.Store(tmp_path))
    assert tuned.peft_config["default"].base_model_name_or_path == f"{tmp_path}/team/base"
    found = from_pretrained(AUTO, tmp_path / "lora")
    assert torch.equal(found(TOKENS).logits, tuned(TOKENS).logits)


def test_a_base_model_that_is_gone_is_the_error(s3, bucket):
    trained_on(bucket)
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        bucket.delete(f"team/base/{name}")
    with pytest.raises(gs.NotFound, match=f"base model of the adapter '{s3.url}/lora'") as caught:
        from_pretrained(AUTO, (bucket, "lora"))
    assert caught.value.path == f"{s3.url}/team/base"


def test_what_is_missing_is_named_by_its_url(s3, bucket):
    s3.put("bare/config.json", llama().config.to_json_string().encode())
    for subfolder, name in (("", "typo"), ("inner", "typo/inner")):
        with pytest.raises(gs.NotFound) as caught:
            from_pretrained(AUTO, (bucket, "typo"), subfolder=subfolder)
        assert caught.value.path == f"{s3.url}/{name}"
    with pytest.raises(OSError, match=r"model\.safetensors") as caught:
        from_pretrained(AUTO, (bucket, "bare"))
    assert f"{s3.url}/bare" in str(caught.value)


def test_arguments_of_the_wrong_kind(tmp_path):
    with pytest.raises(TypeError, match="and then the URL"):
        from_pretrained(tmp_path, AUTO)
    with pytest.raises(TypeError, match=r"\(store, path\) pair, not Store"):
        from_pretrained(AUTO, gs.Store(tmp_path))
