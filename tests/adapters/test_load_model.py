"""`load_model` from training's checkpoints and from published folders, whole and sharded."""

import copy
import datetime

import pytest

import gds_store as gs
from tests import ranks
from tests.support import optional

torch = optional("torch")
dist = optional("torch.distributed")
dcp = optional("torch.distributed.checkpoint")
fsdp = optional("torch.distributed.fsdp")
dtensor = optional("torch.distributed.tensor")
transformers = optional("transformers")
optional("transformers.models.mixtral.modeling_mixtral")  # once, and not by each rank
ours = optional("gds_store.adapters.torch")

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)
        self.last = torch.nn.Linear(3, 3)
        self.last.weight = self.first.weight
        self.notes = {"steps": int(torch.randint(999, (), device="cpu")), "scales": [torch.rand(2)]}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def save_distributed(state, path):
    dcp.save(state | {"day": datetime.date(2020, 1, 2)}, storage_writer=ours.CheckpointWriter(path))


@pytest.mark.parametrize("save", [torch.save, save_distributed])
def test_the_model_is_found_among_the_state_of_training(tmp_path, save):
    trained, ema, path = Net(), Net(), tmp_path / "run"
    optimizer = torch.optim.AdamW(trained.parameters())
    trained.first(torch.ones(3)).sum().backward()
    optimizer.step()
    state = {"model": trained.state_dict(), "optimizer": optimizer.state_dict()}
    save({"app": state, "step": 1}, path)
    with torch.device("meta"):
        model = Net()
    assert ours.load_model(model, path, device="cpu") == ([], [])
    assert_same(model.state_dict(), trained.state_dict())

    save(state | {"ema": ema.state_dict()}, path)
    with pytest.raises(ValueError, match=r"under each of 'model.', 'ema.'; choose by prefix"):
        ours.load_model(model, path)
    assert ours.load_model(model, path, prefix="ema.") == ([], [])
    assert_same(model.state_dict(), ema.state_dict())
    ours.load_model(model, path, rename=lambda name: name.removeprefix("model."), strict=False)
    assert_same(model.state_dict(), trained.state_dict())
    with pytest.raises(ValueError, match=r"no name begins with 'net\.'"):
        ours.load_model(model, path, prefix="net.")


def test_a_flat_files_prefix_is_told_and_not_guessed(tmp_path):
    gs.save(path := tmp_path / "m.safetensors", {"module.weight": torch.ones(2, 2)})
    model = torch.nn.Linear(2, 2, bias=False)
    with pytest.raises(ValueError, match=r"try prefix='module\.'"):
        ours.load_model(model, path)
    assert ours.load_model(model, path, prefix="module.") == ([], [])


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tied_weights_that_differ_in_the_file_change_nothing(tmp_path, device):
    torch.save(Net().state_dict() | {"last.weight": torch.ones(3, 3)}, tmp_path / "m.pt")
    with torch.device(device):
        model = Net()
    before, parameters = copy.deepcopy(model.state_dict()), [*map(id, model.parameters())]
    with pytest.raises(ValueError, match=r"'first.weight', 'last.weight' share their memory"):
        ours.load_model(model, tmp_path / "m.pt", device="cpu")
    assert_same(model.state_dict(), before)
    assert [*map(id, model.parameters())] == parameters


def test_a_meta_batch_norm_counts_from_zero_where_the_file_has_no_count(tmp_path):
    state = torch.nn.BatchNorm1d(2).state_dict()
    gs.save(tmp_path / "m.safetensors", {n: t for n, t in state.items() if "num" not in n})
    model = torch.nn.BatchNorm1d(2, device="meta")
    assert ours.load_model(model, tmp_path, device="cpu") == ([], [])
    assert_same(model.state_dict(), state)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module(tmp_path):
    saved, model = torch.nn.Linear(2, 2), torch.jit.script(torch.nn.Linear(2, 2))
    gs.save(tmp_path / "m.safetensors", saved.state_dict())
    assert ours.load_model(model, tmp_path) == ([], [])
    assert_same(model.state_dict(), saved.state_dict())


def test_a_hook_that_only_renames_costs_no_copy_and_no_read(tmp_path):
    def rename(module, state, *rest):
        del state["unused"]
        for name in list(state):
            state[name.replace("w", ".weight")] = state.pop(name)

    saved = {name: torch.rand(256, 256) for name in ("0w", "1w", "unused")}
    gs.save(tmp_path / "m.safetensors", saved)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(2)))
    model.register_load_state_dict_pre_hook(rename)
    transfers = []
    ours.load_model(model, (gs.Store(tmp_path, on_transfer=transfers.append), ""))
    assert [t.nbytes for t in transfers if t.nbytes > 4096] == [2 * 256 * 256 * 4]
    assert_same([*model.parameters()], [saved["0w"], saved["1w"]])


SIZES = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
EXPERTS = {
    "mixtral": {"num_local_experts": 11},
    "qwen2_moe": {"num_experts": 5, "moe_intermediate_size": 8, "tie_word_embeddings": True},
}


def built(kind):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **EXPERTS[kind])
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("kind", EXPERTS)
def test_experts_are_fused_as_transformers_fuses_them(tmp_path, kind):
    built(kind).save_pretrained(tmp_path, max_shard_size="200KB")
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    model = built(kind)
    assert ours.load_model(model, tmp_path) == ([], [])
    assert_same(model.state_dict(), expected.state_dict())
    base = built(kind).model.half()
    assert ours.load_model(base, tmp_path, strict=False)[0] == []
    assert_same([*base.parameters()], [*expected.model.half().parameters()])

    tensors = gs.load(tmp_path, device="cpu", select=lambda name: "experts.3." not in name)
    gs.save(lacking := tmp_path / "lacking.safetensors", tensors)
    before = copy.deepcopy((model := built(kind)).state_dict())
    with pytest.raises(ValueError, match=r"size mismatch for .*experts\.gate_up_proj"):
        ours.load_model(model, lacking)
    assert_same(model.state_dict(), before)


def test_any_other_conversion_is_run_by_transformers(tmp_path, monkeypatch):
    loading = optional("transformers.core_model_loading")
    names = [f"self_attn.{letter}_proj.weight" for letter in "qkv"]
    rule = loading.WeightConverter("self_attn.qkv.weight", names, operations=[loading.Chunk(0)])
    mapping = optional("transformers.conversion_mapping")
    monkeypatch.setattr(mapping, "get_model_conversion_mapping", lambda *_: [rule])
    expected = built("mixtral").state_dict()
    tensors = dict(expected)
    fused = torch.cat([tensors.pop(f"model.layers.0.{name}") for name in names])
    gs.save(tmp_path / "m.safetensors", tensors | {"model.layers.0.self_attn.qkv.weight": fused})
    model = built("mixtral")
    assert ours.load_model(model, tmp_path) == ([], [])
    assert_same(model.state_dict(), expected)


def load_sharded_and_save(folder):
    """For each way of sharding, the logits and the bytes read; then a checkpoint in each form."""
    mesh, results = dtensor.init_device_mesh("cpu", (2,)), []
    for axis, group in (0, None), (1, None), (1, dist.group.WORLD):
        rotary = (model := built("mixtral")).model.rotary_emb
        model.model.rotary_emb = None
        model.to("meta").model.rotary_emb = rotary
        for module in (*model.model.layers, model):
            shard = lambda p, axis=axis: dtensor.Shard(axis if p.ndim == 3 else 0)  # noqa: E731
            fsdp.fully_shard(module, mesh=mesh, shard_placement_fn=shard)
        transfers = []
        store = gs.Store(folder, on_transfer=transfers.append)
        assert ours.load_model(model, (store, "published"), group=group) == ([], [])
        share = sum(t.nbytes for t in transfers) / sum(
            p.to_local().nbytes for p in model.parameters()
        )
        with torch.no_grad():
            results.append((model(torch.arange(5)[None]).logits, share))
    state = {"model": model.state_dict()}
    dcp.save(state | {"step": 1}, storage_writer=ours.CheckpointWriter(f"{folder}/run"))
    option = "save_sharded" if torch.__version__ < "2.9" else "save_distributed"
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(f"{folder}/hf", **{option: True}))
    return results


def test_from_a_published_folder_through_fsdp_to_serving(tmp_path):
    (published := built("mixtral").eval()).save_pretrained(tmp_path / "published")
    for results in ranks.run(2, load_sharded_and_save, tmp_path):
        for logits, share in results:
            torch.testing.assert_close(logits, published(torch.arange(5)[None]).logits)
            assert share < 1.15
    for name in "run", "hf":
        served = built("mixtral")
        assert ours.load_model(served, tmp_path / name) == ([], [])
        assert_same(served.state_dict(), published.state_dict())
