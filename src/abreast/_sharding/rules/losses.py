"""For torch's losses, each replica computes the terms for its rows, and the terms are then reduced like any tensor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..context import Context
from ..placement import Placement
from ..registry import Labels, Operand, handler, labels
from ..tensor import Sharded
from .common import all_but, broadcast, operands_in
from .elementwise import elementwise

_NONE, _MEAN, _SUM = range(3)
"""The codes by which torch's builtin losses are told their reduction."""


def _loss(place: int, unreduced: Callable[..., Labels | None], *args: Any, **kwargs: Any) -> Any:
    """Answer for a loss whose terms have the rule `unreduced`, and whose reduction is the argument at `place`."""
    reduction = args[place] if len(args) > place else kwargs.get("reduction", _MEAN)
    answer = unreduced(*args, **kwargs)
    if reduction == _NONE or answer is None:
        return answer
    return partial(_reduced, place, reduction) if args[0].numel else None


def _terms(place: int, func: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    if len(args) > place:
        return func(*args[:place], _NONE, *args[place + 1 :], **kwargs)
    return func(*args, **kwargs | {"reduction": _NONE})


def _reduced(place: int, reduction: int, context: Context, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    terms = _terms(place, func, args, kwargs)
    return terms.mean() if reduction == _MEAN else terms.sum()


def _of_last_axis(*args: Any, **kwargs: Any) -> Labels:
    widest = max(operand.ndim for operand in operands_in(args))
    return Labels({it: broadcast(it, 1, 0) if it.ndim == widest else broadcast(it) for it in operands_in(args)})


def _of_each_row(input: Operand, target: Operand, *args: Any, **kwargs: Any) -> Labels | None:
    if input.ndim != 2 or target.shape[:1] != input.shape[:1]:
        return None
    return Labels({input: [0, None], target: [0, None][: target.ndim]})


def _of_one_shape(*args: Any, **kwargs: Any) -> Labels | None:
    return elementwise(*args, **kwargs) if args[0].shape == args[1].shape else None


def _of_vectors(*args: Any, **kwargs: Any) -> Labels | None:
    return _of_last_axis(*args) if args[0].shape == args[1].shape and args[0].ndim > 1 else None


for _names, _place, _unreduced in [
    ("mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss kl_div", 2, _of_one_shape),
    ("binary_cross_entropy hinge_embedding_loss", 3, _of_one_shape),
    ("binary_cross_entropy_with_logits margin_ranking_loss", 4, _of_one_shape),
    ("poisson_nll_loss", 5, _of_one_shape),
    ("cosine_embedding_loss", 4, _of_vectors),
    ("triplet_margin_loss", 7, _of_vectors),
    ("multilabel_margin_loss", 2, _of_each_row),
    ("multi_margin_loss", 5, _of_each_row),
]:
    labels(_names)(partial(_loss, _place, _unreduced))


@labels("cross_entropy_loss nll_loss_nd")
def classification(
    input: Operand, target: Operand, weight: Operand | None, reduction: int, ignore_index: int, smoothing: float = 0.0
) -> Any:
    of_input = all_but(input, [min(input.ndim - 1, 1)], are_kept=False)
    has_classes = not target.dtype.is_floating_point
    if target.shape != (input.shape[:1][: input.ndim - 1] + input.shape[2:] if has_classes else input.shape):
        return None
    if reduction == _NONE:
        return Labels({input: of_input, target: range(target.ndim) if has_classes else of_input})
    if not input.numel:
        return None
    return _mean_over_targets if reduction == _MEAN and has_classes else partial(_reduced, 3, reduction)


def _mean_over_targets(
    context: Context, func: Any, input: Tensor, target: Tensor, weight: Tensor | None, *options: Any
) -> Any:
    """Average a loss over the targets that are not ignored, or divide it by the sum of their classes' weights."""
    terms = func(input, target, weight, _NONE, *options[1:])
    if type(terms) is not Sharded:
        return NotImplemented
    own_targets = context.part(target, terms.spec.placement)
    weight = None if weight is None else context.whole(weight)
    return mean_over_targets(context.communicator, terms.local, own_targets, weight, options[1])


def target_weights(targets: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    """Return what each target adds to the divisor of a mean loss."""
    targets = targets.long()  # As a byte, the usual -100 would equal class 156.
    counts = targets != ignored
    return counts if weight is None else weight[targets * counts] * counts


def mean_over_targets(communicator: Any, terms: Tensor, targets: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    """Return the whole batch's mean loss from a share's terms. None of it makes the host wait for a GPU."""
    counts = target_weights(targets, weight, ignored)
    own = torch.stack([terms.sum(dtype=torch.float64), counts.sum(dtype=torch.float64)])
    total, divisor = communicator.all_reduce("loss", own).unbind()
    mean: Tensor = (total / divisor.detach()).to(terms.dtype)
    return mean


def chunked_loss_terms(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    weight: Tensor | None,
    ignored: int,
    chunk_size: int,
    policy: Any,
    dtype: torch.dtype,
) -> Tensor:
    """Call the chunked form of `linear_cross_entropy`, with options that can be part of a plan's key."""
    options = torch.nn.LinearCrossEntropyOptions(
        batch_chunk_size=chunk_size, chunking_method=None, acc_policy=policy, acc_dtype=dtype
    )
    named = {"linear_bias": bias, "weight": weight, "ignore_index": ignored, "options": options}
    return torch.nn.functional.linear_cross_entropy(input, linear_weight, target, reduction="none", **named)  # type: ignore[arg-type]


@labels(f"{__name__}.{chunked_loss_terms.__name__}", for_replicated=True)
def _of_chunked_loss(input: Operand, linear_weight: Operand, target: Operand, *_: Any) -> Labels:
    return Labels({input: [0, None], target: [0]}, layer_input=input, takes_empty=False)


@handler("ctc_loss")
def ctc_loss(
    context: Context,
    func: Any,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Any:
    """Compute each replica's terms. The targets (padded or end to end) and lengths are small, and may be gathered."""
    if type(log_probs) is not Sharded or log_probs.ndim != 3 or log_probs.spec.placement.axis != 1:
        return NotImplemented
    rows = Placement(0, log_probs.spec.placement.partition)
    steps, lengths = (torch.as_tensor(context.whole(it), device="cpu") for it in (input_lengths, target_lengths))
    all_have_rows = all(map(rows.partition.count, context.ranks))
    if not all_have_rows or not steps.shape == lengths.shape == log_probs.shape[1:2]:
        return NotImplemented
    if targets.ndim == 1:
        pieces = context.whole(targets).split(lengths.tolist())
        own_targets = torch.cat(
            [pieces[0][:0]] + [pieces[row] for row in rows.partition.indices(context.rank).tolist()]
        )
    else:
        own_targets = context.part(targets, rows)
    own_lengths = context.part(steps, rows), context.part(lengths, rows)
    if context.rank in context.ranks:
        local = func(log_probs.local, own_targets, *own_lengths, blank, _NONE, zero_infinity)
    else:
        local = log_probs.local.sum((0, 2))
    context.work.divided += log_probs.numel()
    terms = Sharded.around(local, lengths.shape, rows)
    if reduction == _MEAN:
        return (terms / lengths.to(terms.device, terms.dtype, non_blocking=True).clamp(min=1)).mean()
    return terms.sum() if reduction == _SUM else terms
