"""Whole files, on every service and route, and into every library."""

import gc
import io
import tracemalloc
import weakref
import zipfile

import ml_dtypes
import numpy as np
import pytest

import gds_store as gs
from tests import models, support
from tests.formats import samples
from tests.formats.samples import assert_same, in_memory, numbers, one_tensor, to_numpy

TENSORS = {
    "bytes": numbers(3, dtype="u1"),
    "matrix": numbers(70, 300),
    "scalar": np.array(2.5),
    "empty": numbers(0, 3),
    "naïve/name": numbers(5, dtype="i2"),
}
ONE_AND_MINUS_TWO = {
    "BF16": ("bfloat16", "803f00c0"),
    "F16": ("float16", "003c00c0"),
    "F8_E4M3": ("float8_e4m3fn", "38c0"),
    "F8_E5M2": ("float8_e5m2", "3cc0"),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", "40c8"),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", "40c4"),
}


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cupy")
    return request.param


@pytest.mark.parametrize(
    "names",
    [
        *(f"{s}-{r}" for s in ("fs", "direct", "http") for r in ("host", "bounce")),
        "fs-cufile",
        "s3-host",
    ],
)
def test_every_format_by_every_route(make_setup, set_piece_bytes, names):
    setup, transfers = make_setup(*names.split("-")), []
    set_piece_bytes(32 << 10)
    store = setup.open_store(on_transfer=transfers.append)
    files = {
        "a": (samples.safetensors_bytes(TENSORS), TENSORS),
        "b": (samples.npz_bytes(TENSORS), TENSORS),
        "c": (samples.npy_bytes(TENSORS["matrix"]), TENSORS["matrix"]),
    }
    for path, (payload, expected) in files.items():
        setup.backend.put(path, payload)
        assert_same(loaded := gs.load((store, path)), expected)
        assert transfers[-1].route == setup.route
    assert isinstance(loaded, setup.memory.array_type)
    setup.backend.put("model/a", files["a"][0])
    setup.backend.put(
        "model/model.safetensors.index.json", samples.index_bytes(dict.fromkeys(TENSORS, "a"))
    )
    for path in ("model", "model/", "model/model.safetensors"):
        assert_same(gs.load((store, path)), TENSORS)


def test_urls_and_paths(tmp_path, site):
    np.save(path := tmp_path / "a b.npy", numbers(3))
    for url in (path, str(path), path.as_uri(), f"{site.url}/a%20b.npy"):
        assert_same(gs.load(url, device="cpu"), numbers(3))


def test_a_file_takes_one_transfer_and_a_part_only_its_bytes():
    transfers = []
    location = in_memory(samples.safetensors_bytes(TENSORS), on_transfer=transfers.append)
    gs.load(location)
    assert [t.nbytes for t in transfers[1:]] == [sum(t.nbytes for t in TENSORS.values())]
    parts = gs.load(location, select={"matrix": np.s_[:, 100:200], "bytes": slice(1, None)})
    assert_same(parts, {"matrix": TENSORS["matrix"][:, 100:200], "bytes": TENSORS["bytes"][1:]})
    assert [t.nbytes for t in transfers[3:]] == [70 * 100 * 4 + 2]


@pytest.mark.parametrize("encode", [samples.safetensors_bytes, samples.npz_bytes])
def test_select(encode):
    location = in_memory(encode(TENSORS))
    assert list(gs.load(location, select=iter(["scalar", "bytes"]))) == ["scalar", "bytes"]
    assert list(gs.load(location, select="matrix")) == ["matrix"]
    assert list(gs.load(location, select=lambda name: "/" in name)) == ["naïve/name"]
    assert gs.load(location, select=[]) == {}
    with pytest.raises(KeyError, match="lacks 'matrices'"):
        gs.load(location, select=["matrix", "matrices"])
    with pytest.raises(IndexError, match="'matrix': index 70 is out of bounds"):
        gs.load(location, select={"matrix": 70})


@pytest.mark.parametrize("select", [slice(2), [0], ["x"]])
def test_a_npy_file_has_nothing_to_select(select):
    with pytest.raises(TypeError, match="use open_array"):
        gs.load(in_memory(samples.npy_bytes(numbers(3))), select=select)


@pytest.mark.parametrize("padding", range(4))
def test_tensors_are_aligned_wherever_they_lie_in_the_file(tmp_path, device, padding):
    large = numbers(600_000)
    header = (
        b'{"a":{"dtype":"U8","shape":[3],"data_offsets":[0,3]},'
        b'"b":{"dtype":"F32","shape":[3],"data_offsets":[3,15]},'
        b'"c":{"dtype":"F32","shape":[600000],"data_offsets":[15,2400015]}}'
    )
    data = b"\1\2\3" + numbers(3).tobytes() + large.tobytes()
    (tmp_path / "f").write_bytes(samples.framed(header + b" " * padding, data))
    loaded = gs.load((gs.Store(tmp_path, page_cache="bypass"), "f"), device=device)
    assert_same(loaded, {"a": np.uint8([1, 2, 3]), "b": numbers(3), "c": large})
    for array in loaded.values():
        assert (array.ctypes.data if device == "cpu" else array.data.ptr) % 16 == 0


@pytest.mark.parametrize("code", ONE_AND_MINUS_TWO)
def test_small_floats(code, device):
    name, data = ONE_AND_MINUS_TWO[code]
    array = gs.load(in_memory(one_tensor(code, [2], bytes.fromhex(data))), device=device)["x"]
    assert (array.dtype.name, to_numpy(array).astype("f4").tolist()) == (name, [1, -2])


def test_powers_of_two(device):
    array = gs.load(in_memory(one_tensor("F8_E8M0", [2], b"\x7f\x81")), device=device)["x"]
    assert_same(array, np.array([1, 4], ml_dtypes.float8_e8m0fnu))


@pytest.mark.parametrize(
    ("code", "shape", "packed"),
    [
        ("F4", [3, 4], (3, 2)),
        ("F4", [4, 3], (6,)),
        ("F6_E2M3", [2, 4], (2, 3)),
        ("F6_E3M2", [8], (6,)),
    ],
)
def test_items_smaller_than_a_byte_stay_packed(code, shape, packed, device):
    loaded = gs.load(in_memory(one_tensor(code, shape, bytes(range(6)))), device=device)
    assert_same(loaded, {"x": numbers(*packed, dtype="u1")})


def test_every_dtype_of_pytorch_is_as_the_reference_gives_it(tmp_path):
    torch, reference = support.optional("torch"), support.optional("safetensors.torch")
    names = [name for name, _ in ONE_AND_MINUS_TWO.values()]
    names += [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
    names += ["bool", "float32", "float64", "complex64", "float8_e8m0fnu", "float4_e2m1fn_x2"]
    raw = torch.from_numpy(numbers(2, 16, dtype="u1") % 3 % 2)
    path = tmp_path / "f"
    reference.save_file({name: raw.clone().view(getattr(torch, name)) for name in names}, path)
    expected = reference.load_file(path)
    into = {name: torch.empty_like(tensor) for name, tensor in expected.items()}
    for loaded in (gs.load(path, device="cpu", framework="torch"), gs.load(path, into=into)):
        for name, tensor in expected.items():
            assert (loaded[name].dtype, loaded[name].shape) == (tensor.dtype, tensor.shape)
            assert torch.equal(loaded[name].view(torch.uint8), raw)


def test_no_tensors_at_all():
    assert gs.load(in_memory(samples.framed({}))) == {}
    assert gs.load(in_memory(samples.npz_bytes({}))) == {}


AWKWARD = {
    "big_endian": np.array([1, 2, 3], ">i4"),
    "fortran": np.asfortranarray(numbers(3, 4, 5)),
    "both": np.asfortranarray(numbers(3, 4, dtype=">c8")),
    "scalar": np.array(7, ">i2"),
    "empty": np.asfortranarray(numbers(2, 0, 3)),
    "large": np.asfortranarray(numbers(700, 800)),
}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_byte_orders_and_fortran_order(device, save):
    loaded = gs.load(in_memory(samples.npz_bytes(AWKWARD, save)), device=device)
    assert_same(loaded, AWKWARD)
    assert loaded["big_endian"].dtype.isnative == (device == "cuda")


@pytest.mark.parametrize(
    ("save", "name", "index", "reason"),
    [
        (np.savez, "swapped", np.s_[::2], "the items are rearranged on the host"),
        (np.savez, "plain", np.s_[::2], "the items are rearranged on the host"),
        (np.savez_compressed, "plain", ..., "the member is expanded on the host"),
    ],
)
def test_a_detour_on_the_way_to_the_gpu_is_reported(cupy, save, name, index, reason):
    plain, transfers = np.frombuffer(support.noise(400_000), "<i4"), []
    payload = samples.npz_bytes(arrays := {"plain": plain, "swapped": plain.astype(">i4")}, save)
    location = in_memory(payload, on_transfer=transfers.append)
    for device, route in (("cuda", "bounce"), ("cpu", "host")):
        transfers.clear()
        assert_same(
            gs.load(location, select={name: index}, device=device)[name], arrays[name][index]
        )
        largest = max(transfers)
        assert (largest.route, largest.reason.startswith(reason)) == (route, device == "cuda")


def test_small_compressed_members_share_their_reads():
    arrays, transfers = {f"a{n}": numbers(3, start=n) for n in range(100)}, []
    payload = samples.npz_bytes(arrays, np.savez_compressed)
    assert_same(gs.load(in_memory(payload, on_transfer=transfers.append)), arrays)
    assert len(transfers) < 20


def test_required_gds_is_never_passed_by(make_setup):
    setup = make_setup("fs", "cufile")
    setup.backend.put("f", samples.npz_bytes(AWKWARD | {"row": numbers(9)}))
    setup.backend.put("packed", samples.npz_bytes(AWKWARD, np.savez_compressed))
    location = setup.open_store(), "f"
    assert_same(gs.load(location, select={"row": np.s_[::-1]}), {"row": numbers(9)[::-1]})
    assert_same(gs.load(location, select="big_endian"), {"big_endian": AWKWARD["big_endian"]})
    with pytest.raises(gs.GdsUnavailable, match="on the host"):
        gs.load((location[0], "packed"), select="big_endian")
    assert_same(gs.load(location, select="both", device="cpu"), {"both": AWKWARD["both"]})


@pytest.mark.parametrize(("framework", "kind"), [("torch", "Tensor"), ("jax", "Array")])
def test_frameworks(framework, kind):
    kind = getattr(support.optional(framework), kind)
    payload = samples.npz_bytes(AWKWARD)
    loaded = gs.load(in_memory(payload), framework=framework)
    assert_same(loaded, AWKWARD)
    assert all(isinstance(array, kind) for array in loaded.values())
    halves = gs.load(in_memory(one_tensor("BF16", [2], b"\x80\x3f\0\xc0"), framework=framework))
    assert isinstance(halves["x"], kind)
    assert halves["x"].tolist() == [1, -2]


@pytest.mark.parametrize("dtype", ["U3", "M8[s]", "longdouble"])
@pytest.mark.parametrize("library", ["CuPy", "PyTorch", "JAX"])
def test_a_dtype_that_the_library_lacks(request, library, dtype):
    if library == "CuPy":
        request.getfixturevalue("cupy")
        options = {"device": "cuda"}
    else:
        options = {"framework": support.optional(library.lower().removeprefix("py")).__name__}
    location = in_memory(samples.npz_bytes({"odd": np.zeros(2, dtype)}))
    with pytest.raises(TypeError, match=f"'odd': {library} has no dtype .*device=\"cpu\""):
        gs.load(location, **options)


def test_jax_does_not_narrow_in_silence():
    support.optional("jax")
    with pytest.raises(ValueError, match=r"'x'.*jax_enable_x64"):
        gs.load(in_memory(one_tensor("I64", [1], bytes(8))), framework="jax")


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_records_in_every_version_of_npy(version):
    name = "größe\\" + "名" * (version == (3, 0))
    records = np.array([(1, "ab", [2, 3])], [(name, ">i4"), ("text", "U2"), ("pair", "f4", 2)])
    assert_same(gs.load(in_memory(samples.npy_bytes(records, version))), records)


@pytest.mark.parametrize("extra_bytes", [1, 2000])
def test_a_member_whose_two_headers_differ_in_length(extra_bytes):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        member = zipfile.ZipInfo("x.npy")
        member.extra = b"\xfe\xca" + extra_bytes.to_bytes(2, "little") + bytes(extra_bytes)
        archive.writestr(member, samples.npy_bytes(numbers(9)))
        member.extra = b""
    assert_same(gs.load(in_memory(file.getvalue())), {"x": numbers(9)})
    assert_same(gs.open_array(in_memory(file.getvalue()))[2:5], numbers(9)[2:5])


def test_one_tensor_keeps_no_other_alive():
    tensors = {f"{size}-{n}": numbers(size) for size in (4, 30_000, 600_000) for n in range(2)}
    loaded = gs.load(in_memory(samples.safetensors_bytes(tensors)))
    owners = {
        name: weakref.ref(array if array.base is None else array.base)
        for name, array in loaded.items()
    }
    kept = {name: loaded[name] for name in tensors if name.endswith("0")}
    del loaded
    gc.collect()
    assert {name for name, owner in owners.items() if owner() is not None} == kept.keys()


def test_pytorch_can_save_what_was_loaded():
    torch = support.optional("torch")
    loaded = gs.load(in_memory(samples.safetensors_bytes(TENSORS)), framework="torch")
    torch.save(loaded, file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue())), TENSORS)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_staging_does_not_grow_with_the_array(monkeypatch, save):
    monkeypatch.setattr("gds_store.formats.arrays.read.BLOCK_BYTES", 256 << 10)
    array = numbers(2048, 1, dtype=">i4").repeat(1024, axis=1).astype(">i4")
    location, out = in_memory(samples.npz_bytes({"x": array}, save)), np.empty((1024, 2048), "i4").T
    tracemalloc.start()
    try:
        gs.load(location, into={"x": out})
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < array.nbytes / 4
    assert_same(out, array)


def test_every_tensor_of_a_real_model(device):
    support.optional("huggingface_hub")
    path = models.cached("gpt2") or support.lacking("GPT-2")
    loaded = gs.load(path.parents[2], device=device)
    with support.optional("safetensors").safe_open(path, "np") as reference:
        assert sorted(loaded) == sorted(reference.keys())
        for name in list(loaded):
            found, expected = to_numpy(loaded.pop(name)), reference.get_tensor(name)
            assert found.dtype == expected.dtype
            assert np.array_equal(found, expected)


def test_the_example_gives_the_outputs_of_the_usual_loader():
    support.optional("torch"), support.optional("transformers")
    path = models.cached("distilgpt2") or support.lacking("DistilGPT2")
    assert "the logits equal" in support.example("load_model.py", path.parent, HF_HUB_OFFLINE="1")


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_tiny_big_endian_array_keeps_its_values(framework, tmp_path):
    support.optional(framework)
    np.save(tmp_path / "a.npy", np.arange(4, dtype=">f4"))
    assert gs.load(tmp_path / "a.npy", framework=framework, device="cpu").tolist() == [0, 1, 2, 3]
