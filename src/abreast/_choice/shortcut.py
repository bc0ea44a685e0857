"""The shortcut lets a call that is just like an earlier one go straight to the plain `forward`.

Such a call may take only tens of microseconds, and between kernels each line of Python costs about one.
"""

import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from .._torch.compilers import never_compile
from .outline import Outline

_MOST_REMEMBERED = 4096
_MOST_VALUES = 64
_AS_THEY_ARE = frozenset([type(None), bool, int, str])


class Choice(NamedTuple):
    """The number of replicas for a call, where 1 is the plain model, with the reason."""

    replicas: int
    reason: str

    @classmethod
    def plain(cls, why: str) -> "Choice":
        return cls(1, f"the plain model was chosen, since {why}")


class Verdict(NamedTuple):
    """The choice for one call, and how long it holds."""

    choice: Choice
    shares: tuple[int, ...]
    """The call's rows, as `Status.last_shares` has those of a whole call."""
    outline: Outline | None = None
    """The choice holds for the same arguments and `settings` while this is current. `None` if only for this call."""
    settings: Hashable = None
    """The outline's settings when the choice was made. `None` for a call that is too small under any settings."""


class Inside(threading.local):
    """Whether a thread is within a call that runs whole, where calls of the model are not counted."""

    runs_whole = False


class PlainShortcut:
    """A memory of the arguments for which the plain model was chosen, and a count of the calls that got it."""

    def __init__(self, inside: Inside) -> None:
        self.plain_calls = 0
        self.last: Verdict | None = None
        self._inside = inside
        self._verdicts: dict[Hashable, Verdict] = {}

    def takes(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Tell whether the plain model is known to be the choice, and if so, count the call."""
        if (verdict := self._verdicts.get(_key_of(args, kwargs))) is None or self._inside.runs_whole:
            return False
        _, _, outline, settings = verdict
        if outline is None:
            return False
        if settings is None:  # For such a call, a look at every weight would take a good part of its time.
            if not outline.has_same_layers():
                return False
        elif not outline.is_current(model) or settings != outline.settings(model):
            return False
        self.plain_calls += 1
        self.last = verdict
        return True

    def remember(self, args: tuple[Any, ...], kwargs: dict[str, Any], verdict: Verdict) -> None:
        if verdict.outline is not None and (key := _key_of(args, kwargs)) is not None:
            remember(self._verdicts, key, verdict)

    def clear(self) -> None:
        """Forget all verdicts, and with them the layers that their outline holds."""
        self._verdicts.clear()


never_compile(PlainShortcut.takes, nor_its_callees=True)


def _key_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Return all that a choice may depend on in the arguments, or `None` if that is not quickly done."""
    key: list[Any] = [*kwargs]
    values = [*args, *kwargs.values()]
    for value in values:
        if (cls := type(value)) is Tensor or cls is np.ndarray:
            try:
                key += value.shape, value.dtype, cls is Tensor and value.requires_grad
            except RuntimeError:  # A nested tensor has no shape.
                return None
        elif cls in _AS_THEY_ARE:
            key += cls, value
        elif cls is float:
            key.append(cls)
        elif (cls is dict or cls is tuple or cls is list) and len(values) + len(value) <= _MOST_VALUES:
            key += cls, tuple(value) if cls is dict else len(value)
            values += value.values() if cls is dict else value
        else:
            return None
    return tuple(key)


def remember(cache: dict[Any, Any], key: Hashable, value: Any) -> None:
    if len(cache) >= _MOST_REMEMBERED:
        cache.clear()
    cache[key] = value
