import os
import zipfile

import pytest

import gds_store as gs
from tests.formats.samples import index_bytes
from tests.support import MIB, optional

torch = optional("torch")


def views():
    base = torch.arange(120.0).reshape(4, 5, 6)
    return {
        "whole": base,
        "tied": base,
        "row": base[2],
        "permuted": base.permute(2, 0, 1),
        "strided": base[:, 1::2, ::3],
        "expanded": base[0, 0].expand(3, 6),
        "parameter": torch.nn.Parameter(torch.ones(3, dtype=torch.bfloat16)),
        "eighth": torch.ones(3).to(torch.float8_e4m3fn),
        "scalar": torch.tensor(True),
        "empty": torch.empty(0, 2),
    }


def assert_equal(found, expected):
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(found[name].float(), tensor.float()), name


def load(url, **options):
    return gs.load(url, device="cpu", framework="torch", **options)


@pytest.mark.parametrize("repacked", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_views_of_every_kind(tmp_path, repacked):
    torch.save(saved := views(), path := tmp_path / "m.pt")
    if repacked is not None:
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "n", "w", repacked) as new:
            for name in reversed(old.namelist()):
                new.writestr(name, old.read(name))
        path = tmp_path / "n"
    assert_equal(load(path), saved)
    assert_equal(
        gs.load(path, into={n: torch.empty(t.shape, dtype=t.dtype) for n, t in saved.items()}),
        saved,
    )
    assert torch.equal(load(path, select={"permuted": 1})["permuted"], saved["permuted"][1])


def test_only_the_wanted_range_is_read(tmp_path):
    torch.save({"big": torch.arange(4 * MIB).reshape(64, -1)}, tmp_path / "m.pt")
    sizes = []
    store = gs.Store(tmp_path, device="cpu", on_transfer=lambda t: sizes.append(t.nbytes))
    assert gs.open_array((store, "m.pt"))[63][-1] == 4 * MIB - 1
    assert sum(sizes) < MIB


def test_a_folder_of_shards(tmp_path):
    shards = {f"pytorch_model-0000{n}-of-00002.bin": {f"w{n}": torch.randn(9)} for n in (1, 2)}
    for name, tensors in shards.items():
        torch.save(tensors, tmp_path / name)
    index = index_bytes({name: file for file, tensors in shards.items() for name in tensors})
    (tmp_path / "pytorch_model.bin.index.json").write_bytes(index)
    assert_equal(load(tmp_path), {n: t for tensors in shards.values() for n, t in tensors.items()})


def test_nested_names_are_joined_and_the_rest_is_metadata(tmp_path):
    saved = {"model": {"w": torch.ones(2)}, "moments": [torch.zeros(1)], "step": 3, "of": {"a": 1}}
    torch.save(saved, path := tmp_path / "m.pt")
    with pytest.warns(UserWarning, match="'step', 'of' are no tensors"):
        assert list(load(path)) == ["model.w", "moments.0"]
    with gs.open_tensors(path) as tensors:
        assert tensors.metadata == {"step": 3, "of": {"a": 1}}
    torch.save(torch.ones(2), path)
    assert load(path).tolist() == [1, 1]


def test_a_file_without_checksums(tmp_path):
    with optional("torch.utils.serialization.config").patch("save.compute_crc32", False):
        torch.save(saved := views(), tmp_path / "m.pt")
    assert_equal(load(tmp_path / "m.pt"), saved)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("library", ["numpy", "torch", "cupy", "jax"])
def test_tied_tensors_share_their_memory(request, tmp_path, library, sharded):
    base = torch.arange(24.0).reshape(4, 6)
    saved = {"a": base, "b": base, "turned": base.T, "row": base[2], "wide": base[2].expand(9, 6)}
    torch.save(saved | {"own": base.clone()}, path := tmp_path / "m.pt")
    if sharded:
        (path := tmp_path / "index").write_bytes(
            index_bytes(dict.fromkeys([*saved, "own"], "m.pt"))
        )
    request.getfixturevalue("cupy") if library == "cupy" else optional(library)
    framework = library if library in ("torch", "jax") else None
    found = gs.load(path, device="cuda" if library == "cupy" else "cpu", framework=framework)
    assert {n: found[n].tolist() for n in saved} == {n: t.tolist() for n, t in saved.items()}
    if library == "jax":
        assert found["a"] is found["b"]
        return
    found["a"][2, 1] = base[2, 1] = -1
    assert {n: found[n].tolist() for n in saved} == {n: t.tolist() for n, t in saved.items()}
    assert found["own"][2, 1] == 13


def test_a_small_file_takes_little_memory(tmp_path):
    base = torch.ones(1 << 16)
    saved = {"mask": base[:1].expand(1 << 20, 1 << 20), "ends": [base[n:] for n in range(1, 500)]}
    torch.save(saved, path := tmp_path / "m.pt")
    with gs.open_tensors(path, device="cpu", framework="torch") as tensors:
        assert next(tensors.iterate())[1].untyped_storage().nbytes() < MIB
    storages = {tensor.untyped_storage() for tensor in load(path).values()}
    assert sum(storage.nbytes() for storage in storages) < MIB
    optional("jax")
    with pytest.raises(gs.FormatError, match="JAX has no views"):
        gs.load(path, device="cpu", framework="jax")


def test_lists_that_share_their_members_are_not_selection_and_place(tmp_path):
    def doubled(value):
        for _ in range(80):
            value = [value, value]
        return value

    (ring := []).append(ring)
    torch.save({"w": torch.ones(1), "settings": doubled(0), "ring": ring}, tmp_path / "m.pt")
    with gs.open_tensors(tmp_path / "m.pt") as tensors:
        assert (list(tensors), list(tensors.metadata)) == (["w"], ["settings", "ring"])
    torch.save(doubled(torch.ones(1)), tmp_path / "m.pt")
    with pytest.raises(gs.FormatError, match="past the limit"):
        load(tmp_path / "m.pt")


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_load_reads_other_forms_and_is_not_blamed_for_the_storage(tmp_path, zipped):
    class Failing(gs.layers.Layer):
        def around(self, call, proceed):
            if call.operation == "read" and call.nbytes >= MIB:
                raise PermissionError(13, "denied")
            return proceed()

    saved, reasons = {"x": torch.randn(MIB // 4, dtype=torch.cfloat).conj()}, []
    torch.save(saved, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    store = gs.Store(tmp_path, on_transfer=lambda t: reasons.append((t.nbytes, t.reason, t.route)))
    assert torch.equal(load((store, "m.pt"))["x"], saved["x"])
    assert "torch.load" in max(reasons)[1]
    assert max(reasons)[2] == "host"
    with pytest.raises(gs.PermissionDenied):
        load((gs.Store(tmp_path, layers=[Failing()]), "m.pt"))


class Mkdir:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_what_cannot_be_read_is_a_format_error(tmp_path):
    cases = {
        "weights_only loader refuses": ({"x": Mkdir(tmp_path / "made")}, {}),
        "name 'a.b'": ({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, {}),
        "refuses its pickle": (
            {"x": Mkdir(tmp_path / "made")},
            {"_use_new_zipfile_serialization": False},
        ),
    }
    for words, (saved, options) in cases.items():
        torch.save(saved, tmp_path / "m.pt", **options)
        with pytest.raises(gs.FormatError, match=words):
            load(tmp_path / "m.pt")
    assert not (tmp_path / "made").exists()


def test_a_storage_that_is_too_short(tmp_path):
    torch.save({"x": torch.ones(100)}, tmp_path / "m.pt")
    with zipfile.ZipFile(tmp_path / "m.pt") as old, zipfile.ZipFile(tmp_path / "n", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name)[: 399 if name.endswith("/0") else None])
    with pytest.raises(gs.FormatError, match="400 bytes of a storage that has 399"):
        load(tmp_path / "n")
