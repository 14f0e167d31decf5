"""`load_model` from training's checkpoints and from published folders, whole and sharded."""

import copy
import datetime
import json
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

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


class Tied(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.first = self.last = torch.nn.Parameter(torch.rand(3, 3, **options))
        self.register_buffer("rows", self.first.detach()[1:])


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


@pytest.mark.parametrize("wrapper", ["module.", "_orig_mod.", None])
def test_an_average_is_not_taken_for_the_model_because_more_of_its_names_fit(tmp_path, wrapper):
    model, ema = (torch.nn.Linear(2, 2).state_dict() for _ in range(2))
    model = {wrapper + n: t for n, t in model.items()} if wrapper else {"bias": model["bias"]}
    torch.save({"model": model, "ema": ema}, path := tmp_path / "run.pt")
    with pytest.raises(ValueError, match=f"each of 'ema.', 'model.{wrapper or ''}'; choose"):
        ours.load_model(torch.nn.Linear(2, 2), path)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("order", [1, -1])
def test_of_tied_weights_that_differ_in_the_file_the_modules_last_stays(tmp_path, device, order):
    saved = {name: tensor.clone() for name, tensor in Tied().state_dict().items()}
    with torch.device(device):
        model, expected = Tied(), Tied(device="cpu")
    torch.save(saved, tmp_path / "same.pt")
    with warnings.catch_warnings(action="error"):
        ours.load_model(model, tmp_path / "same.pt", device="cpu")
    saved = {name: torch.rand_like(saved[name]) for name in [*saved][::order]}
    torch.save(saved, tmp_path / "m.pt")
    with pytest.warns(UserWarning, match=r"^'first', 'last' differ in the file"):
        ours.load_model(model, tmp_path / "m.pt")
    expected.load_state_dict(saved)
    assert_same(model.state_dict(), expected.state_dict())


def unseen(function, *arguments):
    """No mode of PyTorch's sees the call, just as if a compiled extension made it."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


class Packing(torch.nn.Linear):
    """It notes the weight that it is given, or that it has by then."""

    def pack(self, weight=None):
        self.packed = unseen((self.weight if weight is None else weight).tolist)

    def before(self, state, prefix, *rest):
        self.pack(state[prefix + "weight"])

    def forward(self, _):
        self.pack()


class Overriding(Packing):
    def _load_from_state_dict(self, state, prefix, *rest):
        self.before(state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)


class Delegating(Packing):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        super().pack()


class Stateful(Packing):
    def get_extra_state(self):
        return 1

    def set_extra_state(self, state):
        self.pack()


WAYS = {
    "pre": (Packing, lambda _, m: m.register_load_state_dict_pre_hook(Packing.before)),
    "bound": (Packing, lambda _, m: m._register_load_state_dict_pre_hook(m.before)),
    "decorated": (
        Packing,
        lambda _, m: m.register_load_state_dict_pre_hook(torch.no_grad()(Packing.before)),
    ),
    "post": (Packing, lambda _, m: m.register_load_state_dict_post_hook(lambda m, _: m.pack())),
    "child": (Packing, lambda r, _: r.register_load_state_dict_post_hook(lambda r, _: r[0](0))),
    "sibling": (Packing, lambda r, m: r[1].register_load_state_dict_post_hook(lambda _, n: m(n))),
    "override": (Overriding, lambda *_: None),
    "super": (Delegating, lambda *_: None),
    "extra state": (Stateful, lambda *_: None),
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("way", WAYS)
def test_a_hook_finds_real_values_however_it_looks(tmp_path, way, device):
    kind, register = WAYS[way]
    saved = torch.nn.Sequential(kind(3, 3), torch.nn.Linear(3, 3)).state_dict()
    torch.save(saved, tmp_path / "m.pt")
    model = torch.nn.Sequential(kind(3, 3, device=device), torch.nn.Linear(3, 3))
    register(model, model[0])
    attributes = {*vars(model[0])}
    assert ours.load_model(model, tmp_path / "m.pt", device="cpu") == ([], [])
    assert model[0].packed == saved["0.weight"].tolist()
    assert_same(model.state_dict(), saved)
    assert {*vars(model[0])} == attributes | {"packed"}


def test_a_refusal_undoes_what_a_hook_has_written_unseen(tmp_path):
    gs.save(tmp_path / "m.safetensors", {"weight": torch.ones(2, 2)})
    before = copy.deepcopy((model := torch.nn.Linear(2, 2)).state_dict())
    model.register_load_state_dict_pre_hook(lambda m, *_: unseen(m.bias.data.zero_))
    with pytest.raises(ValueError, match="the file lacks 'bias'"):
        ours.load_model(model, tmp_path)
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("left", [None, b"version 1 of a pointer to a large file\n"])
def test_a_part_of_a_model_needs_only_its_own_shards(tmp_path, left):
    saved = {name: torch.rand(2, 2) for name in ("weight", "other")}
    gs.save(tmp_path / "model.safetensors", saved, shard_bytes=16)
    _, second = sorted(tmp_path.glob("*.safetensors"))
    second.write_bytes(left) if left else second.unlink()
    model, error = torch.nn.Linear(2, 2, bias=False), gs.FormatError if left else gs.NotFound
    assert ours.load_model(model, tmp_path, strict=False) == ([], ["other"])
    assert_same(model.weight.data, saved["weight"])
    for options in {}, {"strict": False, "rename": {"other": "weight", "weight": "other"}}:
        with pytest.raises(error, match=second.name):
            ours.load_model(model, tmp_path, **options)
    model.register_load_state_dict_pre_hook(lambda *_: None)
    with pytest.raises(error, match=second.name):
        ours.load_model(model, tmp_path, strict=False)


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
            state[re.sub("w", ".weight", name)] = state.pop(name)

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


def test_a_missing_shard_of_experts_is_named_unless_the_model_has_no_use_for_it(tmp_path):
    (saved := built("mixtral")).save_pretrained(tmp_path / "whole")
    tensors, places = gs.load(tmp_path / "whole", device="cpu"), {}
    for number, (name, tensor) in enumerate(tensors.items()):
        places[name] = f"{number}.safetensors"
        gs.save(tmp_path / places[name], {name: tensor})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (tmp_path / places["lm_head.weight"]).unlink()
    base = built("mixtral").model
    assert ours.load_model(base, tmp_path, strict=False) == ([], ["lm_head.weight"])
    assert_same(base.state_dict(), saved.model.state_dict())
    (tmp_path / (lost := places[next(name for name in places if "experts.3." in name)])).unlink()
    with pytest.raises(gs.NotFound, match=lost):
        ours.load_model(base, tmp_path, strict=False)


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
