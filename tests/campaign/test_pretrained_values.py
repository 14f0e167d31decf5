"""`from_pretrained` beside transformers' own, over random architectures, layouts and options."""

import importlib.util
import json
import os
import random
import warnings

import pytest

import gds_store as gs
from tests import ranks, servers
from tests.pretrained import SMALL, assert_same_model, cache, edit, llama, pushed  # noqa: F401
from tests.support import optional

torch, transformers = optional("torch"), optional("transformers")
from_pretrained = optional("gds_store.adapters.transformers").from_pretrained

CAUSAL = ["AutoModelForCausalLM", "AutoModel", "AutoModelForSequenceClassification"]
ENCODER = ["AutoModelForMaskedLM", "AutoModel", "AutoModelForTokenClassification"]
T5 = {"vocab_size": 50, "d_model": 16, "d_ff": 8, "d_kv": 8, "num_layers": 1, "num_heads": 2}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
# Each has the classes that can load it, of which the first saves it.
ARCHITECTURES = {
    "llama": (SMALL, CAUSAL),
    "mixtral": (SMALL | {"num_local_experts": 3}, CAUSAL),
    "t5": (T5, ["AutoModelForSeq2SeqLM", "T5EncoderModel"]),
    "bert": (SMALL, ENCODER),
}
MORE_ARCHITECTURES = {
    **dict.fromkeys(["gpt_neox", "qwen2", "phi", "gemma2", "olmo2"], (SMALL, CAUSAL)),
    **dict.fromkeys(["roberta", "electra", "deberta-v2"], (SMALL, ENCODER)),
    "gpt2": ({"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2}, CAUSAL),
    "qwen3_moe": (SMALL | EXPERTS, CAUSAL),
    "gpt_oss": (SMALL | {"num_local_experts": 4}, CAUSAL),
    "vit": (SMALL | {"image_size": 8, "patch_size": 4}, ["AutoModel", "ViTForImageClassification"]),
}
DTYPES = ["float32", "bfloat16", "float16"]


def pickle_instead(folder, dice):
    """The same tensors and index in PyTorch's format."""
    from safetensors.torch import load_file

    def renamed(text):
        return text.replace(".safetensors", ".bin").replace("model", "pytorch_model")

    is_zip = dice.random() < 0.8
    for path in list(folder.glob("model*")):
        if path.suffix == ".json":
            index = json.loads(path.read_text())
            index["weight_map"] = {k: renamed(v) for k, v in index["weight_map"].items()}
            (folder / renamed(path.name)).write_text(json.dumps(index))
        else:
            state = {name: tensor + 1 for name, tensor in load_file(path).items()}
            torch.save(state, folder / renamed(path.name), _use_new_zipfile_serialization=is_zip)
        if dice.random() < 0.7:
            path.unlink()


def save(folder, dice, architectures):
    """Draws a model and its layout. Returns a class that can load it, and options that find it."""
    name = dice.choice(list(architectures))
    settings, classes = architectures[name]
    config = transformers.AutoConfig.for_model(name, **settings)
    config.tie_word_embeddings = name == "t5" or dice.random() < 0.5
    model = getattr(transformers, classes[0]).from_config(config)
    model.to(getattr(torch, dice.choice(DTYPES)))
    where = {"subfolder": dice.choice(["", "", "text", "checkpoint-5/a"])}
    where["variant"] = dice.choice([None, None, "fp16"])
    inner = folder / where["subfolder"]
    model.save_pretrained(
        inner, variant=where["variant"], max_shard_size=dice.choice([4000, 10**9])
    )
    if (form := dice.random()) < 0.25:
        pickle_instead(inner, dice)
    elif form < 0.35:  # with its ties and fused experts as they are in memory
        torch.save(model.state_dict(), inner / "pytorch_model.bin")
    if dice.random() < 0.3:
        edit(inner / "config.json", dtype=None)
    for path in inner.glob("*.index*json"):
        if dice.random() < 0.3:
            places = json.loads(path.read_text())["weight_map"]
            del places[dice.choice(sorted(places))]
            edit(path, weight_map=places)
    kind = dice.choice([*classes, type(model).__name__])
    return getattr(transformers, kind), {key: value for key, value in where.items() if value}


def options_for(dice):
    choices = {
        "dtype": ["auto", torch.float64, *DTYPES],
        "use_safetensors": [True, False, None],
        "attn_implementation": ["eager"],
        "num_hidden_layers": [1, 3],
        "use_cache": [False],
        "local_files_only": [True, False],
        "force_download": [False],
        "key_mapping": [{r"\.0\.": ".9."}],
        "weights_only": [False],
    }
    if importlib.util.find_spec("accelerate"):
        choices["device_map"] = ["cpu", {"": "cpu"}]
    options = {name: dice.choice(values) for name, values in choices.items() if dice.random() < 0.2}
    if dice.random() < 0.1:
        options |= {"vocab_size": 60, "ignore_mismatched_sizes": dice.random() < 0.8}
    return options | {"output_loading_info": True}


def outcome(load, *arguments, **options):
    torch.manual_seed(0)  # for the weights that no file holds
    try:
        return load(*arguments, **options)
    except Exception as error:
        return error


def test_a_model_is_what_transformers_makes_of_it(tmp_path, seed, long, tally):
    architectures = ARCHITECTURES | (MORE_ARCHITECTURES if long else {})
    warnings.simplefilter("ignore")
    with servers.Server(servers.files(tmp_path)) as server:
        for number in range(600 if long else 24):
            dice, folder = random.Random(f"{seed} {number}"), tmp_path / str(number)
            kind, options = save(folder, dice, architectures)
            options |= options_for(dice)
            places = [folder, (gs.Store(tmp_path), folder.name), pushed(folder)]
            url = dice.choice([*places, f"{server.url}/{folder.name}"])
            print(number, kind.__name__, url, options)  # Shown beside a failure.
            expected = outcome(kind.from_pretrained, folder, **options)
            found = outcome(from_pretrained, kind, url, **options)
            if isinstance(expected, Exception):
                assert isinstance(
                    found, OSError if isinstance(expected, OSError) else type(expected)
                )
                tally("loads that transformers refuses too")
                continue
            if isinstance(found, Exception):
                raise found
            assert_same_model(found[0], expected[0])
            assert found[1] == expected[1]
            tally("models equal to transformers' own")


def test_torchao_quantizes_and_its_checkpoint_loads(tmp_path):
    why = "torchao slows every import of transformers, so only `make campaign` installs it"
    int8 = pytest.importorskip("torchao.quantization", reason=why).Int8WeightOnlyConfig(version=2)
    auto, tokens = transformers.AutoModelForCausalLM, torch.tensor([[1, 2, 3]])
    llama(hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / "plain")
    options = {"quantization_config": transformers.TorchAoConfig(int8), "device_map": "cpu"}
    (expected := auto.from_pretrained(tmp_path / "plain", **options)).save_pretrained(
        tmp_path / "8"
    )
    for found in (
        from_pretrained(auto, pushed(tmp_path / "plain"), **options),
        from_pretrained(auto, pushed(tmp_path / "8"), device_map="cpu"),
    ):
        assert type(found.model.layers[0].mlp.up_proj.weight).__name__ == "Int8Tensor"
        assert torch.equal(found(tokens).logits, expected(tokens).logits)


def _on_a_rank(folder, home):
    rank = str(torch.distributed.get_rank())
    os.environ.update(XDG_CACHE_HOME=home, WORLD_SIZE="2", RANK=rank, LOCAL_RANK=rank)
    auto, sizes = transformers.AutoModelForCausalLM, []
    store = gs.Store(folder, on_transfer=lambda transfer: sizes.append(transfer.nbytes))
    found = from_pretrained(auto, (store, ""), tp_plan="auto").state_dict()
    for name, tensor in auto.from_pretrained(folder, tp_plan="auto").state_dict().items():
        pair = (t.to_local() if hasattr(t, "to_local") else t for t in (found[name], tensor))
        assert torch.equal(*pair), name
    return sum(sizes)


def test_under_tensor_parallelism_a_rank_reads_its_own_slices(tmp_path, long):
    if not long:
        pytest.skip("starts ranks that import transformers, so it needs --long")
    llama(hidden_size=256, intermediate_size=1024).save_pretrained(folder := tmp_path / "m")
    sizes = ranks.run(2, _on_a_rank, str(folder), str(tmp_path / "home"))
    assert max(sizes) < 0.6 * (folder / "model.safetensors").stat().st_size
