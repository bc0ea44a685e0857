"""Rules for matrix products and attention. A product that sums over the sharded axis ends in an all-reduce."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ..context import Context
from ..placement import Placement
from ..registry import Label, Labels, Operand, handler, labels
from ..tensor import Sharded
from .common import broadcast, operands_in


@labels("linear", for_replicated=True)
def linear(input: Operand, weight: Operand, bias: Operand | None = None) -> Labels | None:
    if weight.ndim != 2 or (bias is not None and bias.ndim > 1):
        return None
    of_bias = {it: broadcast(it) for it in operands_in([bias])}
    return Labels({input: broadcast(input, 1), weight: [-1, None], **of_bias}, layer_input=input)


@labels("bilinear", for_replicated=True)
def bilinear(input1: Operand, input2: Operand, weight: Operand, bias: Operand | None = None) -> Labels | None:
    if input1.shape[:-1] != input2.shape[:-1]:
        return None
    return Labels({operand: broadcast(operand, 1) for operand in (input1, input2)}, layer_input=input1)


def _matrices(left: Operand, right: Operand, inner: Label) -> dict[Operand, list[Label]]:
    if left.shape[-1] != right.shape[-2 if right.ndim > 1 else 0]:
        raise ValueError
    if left.ndim == 1 or right.ndim == 1:  # The result lacks an axis for a vector.
        of_left = [*broadcast(left, 1, 0)[:-1], inner]
        return {left: of_left, right: [inner] if right.ndim == 1 else [*broadcast(right, 2, 1)[:-2], inner, -1]}
    return {left: [*broadcast(left)[:-1], inner], right: [*broadcast(right)[:-2], inner, -1]}


@labels("matmul __matmul__ linalg_matmul", for_replicated=True)
def matmul(input: Operand, other: Operand) -> Labels:
    return Labels(_matrices(input, other, "inner"), layer_input=input, only_rows=True)


@labels("mm bmm", for_replicated=True)
def mm(input: Operand, mat2: Operand) -> Labels | None:
    return matmul(input, mat2) if input.shape[:-2] == mat2.shape[:-2] else None


@labels("mv dot")
def with_vector(input: Operand, vec: Operand) -> Labels:
    return Labels(_matrices(input, vec, "inner"))


@labels("addmm", for_replicated=True)
def addmm(input: Operand, mat1: Operand, mat2: Operand, *, beta: Any = 1, alpha: Any = 1) -> Labels:
    """Label the product, and treat it as a linear layer if `input` is a vector."""
    return Labels({input: broadcast(input), **_matrices(mat1, mat2, None)}, layer_input=mat1, only_rows=input.ndim != 1)


@labels("baddbmm", for_replicated=True)
def baddbmm(input: Operand, batch1: Operand, batch2: Operand, *, beta: Any = 1, alpha: Any = 1) -> Labels | None:
    return addmm(input, batch1, batch2)._replace(only_rows=True) if batch1.shape[:-2] == batch2.shape[:-2] else None


@labels("outer")
def outer(input: Operand, vec2: Operand) -> Labels:
    return Labels({input: [0], vec2: [1]})


@labels("tensordot", for_replicated=True)
def tensordot(input: Operand, other: Operand, dims_self: list[int], dims_other: list[int]) -> Labels | None:
    summed = input.axes(dims_self), other.axes(dims_other)
    if [input.shape[at] for at in summed[0]] != [other.shape[at] for at in summed[1]]:
        return None
    kept = itertools.count()
    own: dict[Operand, list[Label]] = {
        operand: [f"pair {axes.index(at)}" if at in axes else next(kept) for at in range(operand.ndim)]
        for operand, axes in zip((input, other), summed, strict=True)
    }
    return Labels(own, layer_input=input, only_rows=True)


@labels("inner")
def inner(input: Operand, other: Operand) -> Labels | None:
    return tensordot(input, other, [-1], [-1])


@labels("cdist")
def cdist(x1: Operand, x2: Operand, p: float, compute_mode: int | None = None) -> Any:
    if p == 2 and compute_mode is None:
        return _cdist_as_for_all_points
    return Labels({x1: [*broadcast(x1)[:-2], -2, None], x2: [*broadcast(x2)[:-2], -1, None]})


def _cdist_as_for_all_points(context: Context, func: Any, x1: Tensor, x2: Tensor, p: float, mode: Any = None) -> Any:
    """Run `cdist` in the mode that torch would choose for the whole batch.

    With more than 25 points, torch takes distances from a matrix product, which is less exact near zero.
    """
    return func(x1, x2, p, 1 if max(x1.shape[-2], x2.shape[-2]) > 25 else 2)


@labels("einsum", for_replicated=True)
def einsum(equation: str, operands: list[Operand], *, path: Any = None) -> Labels | None:
    given, arrow, kept = equation.replace(" ", "").partition("->")
    if not arrow:
        kept = "..." + "".join(sorted(letter for letter in set(given) if letter.isalpha() and given.count(letter) == 1))
    terms = given.split(",")
    dots = max(it.ndim - len(term) + 3 if "..." in term else 0 for term, it in zip(terms, operands, strict=True))

    def spelled_out(term: str, count: int) -> list[str]:
        before, has_dots, after = term.partition("...")
        return [*before, *(f"dot {place}" for place in range(count, 0, -1) if has_dots), *after]

    result = spelled_out(kept, dots)
    own = {
        it: [result.index(name) if name in result else name for name in spelled_out(term, it.ndim - len(term) + 3)]
        for term, it in zip(terms, operands, strict=True)
    }
    return Labels(own, layer_input=operands[0] if len(operands) > 1 else None, only_rows=True)


@labels("scaled_dot_product_attention", for_replicated=True)
def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Labels:
    own = {operand: broadcast(operand, 3 if enable_gqa else 2) for operand in (query, key, value)}
    if attn_mask is not None:
        own[attn_mask] = broadcast(attn_mask, min(attn_mask.ndim, 3 if enable_gqa else 2))
    for operand in () if is_causal else operands_in([query, attn_mask]):  # Each query attends by itself.
        own[operand][-2] = -2
    return Labels(own, layer_input=query, only_rows=True, draws=dropout_p > 0)


@handler("_grouped_mm")
def grouped_mm(
    context: Context,
    func: Any,
    input: Tensor,
    mat2: Tensor,
    offs: Any = None,
    bias: Any = None,
    out_dtype: Any = None,
) -> Any:
    """Multiply each replica's rows by their experts' matrices.

    The rows are sorted by expert, and `offs` says where each expert's rows end. A replica's own are then sorted too.
    """
    if type(input) is not Sharded or (input.ndim, mat2.ndim) != (2, 3) or offs is None or bias is not None:
        return NotImplemented
    axis, partition = input.spec.placement
    if axis != 0 or not all(map(partition.count, context.ranks)):
        return NotImplemented
    own_rows = partition.indices(context.rank).to(input.device, non_blocking=True)
    own_offsets = torch.searchsorted(own_rows, context.whole(offs).long()).to(offs.dtype)
    experts = context.whole(mat2)
    if context.rank in context.ranks:
        local = func(input.local, experts, offs=own_offsets, out_dtype=out_dtype)
    else:
        local = (input.local @ experts[0]).to(out_dtype or input.dtype)
    context.work.divided += 2 * input.numel() * mat2.shape[2]
    return Sharded.around(local, (len(input), mat2.shape[2]), Placement(0, partition))
