"""The parts of the vLLM engine that is making our plug-in.

vLLM tells an offloading plug-in the model's name and little else: no revision, loader or adapter,
and nothing of a change of weights. So this module, and no other, looks up the call stack.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

# What vLLM itself asks of its workers while it serves, and leaves the weights alone.
_HARMLESS_CALLS = frozenset(
    {
        *("compute_weight_checksums", "flush_aux_output", "get_model_inspection"),
        *("has_incomplete_weight_update", "init_weight_transfer_engine", "notify_kv_cache_ready"),
        *("release_late_interaction_query_cache", "set_kv_cache_reclaimable"),
        *("shutdown_weight_transfer_engine", "synchronize_device", "update_max_model_len"),
    }
)


class Engine(NamedTuple):
    """vLLM's `VllmConfig`, `KVCacheConfig`, `Scheduler` and, if there is one, `EngineCore`."""

    config: Any
    kv_cache_config: Any
    scheduler: Any
    core: Any

    @classmethod
    def calling(cls) -> Engine:
        """The engine whose scheduler is being made on this thread."""
        from vllm.v1.core.sched.interface import SchedulerInterface

        found, frame = None, inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_code.co_name != "__init__":
                continue
            names = frame.f_locals
            owner = names.get("self")
            if found is None and isinstance(owner, SchedulerInterface):
                found = cls(names["vllm_config"], names["kv_cache_config"], owner, None)
            elif found and any(kind.__name__ == "EngineCore" for kind in type(owner).__mro__):
                return found._replace(core=owner)
        if found is None:
            raise RuntimeError("gds_store cannot tell the model, as no vLLM scheduler is making it")
        return found

    @property
    def started_ns(self) -> int:
        """A time before any of the weights were read."""
        if made := re.match(r"\d{19}", self.config.instance_id):
            return int(made[0])
        import psutil  # type: ignore[import-untyped, unused-ignore]

        return int(psutil.Process().create_time() * 1e9)

    def on_new_weights(self, notify: Callable[[str], None]) -> None:
        """Call `notify` with the name of each call that may change the weights, or follow a change.

        Trainers that write straight into the model say so only by resetting the prefix cache.
        """

        def on_call(method: object, *args: object, **kwargs: object) -> None:
            if not (isinstance(method, str) and method in _HARMLESS_CALLS):
                notify(method if isinstance(method, str) else "collective_rpc")

        for name in ("reset_prefix_cache", "reset_connector_cache"):
            _before(self.scheduler, name, lambda *_, name=name, **__: notify(name))
        if self.core is not None:
            _before(self.core, "collective_rpc", on_call)

    def on_request(self, notify: Callable[[Any], None]) -> None:
        """Call `notify` with each `Request`, before the plug-in hears of it."""
        _before(self.scheduler, "add_request", lambda request: notify(request))


def _before(owner: object, name: str, hook: Callable[..., None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        hook(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(owner, name, hooked)
