"""These rules apply autograd's own functions to the local tensors when `forward` calls them."""

import copy
import dis
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._errors import CannotSplit, users_line
from ..._torch.private import CONVERTING_CODE, sequence_number
from ..backward_code import BackwardCode, Gradients
from ..gradients import GradientSpec, as_local, as_totals, in_backward
from ..provenance import edits_parameter, transforms_inside
from ..registry import handler
from ..tensor import Sharded, calling_frame, escape, local_of, tracking_by

if TYPE_CHECKING:
    from ..tracker import Tracker


def _is_weight(tracker: "Tracker", tensor: Tensor) -> bool:
    provenance = tracker.provenance
    return id(tensor) in provenance.model.indices and tensor.untyped_storage() in provenance.model.weights


@handler("requires_grad_ requires_grad=", for_replicated=True)
def set_requires_grad(tracker: "Tracker", func: Any, tensor: Tensor, requires_grad: bool = True) -> Any:
    if _is_weight(tracker, tensor) and tensor.requires_grad != requires_grad:
        raise CannotSplit("forward() freezes or unfreezes a parameter", "Do that before the call, or use detach().")
    tracker.note_effect(tracker.communicator.fingerprint)
    return None if func(local_of(tensor), requires_grad) is None else tensor


@handler("retain_grad detach_ record_stream")
def on_local(tracker: "Tracker", func: Any, tensor: Sharded, *args: Any) -> Any:
    return None if func(tensor.local, *args) is None else tensor


@handler("grad _grad", for_replicated=True)
def read_gradient(tracker: "Tracker", func: Any, tensor: Tensor) -> Tensor | None:
    if _is_weight(tracker, tensor):
        # `module.to()` looks for a gradient to convert. If it has anything to convert, `replace_data` refuses.
        if calling_frame().f_code is CONVERTING_CODE:
            return None
        raise edits_parameter()
    own = func(local_of(tensor))
    (total,) = as_totals(tracker, [GradientSpec.of(tensor)], [own])
    if total is not None and own is not None and local_of(total) is not own:
        tracker.provenance.note_copy(local_of(total), own)
    return total


@handler("grad= _grad=", for_replicated=True)
def write_gradient(tracker: "Tracker", func: Any, tensor: Tensor, gradient: Tensor | None) -> None:
    if _is_weight(tracker, tensor):
        raise edits_parameter()
    tracker.note_effect(tracker.communicator.fingerprint)
    func(local_of(tensor), as_local(tracker, GradientSpec.of(tensor), gradient))


@handler("data=", for_replicated=True)
def replace_data(tracker: "Tracker", func: Any, tensor: Tensor, data: Tensor) -> None:
    if data is tensor:  # As after `module.to(dtype)`, when there is nothing to convert.
        return
    if _is_weight(tracker, tensor):
        raise edits_parameter()
    tracker.note_effect(tracker.communicator.fingerprint)
    if type(tensor) is Sharded:
        if (data.shape, data.dtype, data.device) != (tensor.shape, tensor.dtype, tensor.device):
            escape("an assignment to .data that changes a tensor's shape or dtype")
        own = Sharded.around(
            tracker.part(data, tensor.spec.placement), data.shape, tensor.spec.placement, tensor.stride()
        )
        replacement = own.local
    else:
        replacement = tracker.whole(data)
        if id(tensor) in tracker.provenance.model.indices:
            tracker.provenance.replaced_buffers.setdefault(tensor, tensor.data)
    if replacement.untyped_storage() is not local_of(data).untyped_storage():
        tracker.provenance.note_copy(replacement, data)
    func(local_of(tensor), replacement)


@handler("torch._tensor.__deepcopy__")
def deep_copy(tracker: "Tracker", func: Any, tensor: Sharded, memo: dict[int, Any]) -> Tensor:
    return Sharded.of(copy.deepcopy(tensor.local, memo), tensor.spec)


@handler("torch._tensor.register_hook", for_replicated=True)
def register_hook(tracker: "Tracker", func: Any, tensor: Tensor, hook: Callable[[Any], Any]) -> Any:
    """Register a hook that is given the whole batch's gradient, since it may combine rows."""
    if _is_weight(tracker, tensor):
        raise CannotSplit("forward() registers a hook on a parameter", "Register it once, outside forward().")
    steps = dis.get_instructions(hook) if hasattr(hook, "__code__") else ()
    if any(step.opname in ("STORE_GLOBAL", "STORE_DEREF") for step in steps):
        raise CannotSplit(
            f"the hook that {users_line()} registers assigns to a global or nonlocal variable",
            "Have it append to a list, or set an attribute of a module.",
        )
    spec = GradientSpec.of(tensor)
    tracker.note_effect(tracker.communicator.fingerprint)
    tracker.provenance.hold(hook)
    tracker.has_backward_code = True

    local, code = local_of(tensor), BackwardCode(tracker)
    place = None if local.grad_fn is None else (sequence_number(local.grad_fn), local.output_nr)

    def on_total(own: Gradients) -> Gradients:
        (total,) = as_totals(tracker, [spec], own)
        if total is None and tracker.partial_pass is not None:  # The gradient comes in another part.
            return own
        with in_backward(tracker, [total]):
            changed = hook(total)
        return [as_local(tracker, spec, total if changed is None else changed)]  # An edit in place counts too.

    def on_own(own: Tensor | None) -> Tensor | None:
        if tracker.partial_pass is not None and place in tracker.partial_pass.stops:
            return None
        (changed,) = code.run(on_total, [own])
        return None if own is None else changed

    return func(local, on_own)


@handler("torch._tensor.register_post_accumulate_grad_hook", for_replicated=True)
def register_leaf_hook(tracker: "Tracker", func: Any, tensor: Tensor, hook: Any) -> Any:
    raise CannotSplit("forward() calls register_post_accumulate_grad_hook", "Register it once, outside forward().")


@handler("_make_dual", for_replicated=True)
def make_dual(tracker: "Tracker", func: Any, *args: Any, **kwargs: Any) -> Any:
    raise transforms_inside("forward-mode AD")


def _roots(tracker: "Tracker", outputs: Sequence[Any], gradients: Any) -> tuple[list[Tensor], list[Tensor | None]]:
    """Return the local tensors at which a backward pass starts, and their gradients."""
    given = [None] * len(outputs) if gradients is None else [gradients] if isinstance(gradients, Tensor) else gradients
    if not all(isinstance(output, Tensor) for output in outputs):
        escape("autograd by way of a GradientEdge")
    own = []
    for output, gradient in zip(outputs, given, strict=True):
        if gradient is None and output.requires_grad:
            if output.numel() != 1:
                raise RuntimeError("grad can be implicitly created only for scalar outputs")
            gradient = torch.ones(output.shape, dtype=output.dtype, device=output.device)
        own.append(as_local(tracker, GradientSpec.of(output), gradient))
    return list(map(local_of, outputs)), own


@handler("torch.autograd.backward", for_replicated=True)
def backward(
    tracker: "Tracker", func: Any, tensors: Any, grad_tensors: Any = None, inputs: Any = None, **options: Any
) -> None:
    roots, gradients = _roots(tracker, tensors, grad_tensors)
    tracker.note_effect(tracker.communicator.fingerprint)
    tracker.nested_passes += 1
    with tracking_by(None):
        func(roots, gradients, inputs=list(map(local_of, inputs)) if inputs else None, **options)


@handler("torch.autograd.grad", for_replicated=True)
def grad(tracker: "Tracker", func: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    if options.get("is_grads_batched"):
        raise transforms_inside("a vectorized backward pass")
    roots, gradients = _roots(tracker, outputs, grad_outputs)
    with tracking_by(None):
        own = func(
            roots,
            list(map(local_of, inputs)),
            gradients,
            **options | {"allow_unused": True, "materialize_grads": False},
        )
    with torch.set_grad_enabled(bool(options.get("create_graph"))):
        totals = as_totals(tracker, list(map(GradientSpec.of, inputs)), own)
    if options.get("materialize_grads"):
        zeros = (torch.zeros_like(it, requires_grad=bool(options.get("create_graph"))) for it in inputs)
        return tuple([zero if total is None else total for total, zero in zip(totals, zeros, strict=True)])
    if not options.get("allow_unused") and any(total is None for total in totals):
        raise RuntimeError("A tensor that was differentiated for is not in the graph. Pass allow_unused=True.")
    return tuple(totals)
