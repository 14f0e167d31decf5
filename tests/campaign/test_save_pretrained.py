"""`save_pretrained` beside the library's own, over random models, options and earlier saves."""

import json
import os
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import gds_store as gs
from gds_store.raw.pytorch import pending_files
from tests.support import optional

torch = optional("torch")
transformers = optional("transformers")
saved_models = optional("tests.adapters.saved_models")
adapter = optional("gds_store.adapters.transformers")
save_pretrained = adapter.save_pretrained


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def drawn(rng, name):
    settings = {"tie_word_embeddings": rng.random() < 0.5} if "For" in name else {}
    model = saved_models.build(name, rng.randrange(99), **settings)
    model.to(rng.choice([torch.float32, torch.bfloat16, torch.float16]))
    if model.can_generate() and rng.random() < 0.5:
        model.generation_config.max_new_tokens = rng.randrange(1, 99)
    if rng.random() < 0.3:  # As after a load that transposed it.
        weight = next(p for p in model.parameters() if p.ndim > 1)
        if sum(p is weight for _, p in model.named_parameters(remove_duplicate=False)) == 1:
            weight.data = weight.data.mT.contiguous().mT
    options = {}
    if rng.random() < 0.6:
        options["max_shard_size"] = rng.choice([rng.randrange(500, 20_000), "5KB"])
    if rng.random() < 0.2:
        options["save_original_format"] = False
    if rng.random() < 0.2:
        options["state_dict"] = {n: t for n, t in model.state_dict().items() if rng.random() < 0.9}
    return model, options


def copied(options):
    """The library deletes from the state dict that it is given."""
    return {name: dict(v) if name == "state_dict" else v for name, v in options.items()}


def test_the_folder_holds_what_the_library_writes_into_an_empty_one(tmp_path, long, seed, tally):
    rng, names = random.Random(seed), list(saved_models.ARCHITECTURES)
    for number in range(400 if long else len(names)):
        if number % 4 == 0:
            ours, variant = tmp_path / f"ours-{number}", rng.choice([None, None, "fp16"])
        model, options = drawn(rng, name := names[number % len(names)])
        model.save_pretrained(theirs := tmp_path / str(number), variant=variant, **copied(options))
        for _ in range(rng.choice([1, 2])):  # The second time the config is there already.
            save_pretrained(model, ours, variant=variant, **options)
            found = saved_models.contents(ours)
            if variant and not model.can_generate():  # It may be another variant's, so it stays.
                found.pop("generation_config.json", None)
            assert found == saved_models.contents(theirs), (name, number)
        tally("save_pretrained: models beside the library's own")


def test_a_quantized_model(tmp_path):
    why = "torchao slows every import of transformers, so only `make campaign` installs it"
    int8 = pytest.importorskip("torchao.quantization", reason=why).Int8WeightOnlyConfig(version=2)
    saved_models.build().save_pretrained(tmp_path / "source")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "source", quantization_config=transformers.TorchAoConfig(int8)
    )
    model.save_pretrained(tmp_path / "theirs", max_shard_size=9000)
    save_pretrained(model, tmp_path / "ours", max_shard_size=9000)
    assert saved_models.contents(tmp_path / "ours") == saved_models.contents(tmp_path / "theirs")


class Moments(gs.layers.Layer):
    """Copies the folder after each change, which is what a kill at that moment would leave."""

    def __init__(self, folder):
        self.folder, self.copies = folder, []

    def around(self, call, proceed):
        result = proceed()
        is_marker = call.path.endswith((".saving", ".committing"))
        if call.operation in ("commit", "delete", "rename", "copy") and not is_marker:
            self.copies.append(f"{self.folder}-{len(self.copies)}")
            shutil.copytree(self.folder, self.copies[-1])
        return result


def version(number, form, *, is_same_config=False):
    """The model and its options. Configs differ where no shape would give a mixture away."""
    epsilon = 1.0 if is_same_config else float(number)
    model = saved_models.build(seed=number, num_hidden_layers=1, rms_norm_eps=epsilon)
    if form == "adapter":
        return saved_models.with_lora(model), {}
    return model, {"max_shard_size": 6000} if form == "sharded" else {}


def published(folder, form):
    """As another tool would leave it."""
    model, options = version(1, form)
    model.save_pretrained(folder, **options)
    if form == "bin":
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / "pytorch_model.bin")


def identity(config, tensors):
    return config.get("rms_norm_eps"), sorted((n, t.sum().item()) for n, t in tensors.items())


def for_us(folder):
    store, names = gs.Store(folder, device="cpu"), os.listdir(folder)
    files = {name: name for name in names} | pending_files(store, "", names)
    config = files.get("adapter_config.json") or files["config.json"]
    weights = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"]
    weights = ["adapter_model.safetensors"] if files.get("adapter_config.json") else weights
    tensors = gs.load((store, next(filter(None, map(files.get, weights)))), framework="torch")
    return identity(json.loads(store.read_bytes(config)), tensors)


def for_transformers(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return identity(model.config.to_dict(), model.state_dict())


def for_from_pretrained(folder):
    model = adapter.from_pretrained(transformers.AutoModelForCausalLM, folder)
    assert model.config.architectures == ["LlamaForCausalLM"]
    return identity(model.config.to_dict(), model.state_dict())


def for_vllm(folder):
    """By its rule: all *.safetensors that an index, if any, names. None where it would stop."""
    store = gs.Store(folder, device="cpu")
    config = json.loads(store.read_bytes("config.json"))
    if config["architectures"] != ["LlamaForCausalLM"]:
        return None
    names = {n for n in os.listdir(folder) if n.endswith(".safetensors") and n[0] != "."}
    with suppress(gs.NotFound):
        index = json.loads(store.read_bytes("model.safetensors.index.json"))
        names &= set(index["weight_map"].values())
    shards = [gs.load((store, name), framework="torch") for name in names]
    tensors = {name: tensor for shard in shards for name, tensor in shard.items()}
    assert sum(map(len, shards)) == len(tensors)
    return identity(config, tensors)


@pytest.mark.parametrize("is_same_config", [True, False])
@pytest.mark.parametrize("new", ["plain", "sharded"])
@pytest.mark.parametrize("old", ["plain", "sharded", "bin", "adapter"])
def test_a_kill_after_any_step_leaves_the_old_model_or_the_new(
    tmp_path, old, new, is_same_config, long, tally
):
    published(folder := tmp_path / "model", old)
    model, options = version(2, new, is_same_config=is_same_config)
    first, last = for_us(folder), identity(model.config.to_dict(), model.state_dict())
    save_pretrained(model, (gs.Store(folder, layers=[moments := Moments(folder)]), ""), **options)
    found = [for_us(copy) for copy in moments.copies]
    assert found == [first] * found.count(first) + [last] * found.count(last)
    assert found[-1] == for_transformers(folder) == for_vllm(folder) == last
    tally("save_pretrained: moments of a kill", len(found))

    third, options = version(3, old)
    third.save_pretrained(expected := tmp_path / "third", **options)
    for number, copy in enumerate(moments.copies):
        if old in ("plain", "sharded"):
            assert for_vllm(copy) in (first, last) or (not is_same_config and not for_vllm(copy))
        if old != "adapter" and (long or (old == new and number % 2)):
            assert for_transformers(copy) in (first, last)
            assert for_from_pretrained(copy) == found[number]
        if old == "adapter":
            # The adapter is never applied to the new model: its config is spoilt before that.
            if {"adapter_config.json", "config.json"} < set(os.listdir(copy)):
                assert gs.Store(copy).read_bytes("adapter_config.json").startswith(b"A save")
        elif long or number % 7 == 3:
            save_pretrained(third, copy, **options)
            assert saved_models.contents(copy) == saved_models.contents(expected)


@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_a_load_during_saves_gets_one_whole_model(tmp_path, place, request, long, tally):
    if not long:
        pytest.skip("needs --long, as loads must meet many saves")
    s3 = request.getfixturevalue("s3") if place == "bucket" else None
    url = (gs.Store(s3.url, options=s3.options), "model") if s3 else tmp_path / "model"
    versions = [version(n // 2 + 1, form) for n, form in enumerate(["plain", "sharded"] * 2)]
    whole = [identity(model.config.to_dict(), model.state_dict()) for model, _ in versions]
    rng = random.Random(0)

    def save(count):
        for model, options in rng.choices(versions, k=count):
            save_pretrained(model, url, **options)
            time.sleep(rng.random() * 0.3)

    save(1)
    with ThreadPoolExecutor(1) as pool:
        saves = pool.submit(save, 40)
        while not saves.done():
            with suppress(gs.Changed):  # It gives up if the model is replaced again and again.
                assert for_from_pretrained(url) in whole
                tally("save_pretrained: loads during saves")
        saves.result()


def tokenizer(*words):
    vocab = {word: n for n, word in enumerate(["[UNK]", "[CLS]", "[SEP]", *words])}
    return transformers.BertTokenizer(
        vocab=vocab, model_max_length=len(vocab), chat_template=words[0]
    )


def test_a_kill_leaves_the_old_tokenizer_or_the_new_and_the_model(tmp_path):
    def described(found):
        return found.get_vocab(), found.model_max_length, found.chat_template

    published(folder := tmp_path / "model", "plain")
    old, new, model = tokenizer("a"), tokenizer("b", "c"), for_us(folder)
    save_pretrained(old, folder)
    expected = saved_models.contents(folder)
    url = gs.Store(folder, layers=[moments := Moments(folder)]), ""
    save_pretrained(old, url)
    assert not moments.copies
    save_pretrained(new, url)
    found = [
        described(adapter.from_pretrained(transformers.BertTokenizer, c)) for c in moments.copies
    ]
    count = found.count(described(old))
    assert 0 < count < len(found)
    assert found[count:] == [described(new)] * (len(found) - count)
    for copy in moments.copies:
        with suppress(json.JSONDecodeError):
            assert described(transformers.BertTokenizer.from_pretrained(copy)) in found
        before = described(adapter.from_pretrained(transformers.BertTokenizer, copy))
        assert for_us(copy) == model
        save_pretrained(version(1, "plain")[0], copy)  # It must not sweep the tokenizer's files.
        assert described(adapter.from_pretrained(transformers.BertTokenizer, copy)) == before
        save_pretrained(old, copy)
        assert expected.items() <= saved_models.contents(copy).items()


def test_a_kill_never_mixes_a_named_adapter_with_another_config(tmp_path):
    peft, folder = optional("peft"), tmp_path / "model"
    for rank in (2, 3):
        config = peft.LoraConfig(r=rank, target_modules=["q_proj"])
        model = peft.get_peft_model(saved_models.build(), config, adapter_name="named")
        layers = [moments := Moments(folder)] * (rank == 3)
        save_pretrained(model, (gs.Store(folder, layers=layers), ""))
    ranks = set()
    for store in map(gs.Store, moments.copies):
        files = pending_files(store, "", list(store.names("", "")))
        config, weights = (f"named/adapter_{end}" for end in ("config.json", "model.safetensors"))
        ranks.add(rank := json.loads(store.read_bytes(files.get(config, config)))["r"])
        tensors = gs.load((store, files.get(weights, weights)), device="cpu")
        assert {min(tensor.shape) for tensor in tensors.values()} == {rank}
    assert ranks == {2, 3}


def test_another_tool_wins_over_a_save_that_was_killed(tmp_path):
    published(folder := tmp_path / "model", "plain")
    save_pretrained(
        version(2, "plain")[0], (gs.Store(folder, layers=[seen := Moments(folder)]), "")
    )
    (third := version(3, "plain")[0]).save_pretrained(folder)
    for copy in seen.copies:
        third.save_pretrained(copy)
        assert for_us(copy) == for_us(folder)


def test_a_config_that_is_saved_alone_comes_after_a_save_that_was_killed(tmp_path):
    published(folder := tmp_path / "model", "plain")
    url = gs.Store(folder, layers=[seen := Moments(folder)]), ""
    save_pretrained(version(2, "plain")[0], url)
    config = version(3, "plain")[0].config
    for copy in seen.copies:
        _, weights = for_us(copy)
        save_pretrained(config, copy)
        assert for_us(copy) == (3.0, weights)


def test_a_damaged_record_is_named_and_touches_no_other_folder(tmp_path):
    store, name = gs.Store(tmp_path), ".pretrained-0123456789abcdef.json"
    record = {
        "version": 1,
        "marks": {"config.json": name},
        "files": {},
        "removed": [],
        "shards": [],
    }
    store.write("config.json", name.encode())
    for change in [{"version": 2}, {"marks": {}}, {"removed": ["../other"]}, {"files": 3}]:
        store.write(name, json.dumps(record | change).encode())
        with pytest.raises(gs.FormatError, match="no record of a model's save"):
            pending_files(store, "", [name])
