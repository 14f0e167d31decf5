"""The bounds on other libraries: declared, tested, and named in an error."""

import re
import tomllib

import pytest

import gds_store as gs
from gds_store.extras import OLDEST, check_release
from tests.support import REPOSITORY, optional, python


def test_each_bound_is_declared_documented_and_run():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    declared = [name for names in project["optional-dependencies"].values() for name in names]
    files = "tests/oldest/run", "tests/oldest/requirements.txt", "Makefile"
    pins = "".join((REPOSITORY / name).read_text() for name in files)
    manual = (REPOSITORY / "docs/install.md").read_text().lower()
    for name, version in OLDEST.items():
        assert f"{name}>={version}" in declared
        assert re.search(rf"{name}==?{re.escape(version)}(\.0)*\b(?!\.)", pins)
        assert f"{name.lower()} | {version} |" in manual


def test_versions_are_compared_as_numbers():
    def check(version):
        check_release(type("torch", (), {"__version__": version}), "this")

    for version in "2.8.0", "2.8.0a0+git1", "2.10.0+cu128", "3.0", "unknown":
        check(version)
    for version in "2.7.1+cpu", "1.13.0":
        with pytest.raises(
            ImportError, match=re.escape(f"2.8 or later, and this is torch {version}")
        ):
            check(version)


@pytest.mark.parametrize("name", ["torch", "transformers"])
def test_an_adapter_names_the_version(name):
    optional("torch"), optional(name)
    code = f"""
        import {name}
        {name}.__version__ = "2.4.1"
        try:
            import gds_store.adapters.{name}
        except ImportError as error:
            print(error)
    """
    assert f"needs {name} {OLDEST[name]} or later, and this is {name} 2.4.1" in python(code)


def test_a_reader_names_the_version_and_does_not_blame_the_file(tmp_path, monkeypatch):
    pa, h5py = optional("pyarrow"), optional("h5py")
    optional("pyarrow.parquet").write_table(pa.table({"a": [1]}), tmp_path / "a.parquet")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = [1]
    for library, read, name in [
        (pa, gs.read_table, "a.parquet"),
        (pa, gs.Flow.from_table, "a.parquet"),
        (h5py, gs.open_array, "a.h5"),
    ]:
        monkeypatch.setattr(library, "__version__", "2.1.0")
        with pytest.raises(ImportError, match=rf"this is {library.__name__} 2\.1\.0"):
            read(tmp_path / name)


@pytest.mark.parametrize(
    ("version", "has_registry", "words"),
    [
        ("0.11.0", True, "needs vllm 0.36 or later, and this is vllm 0.11.0"),
        ("99.0", True, "cannot load for vLLM 99.0"),
        ("0.8.5", False, "started"),
    ],
)
def test_a_vllm_that_does_not_fit_starts_and_says_why_if_we_are_chosen(
    tmp_path, version, has_registry, words
):
    (loaders := tmp_path / "vllm/model_executor/model_loader").mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").write_text(f"__version__ = {version!r}; chosen = []")
    (loaders / "default_loader.py").write_text("class DefaultModelLoader: ...")
    registry = "import vllm\ndef register_model_loader(name): return vllm.chosen.append"
    (loaders / "__init__.py").write_text(registry * has_registry)
    code = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import vllm, gds_store.adapters.vllm as plugin
        plugin.register()
        print("started")
        for loader in vllm.chosen:
            try:
                loader(None)
            except ImportError as error:
                print(error)
    """
    assert words in python(code, tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
def test_an_old_pytorch_or_jax_is_named_and_the_file_is_not_blamed(tmp_path, monkeypatch, zipped):
    torch, jax = optional("torch"), optional("jax")
    torch.save({"a": torch.ones(1)}, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    monkeypatch.setattr(torch, "__version__", "2.7.1")
    monkeypatch.setattr(jax, "__version__", "0.5.3")
    with pytest.raises(ImportError, match=r"torch 2\.8 or later, and this is torch 2\.7\.1"):
        gs.load(tmp_path / "m.pt", device="cpu")
    with pytest.raises(ImportError, match=r"jax 0\.6 or later"):
        gs.Store(tmp_path, device="cpu", framework="jax").read("m.pt")
