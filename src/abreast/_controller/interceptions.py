"""Code that no function mode sees is noticed at its entry, so that it can be given whole tensors."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._batch.tree import flatten
from .._system.interrupts import run_uninterrupted
from .._torch import entry_points
from .._torch.compilers import never_compile
from .._torch.modes import function_modes
from . import checkpoints, custom_functions, large_outputs
from .controller import Controller
from .proxies import HANDLES, dispatch
from .sessions import current
from .whole_calls import enter_transform

_lock = threading.RLock()


def install() -> None:
    """Divert torch's entry points for the whole process. In a thread without a controller, they do as they did."""
    with _lock:
        if not entry_points.are_diverted():
            try:
                run_uninterrupted(_divert_all)
            except Exception:
                entry_points.undo()
                raise


def uninstall_if(is_idle: Callable[[], bool]) -> None:
    """Give torch its entry points back, if no call and no graph can need the diversions any more."""
    with _lock:
        if is_idle():
            entry_points.undo()


def _divert_all() -> None:
    entry_points.divert_custom_functions(
        _without_large_outputs(custom_functions.divert), custom_functions.notice_undiverted
    )
    entry_points.divert_checkpoints(_without_large_outputs(checkpoints.divert))
    entry_points.divert_dispatch(HANDLES.__contains__, dispatch)
    entry_points.divert("threads", partial(_on_ordinary_tensors, "another thread"))
    entry_points.divert("queues", _put)
    entry_points.divert("tracing", _without_any_large_output(partial(_on_ordinary_tensors, "torch.jit.trace")))
    entry_points.divert("flattening", _flatten_weights)
    entry_points.divert("scripts", _without_large_outputs(_call_script))
    entry_points.divert("transforms", _without_any_large_output(enter_transform))
    entry_points.divert("as_subclass", _without_large_outputs(_as_subclass))
    entry_points.divert("new leaves", _without_large_outputs(_make_subclass))


def _without_large_outputs(diversion: entry_points.Diversion) -> entry_points.Diversion:
    """Have the large outputs of earlier calls made whole first, if they are among the arguments."""

    @never_compile
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            large_outputs.gather_within((args, kwargs))
        return diversion(*args, **kwargs)

    return call


def _without_any_large_output(diversion: entry_points.Diversion) -> entry_points.Diversion:
    """Have all large outputs made whole first, for a function whose operands are not among its arguments."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if current.controller is None:
            large_outputs.gather_all()
        return diversion(*args, **kwargs)

    return call


def _call_script(call: Callable[..., Any], script: Any, /, *args: Any, **kwargs: Any) -> Any:
    controller: Controller | None = current.controller
    if controller is None:
        return call(script, *args, **kwargs)
    with controller.paused():
        controller.work.function = "TorchScript"
        controller.make_whole(tensors := [it for it in flatten((args, kwargs))[0] if isinstance(it, Tensor)])
        controller.before_unseen_code()
        result = call(script, *args, **kwargs)
        results = [it for it in flatten(result)[0] if isinstance(it, Tensor)]
        controller.work.repeat(max((it.numel() for it in (*tensors, *results)), default=0), tensors, results)
    return result


def _on_ordinary_tensors(title: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run code that may reach any of the call's tensors, and would not pass them through the function mode."""
    if (controller := current.controller) is None or controller not in function_modes():
        return call(*args, **kwargs)
    with controller.paused():
        controller.make_all_whole_for(title)
        return call(*args, **kwargs)


def _put(put: Callable[..., None], queue: Any, /, item: Any, *args: Any, **kwargs: Any) -> None:
    if (controller := current.controller) is not None and controller in function_modes():
        with controller.paused():
            controller.work.function = "another thread"
            controller.make_whole([it for it in flatten(item)[0] if isinstance(it, Tensor)])
    put(queue, item, *args, **kwargs)


def _flatten_weights(flatten_parameters: Callable[[nn.Module], None], rnn: nn.Module) -> None:
    """Weights that are in one block already stay there. In a new one, the workers would be sent each by itself."""
    if (controller := current.controller) is not None:
        with controller.paused():
            if len({it.untyped_storage() for it in rnn.parameters() if id(it) not in HANDLES}) <= 1:
                return
    flatten_parameters(rnn)


def _as_subclass(as_subclass: Callable[..., Tensor], tensor: Tensor, /, cls: type[Tensor]) -> Tensor:
    controller: Controller | None = current.controller
    if controller is None:
        return as_subclass(tensor, cls)
    with controller.paused():
        if id(tensor) in HANDLES and cls.__torch_dispatch__ is Tensor.__torch_dispatch__:
            alias = controller.split(Tensor.__getitem__, (tensor, ...), {})
            if alias is not NotImplemented:
                alias.__class__ = cls
                return alias  # type: ignore[no-any-return]
        controller.make_whole([tensor])
        controller.inputs.hint(alias := as_subclass(tensor, cls), controller.inputs.placement_of(tensor))
    return alias


def _make_subclass(make: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    if (controller := current.controller) is None or len(args) < 2 or not isinstance(tensor := args[1], Tensor):
        return make(*args, **kwargs)
    with controller.paused():
        controller.make_whole([tensor])
        controller.inputs.hint(alias := make(*args, **kwargs), controller.inputs.placement_of(tensor))
    return alias
