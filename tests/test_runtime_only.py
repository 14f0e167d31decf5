"""Threads start only in runtime/ and the core, and only runtime/process.py knows of forks."""

import ast

import pytest

from tests.support import REPOSITORY

RUNTIME = REPOSITORY / "gds_store/runtime"
# Each name, and the one module that may call it.
HOMES = {
    **dict.fromkeys(["Thread", "start_new_thread"], RUNTIME / "pool.py"),
    **dict.fromkeys(["register_at_fork", "getpid"], RUNTIME / "process.py"),
    **dict.fromkeys(["ThreadPoolExecutor", "Timer", "to_thread", "run_in_executor"]),
}


def uses(source):
    """The names of `HOMES` that it refers to, under whatever alias, and other than as types."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        for field in ("annotation", "returns"):
            if hasattr(node, field):
                setattr(node, field, None)
    fields = {ast.Name: "id", ast.Attribute: "attr", ast.alias: "name"}
    names = (getattr(node, fields[type(node)]) for node in ast.walk(tree) if type(node) in fields)
    return HOMES.keys() & names


def test_no_other_module_starts_a_thread_or_handles_a_fork():
    paths = [*REPOSITORY.glob("gds_store/**/*.py"), *REPOSITORY.glob("adapters/**/*.py")]
    found = {(name, path) for path in paths for name in uses(path.read_text())}
    assert found == {(name, home) for name, home in HOMES.items() if home}


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("from threading import Thread as T", {"Thread"}),
        ("class Mine(threading.Thread): ...", {"Thread"}),
        ("partial(loop.run_in_executor, None)", {"run_in_executor"}),
        ("def f(owner: threading.Thread): return os.getpid()", {"getpid"}),
    ],
)
def test_the_check_sees_each_way_to_use_a_name(source, names):
    assert uses(source) == names
