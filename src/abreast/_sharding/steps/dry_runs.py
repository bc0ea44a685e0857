"""A replica that has no rows for a call learns the results' shapes from a dry run, and makes empty tensors for them."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..._torch.autograd import nodes_behind, without_saved_tensor_hooks
from ..._torch.storage import dense_strides
from ..calls import Call, tensors_in
from ..dropout import without_drawing
from ..tensor import local_of


def circumstances(call: Call) -> Hashable:
    """Return what the results of a call depend on besides its plan."""
    kind, devices = call.device.type, tuple([tensor.device for tensor in call.tensors])
    flags = [local_of(tensor).requires_grad for tensor in call.tensors] if torch.is_grad_enabled() else []
    return (
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        torch.get_default_dtype(),
        devices,
        *flags,
    )


def zeros_for(tensor: Tensor, shape: Sequence[int], device: torch.device) -> Tensor:
    """Return zeros that are like `tensor` in all but their shape and device."""
    zeros = torch.empty_strided(shape, dense_strides(shape, tensor.stride()), dtype=tensor.dtype, device=device)
    zeros = zeros if zeros.is_meta else zeros.zero_()
    return zeros.requires_grad_(local_of(tensor).requires_grad)


def dry_run(call: Call, operands: Sequence[Tensor]) -> Any:
    """Call the function in a way that neither activation checkpointing nor the generators notice."""
    with without_saved_tensor_hooks():
        return without_drawing(call, operands[0].device).on(operands)


def links_all_operands(call: Call, operands: Sequence[Tensor]) -> bool:
    """Tell whether the function's graph leads to every operand that requires grad.

    For empty operands it may take a shortcut, as attention does around its mask. The user's graph gets its edges from
    the caller's tape, so that operand's gradient would be lost.
    """
    leaves = [it.detach().requires_grad_(it.requires_grad) for it in operands]
    roots = [get_gradient_edge(it) for it in tensors_in(dry_run(call, leaves)) if it.requires_grad]
    reached = {id(getattr(node, "variable", None)) for node in nodes_behind(roots)}
    return all(id(it) in reached for it in leaves if it.requires_grad)


def without_computing(
    operands: Sequence[Tensor], examples: Sequence[Any], shapes: Sequence[Sequence[int]], device: torch.device
) -> list[Tensor]:
    """Return a tensor of zeros for each of `shapes`, with the dtype and `requires_grad` of its example.

    Autograd reaches `operands` through them, as it does in the replicas that compute. Otherwise this replica would
    miss the collectives that lie behind those.
    """
    results = [torch.zeros(shape, dtype=it.dtype, device=device) for it, shape in zip(examples, shapes, strict=True)]
    differentiable = [result for result, example in zip(results, examples, strict=True) if example.requires_grad]
    if differentiable:
        _Absent.apply(differentiable, *operands)  # type: ignore[no-untyped-call]
    return results


def tied_to(operands: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    """Return the results with a history that leads to all the operands, as that of `without_computing` does."""
    differentiable = [it for it in results if it.requires_grad]
    tied = iter(_Tied.apply(len(differentiable), *differentiable, *operands) if differentiable else ())  # type: ignore[no-untyped-call]
    return [next(tied) if it.requires_grad else it for it in results]


class _Tied(torch.autograd.Function):
    """A node that passes on the gradients of its first so many inputs, and only has edges to the others."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple([it.detach() for it in tensors[:count]])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients) - 1)


class _Absent(torch.autograd.Function):
    """A node that stands in the graph for a computation that another replica does, and adds nothing to any gradient."""

    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.operands = [(operand.shape, operand.dtype, operand.device) for operand in operands]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        differentiable = [gradient for gradient in gradients if gradient is not None and gradient.requires_grad]
        if not differentiable:
            return (None,) * len(ctx.needs_input_grad)
        # With `create_graph`, the graph of the gradients must be connected too.
        wanted = zip(ctx.operands, ctx.needs_input_grad[1:], strict=True)
        zeros = [
            torch.zeros(shape, dtype=dtype, device=at) if needed else None for (shape, dtype, at), needed in wanted
        ]
        _Absent.apply([tensor for tensor in zeros if tensor is not None], *differentiable)  # type: ignore[no-untyped-call]
        return None, *zeros
