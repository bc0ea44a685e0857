"""This module restores attributes that a class omits from its pickles or resets on loading, as `forward` may read them.

A plain copy would compute with a default instead, as a `LightningModule` without its trainer does with epoch 0. Every
replica would do the same, so no comparison between them would show it.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

from torch import nn

from .._batch.leaves import is_portable
from .._batch.tree import flatten, is_container
from .._errors import CannotSplit
from .._torch.private import COMPILED_CALL, HOOK_TABLES, MEMBER_TABLES
from .scopes import is_installed

_STATE_METHODS = ("__getstate__", "__setstate__")
_TORCHS_OWN = frozenset([COMPILED_CALL, *HOOK_TABLES, *MEMBER_TABLES])


class Omitted:
    """This stands in for a value that cannot be sent. Any use of it makes the call run whole."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise CannotSplit(
            f"forward() uses {self.__name}, which __getstate__ leaves out",
            "Pass what it needs from there as an argument, or make it anew in __setstate__.",
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # Python's own protocols, such as pickling.
            raise AttributeError(name)
        self._refuse()

    __bool__ = __call__ = __getitem__ = __enter__ = __exit__ = _refuse


def may_omit(obj: object) -> bool:
    """Tell whether this is a module, or an object of the user's own, that has its own way of being pickled."""
    cls = type(obj)
    if isinstance(obj, nn.Module):
        return _customizes(cls, (*_STATE_METHODS, "__reduce__", "__reduce_ex__"))
    # Another object's `__reduce__` may well lead to one that exists already, which is not ours to write to.
    is_users = not isinstance(obj, type) and hasattr(obj, "__dict__") and not is_installed(cls.__module__)
    return is_users and _customizes(cls, _STATE_METHODS) and not _customizes(cls, ("__reduce__", "__reduce_ex__"))


def _customizes(cls: type, methods: tuple[str, ...]) -> bool:
    owners = (base for base in cls.__mro__[:-1] if not base.__module__.startswith("torch."))
    return any(name in vars(owner) for owner in owners for name in methods)


def with_omissions(obj: object, reduced: Any, withheld: Mapping[str, Any]) -> Any:
    """Extend `reduced` so that the copy gets `obj`'s tensors and numbers, and a stand-in for what else it lacks."""
    if isinstance(reduced, str) or any(it is not None for it in reduced[3:]):
        return reduced
    state = reduced[2] if len(reduced) > 2 else None
    attributes = {
        name: withheld.get(name) or (value if _is_data(value) else Omitted(f"{type(obj).__name__}.{name}"))
        for name, value in vars(obj).items()
        if name not in _TORCHS_OWN
    }
    return *reduced[:2], (state, attributes), None, None, _set_state


def _is_data(value: object) -> bool:
    return all(map(is_portable, flatten(value, is_container)[0]))


def _set_state(obj: Any, state_and_attributes: tuple[Any, dict[str, Any]]) -> None:
    """Set the state, then put back the omitted attributes.

    What the state has, or `__setstate__` makes anew, such as a lock, needs no stand-in.
    """
    state, attributes = state_and_attributes
    if state is not None:
        getattr(obj, "__setstate__", vars(obj).update)(state)
    for name, value in attributes.items():
        if type(value) is not Omitted or vars(obj).get(name) is None:
            vars(obj)[name] = value
