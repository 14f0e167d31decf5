"""The parts of the vLLM engine that is making our plug-in.

vLLM tells an offloading plug-in the model's name and little else: no revision, loader or adapter,
and nothing of a change of weights. So this module, and no other, looks up the call stack.
"""

from __future__ import annotations

import functools
import inspect
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

# Another release may change the weights or its pages in ways that nothing here would notice.
_RELEASE = "0.36"
# What vLLM itself asks of its workers while it serves, and leaves the weights alone.
_HARMLESS_CALLS = frozenset(
    {
        *("compute_weight_checksums", "flush_aux_output", "get_model_inspection"),
        *("has_incomplete_weight_update", "init_weight_transfer_engine", "notify_kv_cache_ready"),
        *("release_late_interaction_query_cache", "set_kv_cache_reclaimable"),
        *("shutdown_weight_transfer_engine", "synchronize_device", "update_max_model_len"),
    }
)


def check_release(version: str, purpose: str) -> None:
    """Raises `ImportError` unless this is the release of vLLM whose insides this module knows."""
    if not version.startswith(f"{_RELEASE}."):
        words = f"{purpose} relies on the insides of vLLM {_RELEASE}, and this is vLLM {version}"
        raise ImportError(f"{words}. Install that release, or a later gds_store.", name="vllm")


class Engine(NamedTuple):
    """vLLM's `VllmConfig`, `KVCacheConfig`, `Scheduler` and `EngineCore`."""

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
                found = names["vllm_config"], names["kv_cache_config"], owner
            elif found and any(kind.__name__ == "EngineCore" for kind in type(owner).__mro__):
                return cls(*found, owner)
        raise RuntimeError("gds_store cannot tell the model, as no engine of vLLM is making it")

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
        _before(self.core, "collective_rpc", on_call)

    def finish_stores_before_sleep(self) -> None:
        """A sleep discards the pages, and a store that came after it would keep what is left.

        An engine in a process of its own is idle by then. One in the caller's process is not.
        """
        core, scheduler = self.core, self.scheduler

        def finish(clear_cache: bool, *_: object) -> None:
            if not (clear_cache and scheduler.connector.has_pending_push_work()):
                return
            if core.batch_queue and scheduler.running:  # A step here would lose their tokens.
                raise RuntimeError(
                    "gds_store is storing blocks of running requests, so vLLM cannot clear its "
                    "cache. Let them finish, or abort them."
                )
            while scheduler.has_requests() or core.batch_queue:
                core.step_fn()
                time.sleep(0.001)

        _before(core, "_finish_pause", finish)

    def on_request(self, notify: Callable[[Any], None]) -> None:
        """Call `notify` with each `Request`, before the plug-in hears of it."""
        _before(self.scheduler, "add_request", lambda request: notify(request))


def _before(owner: object, name: str, hook: Callable[..., None]) -> None:
    if not callable(method := getattr(owner, name, None)):
        raise RuntimeError(f"gds_store cannot work with this vLLM, as it lacks the method {name}")

    @functools.wraps(method)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        hook(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(owner, name, hooked)
