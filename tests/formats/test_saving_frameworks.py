"""Saving PyTorch's and JAX's arrays, for their own loaders."""

import numpy as np
import pytest

import gds_store as gs
from gds_store.formats.save import parts
from tests.support import example, optional


@pytest.fixture
def torch():
    return optional("torch")


@pytest.mark.parametrize("wait", [True, False])
def test_tensors_of_every_kind(torch, tmp_path, monkeypatch, wait):
    monkeypatch.setattr(parts, "SLAB_BYTES", 16)
    weight = torch.nn.Parameter(torch.randn(5, 6))
    waves = torch.randn(3, 3, dtype=torch.complex64)
    tensors = {
        "weight": weight,
        "tied": weight,
        "transposed": weight.T,
        "row": weight[2],
        "expanded": weight[:1].expand(3, 6),
        "computed": weight * 2,
        "scalar": torch.tensor(7),
        "empty": torch.ones(0, 3),
        "mask": weight > 0,
        "conjugate": waves.conj(),
        "negative": waves.conj().imag,
        "bf16": weight.bfloat16().T,
        "f8": weight.to(torch.float8_e4m3fn),
        "f4": torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(torch.float4_e2m1fn_x2),
    }
    if future := gs.save(tmp_path / "m.safetensors", tensors, wait=wait):
        future.result()

    def described(tensor):
        flat = tensor.detach().resolve_conj().resolve_neg().contiguous().flatten()
        return tensor.dtype, tensor.shape, flat.view(torch.uint8).tolist()

    found = optional("safetensors.torch").load_file(tmp_path / "m.safetensors")
    assert found.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert described(found[name]) == described(tensor), name


def test_tensors_without_plain_memory_are_refused_by_name(torch, tmp_path):
    meta = torch.ones(2, 3, device="meta")
    for tensor in (meta, meta.T, torch.eye(2).to_sparse()):
        with pytest.raises(ValueError, match=r"'w'.*no memory"):
            gs.save(tmp_path / "m.safetensors", {"w": tensor})
    assert not list(tmp_path.iterdir())


def test_a_tensor_as_npy(torch, tmp_path):
    gs.save(tmp_path / "a.npy", torch.arange(6).reshape(2, 3).T)
    assert np.load(tmp_path / "a.npy").tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize("wait", [True, False])
def test_jax_arrays(tmp_path, wait):
    jax = optional("jax")
    grid = np.arange(6).reshape(2, 3)
    host = {name: grid.astype(name) for name in ("float32", "bfloat16", "float8_e4m3fn", "bool")}
    host |= {"scalar": np.array(3, "i4"), "empty": np.ones((0, 2), "f4")}
    if future := gs.save(tmp_path / "m", jax.device_put(host), wait=wait):
        future.result()
    found = optional("safetensors").deserialize((tmp_path / "m").read_bytes())
    assert {name: (tuple(t["shape"]), bytes(t["data"])) for name, t in found} == {
        name: (array.shape, array.tobytes()) for name, array in host.items()
    }


def test_transformers_loads_a_sharded_folder(torch, tmp_path):
    transformers = optional("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=50, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path, max_shard_size=3000)
    theirs = set(tmp_path.glob("*.safetensors"))
    model = transformers.GPT2LMHeadModel(config)
    path = tmp_path / "model.safetensors"
    gs.save(path, model.state_dict(), metadata={"format": "pt"}, shard_bytes=3000)

    ours = set(tmp_path.glob("*.safetensors"))
    assert min(len(ours), len(theirs)) > 1
    assert not ours & theirs
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(loaded[name], tensor) for name, tensor in model.state_dict().items())


def test_the_example_restores_the_step_that_it_saved(torch):
    assert example("checkpoint.py").endswith("restored step 20 exactly.")
