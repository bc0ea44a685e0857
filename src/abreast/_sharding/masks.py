"""Forms of dropout and attention that draw their masks from NumPy's bits, for a fraction of torch's cost on the CPU.

Apart from the draw they make the calls that torch makes, so layouts, rounding and gradients of any order are torch's.
Each returns `None`, before it has drawn anything, for arguments that it leaves to torch, such as invalid ones.
Sparse and nested tensors never get here, since no rule is asked about them.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

MaskSeeder = Callable[[], np.random.Generator]
"""A seeder is asked for one generator for each mask, which it has seeded anew."""

_DRAWN_AS = {torch.float64: np.float64, torch.float32: np.float32, torch.float16: np.uint8, torch.bfloat16: np.uint8}
_FEWEST_ELEMENTS, _FEWEST_WEIGHTS = 8192, 20480
"""For a smaller dropout or attention, the further calls from Python would cost more than NumPy's mask saves."""
_MIXING_ROUNDS = 24
"""SFC64 drops this many numbers, so that states which differ in a few bits give unrelated streams."""


def reseed(generator: np.random.Generator, seed: int, rank: int) -> np.random.Generator:
    """Give a generator of SFC64's bits a stream that no other seed or rank has. That is quicker than making one."""
    words = seed, rank, seed, 1
    generator.bit_generator.state = {
        "bit_generator": "SFC64",
        "state": {"state": words},
        "has_uint32": 0,
        "uinteger": 0,
    }
    generator.bit_generator.random_raw(_MIXING_ROUNDS)
    return generator


def kept(generator: np.random.Generator, count: int, p: float) -> "np.ndarray[Any, Any]":
    """Return independent flags, each of which is false with probability `p`.

    A flag says whether a uniform number is at least `p`. The number's first byte decides that, except in the one case
    of 256 in which it equals the first byte of `p`. Only then are further bits drawn.
    """
    first_bytes = generator.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count]
    rest, first = math.modf(p * 256)
    flags: np.ndarray[Any, Any] = first_bytes >= int(first)
    if rest:
        ties = np.flatnonzero(first_bytes == int(first))
        flags[ties] = generator.random(len(ties)) >= rest
    return flags


def _factors(seeder: MaskSeeder, like: Tensor, p: float) -> Tensor:
    """Return a tensor in the layout of `like` that is 0 with probability `p`, and else `1 / (1 - p)`."""
    flags, dtype = kept(seeder(), like.numel(), p).view(np.uint8), _DRAWN_AS[like.dtype]
    if dtype is np.uint8:
        factors = torch.from_numpy(flags).to(like.dtype).div_(1 - p)
    else:
        factors = torch.from_numpy(np.multiply(flags, 1 / (1 - p), dtype=dtype))
    return factors.as_strided(like.shape, torch.empty_like(like).stride())


def _suits(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.numel() > 0


def _drops(tensor: Tensor, p: Any) -> bool:
    return isinstance(p, float) and 0 < p < 1 and tensor.dtype in _DRAWN_AS and _suits(tensor)


def _dropout(multiply: Any, seeder: MaskSeeder, input: Tensor, p: Any, train: bool) -> Tensor | None:
    is_worth_it = train and input.numel() >= _FEWEST_ELEMENTS and _drops(input, p)
    return multiply(input, _factors(seeder, input, p)) if is_worth_it else None


def attention(
    seeder: MaskSeeder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Follow torch's "math" backend, which is the only one on the CPU that has dropout."""
    if key.ndim < 2 or math.prod(query.shape[:-1]) * key.shape[-2] < _FEWEST_WEIGHTS:
        return None
    operands = [query, key, value, *([] if attn_mask is None else [attn_mask])]
    if not (_drops(query, dropout_p) and all(it.ndim >= 2 and _suits(it) for it in operands)):
        return None
    if is_causal and attn_mask is not None:
        return None
    if enable_gqa and any(it.ndim < 3 or query.size(-3) % it.size(-3) for it in (query, key, value)):
        return None
    settings: Any = torch.backends.cuda  # They hold for the CPU too.
    if not settings.math_sdp_enabled() or settings.fp16_bf16_reduction_math_sdp_allowed():
        return None

    query, key, value, *masks = map(_autocast, operands)
    dtype, computed = query.dtype, torch.promote_types(query.dtype, torch.float32)
    if {key.dtype, value.dtype} != {dtype} or any(it.dtype not in (torch.bool, torch.float32, dtype) for it in masks):
        return None
    with torch.autocast("cpu", enabled=False):
        query, key, value = (it.to(computed) for it in (query, key, value))
        if enable_gqa:
            key, value = (it.repeat_interleave(query.size(-3) // it.size(-3), -3) for it in (key, value))
        scores = (query * (query.size(-1) ** -0.5 if scale is None else float(scale))) @ key.mT
        if is_causal:
            masks = [scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()]
        for mask in masks:
            scores += torch.where(mask, scores.new_zeros(()), -math.inf) if mask.dtype is torch.bool else mask
        weights = _softmax(scores)
        return ((weights * _factors(seeder, weights, dropout_p)) @ value).to(dtype)


def _autocast(tensor: Tensor) -> Tensor:
    is_cast = torch.is_autocast_enabled("cpu") and tensor.is_floating_point() and tensor.dtype is not torch.float64
    return tensor.to(torch.get_autocast_dtype("cpu")) if is_cast else tensor


def _softmax(scores: Tensor) -> Tensor:
    """Give a query that may attend to nothing weights of zero, where a softmax would give NaN."""
    is_blind = scores.detach().amax(-1, keepdim=True).isneginf()
    if not is_blind.any():
        return scores.softmax(-1)
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)


CHEAPER_FORMS: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    torch.dropout: partial(_dropout, Tensor.mul),
    torch.dropout_: partial(_dropout, Tensor.mul_),
    F.scaled_dot_product_attention: attention,
}
