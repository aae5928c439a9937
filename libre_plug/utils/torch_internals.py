"""Every use of a private torch API. Each has a test, which fails if a torch release changes it."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from types import FrameType, MethodType
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["BatchNorm", "tree_leaves", "tree_map_only"]

type HookKind = Literal["forward_pre", "forward", "state_dict_pre", "load_state_dict_pre"]

_PACKAGE_PREFIX = "libre_plug."
# The public `torch.compiler.disable` would import the compiler together with this package.
disable_compilation = torch._disable_dynamo
foreach_add_, foreach_multiply_ = torch._foreach_add_, torch._foreach_mul_
foreach_subtract, foreach_multiply = torch._foreach_sub, torch._foreach_mul


def list_modules(model: nn.Module) -> list[nn.Module]:
    """Return `list(model.modules())`, several times faster."""
    visited: dict[nn.Module, None] = {}
    stack: list[nn.Module | None] = [model]
    while stack:
        if (module := stack.pop()) is not None and module not in visited:
            visited[module] = None
            stack += reversed(module._modules.values())
    return list(visited)


def get_member_views(modules: Sequence[nn.Module]) -> list[Any]:
    """Return live views of the modules' own parameters, buffers and children."""
    stores: list[Any] = [(m._parameters, m._buffers, m._modules) for m in modules]
    return [store.values() for store in chain.from_iterable(stores)]


def get_forward_hook_tables(modules: Sequence[nn.Module]) -> list[Any]:
    """Return the modules' live tables of forward hooks and pre-hooks, keyed by hook id."""
    return [table for m in modules for table in (m._forward_pre_hooks, m._forward_hooks)]


def get_versions(tensors: Sequence[Tensor]) -> list[int]:
    """Return counters that in-place writes increment, except writes through `.data`."""
    return [tensor._version for tensor in tensors]


def add_persistent_hook(
    module: nn.Module,
    kind: HookKind,
    hook: Callable[..., Any],
    *,
    with_kwargs: bool = False,
    always_call: bool = False,
) -> None:
    """Register a picklable hook. `remove_instrumentation` removes it.

    torch numbers its hooks per process, so a new hook can overwrite an unpickled one that has the
    same number. A string key cannot collide.
    """
    hooks = getattr(module, f"_{kind}_hooks")
    key = f"{_PACKAGE_PREFIX}{sum(isinstance(key, str) for key in hooks)}"
    hooks[key] = hook
    if with_kwargs:
        getattr(module, f"_{kind}_hooks_with_kwargs")[key] = True
    if always_call:
        getattr(module, f"_{kind}_hooks_always_called")[key] = True


def remove_instrumentation(model: nn.Module) -> None:
    """Remove this package's hooks and method overrides from every module."""

    def is_from_package(function: Any) -> bool:
        function = getattr(function, "hook", function)  # torch wraps load hooks.
        function = function.func if isinstance(function, partial) else function
        return str(getattr(function, "__module__", "")).startswith(_PACKAGE_PREFIX)

    for module in list_modules(model):
        attributes = vars(module)
        for name in [name for name, x in attributes.items() if callable(x) and is_from_package(x)]:
            del attributes[name]
        tables = [x for name, x in attributes.items() if "_hooks" in name and isinstance(x, dict)]
        keys = {
            key
            for table in tables
            for key, hook in table.items()
            if str(key).startswith(_PACKAGE_PREFIX) or is_from_package(hook)
        }
        for table in tables:
            for key in keys & table.keys():
                del table[key]


def pin_buffer_dtypes(module: nn.Module, names: Sequence[str]) -> None:
    """Make these buffers follow `to()` to another device, but never to another dtype."""
    vars(module)["_apply"] = partial(apply_keeping_dtypes, module, tuple(names))


def apply_keeping_dtypes(module: Any, names: Sequence[str], *args: Any, **kwargs: Any) -> Any:
    originals = {name: module._buffers[name] for name in names}
    type(module)._apply(module, *args, **kwargs)
    for name, original in originals.items():
        if (converted := module._buffers[name]).dtype != original.dtype:
            module._buffers[name] = original.to(converted.device)
    return module


def substitute_parameters(module: nn.Module, replacements: Mapping[int, Tensor]) -> nn.Module:
    """Return a shallow copy in which `replacements[id(parameter)]` replaces each parameter.

    It shares everything else, running statistics included. Unlike `functional_call` it does not
    modify `module`, so other threads and activation checkpointing still see the right weights.
    """
    clone = object.__new__(type(module))
    attributes = vars(clone)
    attributes.update(vars(module))
    attributes["_parameters"] = {
        name: replacements.get(id(parameter), parameter)
        for name, parameter in module._parameters.items()
    }
    attributes["_modules"] = {
        name: None if child is None else substitute_parameters(child, replacements)
        for name, child in module._modules.items()
    }
    if isinstance(forward := attributes.get("forward"), MethodType) and forward.__self__ is module:
        attributes["forward"] = MethodType(forward.__func__, clone)
    return clone


def get_parameter(module: Any, path: str) -> Tensor:
    """Return `module.get_parameter(path)`, several times faster."""
    *steps, name = path.split(".")
    for step in steps:
        module = module._modules[step]
    return module._parameters[name]


def get_outermost_call_token() -> object:
    """Return an object that identifies the outermost module call on this thread's stack."""
    frames = [frame for frame in _walk_stack() if frame.f_code is nn.Module._call_impl.__code__]
    # Stored in the frame, since a reference to the frame would keep the call's tensors alive.
    return frames[-1].f_locals.setdefault("_libre_call_token", object()) if frames else object()


def _walk_stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def is_in_backward_pass() -> bool:
    """Return whether activation checkpointing, or a backward hook, is running this code."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def is_data_parallel_replica(module: nn.Module) -> bool:
    return getattr(module, "_is_replica", False)


def is_sharded(module: nn.Module) -> bool:
    """Return whether either version of FSDP manages the module."""
    return "_is_fsdp_managed_module" in vars(module)
