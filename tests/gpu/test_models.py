"""Weights into modules, and checkpoints, against what the owning library loads."""

import pytest

import gds_store as gs
from tests.gpu.tensors import assert_same, hold_up, needs_a_card, random
from tests.support import optional

pytestmark = pytest.mark.gpu


@pytest.fixture
def weights():
    return {"weight": random(1500, 1000), "bias": random(1500)}


@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("built_on", ["meta", "the device"])
def test_load_model(tmp_path, torch, device, weights, suffix, dtype, built_on):
    from gds_store.adapters.torch import load_model

    save = torch.save if suffix == "pt" else optional("safetensors.torch").save_file
    save(weights, path := tmp_path / f"model.{suffix}")
    model = torch.nn.Linear(1000, 1500, device="meta", dtype=getattr(torch, dtype))
    if built_on == "meta":
        load_model(model, path, device=device)
    else:
        load_model(model.to_empty(device=device), path)
    expected = {name: value.to(getattr(torch, dtype)) for name, value in weights.items()}
    assert_same(model.state_dict(), expected, device)


def test_many_small_tensors_are_filled_after_the_work_on_their_stream(tmp_path, torch, device):
    values = {f"experts.{n}": random(4, n + 1, dtype="bfloat16", seed=n) for n in range(200)}
    optional("safetensors.torch").save_file(values, path := tmp_path / "model.safetensors")
    into = {name: torch.empty_like(value, device=device) for name, value in values.items()}
    old = {name: torch.zeros_like(value).to(device) for name, value in values.items()}
    hold_up(device)
    for name, tensor in into.items():
        tensor.copy_(old[name], non_blocking=True)
    gs.load(path, into=into)
    assert_same(into, values, device)


def test_load_takes_slices_of_a_sharded_model(tmp_path, device):
    values = {f"layers.{n}": random(300, 1000, dtype="bfloat16", seed=n) for n in range(6)}
    path = tmp_path / "model.safetensors"
    gs.save(path, {name: value.to(device) for name, value in values.items()}, shard_bytes=1_500_000)
    assert_same(gs.load(path, device=device, framework="torch"), values, device)
    parts = {"layers.0": (slice(None), slice(250, 500)), "layers.5": slice(100, 200)}
    found = gs.load(path, device=device, framework="torch", select=parts)
    assert_same(found, {name: values[name][part] for name, part in parts.items()}, device)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_from_pretrained(tmp_path, torch, device, dtype):
    if dtype != "float32":
        needs_a_card(device, "kernels of PyTorch's, to cast with")
    transformers = optional("transformers")
    from gds_store.adapters.transformers import from_pretrained

    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256}
    config = transformers.LlamaConfig(
        num_hidden_layers=2, num_attention_heads=4, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path, max_shard_size="150KB")
    model_class = transformers.AutoModelForCausalLM
    # On a GPU, transformers would otherwise fetch kernels from the Hub.
    ours = from_pretrained(model_class, tmp_path, dtype=dtype, device=device, use_kernels=False)
    theirs = model_class.from_pretrained(tmp_path, dtype=dtype)
    assert_same(ours.state_dict(), theirs.state_dict(), device)
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert {buffer.device.type for buffer in ours.buffers()} == {device}


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MixtralForCausalLM"])
def test_save_pretrained(tmp_path, torch, device, name):
    saved_models = optional("tests.adapters.saved_models")
    from gds_store.adapters.transformers import save_pretrained

    model = saved_models.build(name, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "theirs", max_shard_size=9000)
    save_pretrained(model.to(device), tmp_path / "ours", max_shard_size=9000)
    assert saved_models.contents(tmp_path / "ours") == saved_models.contents(tmp_path / "theirs")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("writer", "reader"),
    [("ours", "ours"), ("ours", "stock"), ("stock", "ours"), ("ours, in the background", "ours")],
)
def test_a_checkpoint(tmp_path, torch, device, weights, writer, reader):
    from gds_store.adapters.torch import CheckpointReader, CheckpointWriter

    dcp = optional("torch.distributed.checkpoint")
    state = {name: value.to(device) for name, value in weights.items()}
    storage = (dcp.FileSystemWriter if writer == "stock" else CheckpointWriter)(tmp_path)
    if "background" in writer:
        dcp.async_save(state, storage_writer=storage).result()
    else:
        dcp.save(weights if writer == "stock" else state, storage_writer=storage)
    loaded = {name: torch.zeros_like(value).to(device) for name, value in weights.items()}
    storage = (dcp.FileSystemReader if reader == "stock" else CheckpointReader)(tmp_path)
    dcp.load(loaded, storage_reader=storage)
    assert_same(loaded, weights, device)
