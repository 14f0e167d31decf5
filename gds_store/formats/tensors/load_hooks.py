"""The code that `load_state_dict` calls besides its own: hooks, and methods that are overridden.

Such code may use a tensor where `Deferral` does not see it: in a compiled extension, in TorchScript
or on another thread. So before it runs it gets real values, unless it is PyTorch's own, or can call
nothing but Python's built-ins and the methods of what it is given, as a hook that renames does.
"""

from __future__ import annotations

import dis
import inspect
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

_PRE, _POST = "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"
_METHODS = ("load_state_dict", "_load_from_state_dict", "set_extra_state")
_REFLECTION = {"getattr", "setattr", "vars", "locals", "globals", "eval", "exec", "__import__"}
_DATA = (type(None), int, float, str, bytes, re.Pattern, logging.Logger)


class Hook(NamedTuple):
    """A callable of the module `owner`, which is found as `holder[key]` once it is put there."""

    owner: Any
    holder: dict[Any, Any]
    key: Any
    call: Any
    takes_state: bool

    @property
    def may_want_any_name(self) -> bool:
        """The hooks of PyTorch's parallel wrappers want only those of the module's state dict."""
        return self.takes_state and not _origin(self.call).startswith("torch.distributed.")


def hooks_of(module: Any) -> list[Hook]:
    """All hooks, and the methods that are overridden outside PyTorch."""
    hooks = []
    kinds = {type(owner) for owner in module.modules()}
    overridden = {kind: {name for name in _METHODS if _overrides(kind, name)} for kind in kinds}
    for owner in module.modules():
        own = vars(owner)
        for register in _PRE, _POST:
            for key, call in own.get(register, {}).items():
                hooks.append(Hook(owner, own[register], key, call, register == _PRE))
        for name in _METHODS[owner is not module :]:  # The first is called only at the top.
            if name in own or name in overridden[type(owner)]:
                call = getattr(owner, name)
                hooks.append(Hook(owner, own, name, call, name != "set_extra_state"))
    return hooks


@contextmanager
def intercepted(hooks: list[Hook], look_at: Callable[..., None]) -> Iterator[list[Any]]:
    """Have `look_at` called first with all that a hook may use unseen.

    FSDP2's hooks are only listed, for the caller to run later. They pad each shard, which would
    have the shards read one by one.
    """
    postponed: list[Callable[[], object]] = []

    def postpone(hook: Hook, *args: Any) -> None:
        postponed.append(partial(hook.call, *args))

    def guard(hook: Hook, /, *args: Any, **kwargs: Any) -> Any:
        owner, deep = hook.owner, hook.takes_state
        look_at(args, kwargs, [*owner.parameters(deep), *owner.buffers(deep)])
        return hook.call(*args, **kwargs)

    replaced = []
    try:
        for hook in hooks:
            is_fsdps = _origin(hook.call).startswith("torch.distributed.fsdp._fully_shard")
            is_late = is_fsdps and not hook.takes_state
            if is_late or not _is_transparent(hook):
                replaced.append((hook, hook.key in hook.holder))
                hook.holder[hook.key] = partial(postpone if is_late else guard, hook)
        yield postponed
    finally:
        for hook, was_there in replaced:
            if not was_there:
                hook.holder.pop(hook.key, None)
            elif hook.key in hook.holder:  # Else a hook has removed it.
                hook.holder[hook.key] = hook.call


def _origin(function: Any) -> str:
    return str(getattr(function, "__module__", ""))


def _is_pytorchs(function: Any) -> bool:
    """A decorator's function has the globals of one module, and the name of the other."""
    return isinstance(function, FunctionType) and all(
        name.startswith("torch.")
        for name in (_origin(function), function.__globals__.get("__name__", ""))
    )


def _overrides(kind: type, name: str) -> list[Any]:
    found = (vars(base)[name] for base in kind.__mro__ if name in vars(base))
    return [function for function in found if not _is_pytorchs(function)]


def _is_transparent(hook: Hook) -> bool:
    """Whether each use that it makes of a tensor is a call of PyTorch's, on this thread."""
    call, modules = hook.call, int(not hook.takes_state)
    if hook.key in _METHODS:
        functions = _overrides(type(hook.owner), hook.key)
        return hook.key not in hook.holder and all(_is_closed(f, 1, hook) for f in functions)
    if isinstance(call, sys.modules["torch"].nn.modules.module._WrappedHook):  # noqa: SLF001
        call, modules = call.hook, int(call.with_module)
    if not inspect.isroutine(call):
        call = call.__call__
    if isinstance(call, MethodType):
        call, modules = call.__func__, modules + 1
    return _is_pytorchs(call) or _is_closed(call, modules, hook)


def _is_closed(function: Any, modules: int, hook: Hook) -> bool:
    """Whether it has no way to other code. Its first `modules` arguments would be one."""
    if not isinstance(function, FunctionType) or (code := function.__code__).co_argcount < modules:
        return False
    names, barred = set[str](), {*code.co_varnames[:modules]}
    for inner in _codes_in(code):
        names.update(inner.co_names)
        for step, following in pairwise(dis.get_instructions(inner)):
            if step.opname == "IMPORT_NAME":
                return False
            if step.opcode in (*dis.haslocal, *dis.hasfree):
                used = step.argval if isinstance(step.argval, tuple) else (step.argval,)
                # What is set as an attribute must not be a tensor that is still unread.
                is_setting = following.opname == "STORE_ATTR" and not hook.takes_state
                if not barred.isdisjoint(used[:-1] if is_setting else used):
                    return False
    if "super" in names and any(hasattr(hook.owner, name) for name in names - {hook.key}):
        return False
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    try:
        reached = [cell.cell_contents for name, cell in cells if name != "__class__"]
    except ValueError:  # A variable has no value yet.
        return False
    reached += [
        function.__defaults__,
        function.__kwdefaults__,
        *map(function.__globals__.get, names),
    ]
    return names.isdisjoint(_REFLECTION) and _is_data(reached)


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _is_data(value: Any, depth: int = 4) -> bool:
    if type(value) in (list, tuple, set, frozenset, dict):
        members = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and all(_is_data(member, depth - 1) for member in members)
    return isinstance(value, _DATA) or value is re or value is warnings
