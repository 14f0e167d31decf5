"""PyTorch's tensors by each route, through saves, and through TensorCache."""

import numpy as np
import pytest

import gds_store as gs
from tests.gpu.tensors import assert_same, floats, in_new_process, needs_a_card, random
from tests.support import MIB, noise, optional

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["bounce", "cufile"])
def route(request, device):
    if device == "cpu":
        return "host"
    if request.param == "cufile":
        request.getfixturevalue("working_cufile")
    return request.param


@pytest.mark.parametrize("size", [1, 4096, 5 * MIB + 3, 40 * MIB + 1])
def test_a_round_trip(tmp_path, device, route, size):
    (tmp_path / "original").write_bytes(payload := noise(size))
    transfers = []
    store = gs.Store(
        tmp_path,
        device=device,
        framework="torch",
        gds="require" if route == "cufile" else "never",
        staging_bytes=16 * MIB,
        on_transfer=transfers.append,
    )
    tensor = store.read("original")
    store.write("copy", tensor, durable=False)
    assert tensor.device.type == device
    assert tensor.cpu().numpy().tobytes() == (tmp_path / "copy").read_bytes() == payload
    assert [transfer.route for transfer in transfers] == [route, route]


def test_more_ranges_than_a_driver_takes_in_one_batch(tmp_path, device):
    rows = np.frombuffer(noise(70_000 * 64), "u1").reshape(-1, 64)
    rows.tofile(tmp_path / "rows")
    chosen = np.random.default_rng(0).permutation(len(rows))
    store = gs.Store(tmp_path, device=device, framework="torch")
    assert (
        store.read_ranges("rows", chosen * 64, 64).cpu().numpy().tobytes() == rows[chosen].tobytes()
    )


def test_a_save_that_does_not_wait_has_the_values_at_its_call(tmp_path, torch, device):
    values = {"large": random(3000, 1000), "small": random(7, dtype="bfloat16")}
    tensors = {name: value.to(device, copy=True) for name, value in values.items()}
    future = gs.save(tmp_path / "model.safetensors", tensors, wait=False)
    for name, tensor in tensors.items():
        tensor.copy_(torch.zeros_like(values[name]))
    future.result()
    saved = optional("safetensors.torch").load_file(tmp_path / "model.safetensors")
    assert_same(saved, values, "cpu")


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_tensor_cache_scatters_into_pages(tmp_path, torch, device, tier):
    value = random(60_000, 8, dtype="bfloat16")
    pages = torch.zeros(60_000, 2, 8, dtype=torch.bfloat16).to(device)
    tiers = {f"{tier}_bytes": 64 * MIB, "disk": tmp_path if tier == "disk" else None}
    if (tier, device) == ("device", "cpu"):
        tiers["host_bytes"] = 64 * MIB
    with gs.TensorCache(**tiers) as cache:
        cache.put("block", value.to(device))
        assert_same(cache.get("block"), value, device)
        cache.get("block", out=pages[:, 1])
    assert_same(pages, torch.stack([torch.zeros_like(value), value], 1), device)


def use_expandable_segments(folder, device):
    """A tensor spans several mappings of 20 MiB, and the next reuses unmapped addresses."""
    torch = optional("torch")
    store = gs.Store(folder, device=device, framework="torch")
    for seed in range(2):
        value = random(45 * MIB // 4, seed=seed)
        store.write("values", tensor := value.to(device), durable=False)
        assert_same(floats(store.read("values")), value, device)
        with gs.TensorCache(device_bytes=128 * MIB, host_bytes=128 * MIB) as cache:
            cache.put("values", tensor)
            others = [f"cuda:{n}" for n in range(torch.cuda.device_count())][:2]
            for other in others if device == "cuda" else [device]:
                assert_same(cache.get("values", device=other), value, device)
        if device == "cuda":
            assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
            del tensor
            torch.cuda.empty_cache()


def test_expandable_segments(tmp_path, device):
    needs_a_card(device, "mapped memory")
    setting = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    in_new_process(use_expandable_segments, tmp_path, device, **setting)
