"""The torch functions that are about a tensor's history, memory or identity, and not only about its values.

Most take the one way out of anything awkward: the proxies become ordinary tensors, and torch does the rest. A handler
may return `NotImplemented`, and the call then goes the usual way.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._errors import CannotSplit
from .._sharding.calls import operands_of
from .._sharding.functions import traits_of
from .._sharding.rules.losses import chunked_loss_terms, target_weights
from .._torch.modes import without_function_modes
from .._torch.operators import named_arguments
from .buffers import without_autocast
from .proxies import HANDLES, become
from .split_calls import SplitCalls

Args = Sequence[Any]
Kwargs = dict[str, Any]
Handler = Callable[[SplitCalls, Any, Args, Kwargs], Any]

HANDLERS: dict[str, Handler] = {}
"""By the function's name, which for one that is written in Python starts with its module's."""
_DATA = frozenset([list, np.ndarray])


def _handles(names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names.split(), handler))
        return handler

    return register


@_handles("requires_grad is_leaf retains_grad _version is_inference is_conj is_neg")
def _ask_local(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if (handle := HANDLES.get(id(args[0]))) is None:
        return func(*args, **kwargs)
    name = traits_of(func).name
    if handle.has_history and name in ("requires_grad", "is_leaf"):
        return name == "requires_grad"
    return func(handle.local)


@_handles("grad_fn")
def _grad_fn(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if (handle := HANDLES.get(id(args[0]))) is not None and handle.has_history:
        controller.make_whole(args[:1])
    return func(args[0])


@_handles("grad")
def _grad(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if (gradient := func(args[0])) is not None:
        controller.inputs.hint(gradient, controller.inputs.placement_of(args[0]))
    return gradient


@_handles("requires_grad_ requires_grad= detach_")
def _change_history(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    name, tensor = traits_of(func).name, args[0]
    wanted = name != "detach_" and (args[1] if len(args) > 1 else kwargs.get("requires_grad", True))
    if _ask_local(controller, Tensor.requires_grad.__get__, [tensor], {}) == wanted:  # type: ignore[attr-defined]
        return None if name.endswith("=") else tensor
    controller.make_whole([tensor])
    controller.before_whole_edit(tensor)
    return func(*args, **kwargs)


@_handles("data=")
def _replace_data(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> None:
    tensor, data = args
    if data is not tensor:  # It is so after `module.to(dtype)`, when there is nothing to convert.
        controller.make_whole(operands_of(args))
        controller.before_whole_edit(tensor)
        if controller.journal is not None:
            controller.journal.note_new_data(tensor)
        func(tensor, data)
        controller.inputs.check_hint(tensor)


@_handles(
    """
    retain_grad torch._tensor.register_hook torch._tensor.register_post_accumulate_grad_hook grad= _base
    torch._tensor.__repr__ torch._tensor.__format__ torch._tensor.__reduce_ex__ torch._tensor.__deepcopy__
    """
)
def _on_the_ordinary_tensor(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    controller.work.function = traits_of(func).name
    controller.make_whole(operands_of(args[:2]) if func.__name__ == "__set__" else args[:1])
    return func(*args, **kwargs)


@_handles(
    """
    numpy data_ptr const_data_ptr untyped_storage torch._tensor.storage torch._tensor.__array__ torch._tensor.__dlpack__
    __cuda_array_interface__ torch._tensor.share_memory_ set_
    """
)
def _expose_memory(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    controller.work.function = "numpy" if "array" in (name := traits_of(func).name) else name
    controller.make_whole(tensors := operands_of(args, kwargs))
    for tensor in tensors:
        controller.before_whole_edit(tensor, is_exposed=True)
    result = func(*args, **kwargs)
    controller.inputs.check_hint(args[0])
    return result


@_handles("torch._tensor.backward torch.autograd.backward torch.autograd.grad")
def _differentiate(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if kwargs.get("is_grads_batched") and controller.journal is not None:
        controller.escapes.give_up(
            CannotSplit("it makes a vectorized backward pass", "Leave out vectorize=True, or use torch.func.jacrev.")
        )
    controller.work.function = traits_of(func).name
    controller.make_whole(operands_of(args, kwargs))
    controller.before_unseen_code()
    if controller.journal is not None and func is not torch.autograd.grad:
        controller.journal.note_irreversible()
    # A GPU's own thread for backward passes could not join the session that this thread has.
    with controller.paused(), torch.autograd.set_multithreading_enabled(False):
        gradients = func(*args, **kwargs)
    controller.before_unseen_code()
    if type(gradients) is tuple:
        for input, gradient in zip(args[1], gradients, strict=False):
            if gradient is not None:
                controller.inputs.hint(gradient, controller.inputs.placement_of(input))
    return gradients


@_handles("new new_empty new_zeros new_ones new_full new_tensor new_empty_strided")
def _new(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The functions that take only a dtype and a device from their tensor."""
    handle = HANDLES.get(id(args[0]))
    return controller.run_whole(func, args if handle is None else (handle.local, *args[1:]), kwargs)


@_handles("tensor as_tensor asarray")
def _from_data(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A list is data, and must not become part of a route's key."""
    is_tensor = bool(args) and isinstance(args[0], Tensor)
    return _without_new_leaf(controller, func, args, kwargs) if is_tensor else controller.run_whole(func, args, kwargs)


@_handles("empty_like zeros_like ones_like full_like")
def _without_new_leaf(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A leaf that requires grad is always an ordinary tensor, since autograd has to fill its `.grad`."""
    if not kwargs.get("requires_grad"):
        return NotImplemented
    is_like = func.__name__.endswith("_like")
    return _draw_like(controller, func, args, kwargs) if is_like else controller.run_whole(func, args, kwargs)


@_handles("rand_like randn_like randint_like")
def _draw_like(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Draw for the whole batch, as the plain model does. Only the tensor's shape is read, so nothing is gathered."""
    if not args or (spec := controller.spec_of(id(args[0]))) is None:
        return NotImplemented
    like = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=spec.device)
    controller.inputs.hint(result := controller.run_whole(func, (like, *args[1:]), kwargs), spec.placement)
    return result


@_handles("normal_ uniform_ bernoulli_ exponential_ random_ cauchy_ geometric_ log_normal_")
def _draw_in_place(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if id(args[0]) not in HANDLES:
        return NotImplemented
    return controller.__torch_function__(Tensor.copy_, (), (args[0], _draw_like(controller, func, args, kwargs)))


@_handles("squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_")
def _view_in_place(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Turn a proxy into the view that the function's other form gives."""
    if id(tensor := args[0]) not in HANDLES or (HANDLES[id(tensor)].has_history and not torch.is_grad_enabled()):
        return NotImplemented
    view = controller.split(getattr(Tensor, func.__name__.removesuffix("_")), args, kwargs)
    if view is NotImplemented:
        return view
    if view is not tensor:
        with without_function_modes():
            become(tensor, view)
    return tensor


@_handles("resize_ resize_as_")
def _resize(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Memory that the workers map cannot grow, so the tensor gets ordinary memory first."""
    if controller.weights.has(tensor := args[0]) and controller.weights.is_in_common(tensor.untyped_storage()):
        controller.before_whole_edit(tensor)
        controller.team.launcher.release_parameters([tensor])
    return NotImplemented


@_handles("cond")
def _branch(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """`torch.cond` is only an `if`, whose branch can be split."""
    condition, if_true, if_false, operands = args
    with controller:
        return (if_true if condition else if_false)(*operands)


@_handles("record_stream")
def _record_stream(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    handle = HANDLES.get(id(args[0]))
    return func(args[0] if handle is None else handle.local, *args[1:], **kwargs)


@_handles("to")
def _to(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if len(args) < 2 or not isinstance(other := args[1], Tensor):
        return NotImplemented
    return controller.__torch_function__(func, (), (args[0], other.device, other.dtype, *args[2:]), kwargs)


@_handles("__getitem__ __setitem__")
def _index(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Turn the lists and arrays in an index into tensors, since they are data."""
    entries = args[1] if type(args[1]) is tuple else (args[1],)
    if _DATA.isdisjoint(map(type, entries)) or not any(type(it) in _DATA and _is_of_indices(it) for it in entries):
        return NotImplemented
    if controller.spec_of(id(args[0])) is None and func is Tensor.__getitem__:
        return controller.run_whole(func, args, kwargs)
    index = [torch.tensor(it, device="cpu") if type(it) in _DATA and _is_of_indices(it) else it for it in entries]
    return controller.__torch_function__(func, (), (args[0], tuple(index), *args[2:]))


def _is_of_indices(entry: Any) -> bool:
    if type(entry) is list:
        return {*map(type, entry)} in ({int}, {bool})
    return entry.dtype in (np.int64, np.int32, np.bool_) and entry.ndim > 0 and min(entry.strides) >= 0


def _estimates_of(controller: SplitCalls, args: Args) -> Sequence[Tensor] | None:
    """Return the running estimates that a norm of rows is to update, unless they are too unusual to split the call."""
    estimates, spec = args[3:5], controller.spec_of(id(args[0]))
    is_usual = all(
        it is not None and id(it) not in HANDLES and spec and it.shape == spec.shape[1:2] for it in estimates
    )
    return estimates if is_usual else None


@_handles("batch_norm")
def _batch_norm(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """In training the estimates are only written, so the caller alone needs them, and edits the user's own."""
    if len(args) < 6 or not args[5] or (estimates := _estimates_of(controller, args)) is None:
        return NotImplemented
    controller.team.flush()  # So that the workers reach the exchange no later than the caller.
    tracker = controller.team.replica.tracker
    for estimate in estimates:
        controller.before_whole_edit(estimate)
    try:
        tracker.estimates = estimates[0], estimates[1]
        result = controller.split(func, (*args[:3], None, None, *args[5:]), kwargs)
        are_updated = tracker.estimates[0] is None
    finally:
        tracker.estimates = None, None
    return result if are_updated else controller.run_whole(func, args, kwargs)


@_handles("instance_norm")
def _instance_norm(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Move the running estimates towards the mean of all instances' statistics."""
    if len(args) < 7 or not args[5] or (estimates := _estimates_of(controller, args)) is None:
        return NotImplemented
    with controller:
        result, data = func(*args[:3], None, None, *args[5:], **kwargs), args[0].detach().flatten(2)
        for estimate, statistic in zip(estimates, (data.mean((0, 2)), data.var(2).mean(0)), strict=True):
            estimate.data.lerp_(statistic.to(estimate.dtype), args[6])
    return result


@_handles("torch.nn.functional.embedding torch.nn.functional.embedding_bag")
def _look_up(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Apply `max_norm` to the user's own table first, and note a table that promises sparse gradients."""
    indices, table = args[:2]
    if kwargs.get("sparse"):
        controller.segment.sparse.add(id(table))
        controller.note_not_local()
    if kwargs.get("max_norm") is None or indices.is_nested:
        return NotImplemented
    with torch.no_grad():
        (whole,) = controller.copies([indices])
        controller.make_whole([table])
        controller.run_whole(
            torch.embedding_renorm_, (table.detach(), whole.contiguous(), kwargs["max_norm"], kwargs["norm_type"]), {}
        )
    return controller.__torch_function__(func, (), args, kwargs | {"max_norm": None})


@_handles("addmm_ baddbmm_ addmv_")
def _add_product(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Compute the product by itself, so that it may also be a sum over the rows."""
    if len(args) != 3 or not all(isinstance(it, Tensor) for it in args) or kwargs.get("beta", 1) != 1:
        return NotImplemented
    total, left, right = args
    ranks = {"addmm_": (2, 2, 2), "baddbmm_": (3, 3, 3), "addmv_": (1, 2, 1)}[func.__name__]
    if tuple(it.ndim for it in args) != ranks or len({it.dtype for it in args}) > 1:
        return NotImplemented
    if not any(controller.spec_of(id(it)) for it in args) or left.shape[:-2] != right.shape[:-2]:
        return NotImplemented
    with controller, without_autocast(total):  # It leaves edits in place alone.
        product = left @ right
        return total.add_(product, alpha=kwargs.get("alpha", 1)) if product.shape == total.shape else NotImplemented


@_handles(
    """
    torch_nn._linear_cross_entropy_batch_chunked.default
    torch_nn._linear_cross_entropy_batch_chunked_no_reduction.default
    """
)
def _chunked_loss(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Have each replica compute the terms of `linear_cross_entropy` for its rows, in chunks of the same size."""
    call = named_arguments(func, args, kwargs)
    operands = [call[it] for it in ("input", "linear_weight", "target", "linear_bias", "weight")]
    options = [call[it] for it in ("ignore_index", "batch_chunk_size", "acc_policy", "acc_dtype")]
    with controller.paused():  # The caller's own replica is to apply the operator's autograd function as it is.
        terms = controller.split(chunked_loss_terms, (*operands, *options), {})
    if terms is NotImplemented or "reduction" not in call:
        return terms
    with controller:
        loss = terms.sum(dtype=torch.float64)
        if call["reduction"] == "mean":
            loss = loss / target_weights(call["target"], call["weight"], call["ignore_index"]).sum(dtype=torch.float64)
        return loss.to(terms.dtype), None, None, None  # The others are only for the operator's own backward pass.


@_handles("torch.nn.functional.multi_head_attention_forward")
def _attend(controller: SplitCalls, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Correct a wrong guess of the rows: this function takes time first, which tells where the batch is."""
    spec = controller.spec_of(id(args[0]))
    if spec and len(spec.shape) == 3 and spec.placement.axis == 0 and spec.shape[1] in controller.other_rows:
        controller.other_rows[spec.shape[1]]()
    return NotImplemented
