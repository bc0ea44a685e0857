"""In inference, torch's attention layers take a fused path, which any function mode makes them leave.

That path is not only faster. It also gives other values where there is padding. So they are called on plain shares.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._torch.modules import HOOK_TABLES

_WITH_ROWS = ("src", "query", "key", "value", "src_key_padding_mask", "key_padding_mask")
_SHARED_MASKS = ("mask", "src_mask", "attn_mask")


def fused_axes(module: nn.Module, named: dict[str, Any]) -> dict[str, Any] | None:
    """Return the `in_dims` for a layer's arguments, or `None` if it would not take its fused path with them."""
    if not _may_be_fused(module, named):
        return None
    divides = _treats_rows_alike(module, named)
    return {name: 0 if divides and name in _WITH_ROWS else None for name in named}


def _may_be_fused(module: Any, named: dict[str, Any]) -> bool:
    inputs = [value for value in named.values() if isinstance(value, Tensor)]
    first = module.layers[0] if isinstance(module, nn.TransformerEncoder) else module
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *first.parameters())):
        return False
    if isinstance(module, nn.TransformerEncoder):
        # Otherwise it only calls its layers, which decide for themselves.
        padding = named.get("src_key_padding_mask")
        if not module.use_nested_tensor or padding is None or named.get("mask") is not None or padding.ndim != 2:
            return False
        is_padding = padding != 0
        if module.mask_check and (is_padding[:, :-1] > is_padding[:, 1:]).any():
            return False
    return bool(inputs[0].ndim == 3 and getattr(first, "self_attn", first).batch_first)


def _treats_rows_alike(module: nn.Module, named: dict[str, Any]) -> bool:
    """Tell whether the layer is torch's own throughout, and has no mask with an entry for each row and head."""
    is_stock = all(type(part).__module__.startswith("torch.nn.") for part in module.modules() if part is not module)
    has_hooks = any(vars(part)[table] for part in module.modules() if part is not module for table in HOOK_TABLES)
    return (
        is_stock and not has_hooks and all(named.get(name) is None or named[name].ndim == 2 for name in _SHARED_MASKS)
    )
