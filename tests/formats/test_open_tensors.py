import pickle

import numpy as np
import pytest

import gds_store as gs
from gds_store.formats.tensors import allocate
from tests.formats.samples import assert_same, numbers, replace, safetensors_bytes, write_shards
from tests.support import MIB, open_descriptors, optional

TENSORS = {"w": numbers(64, 200), "b": numbers(8, dtype="i8"), "one": numbers(), "none": numbers(0)}


@pytest.fixture
def path(tmp_path):
    text = {"step": "7"}
    optional("safetensors.numpy").save_file(TENSORS, path := tmp_path / "m.safetensors", text)
    return path


def counted(path, **options):
    sizes = []
    store = gs.Store(path.parent, on_transfer=lambda t: sizes.append(t.nbytes), **options)
    return (store, path.name), sizes


@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_it_is_a_mapping_of_lazy_arrays(path, device):
    with gs.open_tensors(path, device=device) as tensors:
        assert tensors.metadata == {"step": "7"}
        layouts = {name: (lazy.shape, lazy.dtype) for name, lazy in tensors.items()}
        assert layouts == {name: (a.shape, a.dtype) for name, a in TENSORS.items()}
        assert_same({name: lazy[...] for name, lazy in tensors.items()}, TENSORS)
        assert_same(tensors["w"][:, :64], TENSORS["w"][:, :64])
        assert_same(dict(tensors.iterate(ahead_bytes=1)), TENSORS)
        assert_same(dict(tensors.iterate({"w": np.s_[3]})), {"w": TENSORS["w"][3]})
        with pytest.raises(KeyError, match="lacks 'x'"):
            tensors.iterate(["x"])
        assert tensors.get("x") is None


def test_it_holds_one_version_until_it_is_closed(path):
    before = open_descriptors()
    with gs.open_tensors(path, device="cpu") as tensors:
        copy = pickle.loads(pickle.dumps(tensors["b"]))
        assert_same(copy[:], TENSORS["b"])
        replace(path, safetensors_bytes({"b": -TENSORS["b"]}))
        assert_same(tensors["b"][:], TENSORS["b"])
    assert open_descriptors() <= before
    for lazy in (copy, tensors["b"]):
        with pytest.raises(gs.Changed):
            lazy[:]


@pytest.mark.parametrize("framework", [None, "torch"])
def test_tiny_tensors_take_few_reads_and_own_their_memory(tmp_path, framework, monkeypatch):
    optional("torch")
    monkeypatch.setattr(allocate, "_RUN_BYTES", 1 << 16)
    values = {f"t{n:04}": numbers(8, 8, start=n) for n in range(3000)}
    replace(path := tmp_path / "m.safetensors", safetensors_bytes(values))
    location, sizes = counted(path, device="cpu", framework=framework)
    with gs.open_tensors(location) as tensors:
        assert_same(found := {name: lazy[...] for name, lazy in tensors.items()}, values)
    assert len(sizes) < 12
    assert sum(sizes) < 2.1 * path.stat().st_size
    for arrays in (found, gs.load(location)):
        assert_same(arrays, values)
        assert framework or arrays["t0007"].flags.owndata


def test_iterating_reads_no_further_ahead_than_it_may(tmp_path):
    write_shards(tmp_path, [{f"{s}.{n}": numbers(MIB // 4) for n in range(8)} for s in range(3)])
    location, sizes = counted(tmp_path / "model.safetensors", device="cpu")
    with gs.open_tensors(location) as tensors:
        sizes.clear()
        for given, (_, array) in enumerate(tensors.iterate(ahead_bytes=8 * MIB), 1):
            assert sum(sizes) - given * array.nbytes <= 8 * MIB
    assert (given, sum(sizes)) == (24, 24 * MIB)


def test_rename_applies_before_select_and_into(path):
    assert list(gs.load(path, rename={"w": "weight"}, select=["weight"])) == ["weight"]
    into = {f"m.{name}": np.empty_like(array) for name, array in TENSORS.items()}
    assert_same(gs.load(path, into=into, rename="m.{}".format)["m.w"], TENSORS["w"])
    with pytest.raises(ValueError, match="'b' for both"):
        gs.load(path, rename={"w": "b"})
    with pytest.raises(TypeError, match="None for"):
        gs.load(path, rename={"w": "v"}.get)
    with pytest.warns(UserWarning, match="rename has names that the file lacks: 'x'"):
        gs.load(path, rename={"x": "y"})


@pytest.mark.parametrize("source", ["float32", "float64", "bfloat16", "float8_e4m3fn", "int32"])
@pytest.mark.parametrize("target", ["float32", "float16", "bfloat16"])
def test_a_cast_rounds_as_pytorch_does(tmp_path, source, target, monkeypatch):
    torch = optional("torch")
    monkeypatch.setattr("gds_store.formats.arrays.read.BLOCK_BYTES", 1000)
    saved = (torch.randn(50, 60, dtype=torch.float64) * 100).clamp(-400, 400)
    saved = saved.to(getattr(torch, source))
    gs.save(path := tmp_path / "m.safetensors", {"a": saved, "b": saved})
    expected = saved.to(getattr(torch, target))
    into = {"a": torch.empty_like(expected), "b": torch.empty_like(expected.T.contiguous()).T}
    gs.load(path, into=into, cast=True)
    assert all(torch.equal(tensor, expected) for tensor in into.values())


def test_a_cast_into_a_gpu(path, cupy):
    into = {"w": cupy.empty((64, 200), "f8")}
    assert_same(gs.load(path, into=into, select="w", cast=True)["w"], TENSORS["w"].astype("f8"))


def test_a_cast_loses_no_more_than_rounding(tmp_path):
    gs.save(path := tmp_path / "m.safetensors", {"f": np.array([0.5]), "i": np.array([300])})
    for name, words in {"f": "cannot be cast", "i": "do not fit in int8"}.items():
        with pytest.raises(ValueError, match=words):
            gs.load(path, into={name: np.empty(1, "i1")}, select=name, cast=True)
    with pytest.raises(ValueError, match="into, which is not given"):
        gs.load(path, cast=True)
