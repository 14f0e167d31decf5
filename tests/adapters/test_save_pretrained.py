"""`save_pretrained` of adapters, pipelines, tokenizers and shards, beside the libraries' own."""

import json
import os
import stat
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

import gds_store as gs
from gds_store.store.order import bare
from tests import ranks
from tests.support import optional

torch = optional("torch")
transformers = optional("transformers")
peft = optional("peft")
safetensors = optional("safetensors")
save_file = optional("safetensors.torch").save_file
fully_shard = optional("torch.distributed.fsdp").fully_shard
DTensor = optional("torch.distributed.tensor").DTensor
saved_models = optional("tests.adapters.saved_models")
save_pretrained = optional("gds_store.adapters.transformers").save_pretrained
from_pretrained = optional("gds_store.adapters.transformers").from_pretrained
build, contents = saved_models.build, saved_models.contents


def assert_saves_as_its_library(saved, folder, **options):
    saved.save_pretrained(folder / "theirs", **options)
    save_pretrained(saved, folder / "ours", **options)
    assert contents(folder / "ours") == contents(folder / "theirs")


def tokenizer():
    return transformers.BertTokenizer(vocab={"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "word": 3})


@pytest.mark.parametrize("options", [{}, {"safe_serialization": False}])
def test_adapters_of_peft(tmp_path, options):
    model = saved_models.with_lora(build())
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["k_proj"]))
    for side in ("ours", "theirs"):
        (tmp_path / side).mkdir()
        (tmp_path / side / "README.md").write_text("# Words of my own\n")
    assert_saves_as_its_library(model, tmp_path, **options)
    assert "Words of my own" in (tmp_path / "ours/README.md").read_text()


def test_an_adapter_within_transformers_leaves_its_base_model(tmp_path):
    assert_saves_as_its_library(model := build(), tmp_path)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    assert_saves_as_its_library(model, tmp_path)
    assert {"model.safetensors", "adapter_model.safetensors"} < contents(tmp_path / "ours").keys()


def test_a_pipeline_of_diffusers_replaces_one_in_any_form(tmp_path):
    diffusers = optional("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sharded, pickled = {"max_shard_size": 9000}, {"safe_serialization": False}
    for number, options in enumerate([{}, sharded, pickled, sharded | pickled, sharded, {}]):
        unet = diffusers.UNet2DModel(block_out_channels=[4], norm_num_groups=2, **blocks)
        pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
        pipeline.save_pretrained(tmp_path / str(number), **options)
        save_pretrained(pipeline, tmp_path / "ours", **options)
        assert contents(tmp_path / "ours") == contents(tmp_path / str(number))
        if options == sharded:
            loaded = diffusers.DDPMPipeline.from_pretrained(tmp_path / "ours")
            torch.testing.assert_close(loaded.unet.state_dict(), unet.state_dict(), rtol=0, atol=0)


def test_a_model_that_is_partly_on_disk(tmp_path):
    optional("accelerate")
    build().save_pretrained(tmp_path / "source")
    places = {"model": "disk", "lm_head": "cpu"}
    model = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path / "source", device_map=places, offload_folder=tmp_path / "offloaded"
    )
    assert_saves_as_its_library(model, tmp_path, max_shard_size=9000)


def test_a_bucket_keeps_the_tokenizer_and_gets_each_newer_model(tmp_path, s3):
    store = gs.Store(s3.url, options=s3.options)
    save_pretrained(tokenizer(), (store, "model"))
    sharded = {"max_shard_size": 9000}
    saves = [(1, {}), (1, sharded), (1, {}), (2, {}), (1, sharded)]
    for number, (layers, options) in enumerate(saves):
        model = build("MixtralForCausalLM", number, num_hidden_layers=layers)
        save_pretrained(model, (store, "model"), **options)
        model.save_pretrained(theirs := tmp_path / f"theirs-{number}", **options)
        tokenizer().save_pretrained(theirs)
        for entry in store.list("model", recursive=True):
            gs.Store(tmp_path / str(number)).write(entry.path, store.read_bytes(entry.path))
        assert contents(tmp_path / str(number) / "model") == contents(theirs)


def test_a_first_save_to_a_bucket_reads_nothing_and_tells_the_size(s3, monkeypatch):
    class Calls(gs.layers.Layer):
        def around(self, call, proceed):
            seen.append(call.operation)
            return proceed()

    def writer(service, key, **options):
        sizes[Path(key).name] = options["nbytes"]
        return original(service, key, **options)

    seen, sizes, kind = [], {}, type(bare(gs.Store(s3.url, options=s3.options).service))
    original = kind.writer
    monkeypatch.setattr(kind, "writer", writer)
    store = gs.Store(s3.url, options=s3.options, layers=[Calls()])
    save_pretrained(build(), (store, "model"))
    assert "commit" in seen
    assert not {"open", "read"} & set(seen)
    assert sizes["model.safetensors"] == store.stat("model/model.safetensors").size


def test_a_missing_bucket_is_not_said_to_keep_old_files(s3, caplog):
    with pytest.raises(gs.StoreError, match="no such bucket"):
        save_pretrained(build(), (gs.Store("s3://missing", options=s3.options), "model"))
    assert "left behind" not in caplog.text


def test_other_files_stay_and_weights_stay_private(tmp_path):
    save_pretrained(build(), tmp_path)
    save_pretrained(build(), tmp_path, variant="fp16", max_shard_size=9000)
    save_pretrained(tokenizer(), tmp_path)
    for name in ("training_args.bin", "model.bin", "pytorch_model.safetensors", ".pretrained-on"):
        (tmp_path / name).write_bytes(b"mine")
    others = set(os.listdir(tmp_path)) - {"model.safetensors"}
    for name in ("model.safetensors", "config.json"):
        (tmp_path / name).chmod(0o600)
    for layers, options in [(2, {"max_shard_size": 9000}), (1, {"max_shard_size": 9000}), (2, {})]:
        save_pretrained(build(num_hidden_layers=layers), tmp_path, **options)
        names = set(os.listdir(tmp_path))
        assert others < names
        private = names - others | {"config.json"}
        assert {stat.S_IMODE((tmp_path / name).stat().st_mode) for name in private} == {0o600}


def test_a_variant_leaves_the_adapter(tmp_path):
    save_pretrained(saved_models.with_lora(build()), tmp_path)
    before = contents(tmp_path)
    save_pretrained(build(), tmp_path, variant="fp16")
    assert before.items() < contents(tmp_path).items()


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 9000}])
def test_a_model_is_saved_where_it_was_loaded_from(tmp_path, options):
    save_pretrained(first := build(), tmp_path / "ours", **options)
    model = from_pretrained(transformers.AutoModelForCausalLM, tmp_path / "ours")
    for each in (first, model):
        each.lm_head.weight.data += 1
    for _ in range(2):  # The second time, the files that it has mapped are gone.
        save_pretrained(model, tmp_path / "ours", **options)
    found = gs.load(tmp_path / "ours", framework="torch", device="cpu")
    torch.testing.assert_close(dict(found), dict(first.state_dict()), rtol=0, atol=0)


def test_the_libraries_are_left_as_they_are_for_other_threads_and_afterwards(tmp_path, monkeypatch):
    model, other = build(), build(seed=1)

    def meanwhile(model, state):
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(assert_saves_as_its_library, other, tmp_path / "other").result()
        return state

    model.save_pretrained(tmp_path / "theirs")
    monkeypatch.setattr(transformers.modeling_utils, "revert_weight_conversion", meanwhile)
    save_pretrained(model, tmp_path / "ours")
    assert contents(tmp_path / "ours") == contents(tmp_path / "theirs")
    assert contents(tmp_path / "other")
    assert transformers.modeling_utils.safe_save_file is safetensors.torch.save_file is save_file


def test_another_thread_gets_the_model_as_it_is():
    model, capture = build(), optional("gds_store.adapters.transformers._save_capture")
    with capture.overriding(model, state_dict=dict), ThreadPoolExecutor(1) as pool:
        assert not model.state_dict()
        assert pool.submit(model.state_dict).result()
    assert "state_dict" not in vars(model)


class WithHead(transformers.LlamaForCausalLM):
    """It writes a file of its own, by a name for `save_file` that no table can know."""

    def save_pretrained(self, folder, **options):
        state = options.get("state_dict") or self.state_dict()
        Path(folder).mkdir(parents=True, exist_ok=True)
        save_file({"head": state["lm_head.weight"]}, Path(folder, "head.safetensors"))
        super().save_pretrained(folder, **options)


class Merging(transformers.LlamaForCausalLM):
    def save_pretrained(self, folder):
        self.lm_head.weight.data *= 2
        super().save_pretrained(folder)
        self.lm_head.weight.data /= 2


@pytest.mark.parametrize("kind", [WithHead, Merging])
def test_a_class_with_a_way_of_its_own(tmp_path, kind):
    assert_saves_as_its_library(kind(build().config), tmp_path)


def test_of_saves_that_overlap_one_stays_whole(tmp_path):
    models = [build(seed=n, num_hidden_layers=1, rms_norm_eps=n % 2 + 1.0) for n in range(4)]
    options = [{"max_shard_size": 6000} if n < 2 else {} for n in range(4)]

    def save(n):
        with suppress(gs.Changed):
            save_pretrained(models[n], tmp_path / "ours", **options[n])

    for n, model in enumerate(models):
        model.save_pretrained(tmp_path / str(n), **options[n])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, [*range(4)] * 2))
    assert contents(tmp_path / "ours") in [contents(tmp_path / str(n)) for n in range(4)]


def test_what_cannot_be_saved_is_refused_and_changes_nothing(tmp_path):
    save_pretrained(model := build(), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(TypeError, match="and then the URL, not PosixPath"):
        save_pretrained(tmp_path, model)
    for option in ("push_to_hub", "distributed_checkpoint"):
        with pytest.raises(ValueError, match=f"{option} does not apply"):
            save_pretrained(model, tmp_path, **{option: True})
    with pytest.raises(gs.StoreError, match=r"config\.json"):
        save_pretrained(model, tmp_path / "config.json")
    with pytest.raises(ValueError, match="give the model's folder"):
        save_pretrained(model, tmp_path / "other.safetensors")
    with pytest.raises(NotImplementedError, match="meta"):
        save_pretrained(build().to("meta"), tmp_path)
    with pytest.raises(ValueError, match="state_dict is empty"):
        save_pretrained(model, tmp_path, state_dict={})
    save_pretrained(build(seed=1), tmp_path, is_main_process=False)
    assert contents(tmp_path) == before


def test_a_wrapped_model_is_saved_as_itself(tmp_path):
    (model := build("MixtralForCausalLM")).save_pretrained(tmp_path / "theirs")
    with torch.inference_mode():
        save_pretrained(torch.nn.DataParallel(model), tmp_path / "ours")
    assert contents(tmp_path / "ours") == contents(tmp_path / "theirs")


def test_a_conversion_that_works_in_place_is_left_to_the_library(tmp_path, monkeypatch):
    def doubled(model, state):
        return {name: tensor.clone().mul_(2) for name, tensor in state.items()}

    monkeypatch.setattr(transformers.modeling_utils, "revert_weight_conversion", doubled)
    assert_saves_as_its_library(build(), tmp_path)


def test_conversions_that_depend_on_strides_or_values(tmp_path, monkeypatch):
    def converted(model, state):
        weight = state.pop("lm_head.weight")
        turned = weight.transpose(0, 1).contiguous()
        return state | {
            "flat": turned.view(-1)[5:].clone(),
            "strided": turned.as_strided((3, 3), (1, 7), 2).clone(),
            "column": turned[:, 2].clone(),
            "joined": torch.cat([turned, torch.ones(1, 37)]).to(torch.float16),
            "positive": weight[weight > weight[0, 0].item()],
        }

    monkeypatch.setattr(transformers.modeling_utils, "revert_weight_conversion", converted)
    assert_saves_as_its_library(build(), tmp_path)


def sharded(model):
    for module in model.modules():
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module)
    return fully_shard(model)


def filled(module):
    for parameter in module.parameters(recurse=False):
        parameter.data.copy_(torch.arange(parameter.numel()).view_as(parameter))


def save_replicas(folder):
    """As under DDP, where every rank calls it."""
    rank = torch.distributed.get_rank()
    adapter = torch.nn.parallel.DistributedDataParallel(saved_models.with_lora(build(seed=rank)))
    untouched = folder.with_name(f"of rank {rank}")
    for saved in (adapter, tokenizer(), build()):
        save_pretrained(saved, untouched)
        assert untouched.exists() == (rank == 0)
    save_pretrained(build(), folder / "by rank 2", is_main_process=rank == 2)


def fail_on_one_rank(model, folder):
    rank = torch.distributed.get_rank()
    with pytest.raises(ValueError, match="push_to_hub does not apply"):
        save_pretrained(model, folder, push_to_hub=rank == 0)

    def full(tensor, device):
        raise torch.OutOfMemoryError("no room")

    with pytest.MonkeyPatch.context() as patch:
        if rank == 1:
            patch.setattr(DTensor, "to", full)
        with pytest.raises(RuntimeError, match=r"rank 1 cannot gather .*lora_A.*no room"):
            save_pretrained(model, folder)


def save_shards(folder, source):
    """The most bytes of gathered tensors that this rank held at once, and how many it gathered."""
    import gds_store.formats.save.parts

    gds_store.formats.save.parts.SLAB_BYTES = 1000
    full_tensor, alive, held = DTensor.full_tensor, weakref.WeakSet(), []

    def counted(tensor):
        alive.add((whole := full_tensor(tensor).contiguous()).untyped_storage())
        held.append(sum(storage.nbytes() for storage in alive))
        return whole

    DTensor.full_tensor = counted
    for name, (make, options) in SHARDED.items():
        model = sharded(make())
        with torch.no_grad():
            model(torch.tensor([[3, 4]]))  # It leaves the root's parameters whole.
        held.clear()
        save_pretrained(model, Path(folder, name), **options)
        assert Path(folder, name).is_dir()
        if name == "experts":
            counts = max(held), len(held)
    with pytest.raises(gs.StoreError, match=r"config\.json"):
        save_pretrained(model, Path(folder, "tied/config.json"))
    state = list(model.state_dict().items())[min(torch.distributed.get_rank(), 1) :]
    with pytest.raises(ValueError, match="rank 1 has other tensors"):
        save_pretrained(model, Path(folder, "uneven"), state_dict=dict(state))
    whole = {} if torch.distributed.get_rank() else SHARDED["adapter"][0]().state_dict()
    save_pretrained(model, Path(folder, "adapter"), state_dict=whole)
    save_replicas(Path(folder))
    fail_on_one_rank(model, Path(folder, "failed"))
    save_pretrained(sharded(WithHead(build().config).apply(filled)), Path(folder, "own way"))
    for name, size in [("by tp", "tp_size"), ("by fsdp", "fsdp_size")] if source else []:
        plan = transformers.distributed.DistributedConfig(**{size: 3})
        model = transformers.AutoModelForCausalLM.from_pretrained(source, distributed_config=plan)
        model.save_pretrained(Path(folder).with_name("theirs") / name)
        held.clear()
        save_pretrained(model, Path(folder, name))
        assert 0 < max(held) < sum(weight.numel() * 4 for weight in model.parameters()) / 3
        whole = (
            {}
            if torch.distributed.get_rank()
            else safetensors.torch.load_file(f"{source}/model.safetensors")
        )
        save_pretrained(model, Path(folder).with_name("gathered"), state_dict=whole)
    return counts


build("MixtralForCausalLM")  # So that its modules are imported once, before the ranks fork.
SHARDED = {
    "tied": (lambda: build(tie_word_embeddings=True), {}),
    # Three ranks share two experts, so that one has empty shards.
    "experts": (
        lambda: build("MixtralForCausalLM", num_local_experts=2, num_hidden_layers=4),
        {"max_shard_size": 20_000},
    ),
    "adapter": (lambda: saved_models.with_lora(build()), {}),
}


def test_shards_of_fsdp2_are_gathered_one_weight_at_a_time(tmp_path, pytestconfig):
    """With --long, also of a model that transformers has sharded itself."""
    thirds = {"hidden_size": 24, "num_attention_heads": 3, "num_key_value_heads": 3}
    build(vocab_size=36, **thirds).save_pretrained(tmp_path / "source")
    source = tmp_path / "source" if pytestconfig.getoption("long") else None
    counts = ranks.run(3, save_shards, tmp_path / "ours", source)
    for name, (make, options) in SHARDED.items():
        make().save_pretrained(tmp_path / "theirs" / name, **options)
    build().save_pretrained(tmp_path / "theirs/by rank 2")
    WithHead(build().config).apply(filled).save_pretrained(tmp_path / "theirs/own way")
    assert contents(tmp_path / "ours") == contents(tmp_path / "theirs")
    weights = SHARDED["experts"][0]().state_dict().values()
    for most_bytes, gathers in counts:
        assert most_bytes <= 2 * max(weight.nbytes for weight in weights)
        assert len(weights) <= gathers < 1.1 * len(weights)  # A few weights span two files.
    index = json.loads((tmp_path / "ours/experts/model.safetensors.index.json").read_text())
    assert "model.layers.0.block_sparse_moe.experts.1.w3.weight" in index["weight_map"]
