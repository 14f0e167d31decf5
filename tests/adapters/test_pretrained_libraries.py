"""Loads that need PEFT, diffusers, sentence-transformers or accelerate."""

import pytest

from tests.pretrained import SMALL, assert_same_model, cache, llama, pushed, tokenizer
from tests.support import optional

torch, transformers = optional("torch"), optional("transformers")
adapter = optional("gds_store.adapters.transformers")
from_pretrained, local_folder = adapter.from_pretrained, adapter.local_folder
AUTO, TOKENS = transformers.AutoModelForCausalLM, torch.tensor([[1, 2, 3]])

__all__ = ["cache"]


def test_layers_that_are_offloaded_to_the_disk(tmp_path):
    optional("accelerate")
    (model := llama()).save_pretrained(folder := tmp_path / "m")
    places = {"model": "cpu", "lm_head": "disk"}
    for url, more in ((folder, {}), (pushed(folder), {"offload_folder": tmp_path / "offloaded"})):
        found = from_pretrained(AUTO, url, device_map=dict(places), **more)
        assert torch.equal(found(TOKENS).logits, model(TOKENS).logits)
    with pytest.raises(ValueError, match="offload_folder"):
        from_pretrained(AUTO, pushed(folder), device_map=places)


@pytest.mark.parametrize(("by_url", "is_safe"), [(True, True), (False, False)])
def test_an_adapter_finds_the_base_model_that_it_was_trained_on(tmp_path, by_url, is_safe):
    peft = optional("peft")
    llama().save_pretrained(tmp_path / "base")
    base = f"file://{tmp_path}/base/model.safetensors" if by_url else pushed(tmp_path / "base")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    trained = peft.get_peft_model(from_pretrained(AUTO, base), lora).eval()
    saving = {"safe_serialization": is_safe, "save_embedding_layers": False}
    trained.save_pretrained(tmp_path / "lora", **saving)
    url = tmp_path / "lora" if by_url else pushed(tmp_path / "lora", base[0], "lora")
    expected = trained(TOKENS).logits
    assert not torch.equal(from_pretrained(AUTO, base)(TOKENS).logits, expected)
    for found in (
        *([from_pretrained(AUTO, url)] if is_safe else []),  # transformers finds no local .bin
        from_pretrained(peft.AutoPeftModelForCausalLM, url),
        from_pretrained(peft.PeftModel, url, from_pretrained(AUTO, base)),
        from_pretrained(peft.PeftModel, url, model=from_pretrained(AUTO, base)),
    ):
        assert torch.equal(found(TOKENS).logits, expected)
        assert found.peft_config["default"].base_model_name_or_path == (base if by_url else "model")


def test_an_adapter_beside_its_base_model_is_applied(tmp_path):
    peft = optional("peft")
    llama().save_pretrained(tmp_path)
    plain = (model := AUTO.from_pretrained(tmp_path))(TOKENS).logits
    peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).save_pretrained(tmp_path)
    for url in (tmp_path, pushed(tmp_path)):
        assert_same_model(found := from_pretrained(AUTO, url), AUTO.from_pretrained(tmp_path))
        assert not torch.equal(found(TOKENS).logits, plain)


@pytest.mark.parametrize(
    "layout", [{}, {"safe_serialization": False}, {"variant": "fp16", "max_shard_size": "20KB"}]
)
def test_a_pipeline_of_diffusers_and_one_of_its_models(tmp_path, layout):
    diffusers = optional("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(block_out_channels=[8], norm_num_groups=2, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(7)).save_pretrained(tmp_path, **layout)
    options = {"variant": layout.get("variant"), "torch_dtype": torch.bfloat16}
    expected = diffusers.DiffusionPipeline.from_pretrained(tmp_path, **options)
    found = from_pretrained(diffusers.DiffusionPipeline, url := pushed(tmp_path), **options)
    assert_same_model(found.unet, expected.unet)
    assert found.unet.dtype == torch.bfloat16
    assert (len(found.scheduler), found.name_or_path) == (7, "model")
    assert_same_model(from_pretrained(type(unet), url, subfolder="unet", **options), expected.unet)


@pytest.mark.parametrize("is_safe", [True, False])
def test_a_local_folder_serves_sentence_transformers(tmp_path, is_safe):
    library = optional("sentence_transformers")
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    transformers.BertModel(transformers.BertConfig(**SMALL)).save_pretrained(tmp_path / "bert")
    tokenizer("hello").save_pretrained(tmp_path / "bert")
    parts = [Transformer(str(tmp_path / "bert")), Pooling(16, "cls"), Dense(16, 4)]
    saved = library.SentenceTransformer(modules=parts, device="cpu")
    saved.save(str(tmp_path / "m"), create_model_card=False, safe_serialization=is_safe)
    found = library.SentenceTransformer(str(local_folder(pushed(tmp_path / "m"))), device="cpu")
    assert (found.encode("hello you") == saved.encode("hello you")).all()
