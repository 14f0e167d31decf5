"""Imports point down only, and each heavy library has one door."""

import ast
import graphlib
import importlib
import inspect

import pytest

from tests.support import REPOSITORY, python
from tests.surface import RAW_MEMBERS

# From the bottom up. A part may import itself and those before it.
PARTS = [
    *(
        "errors",
        "checks",
        "extras",
        "histogram",
        "system",
        "runtime",
        "_core",
        "core",
        "paths",
        "ranges",
    ),
    *("machine", "memory", "transfer", "services", "cache", "layers", "routes", "store"),
    *("files", "aio"),
    *("formats", "cache/arrays", "flow", "raw", "cluster", "__init__", "cli"),
]
DOORS = {"cupy": "memory/cuda.py", "kvikio": "routes/cufile.py"}
PACKAGE = REPOSITORY / "gds_store"


ADAPTERS = sorted(REPOSITORY.glob("adapters/**/*.py"))


def name_of(path):
    """The module's name once it is installed."""
    parts = path.relative_to(REPOSITORY).with_suffix("").parts
    return ".".join(["gds_store", *parts[parts[0] == "gds_store" :]]).removesuffix(".__init__")


def imports(path):
    """Each imported name after the names of its module, whatever block it lies in."""
    package = name_of(path.with_name("__init__.py")).split(".")
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) + 1 - node.level] if node.level else []
            module = [*above, *(node.module.split(".") if node.module else ())]
            yield from ([*module, alias.name] for alias in node.names)


@pytest.mark.parametrize(
    "path", sorted(PACKAGE.rglob("*.py")), ids=lambda p: str(p.relative_to(PACKAGE))
)
def test_imports_point_down(path):
    relative = path.relative_to(PACKAGE)
    part = "cache/arrays" if relative.match("cache/arrays/*") else relative.parts[0]
    allowed = PARTS[: PARTS.index(part.removesuffix(".py")) + 1]
    for top, *rest in imports(path):
        if top == "gds_store":
            assert (rest[0] if rest and rest[0] in PARTS else "__init__") in allowed, rest
        assert DOORS.get(top, str(relative)) == str(relative)


@pytest.mark.parametrize("path", ADAPTERS, ids=lambda p: p.name)
def test_adapters_leave_cuda_and_the_command_line_alone(path):
    for names in imports(path):
        assert names[0] not in DOORS
        assert names[:2] != ["gds_store", "cli"]


def test_adapters_stand_on_the_users_api_and_on_raw():
    ours = {name_of(path) for path in PACKAGE.rglob("*.py")}
    imported = {
        ".".join(names if ".".join(names) in ours else names[:-1])
        for path in ADAPTERS
        for names in imports(path)
    } & ours
    assert {name for name in imported if not name.startswith("gds_store.raw")} == {"gds_store"}
    assert len(imported) <= 8


@pytest.mark.parametrize("path", sorted(PACKAGE.glob("raw/*.py")), ids=lambda p: p.name)
def test_raw_is_documented(path):
    assert f"automodule:: {name_of(path)}\n" in (REPOSITORY / "docs/raw.md").read_text()
    names = vars(importlib.import_module(name_of(path))).items()
    code = {n: v for n, v in names if inspect.isfunction(v) or inspect.isclass(v)}
    assert code
    assert [name for name, value in code.items() if not value.__doc__] == []


def test_raw_stays_small_and_has_what_the_reference_leaves_to_it():
    page = (REPOSITORY / "docs/raw.md").read_text()
    names = vars(importlib.import_module("gds_store.raw")).keys() - {"arrays", "clients", "pytorch"}
    names = [name for name in names if not name.startswith("_")]
    assert len(names) <= 25
    assert [name for name in names if f"`{name}`" not in page] == []
    assert all(f"{kind}.{name}" in page for kind, some in RAW_MEMBERS.items() for name in some)


def test_no_modules_import_each_other():
    paths = {name_of(path): path for path in [*PACKAGE.rglob("*.py"), *ADAPTERS]}

    def module_of(names):
        return next(filter(paths.get, (".".join(names), ".".join(names[:-1]))), None)

    graph = {name: {*map(module_of, imports(path))} - {name} for name, path in paths.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(paths)


def test_cutting_ranges_imports_nothing():
    """An import in the midst of a read takes time, and fails where descriptors are scarce."""
    code = """
        import sys
        from gds_store.ranges import Ranges
        before = set(sys.modules)
        print(len(Ranges.one(0, 100).cut(10).parts), set(sys.modules) - before)
    """
    assert python(code) == "10 set()"


def test_importing_and_host_io_load_nothing_heavy(tmp_path):
    code = """
        import sys, gds_store
        store = gds_store.Store(sys.argv[1], device="cpu")
        store.write("f", b"x"), store.read("f")
        heavy = "cupy kvikio opendal ssl fsspec torch jax dask asyncio typer rich".split()
        print([name for name in heavy if name in sys.modules])
    """
    assert python(code, tmp_path) == "[]"
