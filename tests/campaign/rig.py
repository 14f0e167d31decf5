"""What a scenario of injected errors is made of, and the register of them all."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import gds_store as gs
from gds_store.memory import cuda
from tests import support

# Each is the options of a store. "auto" leaves the choice, and the falling back, to the router.
ROUTES = {
    "host": {"device": "cpu"},
    "bounce": {"device": "cuda", "gds": "never"},
    "cufile": {"device": "cuda", "gds": "require"},
    "auto": {"device": "cuda"},
}
ALL, PLAIN, HOST = tuple(ROUTES)[:3], ("host", "bounce"), ("host",)


class Scenario(NamedTuple):
    act: Callable[[], object]
    is_right: Callable[[object], bool]
    prepare: Callable[[], object] = lambda: None
    is_intact: Callable[[], bool] = lambda: True  # after an error
    let_go: Callable[[], object] = lambda: None  # closes what may stay open between calls
    survives: tuple[str, ...] = ()  # the families of calls whose failure must not show
    foreign: tuple[str, ...] = ()  # calls that another library makes around ours


SCENARIOS = {}


def scenario(routes, page_caches=("auto",)):
    def register(make):
        for route in routes:
            for page_cache in page_caches:
                SCENARIOS[f"{make.__name__}-{route}-{page_cache}"] = make
        return make

    return register


def flat(array):
    return (array.get() if hasattr(array, "get") else np.asarray(array)).tobytes()


def memory_of(route):
    return support.HostMemory() if route == "host" else support.DeviceMemory(cuda.load().cupy)


class Rig:
    """A store on a folder in which "f" holds `old`. A server at `url` serves that folder."""

    def __init__(self, name, folder, url, size, seed):
        _, self.route, page_cache = name.split("-")
        self.folder, self.url, self.size, self.file = folder, url, size, folder / "f"
        self.old, self.new = support.noise(size, seed), support.noise(size - 7, seed + 1)
        self.options = ROUTES[self.route] | {"page_cache": page_cache}
        self.store = gs.Store(folder, **self.options)
        self.random = np.random.default_rng(seed)
        self.file.write_bytes(self.old)

    def array(self, payload, skew=0):
        return memory_of(self.route).of(payload, skew)

    def reading(self, act, expected=None, **more):
        expected = self.old if expected is None else expected
        return Scenario(act, lambda result: flat(result) == expected, **more)

    def replacing(self, act, new=None, **more):
        new = self.new if new is None else new
        return Scenario(
            act,
            lambda _: self.file.read_bytes() == new,
            prepare=lambda: self.file.write_bytes(self.old),
            is_intact=lambda: self.file.read_bytes() in (self.old, new),
            **more,
        )

    def tensors(self, payload):
        third = len(payload) // 3
        return {name: payload[i * third : (i + 1) * third] for i, name in enumerate("abc")}
