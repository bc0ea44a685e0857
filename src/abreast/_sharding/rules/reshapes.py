"""Rules for views that keep all elements: transposes, reshapes and broadcasts.

The function is first applied to a meta tensor that has the whole shape and strides. That gives the result's shape and
strides, and tells whether the plain model would get a view, a copy or an error.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..calls import Call, Form, tensors_in
from ..context import Context
from ..placement import Partition, Placement
from ..registry import handler, view
from ..shortcuts import Shortcut
from ..tensor import Sharded, Spec, local_of

Step = Callable[[Any, Call], Any]

_MARKED_STRIDE = 1 << 30


def spec_of(result: Tensor, source: Spec, placement: Placement) -> Spec:
    """Return the spec of a view, given that view of the meta tensor."""
    return Spec.of(result.shape, result.stride(), torch.empty(0, dtype=result.dtype, device=source.device), placement)


class Viewing:
    """A step that returns a view of a sharded tensor, or a tuple of them, by calling `func` on the local one."""

    is_local = True

    def __init__(self, spec: Spec | tuple[Spec, ...], func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._spec, self._func, self._args, self._kwargs = spec, func, args, kwargs
        self.shortcut = Shortcut(spec, Form(func, (Tensor, *args), kwargs))

    def __call__(self, context: Context, call: Call) -> Any:
        local = self._func(local_of(call.tensors[0]), *self._args, **self._kwargs)
        return (
            Sharded.of(local, self._spec) if isinstance(self._spec, Spec) else tuple(map(Sharded.of, local, self._spec))
        )


def _itself(context: Context, call: Call) -> Tensor:
    return call.tensors[0]


@view("t T mT H mH adjoint transpose swapaxes swapdims permute movedim moveaxis detach data conj")
def same_on_every_share(rank: int, func: Any, input: Spec, *args: Any, **kwargs: Any) -> Step:
    """Make the step for a view that at most moves the sharded axis, which a unique stride lets us find again."""
    strides = [_MARKED_STRIDE if at == input.placement.axis else 1 for at in range(len(input.shape))]
    marked = func(torch.empty_strided(input.shape, strides, dtype=input.dtype, device="meta"), *args, **kwargs)
    axes = [result.stride().index(_MARKED_STRIDE) for result in tensors_in(marked)]
    return with_axes(func, input, axes, args, kwargs)


def with_axes(func: Any, input: Spec, axes: Sequence[int], args: Sequence[Any], kwargs: dict[str, Any]) -> Step:
    """Make the step that calls a view function on the share, whose results are then sharded on `axes`."""
    results = func(meta := input.meta(), *args, **kwargs)
    if results is meta:
        return _itself
    partition = input.placement.partition
    specs = [spec_of(it, input, Placement(axis, partition)) for it, axis in zip(tensors_in(results), axes, strict=True)]
    return Viewing(specs[0] if isinstance(results, Tensor) else tuple(specs), func, *args, **kwargs)


@view("real imag view_as_real view_as_complex")
def of_complex_numbers(rank: int, func: Any, input: Spec) -> Step | None:
    axis = input.placement.axis
    assert axis is not None
    return with_axes(func, input, [axis], (), {}) if axis < func(input.meta()).ndim else None


@view("view reshape flatten ravel squeeze unsqueeze unflatten torch._tensor.unflatten")
def reshape(rank: int, func: Any, input: Spec, *args: Any, **kwargs: Any) -> Step | None:
    result = func(meta := input.meta(), *args, **kwargs)
    if result is meta:
        return _itself
    if result.dtype != input.dtype or (placement := _reshaped(input, result.shape)) is None:
        return None
    spec, shape = spec_of(result, input, placement), placement.local_shape(result.shape, rank)
    if result.untyped_storage() is meta.untyped_storage():
        return Viewing(spec, Tensor.view, *shape or [()])
    return Viewing(spec, _copy_as, tuple(shape))


def _copy_as(local: Tensor, shape: Sequence[int]) -> Tensor:
    return local.clone(memory_format=torch.contiguous_format).view(shape)


def _reshaped(input: Spec, shape: Sequence[int]) -> Placement | None:
    """Find an axis of the new shape along which each index has elements of only one replica."""
    axis, partition = input.placement
    assert axis is not None
    if not math.prod(shape):
        return None
    outer, elements = math.prod(input.shape[:axis]), partition.stretched(math.prod(input.shape[axis + 1 :]))
    if len(partition.runs) == 1:
        (owner, size), *_ = partition.runs
        same = [at for at in range(len(shape)) if shape[at] == size and math.prod(shape[:at]) == outer]
        return Placement(same[0], partition) if same else Placement.on(owner)
    for new_axis in range(len(shape)):
        new_outer, inner = math.prod(shape[:new_axis]), math.prod(shape[new_axis + 1 :])
        if shape[new_axis] > 1 and not elements.runs[0][1] % inner:
            common = math.gcd(outer, new_outer)
            indices: Partition | None = elements.tiled(outer // common).shrunk(inner)
            if indices is not None and (indices := indices.period(new_outer // common)) is not None:
                return Placement(new_axis, indices)
    return None


@view("contiguous")
def contiguous(rank: int, func: Any, input: Spec, memory_format: Any = torch.contiguous_format) -> Step:
    result = func(meta := input.meta(), memory_format=memory_format)
    if result is meta:
        return _itself
    return Viewing(spec_of(result, input, input.placement), Tensor.clone, memory_format=memory_format)


@view("expand broadcast_to")
def expand(rank: int, func: Any, input: Spec, *args: Any, **kwargs: Any) -> Step | None:
    result, (axis, partition) = func(input.meta(), *args, **kwargs), input.placement
    assert axis is not None
    placement = Placement(axis + result.ndim - len(input.shape), partition)
    if result.shape[axis - len(input.shape)] != partition.size:
        return None
    shape = placement.local_shape(result.shape, rank)
    return Viewing(spec_of(result, input, placement), Tensor.expand, tuple(shape))


@handler("as_strided")
def as_strided(context: Context, func: Any, input: Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    """Take windows within each row on the share, and leave any other view to be gathered."""
    if type(input) is not Sharded:
        return NotImplemented
    spec, size, stride = input.spec, list(map(int, size)), list(map(int, stride))
    reach = sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    own = spec.empty().stride()
    is_dense = all(a == b for a, b, length in zip(own, spec.strides, spec.shape, strict=True) if length > 1)
    if storage_offset is not None or not is_dense or reach >= input.numel():
        return NotImplemented
    axis, partition = spec.placement
    # Windows within each row, as local attention takes them, leave the outermost axis as it is.
    keeps_rows = axis == 0 and size and (size[0], stride[0]) == (spec.shape[0], input.numel() // spec.shape[0])
    if keeps_rows and partition.size > 1 and spec.strides[0] == stride[0] > reach - (size[0] - 1) * stride[0]:
        local = input.local.as_strided((partition.count(context.rank), *size[1:]), stride)
        return Sharded.of(local, Spec.of(size, stride, local, spec.placement))
    return NotImplemented
