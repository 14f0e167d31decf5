"""Walks the public surface. Run as a module, it prints the lines of surface.txt."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import typer

import gds_store as gs
from gds_store.cli import make_app

MODULES = [
    "gds_store",
    "gds_store.layers",
    "gds_store.services",
    "gds_store.batching",
    "gds_store.schedule",
    "gds_store.adapters.torch",
    "gds_store.adapters.transformers",
    "gds_store.adapters.xarray",
]
# Their methods are those of another library's interface, which their pages describe.
STAND_INS = ["gds_store.adapters.fsspec", "gds_store.adapters.opendal", "gds_store.adapters.zarr"]
# Users get these from calls, and never import them.
RESULTS = {
    "aio": ["AsyncStore", "AsyncReadFile", "AsyncWriteFile"],
    "files": ["ReadFile", "WriteFile"],
    "routes.choice": ["Choice"],
    "formats.lazy": ["LazyArray"],
    "formats.tensors": ["Tensors"],
    "formats.tables.table": ["Table"],
    "layers.metrics": ["Totals"],
    "cache.arrays.remote_stats": ["RemoteStats", "TensorStats"],
    "cache.tiers": ["Stats", "TierStats"],
    "flow.report": ["Report", "StageReport"],
    "cluster.cache": ["PoolCache"],
}
# Users' classes inherit from these modules what only code built on `gds_store.raw` calls.
FOR_IMPLEMENTERS = {"gds_store.services.hooks", "gds_store.store.base"}
# The reference leaves these to the page on `gds_store.raw`.
RAW_MEMBERS = {
    "Flow": {"operators", "source"},
    "WriteFile": {"abandon", "close_during", "descriptor", "drop", "drop_at_exit"},
}
SPECIAL = {"__call__", "__enter__", "__aenter__", "__getitem__", "__iter__", "__len__"}


def exports(name):
    """The public classes and functions of a module, and of the modules that an adapter exports."""
    parent, _, last = name.rpartition(".")
    module = getattr(importlib.import_module(parent), last, None) if parent else None
    module = module or importlib.import_module(name)
    for key in getattr(module, "__all__", []):
        if not inspect.ismodule(value := getattr(module, key)):
            yield f"{name}.{key}", value
        elif name in STAND_INS:
            yield from exports(f"{name}.{key}")


def results():
    for module, names in RESULTS.items():
        for name in names:
            yield name, getattr(importlib.import_module(f"gds_store.{module}"), name)


def members(kind):
    """What our own classes define, in the order of the source."""
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("gds_store") and base.__module__ not in FOR_IMPLEMENTERS:
            for name, value in vars(base).items():
                if name in SPECIAL or not name.startswith("_"):
                    found[name] = getattr(kind, name, value)
    hidden = {*fields(kind), *RAW_MEMBERS.get(kind.__name__, ())}
    return {name: value for name, value in found.items() if name not in hidden}


def fields(kind):
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return getattr(kind, "_fields", ())


def signature(value):
    """Without annotations, whose spelling is free to change."""
    if isinstance(value, type) and not fields(value):
        value = value.__init__
        if value is gs.Flow.__init__ or not getattr(value, "__module__", "").startswith("gds_"):
            return ""
    if not callable(value):
        return ""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    return re.sub(r"<[^>]*>", "...", str(inspect.Signature(parameters)))


def commands(command, name="gds-store"):
    words = [
        "|".join(parameter.opts) if parameter.opts[0].startswith("-") else parameter.name.upper()
        for parameter in command.params
    ]
    yield " ".join([name, *words])
    for key, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{name} {key}")


def lines():
    """One for each name that the manual shows, with its signature or its public bases."""
    return filter(is_shown, all_lines())


def is_shown(line):
    """The reference shows all but the stand-ins, of which their own pages name some members."""
    name = re.match(r"[\w.-]+", line)[0]
    if not (module := next(filter(name.startswith, STAND_INS), None)):
        return True
    page = Path(__file__).parents[1] / "docs" / f"{module.rpartition('.')[2]}.md"
    words = {"GdsFileSystem", *re.findall(r"\w+", page.read_text())}
    return words.issuperset(name.removeprefix(f"{module}.").split("."))


def all_lines():
    things = [thing for module in MODULES + STAND_INS for thing in exports(module)]
    for name, value in [*things, *results()]:
        if isinstance(value, type) and issubclass(value, Exception):
            yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
            continue
        is_result = name.isidentifier() and not fields(value)
        yield name + ("" if is_result else signature(value))
        if isinstance(value, type):
            yield from (f"{name}.{key}{signature(m)}" for key, m in members(value).items())
    yield from commands(typer.main.get_command(make_app()))


if __name__ == "__main__":
    print(*lines(), sep="\n")
