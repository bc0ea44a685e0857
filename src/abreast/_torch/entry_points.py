"""Some of torch's entry points bypass function modes. Here they are made to pass through functions of ours.

That holds until `undo` is called. Like `private.py`, this relies on private names of torch's.
"""

import inspect
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from queue import Queue
from types import BuiltinMethodType, ModuleType
from typing import Any

import torch
import torch.utils.checkpoint

from .compilers import never_compile
from .lookup import Missing, look_up

Diversion = Callable[..., Any]
"""A function that is given torch's own, followed by the arguments for that."""

StopRecomputation: type[Exception] = look_up("torch.utils.checkpoint._StopRecomputationError")
FIRST_RUNS_HOOKS = "_checkpoint_hook."
"""The start of the names of the saved-tensor hooks that are on in a checkpoint's first run."""

_ABSENT = object()
_replaced: list[tuple[Any, str, object, object]] = []
"""Each owner and name, with what was there and what has taken its place."""


def count_checkpoint_options(generator: Callable[..., Any]) -> int:
    """Return the number of options that come between a checkpoint's function and its arguments."""
    return int(inspect.unwrap(generator).__code__.co_argcount) - 1


def _replace(owner: object, name: str, value: object) -> None:
    _replaced.append((owner, name, vars(owner).get(name, _ABSENT), value))
    setattr(owner, name, value)


def are_diverted() -> bool:
    return bool(_replaced)


def undo() -> None:
    """Put back what was there, except where someone else has since put something of their own."""
    while _replaced:
        owner, name, before, ours = _replaced.pop()
        if vars(owner).get(name) is ours:
            delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)


def _divert(owner: object, name: str, diversion: Diversion, is_static: bool = False, original: Any = None) -> None:
    """If this version of torch lacks the entry point, a proxy that reaches the code behind it counts as escaped."""
    if isinstance(owner, Missing) or (original := original or getattr(owner, name, None)) is None:
        return

    @wraps(original)
    @partial(never_compile, nor_its_callees=True)
    def diverted(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        return diversion(original, *args, **kwargs)

    _replace(owner, name, staticmethod(diverted) if is_static else diverted)


def divert_scripts(diversion: Diversion) -> None:
    """Divert every call of TorchScript."""
    for kind in map(look_up, ("torch._C.ScriptFunction", "torch._C.ScriptMethod")):
        _divert(kind, "__call__", diversion)


def divert_tracing(diversion: Diversion) -> None:
    """Divert `torch.jit.trace`."""
    for suffix in ("", "_with_dict"):
        _divert(torch._C, f"_create_function_from_trace{suffix}", diversion)
        _divert(look_up("torch._C.ScriptModule"), f"_create_method_from_trace{suffix}", diversion)


def divert_flattening(diversion: Diversion) -> None:
    """Divert the method with which a recurrent layer moves its weights into one new block for cuDNN."""
    _divert(torch.nn.RNNBase, "flatten_parameters", diversion)


def divert_transforms(diversion: Diversion) -> None:
    """Divert the entry into `vmap`, the other transforms of `torch.func`, and forward-mode AD.

    The contexts around these functions must stay as they are, since the compiler knows them by their identity.
    """
    _divert(look_up("torch._functorch.vmap"), "_vmap_increment_nesting", diversion)
    for name in ("_grad_increment_nesting", "_jvp_increment_nesting"):
        _divert(look_up("torch._functorch.eager_transforms"), name, diversion)
    _divert(torch.autograd.forward_ad, "enter_dual_level", diversion)


def divert_subclassing(as_subclass: Diversion, make_subclass: Diversion) -> None:
    """Divert `tensor.as_subclass(cls)`, and the calls that make `nn.Parameter(tensor)` and `Variable(tensor)`."""
    _divert(type(torch.autograd.Variable), "__call__", make_subclass, original=type.__call__)
    _divert(torch.Tensor, "as_subclass", as_subclass)
    _divert(torch.Tensor, "_make_subclass", make_subclass, is_static=True)


def divert_dispatch(is_diverted: Callable[[int], bool], dispatch: Callable[..., Any]) -> None:
    """Give some tensors this `__torch_dispatch__`, chosen by their `id`, although their class has none."""
    disabled = torch.Tensor.__torch_dispatch__

    class ByInstance:
        """A descriptor, since the dispatcher looks the method up on the tensor."""

        @never_compile
        def __get__(self, tensor: object, _: type | None = None) -> Any:
            return dispatch if is_diverted(id(tensor)) else disabled

    _replace(torch.Tensor, "__torch_dispatch__", ByInstance())


def divert_handovers(of_code: Diversion, of_data: Diversion) -> None:
    """Divert the usual ways of giving another thread work."""
    _divert(threading.Thread, "start", of_code)
    _divert(ThreadPoolExecutor, "submit", of_code)
    _divert(Queue, "put", of_data)


def divert_checkpoints(diversion: Diversion) -> None:
    """Divert the generator that surrounds the first run of a checkpoint that is not reentrant."""
    name = "_checkpoint_without_reentrant_generator"
    _divert(torch.utils.checkpoint, name, diversion, original=getattr(torch.utils.checkpoint, name))


def divert_custom_functions(divert: Callable[..., Any], notice: Callable[[type], None]) -> None:
    """From now on, have `function.apply(*args)` call `divert(apply, function, *args)` for every autograd function.

    From torch 2.14 on, an `apply` that was looked up earlier goes straight to C++. Those that are a module's globals
    are looked up again. For the others, `notice(function)` is called there whenever torch's own `apply` begins.
    """
    module: Any = torch.autograd.function
    in_cpp = vars(torch._C._FunctionBase)["apply"]

    @never_compile
    def diverted(function: type, /, *args: Any, **kwargs: Any) -> Any:
        return divert(in_cpp.__get__(None, function), function, *args, **kwargs)

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Do what `Function.apply` did in Python before torch 2.14. The compiler knows it by its name."""
        if torch._C._are_functorch_transforms_active():
            return in_cpp.__get__(None, function)(*args, **kwargs)
        if module._is_setup_context_defined(function.setup_context):
            args, kwargs = module._bind_default_args(function.forward, args, kwargs)
        return diverted(function, *args, **kwargs)

    # Where `Function.apply` is Python, it ends in `super().apply`, so this also reaches one that was looked up earlier.
    _replace(module._SingleLevelFunction, "apply", classmethod(diverted))
    if vars(module.Function)["apply"] is in_cpp:
        _replace(module.Function, "apply", classmethod(apply))
        _replace(module.BackwardCFunction, "__init__", lambda ctx: notice(ctx._forward_cls))
        _look_up_applies_again()


def _look_up_applies_again() -> None:
    for module in list(sys.modules.values()):
        # A lazy module would be loaded by `vars`.
        names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        for name, value in list(names.items()):
            is_apply = type(value) is BuiltinMethodType and value.__name__ == "apply"
            if is_apply and isinstance(value.__self__, torch.autograd.function.FunctionMeta):
                _replace(module, name, vars(torch.autograd.Function)["apply"].__get__(None, value.__self__))
