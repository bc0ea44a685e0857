"""Rules for layers that treat each index of their leading axes by itself, and BatchNorm, which does not."""

from functools import partial
from operator import itemgetter
from typing import Any

from torch import Tensor

from .. import batch_norm as whole_batch
from ..context import Context
from ..placement import Placement
from ..registry import Labels, Operand, handler, labels
from ..tensor import Sharded
from .common import broadcast, leading, operands_in


@labels("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d", for_replicated=True)
def convolution(input: Operand, weight: Operand, *args: Any, **kwargs: Any) -> Labels:
    return Labels({input: leading(input, input.ndim - weight.ndim + 1)}, layer_input=input)


def _spatial(dimensions: int, input: Operand, *args: Any, **kwargs: Any) -> Labels:
    return Labels({input: leading(input, min(input.ndim - dimensions - 1, 1))})


for _count in (1, 2, 3):
    _POOLS = "avg_pool{0}d adaptive_avg_pool{0}d adaptive_max_pool{0}d max_pool{0}d max_pool{0}d_with_indices"
    _IN_PYTHON = "max_pool{0}d max_pool{0}d_with_indices adaptive_max_pool{0}d adaptive_max_pool{0}d_with_indices"
    labels(_POOLS.format(_count))(partial(_spatial, _count))
    labels(" ".join(f"torch.nn.functional.{it}" for it in _IN_PYTHON.format(_count).split()))(partial(_spatial, _count))


@labels(
    """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa group_norm channel_shuffle
    """
)
def of_each_sample(input: Operand, *args: Any, **kwargs: Any) -> Labels:
    return Labels({input: leading(input)})


@labels("im2col pixel_shuffle pixel_unshuffle")
def of_each_image(input: Operand, *args: Any, **kwargs: Any) -> Labels:
    return Labels({input: leading(input, input.ndim - 3)}, takes_empty=False)


@labels("col2im")
def of_each_column_set(input: Operand, *args: Any, **kwargs: Any) -> Labels:
    return Labels({input: leading(input, input.ndim - 2)})


@labels("max_unpool2d max_unpool3d")
def max_unpool(input: Operand, indices: Operand, output_size: Any, *options: Any) -> Labels | None:
    return Labels(dict.fromkeys([input, indices], leading(input))) if input.shape == indices.shape else None


@labels("grid_sampler")
def grid_sampler(input: Operand, grid: Operand, *options: Any) -> Labels | None:
    return Labels({input: leading(input), grid: leading(grid)}) if input.shape[0] == grid.shape[0] else None


@labels("layer_norm rms_norm")
def layer_norm(input: Operand, normalized_shape: Any, *args: Any, **kwargs: Any) -> Labels:
    return Labels({input: broadcast(input, len(normalized_shape))})


@labels("instance_norm")
def instance_norm(
    input: Operand, weight: Any, bias: Any, mean: Any, var: Any, use_input_stats: bool, *options: Any
) -> Labels | None:
    return None if use_input_stats and operands_in([mean, var]) else Labels({input: leading(input)})


@labels("batch_norm")
def batch_norm(
    input: Operand, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool, *options: Any
) -> Labels | None:
    """In training, the running estimates are the context's, since the caller alone needs them."""
    vectors = operands_in([weight, bias, running_mean, running_var])
    if input.placement is None or input.placement.axis in (None, 1) or input.numel < 2 * input.shape[1]:
        return None
    if any(it.shape != input.shape[1:2] for it in vectors) or (training and operands_in([running_mean, running_var])):
        return None
    instead = partial(_with_whole_statistics, not input.placement.partition.count(0)) if training else None
    return Labels({input: [0, None, *range(2, input.ndim)]}, instead=instead)


def _with_whole_statistics(
    first_lacks_rows: bool, context: Context, func: Any, x: Tensor, weight: Any, bias: Any, *options: Any
) -> Tensor:
    _, _, _, momentum, eps, _ = options
    local = whole_batch.batch_norm(
        context.communicator, x, weight, bias, *context.estimates, momentum, eps, first_lacks_rows
    )
    context.estimates = None, None
    return local


def _of_sequences(sequences: list[Operand], mask: Operand | None, mask_type: int | None) -> Labels | None:
    """A mask of type 1 is for padding, and one of type 2 has all four axes. Any other is the same for all rows."""
    if any(it.ndim != 3 or it.shape[0] != sequences[0].shape[0] for it in sequences):
        return None
    with_rows = [*sequences, mask] if mask is not None and mask_type in (1, 2) else sequences
    return Labels({it: leading(it) for it in with_rows}, layer_input=sequences[0], takes_empty=False)


@labels("_transformer_encoder_layer_fwd")
def fused_encoder_layer(src: Operand, *args: Any) -> Labels | None:
    """Only compiled code makes this call and the next under a function mode."""
    return _of_sequences([src], *args[17:]) if len(args) == 19 else None


@labels("_native_multi_head_attention")
def fused_attention(query: Operand, key: Operand, value: Operand, *args: Any) -> Labels | None:
    return _of_sequences([query, key, value], args[6], args[9]) if len(args) == 10 else None


@labels("embedding", for_replicated=True)
def embedding(
    weight: Operand, indices: Operand, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Labels | None:
    return None if scale_grad_by_freq else Labels({indices: range(indices.ndim)}, layer_input=indices, only_rows=True)


@handler("torch.nn.functional.embedding_bag", for_replicated=True)
def embedding_bag(
    context: Context, func: Any, input: Tensor, weight: Tensor, offsets: Any = None, **options: Any
) -> Any:
    """Give each replica some of the bags. Their indices are gathered if they lie end to end in one tensor."""
    weights = options["per_sample_weights"]
    bags = len(input) if offsets is None else len(offsets) - options["include_last_offset"]
    is_usual = input.ndim == (2 if offsets is None else 1) and not input.is_nested and weight.is_floating_point()
    if options["scale_grad_by_freq"] or not is_usual or bags < len(context.ranks):
        return NotImplemented
    placement = Placement(0, context.partition_for(bags))
    if offsets is None:
        take = partial(context.part, placement=placement)
    else:
        (first, count), offsets = placement.partition.span(context.rank) or (0, 0), context.whole(offsets)
        start, end = itemgetter(first, first + count)([*offsets.tolist(), len(input)])
        offsets, options = offsets[first : first + count] - start, options | {"include_last_offset": False}
        take = partial(_slice_of, context, slice(start, end))
    options = options | {"per_sample_weights": None if weights is None else take(weights)}
    indices, table = take(input), context.whole(weight)
    if context.rank in context.ranks:
        local = func(indices, table, offsets=offsets, **options)
    else:
        local = table[:0] * (1 if weights is None else options["per_sample_weights"].sum())
    context.work.divided += input.numel() * weight.shape[1]
    return Sharded.around(local, (bags, weight.shape[1]), placement)


def _slice_of(context: Context, span: slice, tensor: Tensor) -> Tensor:
    return context.whole(tensor)[span]
