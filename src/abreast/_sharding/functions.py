"""Works out what the tracker needs to know of a torch function, whatever its arguments."""

from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._torch.operators import is_operator, written_arguments
from .calls import Call, names_in, tensors_in
from .registry import RULES, Rule

_OF_THE_WHOLE = names_in(
    """
    shape ndim dtype device layout is_cpu is_cuda is_meta is_sparse is_sparse_csr is_quantized is_nested is_mkldnn
    is_mps is_xpu is_xla is_mtia itemsize nbytes size dim ndimension numel nelement element_size stride is_contiguous
    is_floating_point is_complex is_signed get_device result_type is_same_size __len__ __hash__ _set_grad_enabled
    """
)
_OF_THE_LOCAL = names_in("requires_grad is_leaf grad_fn retains_grad _version is_inference is_conj is_neg")
_EDITING_OPERATORS = names_in(
    """
    __setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__ __iand__ __ior__
    __ixor__ __ilshift__ __irshift__
    """
)
_KEEPING_VALUES = names_in("requires_grad_ detach_ share_memory_")
_MOST_KNOWN = 8192
_HOOK_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


class Traits(NamedTuple):
    """The traits of a torch function are the facts about it that hold for every call."""

    name: str
    full_name: str
    """For a function that is written in Python, it starts with the module's. Builtins have many of the same names."""
    rule: Rule | None
    asks: str | None
    """For a mere metadata query, whether it is about the `"whole"` tensor or the `"local"` one."""
    body: Callable[..., Any] | None
    """For a function that is written in Python and has no rule: a copy whose calls can be followed one by one."""
    edits: bool
    """Whether the function edits an argument in place, even without `out=`."""


class _Known(dict[Any, Traits]):
    """The traits of the functions met so far, except those that a program may make anew for each call."""

    def __missing__(self, func: Callable[..., Any]) -> Traits:
        traits, name = _work_out(func), getattr(func, "__qualname__", "<locals>")
        is_torchs = (getattr(func, "__module__", None) or "").partition(".")[0] == "torch" or is_operator(func)
        is_lasting = (is_torchs or "<locals>" not in name) and not isinstance(func, MethodType | nn.Module)
        if is_lasting and len(self) < _MOST_KNOWN:
            self[func] = traits
        return traits


traits_of: Callable[[Callable[..., Any]], Traits] = _Known().__getitem__


def _work_out(func: Callable[..., Any]) -> Traits:
    name = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__"):  # A property.
        name = func.__self__.__name__ + ("" if name == "__get__" else "=")  # type: ignore[attr-defined]
    if is_operator(func):  # Anyone may define one, under any name, so torch's rules do not apply.
        return Traits(str(func), str(func), None, None, None, bool(written_arguments(func)))

    in_python = isinstance(func, FunctionType)
    rule = RULES.get(full_name := f"{func.__module__}.{name}" if in_python else name)
    asks = "whole" if name in _OF_THE_WHOLE else "local" if name in _OF_THE_LOCAL else None
    body = unhooked(func) if isinstance(func, FunctionType) and rule is None else None
    has_underscore = name.endswith("_") and not name.endswith("__") and name not in _KEEPING_VALUES
    return Traits(name, full_name, rule, asks, body, has_underscore or name in _EDITING_OPERATORS)


def unhooked(func: FunctionType) -> Callable[..., Any] | None:
    """Return a copy of `func` that does not start by handing its call to `__torch_function__`."""
    if not set(_HOOK_CHECKS).intersection(func.__code__.co_names):
        return None
    namespace = func.__globals__ | dict.fromkeys(_HOOK_CHECKS, lambda *_: False)
    copy = FunctionType(func.__code__, namespace, func.__name__, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


def edited_by(traits: Traits, call: Call) -> list[Tensor]:
    """Return the tensors that a call edits in place."""
    args, kwargs = call.args, call.kwargs
    if kwargs.get("out") is not None:
        return tensors_in(kwargs["out"])
    if not traits.edits:
        return []
    if is_operator(call.func):
        written = written_arguments(call.func)
        return tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in written])
    return tensors_in(args[0]) if args else call.tensors[:1]
