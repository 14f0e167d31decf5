"""The adapter has the real package's public names and signatures, and only three more."""

import importlib
import inspect
import typing

import opendal as real
import pytest
from gds_store.adapters import opendal as ours

MODULES = [name for name in real.__all__ if name.islower()] + ["options"]
UNCHANGED = ["config", "exceptions", "options", "services"]
CLASSES = [
    *(("operator", name) for name in real.operator.__all__),
    *(("file", name) for name in real.file.__all__),
    *(("layers", name) for name in real.layers.__all__ if name != "Layer"),
]


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def parameters(function):
    """The names, kinds and defaults, with the keys of a TypedDict for **options."""
    positional, keywords = [], {}
    for p in inspect.signature(function).parameters.values():
        if p.name == "options":
            (keys,) = typing.get_args(eval(p.annotation, function.__globals__))
            keywords |= dict.fromkeys(keys.__optional_keys__)
        elif p.kind == p.KEYWORD_ONLY:
            keywords[p.name] = p.default
        elif p.name != "self":
            positional.append((p.name, p.kind, p.default))
    return positional, keywords


def test_the_package():
    assert ours.__all__ == real.__all__
    assert public(ours) == {*real.__all__, "options"}
    assert ours.__version__ == real.__version__


@pytest.mark.parametrize("name", MODULES)
def test_each_module_imports_and_has_the_same_names(name):
    theirs = importlib.import_module(f"opendal.{name}")
    mine = importlib.import_module(f"{ours.__name__}.{name}")
    assert set(getattr(mine, "__all__", public(mine))) == set(theirs.__all__)
    if name in UNCHANGED:
        assert all(getattr(mine, n) is getattr(theirs, n) for n in theirs.__all__)


@pytest.mark.parametrize(("module", "name"), CLASSES)
def test_each_class_has_the_same_signatures(module, name):
    theirs, mine = (getattr(getattr(package, module), name) for package in (real, ours))
    additions = {"read_array", "read_into"} if module == "operator" else set()
    assert public(mine) == public(theirs) | additions
    if module != "file":
        assert parameters(mine) == parameters(theirs)
    for member in public(theirs):
        if callable(getattr(theirs, member)):
            assert parameters(getattr(mine, member)) == parameters(getattr(theirs, member)), member
        else:
            assert isinstance(getattr(mine, member), property)


@pytest.mark.parametrize("scheme", ["gds", "memory"])
def test_results_have_the_same_names_and_are_instances(tmp_path, scheme):
    def results(operator):
        operator.write("f", b"x")
        return {
            ours.types.Metadata: operator.stat("f"),
            ours.types.Entry: next(operator.list("f")),
            ours.capability.Capability: operator.capability(),
            ours.file.File: operator.open("f", "rb"),
        }

    theirs = results(real.Operator("fs", root=str(tmp_path)))
    for kind, result in results(ours.Operator(scheme, root=str(tmp_path))).items():
        assert isinstance(result, kind)
        assert public(result) == public(theirs[kind])


@pytest.mark.parametrize("overrides", ["", "copy=false, presign=true,write_multi_min_size=4"])
def test_the_capabilities_are_those_of_fs(tmp_path, overrides):
    theirs, mine = (
        package.Operator("fs", root=str(tmp_path))
        .layer(package.layers.CapabilityOverrideLayer(overrides))
        .capability()
        for package in (real, ours)
    )
    for name in public(theirs):
        assert getattr(mine, name) == getattr(theirs, name), name
