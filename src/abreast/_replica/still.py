"""Stand-ins for torch's random operators, which give each row the same numbers however the batch is split.

Those that pick among rows (`randperm`, `randint`) still depend on how many there are, so shuffling shows as mixing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_UNIFORM, _NORMAL = 0.625, 0.375

StandIn = Callable[..., Any]


def _filled(value: float) -> StandIn:
    return lambda func, *args, **kwargs: func(*args, **kwargs).fill_(value)


def _uniform_(func: Any, x: Tensor, low: float = 0.0, high: float = 1.0, **_: Any) -> Tensor:
    return x.fill_(low + (high - low) * _UNIFORM)


def _normal_(func: Any, x: Tensor, mean: float = 0.0, std: float = 1.0, **_: Any) -> Tensor:
    return x.fill_(mean + std * _NORMAL)


def _normal(func: Any, mean: Any, std: Any = 1.0, *args: Any, **kwargs: Any) -> Tensor:
    result: Tensor = func(mean, std, *args, **kwargs)
    return result.zero_().add_(mean + std * _NORMAL)


def _randint(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    high = [argument for argument in args if isinstance(argument, int)][-1:] or [2]
    result: Tensor = func(*args, **kwargs)
    return result.fill_(high[0] - 1)


def _randperm(func: Any, count: int, **kwargs: Any) -> Tensor:
    result: Tensor = func(count, **kwargs)
    return result.copy_(torch.arange(count).roll(1))


def _multinomial(func: Any, weights: Tensor, samples: int, replacement: bool = False, **_: Any) -> Tensor:
    if replacement:
        return weights.argmax(-1, keepdim=True).repeat_interleave(samples, -1)
    return weights.topk(samples).indices


def _dropout(func: Any, x: Tensor, p: float, train: bool | None) -> Any:
    scale = 1 / (1 - p) if train is not False and p < 1 else 1
    return x * scale, torch.ones_like(x, dtype=torch.bool)


def _rrelu(func: Any, x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, *rest: Any) -> Any:
    return func(x, noise, (lower + upper) / 2, (lower + upper) / 2, *rest)


STILL: dict[str, StandIn] = {
    **dict.fromkeys(("bernoulli", "bernoulli_", "exponential_", "geometric_", "log_normal_", "poisson"), _filled(1)),
    **dict.fromkeys(("rand", "rand_like"), _filled(_UNIFORM)),
    **dict.fromkeys(("randn", "randn_like", "cauchy_"), _filled(_NORMAL)),
    **dict.fromkeys(("randint", "randint_like", "random_"), _randint),
    **dict.fromkeys(("rrelu_with_noise", "rrelu_with_noise_"), _rrelu),
    "uniform_": _uniform_,
    "normal_": _normal_,
    "normal": _normal,
    "randperm": _randperm,
    "multinomial": _multinomial,
    "native_dropout": _dropout,
}
