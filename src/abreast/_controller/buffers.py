"""Code may write rows into a buffer that it has made, through views or with `out=`. The buffer then becomes sharded."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .._sharding.calls import operands_of, tensors_in
from .._sharding.functions import traits_of
from .._sharding.placement import Partition, Placement
from .._torch.modes import without_function_modes
from .._torch.swapping import hidden_from_shape_profiler
from .proxies import HANDLES, become
from .split_calls import SplitCalls
from .temporaries import ViewStep


def write_rows(controller: SplitCalls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Split a call that writes to a tensor, and that has found no route as it is, or return `NotImplemented`."""
    traits, out = traits_of(func), kwargs.get("out")
    if traits.rule is None or controller.is_intercepted or controller.has_dispatch_mode:
        return NotImplemented
    if isinstance(out, Tensor):
        return _compute_into(controller, out, func, args, {name: it for name, it in kwargs.items() if name != "out"})
    if traits.edits and args and _shard(controller, args[0], operands_of(args[1:], kwargs)):
        return controller.split(func, args, kwargs)
    return NotImplemented


def _compute_into(controller: SplitCalls, out: Tensor, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a function without its `out`, and copy the result there. Whatever torch might refuse is left to it."""
    operands = operands_of(args, kwargs)
    if not any(controller.spec_of(id(it)) for it in (out, *operands)) or not out.numel():
        return NotImplemented
    if torch.is_grad_enabled() and any(it.requires_grad for it in (out, *operands)):
        return NotImplemented
    _shard(controller, out, operands)
    if id(out) in HANDLES:
        args = [_divided_like(controller, it, HANDLES[id(out)].spec.placement.partition) for it in args]
    with controller:
        with without_autocast(out):  # It leaves calls with `out` alone.
            result = func(*args, **kwargs)
        fits = isinstance(result, Tensor) and all(
            getattr(result, it) == getattr(out, it) for it in ("shape", "dtype", "device")
        )
        return out.copy_(result) if fits else NotImplemented


def without_autocast(tensor: Tensor) -> Any:
    kind = tensor.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def _divided_like(controller: SplitCalls, operand: Any, partition: Partition) -> Any:
    """A buffer may serve for several stretches of the rows in turn. Moving those costs less than moving the result."""
    if (handle := HANDLES.get(id(operand))) is None:
        return operand
    axis, own = handle.spec.placement
    if axis is None or own == partition or own.size != partition.size:
        return operand
    (copy,) = controller.copies([operand])
    controller.inputs.hint(copy, Placement(axis, partition))
    return copy


def _shard(controller: SplitCalls, target: Any, sources: Sequence[Tensor]) -> bool:
    """Try to turn an ordinary tensor and all on its memory into proxies that suit the rows of `sources`."""
    if not isinstance(target, Tensor) or id(target) in HANDLES:
        return False
    rows = next(
        (spec for it in sources if (spec := controller.spec_of(id(it))) and spec.placement.axis is not None), None
    )
    if rows is None or (family := controller.temporaries.family_of(target)) is None:
        return False
    root, views = family
    from_right, partition = rows.placement.axis - len(rows.shape), rows.placement.partition  # type: ignore[operator]
    fitting = [at for at in range(-target.ndim, 0) if target.shape[at] == partition.size > 1]
    if not fitting:
        return False
    stride = target.stride(from_right if from_right in fitting else fitting[0])
    if (
        axis := next((at for at in range(root.ndim) if root.stride(at) == stride and root.shape[at] > 1), None)
    ) is None:
        return False
    controller.configure()
    tracker = controller.team.replica.tracker
    if root.shape[axis] != partition.size or not all(map(partition.count, tracker.ranks)):
        partition = tracker.partition_for(root.shape[axis])

    if (proxy := _sharded_copy(controller, root, Placement(axis, partition))) is NotImplemented:
        return False
    pairs = [(root, proxy), *[(view, _view_of(controller, proxy, steps)) for view, steps in views]]
    if not all(id(new) in HANDLES and HANDLES[id(new)].root is HANDLES[id(proxy)] for _, new in pairs):
        return False
    if len({id(new) for _, new in pairs}) < len(pairs):
        return False
    controller.before_whole_edit(root)
    with without_function_modes():
        for old, new in pairs:
            controller.inputs.hints.pop(id(old), None)
            become(old, new)
    return True


def _sharded_copy(controller: SplitCalls, tensor: Tensor, placement: Placement) -> Any:
    is_constant = controller.temporaries.is_constant(tensor) and tensor.is_contiguous()
    with hidden_from_shape_profiler():  # Only one element of a constant has to travel.
        source = tensor.detach().as_strided(tensor.shape, [0] * tensor.ndim) if is_constant else tensor.detach()
    controller.inputs.hint(source, placement)
    layout = torch.contiguous_format if is_constant else torch.preserve_format
    return controller.split(Tensor.clone, (source,), {"memory_format": layout})


def _view_of(controller: SplitCalls, tensor: Any, steps: Sequence[ViewStep]) -> Any:
    for func, args, kwargs, position, has_grad in steps:
        with torch.set_grad_enabled(has_grad):
            if (views := controller.split(func, (tensor, *args), kwargs)) is NotImplemented:
                return None
        tensor = tensors_in(views)[position]
    return tensor
