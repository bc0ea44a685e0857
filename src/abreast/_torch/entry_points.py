"""Some of torch's entry points bypass function modes. Here they are made to pass through functions of ours.

That holds until `undo` is called.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial, wraps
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

ENTRY_POINTS = {
    "scripts": ["torch._C.ScriptFunction.__call__", "torch._C.ScriptMethod.__call__"],
    "tracing": [
        f"torch._C.{kind}_from_trace{suffix}"
        for kind in ("_create_function", "ScriptModule._create_method")
        for suffix in ("", "_with_dict")
    ],
    # The contexts around these must stay as they are, since the compiler knows them by their identity.
    "transforms": [
        "torch._functorch.vmap._vmap_increment_nesting",
        *(f"torch._functorch.eager_transforms._{kind}_increment_nesting" for kind in ("grad", "jvp")),
        "torch.autograd.forward_ad.enter_dual_level",
    ],
    "flattening": ["torch.nn.RNNBase.flatten_parameters"],
    "as_subclass": ["torch.Tensor.as_subclass"],
    "new leaves": ["torch.Tensor._make_subclass", "torch.autograd.variable.VariableMeta.__call__"],
    "threads": ["threading.Thread.start", "concurrent.futures.ThreadPoolExecutor.submit"],
    "queues": ["queue.Queue.put"],
}

_ABSENT = object()
_replaced: list[tuple[Any, str, object, object]] = []
"""Each owner and name, with what was there and what has taken its place."""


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


def divert(kind: str, diversion: Diversion) -> None:
    """Divert a kind of `ENTRY_POINTS`. If torch lacks one, a proxy that reaches the code behind it has escaped."""
    for path in ENTRY_POINTS[kind]:
        owner, name = look_up(path.rpartition(".")[0]), path.rpartition(".")[2]
        if not isinstance(owner, Missing) and hasattr(owner, name):
            _divert(owner, name, diversion)


def _divert(owner: object, name: str, diversion: Diversion) -> None:
    is_metaclass = isinstance(owner, type) and issubclass(owner, type)
    original: Any = type.__call__ if is_metaclass else getattr(owner, name)

    @wraps(original)
    @partial(never_compile, nor_its_callees=True)
    def diverted(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        return diversion(original, *args, **kwargs)

    _replace(owner, name, staticmethod(diverted) if name == "_make_subclass" else diverted)


def divert_dispatch(is_diverted: Callable[[int], bool], dispatch: Callable[..., Any]) -> None:
    """Give some tensors this `__torch_dispatch__`, chosen by their `id`, although their class has none."""
    disabled = torch.Tensor.__torch_dispatch__

    class ByInstance:
        """A descriptor, since the dispatcher looks the method up on the tensor."""

        @never_compile
        def __get__(self, tensor: object, _: type | None = None) -> Any:
            return dispatch if is_diverted(id(tensor)) else disabled

    _replace(torch.Tensor, "__torch_dispatch__", ByInstance())


def divert_checkpoints(diversion: Diversion) -> None:
    """Have `diversion(surround, function, args, kwargs)` make the generator around a checkpoint's first run.

    `surround(function, args, kwargs)` makes torch's own, with the user's options. A reentrant checkpoint has none.
    """
    module, name = torch.utils.checkpoint, "_checkpoint_without_reentrant_generator"

    def since_2_14(original: Any, function: Any, args: Any, kwargs: Any, **options: Any) -> Any:
        return diversion(partial(original, **options), function, args, kwargs)

    def before_2_14(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        options, args = args[: (count := inspect.unwrap(original).__code__.co_argcount - 1)], args[count:]
        return diversion(lambda it, own, named: original(it, *options, *own, **named), function, args, kwargs)

    if hasattr(module, f"{name}_impl"):
        _divert(module, f"{name}_impl", since_2_14)
    else:
        _divert(module, name, before_2_14)


def divert_custom_functions(diversion: Callable[..., Any], notice: Callable[[type], None]) -> None:
    """From now on, have `function.apply(*args)` call `diversion(apply, function, *args)` for every autograd function.

    From torch 2.14 on, an `apply` that was looked up earlier goes straight to C++. Those that are a module's globals
    are looked up again. For the others, `notice(function)` is called there whenever torch's own `apply` begins.
    """
    module: Any = torch.autograd.function
    in_cpp = vars(torch._C._FunctionBase)["apply"]

    @never_compile
    def diverted(function: type, /, *args: Any, **kwargs: Any) -> Any:
        return diversion(in_cpp.__get__(None, function), function, *args, **kwargs)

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
