"""torch's private operators, and what its schemas say of any operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .lookup import look_up

PACK_PADDED, PAD_PACKED = look_up("torch._pack_padded_sequence"), look_up("torch._pad_packed_sequence")
PAD_SEQUENCE = look_up("torch._C._nn.pad_sequence")
"""A function mode sees these in place of `pack_padded_sequence`, `pad_packed_sequence` and `pad_sequence`."""
batch_norm_backward = look_up("torch:ops.aten.native_batch_norm_backward.default._op")
SILU = look_up("torch._C._nn.silu")
is_cudnn_enabled: Callable[[], bool] = look_up("torch._C._get_cudnn_enabled")


def is_operator(func: object) -> bool:
    """Tell whether a function is one from `torch.ops`."""
    return isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """Return the position and name of each argument that any overload of an operator edits in place, except `out`."""
    schemas = operator._schemas.values() if isinstance(operator, torch._ops.OpOverloadPacket) else [operator._schema]
    return [
        (position, argument.name)
        for schema in schemas
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write and not argument.is_out
    ]


def named_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call of one overload of an operator, by name."""
    return dict(zip([it.name for it in operator._schema.arguments], args, strict=False)) | kwargs


def may_alias_or_write(operator: Any) -> bool:
    """Tell whether one overload of an operator returns a view of an argument, or edits one."""
    return any(argument.alias_info is not None for argument in operator._schema.arguments)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def add_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_add_(targets, sources)
