"""Rules of several kinds use these patterns of labels and these helpers."""

from collections.abc import Collection, Iterable
from typing import Any

from ..context import Context
from ..placement import Partition
from ..registry import Label, Operand


def operands_in(values: Iterable[Any]) -> list[Operand]:
    return [value for value in values if isinstance(value, Operand)]


def broadcast(operand: Operand, needed_whole: int = 0, in_result: int | None = None) -> list[Label]:
    """Label the axes from the right, as broadcasting aligns them.

    The last `needed_whole` axes get no label, and the result has `in_result` axes in their place, by default as many.
    """
    trailing = needed_whole if in_result is None else in_result
    leading = operand.ndim - needed_whole
    if leading < 0:
        raise ValueError
    return [*range(-leading - trailing, -trailing), *[None] * needed_whole]


def all_but(operand: Operand, axes: Collection[int], are_kept: bool = True) -> list[Label]:
    """Label every axis but `axes`. The result has axes in their places if `are_kept`, and else lacks them."""
    return [
        None if axis in axes else axis if are_kept else axis - sum(other < axis for other in axes)
        for axis in range(operand.ndim)
    ]


def leading(operand: Operand, count: int = 1) -> list[Label]:
    """Label the first `count` axes."""
    return all_but(operand, range(count, operand.ndim))


def is_sharded_on(operand: Operand, axes: Collection[int]) -> bool:
    return operand.placement is not None and operand.placement.axis in axes


def usual_partition(context: Context, size: int) -> Partition:
    """Return the partition that other axes of this size are likely to have, such as the nodes of a batch of graphs.

    It depends on the call's arguments, so only a handler may ask for it, and no plan.
    """
    return next((it for it in context.division.partitions if it.size == size), None) or context.partition_for(size)
