"""A hidden attribute is one that Python finds on a module when it looks it up, but that no copy of the module gets."""

from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import Any

from torch import nn

ABSENT = object()
"""Stands for the value of an attribute that does not exist."""


class Attributes(dict[str, Any]):
    """A module's `__dict__` that leaves out hidden entries when it is copied, pickled or iterated over.

    Libraries clone a module by copying its `__dict__`, and a method of ours in the clone would be the original's.
    """

    hidden: dict[str, tuple[Any, Any]]
    """By name, our value and the one that it covers, which may be `ABSENT`."""

    def is_hidden(self, name: str) -> bool:
        """Tell whether our value is still there. Someone may have assigned another since, such as a wrapper of it."""
        return name in self.hidden and self.get(name) is self.hidden[name][0]

    def __iter__(self) -> Iterator[str]:
        return (it for it in super().__iter__() if not self.is_hidden(it) or self.hidden[it][1] is not ABSENT)

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        return dict.fromkeys(iter(self)).keys()

    def values(self) -> ValuesView[Any]:  # type: ignore[override]
        return self.copy().values()

    def items(self) -> ItemsView[str, Any]:  # type: ignore[override]
        return self.copy().items()

    def copy(self) -> dict[str, Any]:
        return {name: self[name] for name in self}

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class _CoveringAttributes(Attributes):
    """Attributes that also give a covered value for its name. That slows each use of a layer, so few have them."""

    def __getitem__(self, name: str) -> Any:
        is_covering = self.is_hidden(name) and self.hidden[name][1] is not ABSENT
        return self.hidden[name][1] if is_covering else super().__getitem__(name)


def hide(module: nn.Module, name: str, value: Any) -> None:
    """Give a module a hidden attribute."""
    if not isinstance(attributes := vars(module), Attributes):
        attributes = Attributes(attributes)
        attributes.hidden = {}
        _replace_dict(module, attributes)
    attributes.hidden[name] = value, attributes[name] if name in attributes.keys() else ABSENT  # noqa: SIM118
    if attributes.hidden[name][1] is not ABSENT:
        attributes.__class__ = _CoveringAttributes
    attributes[name] = value


def hidden_value(module: object, name: str) -> Any:
    """Return what `hide` was last given for that name, even if it has been assigned over since, or `None`."""
    attributes = getattr(module, "__dict__", None)
    return attributes.hidden.get(name, (None,))[0] if isinstance(attributes, Attributes) else None


def remove_hidden(module: nn.Module, name: str) -> None:
    """Undo `hide`. What someone has assigned over the attribute stays."""
    attributes = vars(module)
    if isinstance(attributes, Attributes) and name in attributes.hidden:
        is_ours, (_, covered) = attributes.is_hidden(name), attributes.hidden.pop(name)
        if is_ours and covered is ABSENT:
            del attributes[name]
        elif is_ours:
            attributes[name] = covered
        if not attributes.hidden:
            _replace_dict(module, attributes.copy())


def _replace_dict(module: nn.Module, attributes: dict[str, Any]) -> None:
    object.__setattr__(module, "__dict__", attributes)
