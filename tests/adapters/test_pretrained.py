"""`from_pretrained` and `local_folder` beside the libraries' own loads from a plain folder."""

import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import gds_store as gs
from gds_store.formats.tensors import weights
from tests import models, servers
from tests.pretrained import assert_same_model, cache, edit, llama, pushed, tokenizer
from tests.support import drop_from_cache, lacking, optional, watched

torch, transformers = optional("torch"), optional("transformers")
safetensors = optional("safetensors")
adapter = optional("gds_store.adapters.transformers")
from_pretrained, local_folder = adapter.from_pretrained, adapter.local_folder
AUTO, TOKENS = transformers.AutoModelForCausalLM, torch.tensor([[1, 2, 3]])

__all__ = ["cache"]


def counted(folder):
    sizes = []
    store, path = pushed(folder)
    return (store.variant(on_transfer=lambda transfer: sizes.append(transfer.nbytes)), path), sizes


def test_a_real_model_equals_transformers_own():
    folder = (models.cached("distilgpt2") or lacking("distilgpt2")).parent
    found = from_pretrained(AUTO, (gs.Store(folder), ""), dtype="bfloat16")
    assert_same_model(found, AUTO.from_pretrained(folder, dtype="bfloat16"))


def test_a_model_its_tokenizer_and_its_config_from_a_bucket(tmp_path, s3, cache):
    (model := llama(hidden_size=256)).generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    tokenizer("hello").save_pretrained(tmp_path)
    url = pushed(tmp_path, gs.Store(s3.url, options=s3.options))
    assert_same_model(found := from_pretrained(AUTO, url), AUTO.from_pretrained(tmp_path))
    words = from_pretrained(transformers.AutoTokenizer, url, padding_side="left")
    assert (words("hello").input_ids, words.padding_side) == ([1], "left")
    config = from_pretrained(transformers.AutoConfig, url, use_cache=False)
    assert (config.hidden_size, config.use_cache) == (256, False)
    names = {one.name_or_path for one in (found, found.config, words, config)}
    assert names == {f"{s3.url}/model"}
    assert sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) < 20_000


def test_device_is_a_processors_own_option(tmp_path):
    transformers.WhisperFeatureExtractor(feature_size=7).save_pretrained(tmp_path)
    kind = transformers.WhisperFeatureExtractor
    found = from_pretrained(kind, pushed(tmp_path), device="cpu")
    assert found.to_dict() == kind.from_pretrained(tmp_path, device="cpu").to_dict()


@pytest.mark.parametrize("form", ["safetensors", "bin"])
def test_an_encoder_alone_leaves_the_decoder_unread(tmp_path, form):
    config = transformers.T5Config(vocab_size=900, d_model=256, d_ff=256, num_heads=4, num_layers=2)
    (model := transformers.T5ForConditionalGeneration(config)).save_pretrained(tmp_path)
    if form == "bin":
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    url, sizes = counted(tmp_path)
    found = from_pretrained(transformers.T5EncoderModel, url)
    assert_same_model(found, transformers.T5EncoderModel.from_pretrained(tmp_path))
    assert (
        1 <= sum(sizes) / sum({p.data_ptr(): p.nbytes for p in found.parameters()}.values()) < 1.1
    )


def test_only_a_cached_local_file_is_mapped(tmp_path):
    def is_mapped(**options):
        model = from_pretrained(AUTO, tmp_path, **options)
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if str(path) in line]
        assert torch.equal(model.lm_head.weight.float(), saved.lm_head.weight)
        return any(int(a, 16) <= model.lm_head.weight.data_ptr() < int(b, 16) for a, b in spans)

    (saved := llama(hidden_size=512)).save_pretrained(tmp_path)
    drop_from_cache(path := tmp_path / "model.safetensors")
    with gs.raw.Handle(gs.Store(tmp_path), path.name) as file:
        is_cached = file.is_cached  # as on tmpfs
    assert is_cached or not is_mapped()
    path.read_bytes()
    assert not is_mapped(dtype=torch.float64)
    assert is_mapped()


def test_a_mapped_model_outlives_our_save_and_load_maps_nothing(tmp_path):
    (saved := llama(hidden_size=512)).save_pretrained(tmp_path)
    (path := tmp_path / "model.safetensors").read_bytes()
    model, other = from_pretrained(AUTO, tmp_path), llama(hidden_size=512)
    other.lm_head.weight.data += 1
    adapter.save_pretrained(other, tmp_path)
    assert torch.equal(model.lm_head.weight, saved.lm_head.weight)

    nbytes = len(path.read_bytes())
    loaded = gs.load(tmp_path, device="cpu", framework="torch")
    optional("gds_store.adapters.torch").load_model(model := llama(hidden_size=512), tmp_path)
    with path.open("r+b") as file:
        file.write(bytes(nbytes))
    assert torch.equal(loaded["lm_head.weight"], other.lm_head.weight)
    assert torch.equal(model.lm_head.weight, other.lm_head.weight)


def test_tensors_come_in_bounded_batches_and_are_cast_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_CAST_BYTES", 100_000)
    saved = {f"w{n}": torch.randn(100, 600) for n in range(6)} | {"none": torch.ones(0, 2)}
    gs.save(tmp_path / "m.safetensors", saved | {"one": torch.tensor(1.0)})
    (store, _), sizes = counted(tmp_path)
    entries = gs.open_tensors((store, "model/m.safetensors")).entries
    for dtype, largest in ((torch.float32, 480_000), (torch.float16, 100_000)):
        reader = weights.Weights()
        takes = {n: reader.announce(n, entries[n], "cpu", dtype, 500_000) for n in saved}
        sizes.clear()
        with torch.inference_mode():
            assert torch.equal(takes["w3"](), saved["w3"].to(dtype))
        assert sum(sizes) == 480_000
        assert all(torch.equal(take(), saved[name].to(dtype)) for name, take in takes.items())
        assert max(sizes) <= largest


def test_a_weight_that_stays_does_not_hold_the_pages_of_experts(tmp_path):
    saved = {name: torch.randn(1 << 17) for name in ("attention", "experts.0")}
    gs.save(path := tmp_path / "m.safetensors", saved)
    with gs.open_tensors(path, device="cpu", framework="torch") as tensors:
        reader = weights.Weights()
        takes = {n: reader.announce(n, tensors.entries[n], "cpu", None) for n in tensors}
        found = {name: take() for name, take in takes.items()}
    torch.testing.assert_close(found, saved, rtol=0, atol=0)
    assert abs(found["attention"].data_ptr() - found["experts.0"].data_ptr()) > 8 << 20


def test_a_url_may_name_the_weights_or_a_repository_in_the_hubs_cache(tmp_path):
    (model := llama()).save_pretrained(folder := tmp_path / "snapshots/abc")
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    (usual := llama()).save_pretrained(folder)
    gs.Store(tmp_path).write("refs/main", b"abc")
    assert torch.equal(from_pretrained(AUTO, tmp_path).lm_head.weight, usual.lm_head.weight)
    edit(folder / "config.json", transformers_weights="model.safetensors")
    (folder / "adapter_config.json").write_text("{}")
    found = from_pretrained(AUTO, folder / "other.safetensors", device="cpu")
    assert torch.equal(found.lm_head.weight, model.lm_head.weight)


def test_code_of_the_models_own_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    from transformers import dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    (model := llama()).save_pretrained(folder := tmp_path / "m")
    (folder / "own.py").write_text(
        "import transformers as t\n"
        "class Config(t.LlamaConfig): model_type = 'own'\n"
        "class Model(t.LlamaForCausalLM): config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", AUTO.__name__: "own.Model"}
    edit(folder / "config.json", model_type="own", auto_map=classes)
    with pytest.raises(ValueError, match="trust_remote_code"):
        from_pretrained(AUTO, pushed(folder), trust_remote_code=False)
    found = from_pretrained(AUTO, pushed(folder), trust_remote_code=True)
    assert type(found).__name__ == "Model"
    assert torch.equal(found(TOKENS).logits, model(TOKENS).logits)


def test_a_local_folder_serves_a_pipeline(tmp_path):
    llama().save_pretrained(tmp_path)
    tokenizer("hello").save_pretrained(tmp_path)
    folder = local_folder(url := pushed(tmp_path))
    found = transformers.pipeline("text-generation", model=folder, device="cpu")
    assert_same_model(found.model, AUTO.from_pretrained(tmp_path))
    assert found.tokenizer("hello").input_ids == [1]
    assert found.model.name_or_path == from_pretrained(AUTO, url).name_or_path


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_local_folder_gives_its_weights_and_a_copy_says_why_not(tmp_path, name):
    (model := llama()).save_pretrained(plain := tmp_path / "m")
    if name.endswith(".bin"):
        (plain / "model.safetensors").unlink()
        torch.save(model.state_dict(), plain / name)
    with gs.Store(tmp_path) as store:
        folder = local_folder((store, "m"))
    local_folder(pushed(plain))
    with ThreadPoolExecutor(1) as pool:
        elsewhere = pool.submit(AUTO.from_pretrained, folder.resolve()).result()
    for found in (elsewhere, from_pretrained(AUTO, folder)):
        assert_same_model(found, AUTO.from_pretrained(plain))
    with pytest.raises(Exception, match=r"call local_folder\(url\)"):
        AUTO.from_pretrained(shutil.copytree(folder, tmp_path / "copy"))


def test_the_hooks_are_set_once_and_leave_other_files_alone(tmp_path):
    llama().save_pretrained(tmp_path)
    local_folder(url := pushed(tmp_path))
    before = torch.load, dict(vars(transformers.PreTrainedModel))
    from_pretrained(transformers.AutoConfig, url)
    assert before == (torch.load, vars(transformers.PreTrainedModel))
    for function in (torch.load, torch.serialization.load, safetensors.safe_open):  # as for a pool
        assert pickle.loads(pickle.dumps(function)) is function
    with safetensors.safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert isinstance(file, safetensors.safe_open)
        assert not type(file).__module__.startswith("gds_store")
    torch.save([7], tmp_path / "other.bin")
    assert torch.load(f=tmp_path / "other.bin", mmap=True) == [7]


def test_a_push_at_any_moment_of_a_load_gives_one_version(tmp_path):
    for version in (1, 2):
        model = llama(version=version)
        torch.nn.init.constant_(model.lm_head.weight, version)
        model.save_pretrained(tmp_path / str(version))

    def before(call):
        calls.append(call)
        if len(calls) == moment:
            pushed(tmp_path / "2", plain)

    moment, calls = 0, []
    while moment <= len(calls):
        moment, calls = moment + 1, []
        plain, _ = pushed(tmp_path / "1", gs.Store(tmp_path / f"store{moment}"))
        found = from_pretrained(AUTO, (gs.Store(plain.service, layers=watched(before)), "model"))
        assert found.config.version == found.lm_head.weight[0, 0]
    assert moment > 3


def test_a_failed_read_is_the_error_whatever_the_library_makes_of_it(tmp_path):
    class Forgiving:
        @staticmethod
        def from_pretrained(folder):
            llama().save_pretrained(tmp_path)
            with suppress(Exception):
                AUTO.from_pretrained(folder)

    llama().save_pretrained(tmp_path)
    with pytest.raises(gs.Changed):
        from_pretrained(Forgiving, (gs.Store(tmp_path), ""))


def test_a_local_folder_never_gives_the_weights_of_a_later_push(tmp_path):
    llama().save_pretrained(tmp_path)
    folder = local_folder(url := (gs.Store(tmp_path), ""))
    (newer := llama()).save_pretrained(tmp_path)
    with pytest.raises(gs.Changed):
        AUTO.from_pretrained(folder)
    assert torch.equal(AUTO.from_pretrained(local_folder(url)).lm_head.weight, newer.lm_head.weight)
    with pytest.raises(gs.Changed):
        AUTO.from_pretrained(folder)


def test_a_local_folder_outlives_a_failed_read(tmp_path):
    def before(call):
        if is_down:
            raise gs.PermissionDenied("not now")

    is_down = False
    (model := llama(hidden_size=256)).save_pretrained(tmp_path)
    folder = local_folder((gs.Store(tmp_path, layers=watched(before)), ""))
    is_down = True
    with pytest.raises(gs.PermissionDenied):
        AUTO.from_pretrained(folder)
    is_down = False
    assert torch.equal(AUTO.from_pretrained(folder).lm_head.weight, model.lm_head.weight)


def test_a_local_folder_that_is_saved_to_during_a_load_is_loaded_again(tmp_path):
    class Overtaken(transformers.LlamaForCausalLM):
        def __init__(self, config):
            if config.version == 1:
                newer.save_pretrained(tmp_path)
            (tmp_path / "log.txt").write_text("It changes all the time.")
            super().__init__(config)

    llama(version=1).save_pretrained(tmp_path)
    newer = llama(version=20)
    found = from_pretrained(Overtaken, tmp_path)
    assert found.config.version == 20
    assert torch.equal(found.lm_head.weight, newer.lm_head.weight)


def test_damaged_weights_are_named(tmp_path):
    llama().save_pretrained(tmp_path)
    (path := tmp_path / "model.safetensors").write_bytes(path.read_bytes()[:-1])
    for url, name in ((tmp_path, path), (pushed(tmp_path), "model/model.safetensors")):
        with pytest.raises(gs.FormatError) as caught:
            from_pretrained(AUTO, url)
        assert caught.value.path == str(name)


def test_without_a_listing_nothing_is_silently_missing(tmp_path):
    llama().save_pretrained(tmp_path / "m")
    with servers.Server(servers.files(tmp_path)) as server:
        with pytest.raises(gs.Unsupported, match="cannot list"):
            local_folder(url := f"{server.url}/m")
        with pytest.raises(gs.Unsupported, match=r"vocab\.txt"):
            from_pretrained(transformers.BertTokenizer, url)
        tokenizer("hello").save_pretrained(tmp_path / "m")
        assert from_pretrained(transformers.AutoTokenizer, url)("hello").input_ids == [1]


def test_a_name_on_the_hub_is_told_its_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gs.NotFound, match=r"write 'hf://owner/model-1\.5'"):
        from_pretrained(transformers.AutoModel, "owner/model-1.5")
    (tmp_path / "runs").mkdir()
    for path in ("runs/model", "./model", str(tmp_path / "owner/model")):
        with pytest.raises(gs.NotFound) as caught:
            from_pretrained(transformers.AutoModel, path)
        assert "hf://" not in str(caught.value)


def test_what_would_be_ignored_is_refused(tmp_path):
    with pytest.raises(TypeError, match="revision does not apply"):
        from_pretrained(AUTO, tmp_path, revision="v1")
    with pytest.raises(TypeError, match="give it local_folder"):
        from_pretrained(transformers.pipeline, tmp_path)
    with pytest.raises(ValueError, match="either device or device_map"):
        from_pretrained(AUTO, tmp_path, device="cpu", device_map="cpu")
