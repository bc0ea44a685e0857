"""The attributes that a `__getstate__` leaves out, though `forward` may read them.

A plain copy would compute with a default instead, as a `LightningModule` without its trainer does with epoch 0. No
rehearsal would show it, since that compares copies with each other.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

from torch import nn

from .._batch.leaves import is_portable
from .._batch.tree import flatten, is_container
from .._errors import CannotSplit
from .._private_torch import COMPILED_CALL, HOOK_TABLES, MEMBER_TABLES
from .scopes import is_installed

_TORCHS_OWN = frozenset([COMPILED_CALL, *HOOK_TABLES, *MEMBER_TABLES])


class Omitted:
    """Stands for a value that cannot be sent. Any use of it has the call done whole."""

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
    """Whether this is a module, or an object of the user's own, that chooses what to pickle."""
    cls = type(obj)
    if isinstance(obj, type) or cls.__getstate__ in (object.__getstate__, nn.Module.__getstate__):
        return False
    return isinstance(obj, nn.Module) or (hasattr(obj, "__dict__") and not is_installed(cls.__module__))


def with_omissions(obj: object, reduced: Any) -> Any:
    """`reduced`, with what its state lacks or has replaced: tensors and numbers as they are, and else a stand-in."""
    if isinstance(reduced, str) or len(reduced) < 3 or any(it is not None for it in reduced[3:]):
        return reduced
    kept = state if isinstance(state := reduced[2], Mapping) else {}
    omitted = {
        name: value if _is_data(value) else Omitted(f"{type(obj).__name__}.{name}")
        for name, value in vars(obj).items()
        if (name not in kept or kept[name] is not value) and name not in _TORCHS_OWN
    }
    return (*reduced[:2], (state, omitted), None, None, _set_state) if omitted else reduced


def _is_data(value: object) -> bool:
    return all(map(is_portable, flatten(value, is_container)[0]))


def _set_state(obj: Any, state_and_omitted: tuple[Any, dict[str, Any]]) -> None:
    """A lock or a handle that `__setstate__` has made anew needs no stand-in."""
    state, omitted = state_and_omitted
    if state is not None:
        getattr(obj, "__setstate__", vars(obj).update)(state)
    for name, value in omitted.items():
        if not isinstance(value, Omitted) or vars(obj).get(name) is None:
            vars(obj)[name] = value
