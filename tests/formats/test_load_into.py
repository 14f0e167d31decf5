"""Filling the caller's tensors."""

import numpy as np
import pytest

import gds_store as gs
from tests import support
from tests.formats import samples
from tests.formats.samples import assert_same, in_memory, numbers

TENSORS = {"a": numbers(6, 8), "b": numbers(5, dtype="i8", start=1)}


@pytest.fixture(params=["numpy", "cupy"])
def xp(request):
    return np if request.param == "numpy" else request.getfixturevalue("cupy")


@pytest.fixture
def location():
    return in_memory(samples.safetensors_bytes(TENSORS))


def blanks():
    return {name: np.zeros_like(tensor) for name, tensor in TENSORS.items()}


def test_the_callers_arrays_come_back_filled(location, xp):
    into = {"a": xp.asarray(blanks()["a"]), "b": blanks()["b"]}
    filled = gs.load(location, into=into)
    assert_same(into, TENSORS)
    assert all(filled[name] is into[name] for name in into)


@pytest.mark.parametrize("block_bytes", [40, 1 << 20])
@pytest.mark.parametrize(
    "view", [lambda a: a[:8, :6].T, lambda a: a[1:13:2, 3:11], lambda a: a[7:1:-1, 15::-2]]
)
def test_strided_arrays_are_filled_and_their_gaps_kept(
    location, xp, view, block_bytes, monkeypatch
):
    monkeypatch.setattr("gds_store.formats.arrays.read.BLOCK_BYTES", block_bytes)
    expected = np.full((16, 16), -1, "f4")
    whole = xp.asarray(expected.copy())
    view(expected)[...] = TENSORS["a"]
    gs.load(location, select=["a"], into={"a": view(whole)})
    assert_same(whole, expected)


def test_a_rank_fills_its_columns(location, xp):
    into = {"a": xp.asarray(np.zeros((6, 4), "f4")), "b": blanks()["b"]}
    assert list(gs.load(location, select={"a": np.s_[:, 4:]}, into=into)) == ["a"]
    assert_same(into, {"a": TENSORS["a"][:, 4:], "b": blanks()["b"]})


@pytest.mark.parametrize("array", [numbers(3, 4), np.asfortranarray(numbers(3, 4, dtype=">f4"))])
def test_a_npy_file_fills_one_array(xp, array):
    location, out = in_memory(samples.npy_bytes(array)), xp.empty((3, 4), "f4")
    assert gs.load(location, into=out) is out
    assert_same(out, array)
    with pytest.raises(TypeError, match="must be one array"):
        gs.load(location, into={"x": out})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"b": np.zeros(6, "i8")},
            ValueError,
            r"'b': its shape is \(6,\), and the file gives \(5,\)",
        ),
        (
            {"b": np.zeros(5, "f8")},
            ValueError,
            "'b': its dtype is float64, and the file gives int64",
        ),
        ({"c": np.zeros(1)}, ValueError, "the file lacks: 'c'"),
        ({"b": np.frombuffer(bytes(40), "i8")}, ValueError, "'b': .*read-only"),
        ({"b": np.frombuffer(bytes(80), "i8")[::2]}, ValueError, "'b': .*read-only"),
        ({"b": np.broadcast_to(np.int64(0), 5)}, ValueError, "'b': it is broadcast"),
        ({"b": [0] * 5}, TypeError, "'b': list is not an array"),
    ],
)
def test_nothing_is_written_unless_all_fits(location, change, error, message):
    into = blanks() | change
    with pytest.raises(error, match=message):
        gs.load(location, into=into)
    assert not into["a"].any()


def test_options_that_contradict_into(location):
    with pytest.raises(ValueError, match="device"):
        gs.load(location, into=blanks(), device="cpu")
    with pytest.raises(ValueError, match="into lacks: 'b'"):
        gs.load(location, into={"a": blanks()["a"]}, select=["a", "b"])
    with pytest.raises(TypeError, match="must be a mapping"):
        gs.load(location, into=blanks()["a"])


def test_tensors_without_a_place_are_named_unless_they_are_left_out(location, recwarn):
    into = {"a": blanks()["a"]}
    gs.load(location, into=into, select=lambda name: name != "b")
    assert not recwarn
    with pytest.warns(UserWarning, match="into lacks 'b'") as caught:
        assert_same(gs.load(location, into=into), {"a": TENSORS["a"]})
    assert caught[0].filename == __file__


def test_work_that_is_queued_on_the_target_comes_first(location, cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        out = cupy.empty((8, 6), "f4").T
        for _ in range(20):
            out.T.data.memset_async(0xFF, out.nbytes, stream)
        gs.load(location, select=["a"], into={"a": out})
    stream.synchronize()
    assert_same(out, TENSORS["a"])


def tied_model(torch, seed):
    torch.manual_seed(seed)
    layers = torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9)
    model = torch.nn.Sequential(*layers)
    model[2].weight = model[0].weight
    model.conv = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    return model


@pytest.mark.parametrize("dropped", ["0.weight", "2.weight", None])
@pytest.mark.parametrize("keep_vars", [False, True])
def test_a_module_with_parameters_and_tied_and_strided_weights(dropped, keep_vars):
    torch = support.optional("torch")
    saved = {name: t.numpy().copy() for name, t in tied_model(torch, 0).state_dict().items()}
    location = in_memory(samples.safetensors_bytes({n: saved[n] for n in saved if n != dropped}))
    model = tied_model(torch, 1)
    assert not model.conv.weight.is_contiguous()
    gs.load(location, into=model.state_dict(keep_vars=keep_vars))
    assert_same(model.state_dict(), saved)
    assert model[2].weight is model[0].weight
    assert model[0].weight.requires_grad


def test_meta_tensors_are_refused_by_name(location):
    into = blanks() | {"b": support.optional("torch").empty(5, device="meta")}
    with pytest.raises(ValueError, match=r"meta tensors.*'b'.*load_model.*to_empty.*garbage"):
        gs.load(location, into=into)


@pytest.mark.parametrize("view", [lambda tensor: tensor, lambda tensor: tensor.T])
def test_autograd_refuses_a_gradient_of_overwritten_weights(view):
    torch = support.optional("torch")
    location = in_memory(samples.npz_bytes({"w": numbers(2, 2)}))
    weight = torch.ones(2, 2, requires_grad=True)
    loss = (weight * weight).sum()
    gs.load(location, into={"w": view(weight.detach())})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        frozen = view(torch.ones(2, 2))
    assert gs.load(location, into={"w": frozen})["w"].tolist() == [[0, 1], [2, 3]]


def test_the_default_device_of_pytorch_has_no_say():
    torch = support.optional("torch")
    location = in_memory(samples.npz_bytes({"empty": numbers(0, 2), "full": numbers(2)}))
    with torch.device("meta"):
        loaded = gs.load(location, framework="torch")
    assert [tensor.device.type for tensor in loaded.values()] == ["cpu", "cpu"]
